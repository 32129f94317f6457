"""Quantizers, and the orders in which received scales are stored. docs/quantizers.md has the arithmetic."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ferry import _core
from ferry._engine import Engine
from ferry._route import round_up

Quantizer = Literal["fp8", "fp8_power_of_two", "fp8_ue8m0", "nvfp4"]
ScaleOrder = Literal["row_major", "column_major", "tiled"]

QUANTIZERS = tuple(_core.Quantizer)
ORDERS = tuple(_core.ScaleOrder)
_QUANTIZER_NAMES = [None, *(kind.name for kind in QUANTIZERS[1:])]
_ORDER_NAMES = [order.name for order in ORDERS]
_WHOLE_ROW = -1


class Scaling(NamedTuple):
    """As integers, which a custom op can take."""

    quantizer: int
    group: int
    order: int

    @classmethod
    def of(cls, engine: Engine, quantize: Quantizer | None, group: int | str | None, order: ScaleOrder) -> "Scaling":
        if not isinstance(quantize, str | None) or quantize not in _QUANTIZER_NAMES:
            engine.refuse(f"passed {quantize!r} for quantize; expected one of {_QUANTIZER_NAMES}")
        if not isinstance(order, str) or order not in _ORDER_NAMES:
            engine.refuse(f"passed {order!r} for scale_order; expected one of {_ORDER_NAMES}")
        if isinstance(group, int) and group > 0:
            size = group
        elif group is None or (isinstance(group, str) and group == "token"):
            size = _WHOLE_ROW if group else 0
        else:
            engine.refuse(f"passed {group!r} for scale_group; expected a number of elements, or 'token'")
        return cls(_QUANTIZER_NAMES.index(quantize), size, _ORDER_NAMES.index(order))

    def fake_rows(self, x: Tensor, rows: list[int]) -> Tensor:
        if _QUANTIZER_NAMES[self.quantizer] == "nvfp4":
            return x.new_empty((*rows, (x.shape[1] + 1) // 2), dtype=torch.uint8)
        return x.new_empty((*rows, x.shape[1]), dtype=torch.float8_e4m3fn if self.quantizer else x.dtype)

    def fake_scales(self, x: Tensor, scales: Tensor | None, rows: list[int]) -> Tensor | None:
        if scales is not None:
            columns, dtype = scales.shape[1], scales.dtype
        elif name := _QUANTIZER_NAMES[self.quantizer]:
            packed = name in ("fp8_ue8m0", "nvfp4")
            covered = (self.group or (16 if name == "nvfp4" else 128)) * (4 if packed else 1)
            columns = 1 if self.group == _WHOLE_ROW else (x.shape[1] + covered - 1) // covered
            dtype = torch.int32 if packed else torch.float32
        else:
            return None
        *slabs, run = rows
        if _ORDER_NAMES[self.order] == "row_major":
            return x.new_empty((*rows, columns), dtype=dtype)
        if _ORDER_NAMES[self.order] == "tiled":
            return x.new_empty((*slabs, (run + 127) // 128, columns, 32, 4), dtype=dtype)
        stride = round_up(run, 4)
        return x.new_empty_strided((*rows, columns), (*[columns * stride] * len(slabs), 1, stride), dtype=dtype)
