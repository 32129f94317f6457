"""What a dispatch learned, in the form that custom ops can take: two tensors and some integers."""

import itertools
import weakref
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

import torch

from ferry import _core
from ferry._engine import Engine

Layout = Literal["compact", "expanded", "slabs"]
LAYOUTS = ("compact", "expanded", "slabs")
COMPACT, EXPANDED, SLABS = range(3)
CORE_LAYOUTS = tuple(_core.Layout)

# A route's table starts with the rank ends, the experts' counts and their ends. It ends with one word a pick,
# rounded up to 4, and then the plan.
WORDS_A_PICK = 4


def round_up(value: int, unit: int) -> int:
    return (value + unit - 1) // unit * unit


def _part(table: torch.Tensor, first: int, words: int) -> torch.Tensor:
    if torch.compiler.is_compiling():
        return table.narrow(0, first, words)
    return table.as_strided((words,), (1,), table.storage_offset() + first)  # in half the time


def expert_counts(table: torch.Tensor, ranks: int, local_experts: int) -> torch.Tensor:
    return _part(table, round_up(ranks, 4), local_experts)


def expert_ends(table: torch.Tensor, ranks: int, local_experts: int) -> torch.Tensor:
    return _part(table, round_up(ranks, 4) + round_up(local_experts, 4), local_experts)


def experts_of(rank: int, ranks: int, experts: int) -> range:
    """Without a placement, experts lie on the ranks in order, and the first E mod R ranks hold one more."""
    each, extra = divmod(experts, ranks)
    first = rank * each + min(rank, extra)
    return range(first, first + each + (rank < extra))


class Placement:
    """An expert-to-rank table, from `Group.place`."""

    _numbers = itertools.count(1)
    _by_number: ClassVar["weakref.WeakValueDictionary[int, Placement]"] = weakref.WeakValueDictionary()

    def __init__(self, engine: Engine, owners: Sequence[int]) -> None:
        self._table = engine.core.place(owners)
        self._local = tuple(expert for expert, owner in enumerate(owners) if owner == engine.rank)
        self._number = next(self._numbers)
        self._by_number[self._number] = self

    @classmethod
    def _table_of(cls, engine: Engine, number: int) -> _core.Placement | None:
        placement = cls._by_number.get(number) if number else None
        if number and placement is None:
            engine.refuse("followed a route whose placement is gone; keep the group that made it")
        return None if placement is None else placement._table


class Shape(NamedTuple):
    """The part of a route that does not depend on the data."""

    rank: int
    ranks: int
    experts: int
    local_experts: int
    picks: int
    id_bytes: int
    alignment: int
    sms: int
    layout: int
    placement: int
    max_tokens: int

    def leaves_rows_unused(self) -> bool:
        """Other than between one expert's rows and the next multiple of the alignment."""
        return bool(self.max_tokens) or self.layout == SLABS


class Route:
    """Where a dispatch's tokens went. `combine` and `redispatch` follow it, on any group of the same ranks."""

    def __init__(
        self,
        table: torch.Tensor,
        origins: torch.Tensor,
        shape: Shape,
        sizes: list[int],
        anchor: torch.Tensor | None,
        placement: Placement | None,
    ) -> None:
        self._table = table
        self._origins = origins
        self._shape = shape
        self._sizes = sizes  # the tokens sent, and then the leading dimensions of the rows received
        # Ties a combine to its dispatch for autograd, so that a rank whose experts did no work still takes
        # part in both backward calls.
        self._anchor = anchor
        self._placement = placement  # the shape has only its number

    @property
    def rank_ends(self) -> torch.Tensor:
        """[R] int32: the inclusive sum of the tokens received from each rank."""
        return self._table[: self._shape.ranks]

    @property
    def expert_counts(self) -> torch.Tensor:
        """[L] int32: the picks of each local expert."""
        return expert_counts(self._table, self._shape.ranks, self._shape.local_experts)

    @property
    def expert_ends(self) -> torch.Tensor:
        """[L] int32. Compact: the inclusive sum of the aligned counts. Otherwise: where each expert's rows end."""
        return expert_ends(self._table, self._shape.ranks, self._shape.local_experts)


def core_route(
    engine: Engine, table: torch.Tensor, origins: torch.Tensor, shape: Shape, sizes: Sequence[int]
) -> _core.Route:
    rows, slab_rows = (sizes[1] * sizes[2], sizes[2]) if shape.layout == SLABS else (sizes[1], 0)
    # A combine needs only a bound on the tokens from any one rank, and a hint at the size of the batch.
    max_tokens = shape.max_tokens or max(origins.shape[0], sizes[0])
    return _core.Route(
        table,
        origins,
        shape[:8],
        (sizes[0], max_tokens, rows, slab_rows),
        CORE_LAYOUTS[shape.layout],
        Placement._table_of(engine, shape.placement),
    )
