"""The native calls, on tensors and integers alone. `_ops` wraps them for autograd and the compiler."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from ferry import _core
from ferry._engine import Engine
from ferry._errors import InvalidArgument
from ferry._route import CORE_LAYOUTS, Placement, Shape, core_route
from ferry._scales import ORDERS, QUANTIZERS, Scaling

# A custom op cannot take an object, so it takes a group's number.
engines: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()


def engine_of(group: int) -> Engine:
    engine = engines.get(group)
    if engine is None:
        raise InvalidArgument("ferry: the group is gone; keep it until the backward pass is over")
    return engine


def _outputs(engine: Engine, shape: Shape, zero: bool, order: int, experts: bool) -> _core.Outputs:
    zeroed = zero and shape.leaves_rows_unused()
    maker = engine.row_makers[not shape.max_tokens]
    return _core.Outputs(maker, zeroed, zero and not zeroed, ORDERS[order], experts)


def dispatch(
    x: Tensor,
    picks: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    global_scale: Tensor | None,
    group: int,
    shape: Shape,
    max_rows: int,
    scaling: Scaling,
    zero: bool,
) -> _core.Dispatched:
    engine = engine_of(group)
    routing = _core.Routing(
        picks,
        shape.experts,
        CORE_LAYOUTS[shape.layout],
        shape.alignment,
        shape.max_tokens,
        max_rows,
        False,
        Placement._table_of(engine, shape.placement),
    )
    return engine.core.dispatch(
        _core.Tokens(x, scales, weights, QUANTIZERS[scaling.quantizer], scaling.group, global_scale),
        routing,
        _core.Launch(engine.stream(), None, shape.sms),
        _outputs(engine, shape, zero, scaling.order, experts=True),
    )


def redispatch(
    x: Tensor,
    weights: Tensor | None,
    table: Tensor,
    origins: Tensor,
    group: int,
    shape: Shape,
    sizes: Sequence[int],
    zero: bool,
    sms: int,
) -> _core.Dispatched:
    engine = engine_of(group)
    return engine.core.redispatch(
        _core.Tokens(x, None, weights),
        core_route(engine, table, origins, shape, sizes),
        _core.Launch(engine.stream(), None, sms),
        _outputs(engine, shape, zero, order=0, experts=False),
    )


def combine(
    rows: Tensor,
    weights: Tensor | None,
    token_weights: Tensor | None,
    values: Tensor | None,
    bias: Tensor | None,
    table: Tensor,
    origins: Tensor,
    group: int,
    shape: Shape,
    sizes: Sequence[int],
    round_once: bool,
    sms: int,
) -> _core.Combined:
    engine = engine_of(group)
    # The engine also takes other numbers of rows, for callers that move them. Here that is always a mistake.
    if isinstance(rows, torch.Tensor) and list(rows.shape[:-1]) != list(sizes[1:]):
        expected = ", ".join(map(str, sizes[1:]))
        engine.refuse(f"passed rows of shape {list(rows.shape)}; expected [{expected}, any], as it received")
    if isinstance(bias, tuple):  # The engine takes two, but no gradient would reach them.
        engine.refuse("passed a tuple for bias; expected a tensor")
    return engine.core.combine(
        rows,
        weights,
        values,
        core_route(engine, table, origins, shape, sizes),
        _core.Sum(None, token_weights, bias, bool(round_once)),
        _core.Launch(engine.stream(), None, sms),
    )
