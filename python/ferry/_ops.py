"""The calls as custom ops, with the fake kernels that the compiler needs and the gradients that autograd does.

The backward pass of a dispatch is a combine, and that of a combine is a redispatch. Each makes the same calls
whichever gradients this rank wants, since its peers may want others.

An op returns no None, so an empty tensor stands for each result that is absent.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.fx.traceback
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from ferry import _calls, _core
from ferry._route import COMPACT, EXPANDED, SLABS, WORDS_A_PICK, Shape, round_up
from ferry._scales import Scaling

Gradients = tuple[Tensor | None, ...]
SUMMABLE = (torch.bfloat16, torch.float16, torch.float32)


def _or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0, dtype=torch.float32) if tensor is None else tensor


@torch.library.custom_op("ferry::dispatch", mutates_args=())
def dispatch(
    x: Tensor,
    picks: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    global_scale: Tensor | None,
    group: int,
    shape: Sequence[int],
    max_rows: int,
    scaling: Sequence[int],
    zero: bool,
) -> list[Tensor]:
    """Returns rows, weights, the anchor, scales, experts, the route's table and origins, and the host's counts.

    They come as one list, since Inductor finds sizes that depend on the data only in an ordered op's first result.
    """
    got = _calls.dispatch(
        x, picks, weights, scales, global_scale, group, Shape(*shape), max_rows, Scaling(*scaling), zero
    )
    return [
        got.rows,
        _or_empty(got.weights, x),
        _or_empty(None, x),
        _or_empty(got.scales, x),
        _or_empty(got.experts, x),
        got.route.table,
        got.route.origins,
        torch.tensor(got.host_counts, dtype=torch.int32, device="cpu"),
    ]


@torch.library.custom_op("ferry::redispatch", mutates_args=())
def redispatch(
    x: Tensor,
    weights: Tensor | None,
    table: Tensor,
    origins: Tensor,
    group: int,
    shape: Sequence[int],
    sizes: Sequence[int],
    zero: bool,
    sms: int,
) -> tuple[Tensor, Tensor]:
    got = _calls.redispatch(x, weights, table, origins, group, Shape(*shape), sizes, zero, sms)
    return got.rows, _or_empty(got.weights, x)


@torch.library.custom_op("ferry::combine", mutates_args=())
def combine(
    rows: Tensor,
    weights: Tensor | None,
    token_weights: Tensor | None,
    values: Tensor | None,
    bias: Tensor | None,
    anchor: Tensor | None,
    table: Tensor,
    origins: Tensor,
    group: int,
    shape: Sequence[int],
    sizes: Sequence[int],
    round_once: bool,
    sms: int,
) -> tuple[Tensor, Tensor]:
    """Returns the sums, and each pick's entry of `values`."""
    got = _calls.combine(
        rows, weights, token_weights, values, bias, table, origins, group, Shape(*shape), sizes, round_once, sms
    )
    return got.out, _or_empty(got.values, rows)


# The compiler must neither drop nor reorder a call, since the peers make theirs.
for _op in (dispatch, redispatch, combine):
    _op.register_effect(torch.library.EffectType.ORDERED)  # type: ignore[attr-defined]


def _never_recompute() -> None:
    """The compiler cannot repeat an ordered op in the backward pass, so a checkpoint has to save its results."""
    marks = torch.fx.traceback.get_current_meta()
    if "recompute" in marks:
        marks["recompute"] = CheckpointPolicy.MUST_SAVE


def _fake_sizes(shape: Shape, max_rows: int) -> tuple[Any, list[Any]]:
    """The rows of `origins`, and the leading dimensions of the output."""
    slabs = [shape.local_experts] if shape.layout == SLABS else []
    if shape.max_tokens == 0:
        unknown = torch.library.get_ctx().new_dynamic_size
        received = unknown()
        if shape.layout == COMPACT:
            return received, [received]
        return received, [*slabs, max_rows if slabs and max_rows else unknown()]

    tokens = rows = shape.ranks * shape.max_tokens
    if shape.layout == SLABS:
        rows = round_up(tokens, shape.alignment)
    if shape.layout == EXPANDED:
        padded = tokens * shape.picks + shape.local_experts * (shape.alignment - 1)
        rows = padded // shape.alignment * shape.alignment if shape.local_experts else 0
    rows = max_rows or rows
    return torch.sym_min(tokens, rows * shape.local_experts if slabs else rows), [*slabs, rows]  # type: ignore[no-untyped-call]


def _fake_labels(like: Tensor, shape: Shape, rows: Sequence[int], dtype: torch.dtype) -> Tensor:
    return like.new_empty((*rows, shape.picks) if shape.layout == COMPACT else rows, dtype=dtype)


@dispatch.register_fake
def _fake_dispatch(
    x: Tensor,
    picks: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    global_scale: Tensor | None,
    group: int,
    numbers: Sequence[int],
    max_rows: int,
    scaling: Sequence[int],
    zero: bool,
) -> list[Tensor]:
    _never_recompute()
    shape = Shape(*numbers)
    tokens, rows = _fake_sizes(shape, max_rows)
    words = _core.table_words(int(shape.ranks), int(shape.experts), int(shape.local_experts))
    ids = _fake_labels(x, shape, rows, picks.dtype if shape.layout == COMPACT else torch.int32)
    return [
        Scaling(*scaling).fake_rows(x, rows),
        _or_empty(None if weights is None else _fake_labels(x, shape, rows, torch.float32), x),
        _or_empty(None, x),
        _or_empty(Scaling(*scaling).fake_scales(x, scales, rows), x),
        _or_empty(None if shape.layout == SLABS else ids, x),
        x.new_empty(words + round_up((1 + WORDS_A_PICK) * picks.numel(), 4), dtype=torch.int32),
        x.new_empty((tokens, shape.picks + 2), dtype=torch.int32),
        torch.empty(0 if shape.max_tokens else shape.local_experts, dtype=torch.int32, device="cpu"),
    ]


@redispatch.register_fake
def _fake_redispatch(x: Tensor, weights: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    _never_recompute()
    *_, shape, sizes, _, _ = rest
    labels = None if weights is None else _fake_labels(x, Shape(*shape), sizes[1:], torch.float32)
    return x.new_empty((*sizes[1:], x.shape[1])), _or_empty(labels, x)


@combine.register_fake
def _fake_combine(rows: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _never_recompute()
    _, _, values, *_, shape, sizes, _, _ = rest
    back = None if values is None else values.new_empty((sizes[0], Shape(*shape).picks))
    return rows.new_empty((sizes[0], rows.shape[-1])), _or_empty(back, rows)


def _back_to_tokens(ctx: Any, rows: Tensor | None, values: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Sums the gradients of received rows for each token, and returns each pick's value."""
    table, origins = ctx.saved_tensors[:2]
    # Values ride with rows, so without any they get rows of one element.
    sent = table.new_zeros((*ctx.sizes[1:], 1), dtype=torch.float32) if rows is None else rows.contiguous()
    sums, back = combine(
        sent, None, None, values, None, None, table, origins, ctx.group, ctx.shape, ctx.sizes, False, ctx.sms
    )
    return None if rows is None else sums, None if values is None else back


def _remember_dispatch(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, _, weights, _, _, ctx.group, ctx.shape, *_ = inputs
    rows, _, _, scales, experts, table, origins, _ = output
    ctx.sizes, ctx.sms = [x.shape[0], *rows.shape[:-1]], 0
    ctx.sums, ctx.weighted = rows.dtype in SUMMABLE, weights is not None
    ctx.save_for_backward(table, origins)
    ctx.mark_non_differentiable(scales, experts, *(() if ctx.sums else (rows,)))


def _dispatch_backward(ctx: Any, gradients: Sequence[Tensor]) -> Gradients:
    rows, weights, *_ = gradients
    x, values = _back_to_tokens(ctx, rows if ctx.sums else None, weights if ctx.weighted else None)
    return x, None, values, *[None] * 7


def _remember_redispatch(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, weights, table, origins, ctx.group, ctx.shape, ctx.sizes, _, ctx.sms = inputs
    ctx.sums, ctx.weighted = x.dtype in SUMMABLE, weights is not None
    ctx.save_for_backward(table, origins)


def _redispatch_backward(ctx: Any, rows: Tensor, weights: Tensor) -> Gradients:
    return *_back_to_tokens(ctx, rows if ctx.sums else None, weights if ctx.weighted else None), *[None] * 7


def _remember_combine(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    rows, weights, token_weights, values, bias, anchor, table, origins, *rest = inputs
    ctx.group, ctx.shape, ctx.sizes, _, ctx.sms = rest
    ctx.valued, ctx.biased, ctx.anchored = values is not None, bias is not None, anchor is not None
    weighted = weights is not None or token_weights is not None
    ctx.save_for_backward(table, origins, rows if weighted else None, weights, token_weights)


def _combine_backward(ctx: Any, out: Tensor, values: Tensor) -> Gradients:
    table, origins, rows, weights, token_weights = ctx.saved_tensors
    carried = values if ctx.valued else token_weights
    spread, labels = redispatch(
        out.contiguous(), carried, table, origins, ctx.group, ctx.shape, ctx.sizes, True, ctx.sms
    )
    of_weights = of_token_weights = None
    if rows is not None:
        # A row that holds no token may hold NaN.
        dots = torch.where(spread.any(-1), (spread.float() * rows).sum(-1), 0)
        spread = (spread * (labels if weights is None else weights).unsqueeze(-1)).to(spread.dtype)
        if weights is None:
            _, of_token_weights = _back_to_tokens(ctx, None, dots)
        else:
            of_weights = dots
    return (
        spread,
        of_weights,
        of_token_weights,
        labels if ctx.valued else None,
        out if ctx.biased else None,
        _or_empty(None, out) if ctx.anchored else None,
        *[None] * 7,
    )


dispatch.register_autograd(_dispatch_backward, setup_context=_remember_dispatch)
redispatch.register_autograd(_redispatch_backward, setup_context=_remember_redispatch)
combine.register_autograd(_combine_backward, setup_context=_remember_combine)
