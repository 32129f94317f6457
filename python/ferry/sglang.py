"""Ferry's permute kernels, under the names and signatures of SGLang's `ep_moe_kernels`.

They run on the CPU and on CUDA, in torch's current stream. None waits for the device, so all can be captured in a
graph. A group or an output that is too small is never written past: it is logged, and `InvalidArgument` is raised,
on a GPU by a later call or by `check`. docs/permute.md says more.
"""

import os

import torch
from torch import Tensor

from ferry import _core, _log, _settings
from ferry._engine import kind_of
from ferry._errors import InvalidArgument

REPLACES = (
    "ep_expand_init_m_indices_from_psum",
    "ep_gather",
    "ep_scatter",
    "ep_scatter_from_psum",
    "expand_to_masked_slab",
    "fill_m_indices_from_psum",
    "masked_slab_to_expand",
    "post_reorder_deepgemm",
)

_NAMES = {
    "x": "recv_x",
    "scales": "recv_x_scale",
    "picks": "the top-k ids",
    "first_expert": "expert_start",
    "bounds": "the counts or their prefix sum",
    "used": "num_valid_tokens_per_expert",
    "alignment": "expert_alignment",
    "out": "output_tensor",
    "out_scales": "output_tensor_scale",
    "places": "the index of the picks",
    "labels": "m_indices",
    "ends": "expert_start_loc",
    "rows": "input_tensor",
    "weights": "the top-k weights",
    "addends": "lora_delta",
}

# By process too, since a permuter's threads do not survive a fork.
_permuters: dict[tuple[int, torch.device], _core.Permuter] = {}


def _on_device_of(tensor: Tensor) -> tuple[_core.Permuter, int]:
    """A permuter, and the current stream."""
    if not isinstance(tensor, Tensor):
        raise InvalidArgument(f"ferry: the first argument is {kind_of(tensor)}; expected a tensor")
    device = tensor.device
    key = (os.getpid(), device)
    if key not in _permuters:
        _log.route()
        _permuters[key] = _core.Permuter(_settings.device(device), _NAMES)
    return _permuters[key], torch._C._cuda_getCurrentRawStream(device.index) if tensor.is_cuda else 0


def _real(rows: Tensor, scales: Tensor | None) -> Tensor | None:
    """Beside BF16 rows, SGLang passes a dummy."""
    return None if rows.dtype == torch.bfloat16 else scales


def _check_dimensions(name: str, tensor: Tensor, dimensions: int) -> None:
    if tensor.dim() != dimensions:
        raise InvalidArgument(f"ferry: {name} has shape {list(tensor.shape)}; expected {dimensions} dimensions")


def _expanded(psum: Tensor, experts: int, alignment: int) -> _core.Groups:
    """Entry e is where group e's rows end, and the next group starts at that rounded up."""
    if not isinstance(psum, Tensor) or psum.shape != (experts,):
        raise InvalidArgument(f"ferry: psum_num_recv_tokens_per_expert is no tensor of shape [{experts}]")
    return _core.Groups(psum, True, alignment, None)


def _scatter(
    x: Tensor,
    scales: Tensor | None,
    picks: Tensor,
    first_expert: int,
    groups: _core.Groups,
    outputs: tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor],
) -> None:
    permuter, stream = _on_device_of(x)
    ends, out, out_scales, labels, places = outputs
    scales = _real(x, scales)
    out_scales = None if scales is None else out_scales
    picks = picks.contiguous() if isinstance(picks, Tensor) else picks
    permuter.scatter(x, scales, picks, first_expert, groups, out, out_scales, places, labels, ends, stream)


def ep_scatter(
    recv_x: Tensor,
    recv_x_scale: Tensor | None,
    recv_topk: Tensor,
    num_recv_tokens_per_expert: Tensor,
    num_valid_tokens_per_expert: Tensor,
    expert_start_loc: Tensor,
    output_tensor: Tensor,
    output_tensor_scale: Tensor | None,
    m_indices: Tensor,
    output_index: Tensor,
    scale_ue8m0: bool = False,
    quant_block_size: int = 128,
    expert_alignment: int = 128,
    expert_start: int = 0,
) -> None:
    """Copies each token to the group of each expert that it picks among `expert_start + [0, L)`, in order.

    The counts come padded, and a group starts at their exclusive sum. `output_index` gets each pick's row or -1,
    `m_indices` each valid row's expert or -1, and `expert_start_loc` where the rows that were written end. Scales
    are copied as they are, so the three arguments that describe them and the padding have no effect.
    """
    groups = _core.Groups(num_recv_tokens_per_expert, False, 1, num_valid_tokens_per_expert)
    outputs = (expert_start_loc, output_tensor, output_tensor_scale, m_indices, output_index)
    _scatter(recv_x, recv_x_scale, recv_topk, expert_start, groups, outputs)


def ep_scatter_from_psum(
    recv_x: Tensor,
    recv_x_scale: Tensor | None,
    recv_topk: Tensor,
    psum_num_recv_tokens_per_expert: Tensor,
    expert_start_loc: Tensor,
    output_tensor: Tensor,
    output_tensor_scale: Tensor | None,
    m_indices: Tensor,
    output_index: Tensor,
    scale_ue8m0: bool = False,
    quant_block_size: int = 128,
    expert_start: int = 0,
) -> None:
    """As `ep_scatter`, with group e spanning `[psum[e - 1], psum[e])` and all of its rows labelled e."""
    groups = _core.Groups(psum_num_recv_tokens_per_expert, True, 1, None)
    outputs = (expert_start_loc, output_tensor, output_tensor_scale, m_indices, output_index)
    _scatter(recv_x, recv_x_scale, recv_topk, expert_start, groups, outputs)


def _gather(
    rows: Tensor,
    ids: Tensor,
    weights: Tensor,
    places: Tensor,
    out: Tensor,
    factor: float | None,
    addends: Tensor | None,
) -> None:
    permuter, stream = _on_device_of(rows)
    if isinstance(weights, Tensor) and weights.dtype in (torch.bfloat16, torch.float16):
        weights = weights.float()
    tensors = [tensor for tensor in (rows, out, addends) if isinstance(tensor, Tensor)]
    if len({tensor.dtype for tensor in tensors}) > 1 and all(tensor.is_floating_point() for tensor in tensors):
        # The kernel takes one type. Through FP32, the sum is still rounded once.
        wide = torch.empty_like(out, dtype=torch.float32)
        _gather(rows.float(), ids, weights, places, wide, factor, None if addends is None else addends.float())
        out.copy_(wide)
    else:
        permuter.gather(rows, places, weights, out, ids, addends, 1.0 if factor is None else factor, stream)


def ep_gather(
    input_tensor: Tensor,
    recv_topk_ids: Tensor,
    recv_topk_weight: Tensor,
    input_index: Tensor,
    output_tensor: Tensor,
    routed_scaling_factor: float | None = 1.0,
) -> None:
    """Each token's FP32 sum of weight times row, in pick order, over the picks whose id and index are not negative."""
    _gather(input_tensor, recv_topk_ids, recv_topk_weight, input_index, output_tensor, routed_scaling_factor, None)


def post_reorder_deepgemm(
    down_output: Tensor,
    output: Tensor,
    src2dst: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    topk: int,
    num_tokens: int,
    hidden_size: int,
    routed_scaling_factor: float,
    lora_delta: Tensor | None = None,
) -> None:
    """The sum of `ep_gather`, on tensors of any dense shape. `lora_delta` has a further row for each pick."""

    def shaped(name: str, tensor: Tensor, rows: int, columns: int) -> Tensor:
        try:
            return tensor.view(tensor.numel() // columns if rows < 0 else rows, columns)
        except (RuntimeError, AttributeError, ZeroDivisionError) as error:
            raise InvalidArgument(f"ferry: {name} is no dense tensor of shape [{rows}, {columns}]") from error

    _gather(
        shaped("down_output", down_output, -1, hidden_size),
        shaped("topk_ids", topk_ids, num_tokens, topk),
        shaped("topk_weights", topk_weights, num_tokens, topk),
        shaped("src2dst", src2dst, num_tokens, topk),
        shaped("output", output, num_tokens, hidden_size),
        routed_scaling_factor,
        None if lora_delta is None else shaped("lora_delta", lora_delta, num_tokens * topk, hidden_size),
    )


def expand_to_masked_slab(
    recv_x: Tensor,
    recv_x_scale: Tensor | None,
    psum_num_recv_tokens_per_expert: Tensor,
    num_local_experts: int,
    max_m: int,
    expert_alignment: int,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """From the expanded layout to [L, max_m, H] rows, their column-major scales, and int32 counts."""
    permuter, stream = _on_device_of(recv_x)
    _check_dimensions("recv_x", recv_x, 2)
    groups = _expanded(psum_num_recv_tokens_per_expert, num_local_experts, expert_alignment)
    slabs = recv_x.new_empty((num_local_experts, max_m, recv_x.shape[1]))
    counts = recv_x.new_empty(num_local_experts, dtype=torch.int32)
    scales, by_column = _real(recv_x, recv_x_scale), None
    if scales is not None:
        by_column = scales.new_empty((num_local_experts, scales.shape[-1], max_m))
    flat_scales = None if by_column is None else by_column.flatten(0, 1)
    permuter.to_slabs(recv_x, scales, groups, max_m, slabs.flatten(0, 1), flat_scales, counts, stream)
    return slabs, None if by_column is None else by_column.mT, counts


def masked_slab_to_expand(
    input_tensor: Tensor,
    psum_num_recv_tokens_per_expert: Tensor,
    total_expanded_tokens: int,
    expert_alignment: int,
    topk_weights: Tensor | None = None,
) -> Tensor:
    """The way back, times each row's weight in FP32. Rows that are in no group are not written."""
    permuter, stream = _on_device_of(input_tensor)
    _check_dimensions("input_tensor", input_tensor, 3)
    experts, max_m, hidden = input_tensor.shape
    out = input_tensor.new_empty((total_expanded_tokens, hidden))
    weights = None if topk_weights is None else topk_weights.reshape(-1).float()
    groups = _expanded(psum_num_recv_tokens_per_expert, experts, expert_alignment)
    permuter.from_slabs(input_tensor, groups, max_m, out, weights, stream)
    return out


def fill_m_indices_from_psum(
    psum_num_recv_tokens_per_expert: Tensor, num_local_experts: int, total_rows: int, expert_alignment: int
) -> Tensor:
    """Labels each aligned group of the expanded layout with its expert, and the tail with -1."""
    permuter, stream = _on_device_of(psum_num_recv_tokens_per_expert)
    labels = psum_num_recv_tokens_per_expert.new_empty(total_rows, dtype=torch.int32)
    permuter.label(_expanded(psum_num_recv_tokens_per_expert, num_local_experts, expert_alignment), labels, stream)
    return labels


def ep_expand_init_m_indices_from_psum(psum_num_recv_tokens_per_expert: Tensor, m_indices: Tensor) -> None:
    """The same in place, at an alignment of 128."""
    permuter, stream = _on_device_of(psum_num_recv_tokens_per_expert)
    permuter.label(_core.Groups(psum_num_recv_tokens_per_expert, True, 128, None), m_indices, stream)


def check() -> None:
    """Raises what a kernel has found wrong so far. It does not wait for the device."""
    for (process, _), permuter in list(_permuters.items()):
        if process == os.getpid():
            permuter.check()
