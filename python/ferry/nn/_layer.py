"""The layer: dispatch, two grouped GEMMs, combine. E experts, L of them here, H hidden size, I inner size."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from ferry._errors import InvalidArgument
from ferry._group import Group, Received
from ferry._route import Placement

# torch's grouped GEMM takes strides of whole 16 bytes. For a weight's gradient, that holds for the groups too.
_GEMM_BYTES = 16


def swiglu(rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, dim=-1)
    return functional.silu(gate) * up


def _grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Rows past the last end hold anything."""
    whole = all(size * rows.itemsize % _GEMM_BYTES == 0 for size in weight.shape[1:])
    if weight.numel() and len(rows) and whole:
        return functional.grouped_mm(rows, weight.contiguous().mT, offs=ends)
    *groups, tail = rows.tensor_split(ends.tolist())
    products = [group @ matrix.T for group, matrix in zip(groups, weight, strict=True)]
    # The empty sums keep a rank that has no expert in the backward pass.
    return torch.cat([*products, tail.new_zeros(len(tail), weight.shape[1]) + weight[:0].sum() + tail[:0].sum()])


def _in_use(rows: Tensor, experts: Tensor) -> Tensor:
    """A row that holds no token may hold NaN, and so may its gradient."""
    return torch.where(experts[:, None] >= 0, rows, 0)


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _with_bias(rows: Tensor, bias: Tensor | None, experts: Tensor) -> Tensor:
    if bias is None or not len(bias):
        return rows
    return rows + _in_use(bias[experts], experts)


class MoE(nn.Module):
    """This rank's share of a layer's experts. Every rank calls it, with its own tokens or with none.

    The gradient of an expert's weights is the sum over all ranks' tokens.
    """

    def __init__(
        self,
        group: Group,
        num_experts: int,
        up: Tensor,
        down: Tensor,
        *,
        activation: Callable[[Tensor], Tensor] = swiglu,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        placement: Placement | None = None,
        max_tokens: int = 0,
    ) -> None:
        """
        Args:
            group: Layers may share one.
            num_experts: E.
            up: [L, 2 * I, H] for the experts `group.local_experts(E, placement)`. [L, I, H] if nothing is gated.
            down: [L, H, I].
            activation: From the result of `up` to [N, I]. Default: SwiGLU, with the gate in the first half.
            up_bias: [L, 2 * I].
            down_bias: [L, H].
            placement: From `group.place`.
            max_tokens: The most that any rank may pass. With it the host never waits, and a BF16 layer can be
                captured in a CUDA graph. It may be changed between calls.
        """
        super().__init__()
        local = len(group.local_experts(num_experts, placement))
        given = {"up": (up, 3), "down": (down, 3), "up_bias": (up_bias, 2), "down_bias": (down_bias, 2)}
        for name, (tensor, dimensions) in given.items():
            if tensor is not None and (tensor.dim() != dimensions or len(tensor) != local):
                raise InvalidArgument(
                    f"ferry: rank {group.rank}: {name} has shape {list(tensor.shape)}; expected {dimensions} "
                    f"dimensions, the first for this rank's {local} experts",
                    group.rank,
                )
            wrapped = tensor if tensor is None or isinstance(tensor, nn.Parameter) else nn.Parameter(tensor)
            self.register_parameter(name, wrapped)
        self.group, self.num_experts, self.placement = group, num_experts, placement
        self.activation, self.max_tokens = activation, max_tokens

    up: nn.Parameter
    down: nn.Parameter
    up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None

    def forward(self, x: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
        """Returns each token's weighted sum of its experts' outputs.

        Args:
            x: [..., H].
            picks: [..., K] expert ids, -1 for none.
            weights: [..., K].
        """
        tokens = as_rows(x)
        if torch.is_autocast_enabled(x.device.type):
            tokens = tokens.to(torch.get_autocast_dtype(x.device.type))
        alignment = _GEMM_BYTES // tokens.itemsize
        got = self.group.dispatch(
            tokens.contiguous(),
            as_rows(picks),
            as_rows(weights).float(),
            num_experts=self.num_experts,
            alignment=alignment,
            max_tokens=self.max_tokens,
            placement=self.placement,
        )
        out = self.group.combine(self._experts(got, alignment), got.route, got.weights)
        return out.view(*x.shape[:-1], out.shape[-1]).to(x.dtype)

    def _experts(self, got: Received, alignment: int) -> Tensor:
        assert got.experts is not None
        dtype = got.rows.dtype
        ends = (got.route.expert_ends + alignment - 1) // alignment * alignment
        inner = _with_bias(_grouped_linear(got.rows, self.up.to(dtype), ends), self.up_bias, got.experts)
        if self.max_tokens and torch.is_grad_enabled():  # the activation may have parameters
            inner = _in_use(self.activation(_in_use(inner, got.experts)), got.experts)
        else:
            inner = self.activation(inner)
        outer = _grouped_linear(inner.to(dtype), self.down.to(dtype), ends)
        return _with_bias(outer, self.down_bias, got.experts).to(dtype)

    def extra_repr(self) -> str:
        return f"{len(self.up)} of {self.num_experts} experts"


def layers_of(model: nn.Module) -> dict[str, MoE]:
    return {name: module for name, module in model.named_modules() if isinstance(module, MoE)}


def expert_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """Those that only this rank holds. Their gradients are complete, and need no all-reduce."""
    for layer in layers_of(model).values():
        yield from layer.parameters(recurse=False)
