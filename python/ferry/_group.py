"""The native interface. R ranks, T tokens here, K picks a token, E experts, L of them here."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from ferry import _calls, _core, _ops
from ferry._engine import STREAMING_BYTES, Engine, checked_timeout, kind_of
from ferry._errors import InvalidArgument
from ferry._route import LAYOUTS, SLABS, Layout, Placement, Route, Shape, core_route, experts_of
from ferry._scales import Quantizer, ScaleOrder, Scaling


@dataclasses.dataclass
class Received:
    """The result of a dispatch. N stands for the rows received, or for `L, capacity` in the slab layout."""

    rows: Tensor
    """[N, H]"""
    scales: Tensor | None
    """[N, S]"""
    experts: Tensor | None
    """Local expert ids, -1 for none. Compact: [N, K]. Expanded: [N] int32. Slabs: None."""
    weights: Tensor | None
    """Compact: [N, K], 0 where the id is -1. Otherwise [N]."""
    route: Route
    host_counts: Tensor | None
    """`route.expert_counts` on the CPU, if the call waited for them."""


@dataclasses.dataclass(frozen=True)
class MemoryUse:
    """In bytes. The pool holds the tensors that peers read and write in place."""

    staging: int
    pool: int
    pool_cap: int


@dataclasses.dataclass(frozen=True)
class Member:
    """A rank of a group that masks."""

    masked_since: int | None
    """The first call that some survivor made without it, counted from 1 since ranks last rejoined. None: it is in."""
    rejoining: bool
    """It waits in `Group.rejoin`, or a replacement does in its place."""


def _needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in tensors)


def _zeroes(zero_unused: bool | None) -> bool:
    return torch.is_grad_enabled() if zero_unused is None else bool(zero_unused)


def _is_index(number: int) -> bool:
    """The extension also takes numpy's integers, and integer tensors of one element."""
    try:
        operator.index(number)
    except TypeError:
        return False
    return True


def _goes_through_ops(tensors: Sequence[Tensor | None], numbers: Sequence[int]) -> bool:
    """The dispatcher costs more than the call, so only a call that is traced or differentiated takes it. It
    would also turn down an argument of the wrong type without a word to the peers."""
    if torch.compiler.is_compiling():
        return True
    return (
        (type(tensors[0]) is not Tensor or _needs_gradients(*tensors))
        and isinstance(tensors[0], Tensor)
        and all(t is None or (isinstance(t, Tensor) and not t.is_meta) for t in tensors)
        and all(isinstance(n, int | torch.SymInt) or _is_index(n) for n in numbers)
    )


class Group:
    """The ranks that exchange tokens. Every rank makes the same calls, in the same order.

    Calls run on torch's current stream. One that fails raises at once if it waits for the device, as every CPU
    call does; otherwise a later call or `check` raises.
    """

    _numbers = itertools.count()

    def __init__(
        self,
        group: object = None,
        device: torch.device | str | int | None = None,
        *,
        timeout: float | None = None,
        sms: int = 0,
        staging_bytes: int = STREAMING_BYTES,
        pool_bytes: int | None = None,
        allow_slower_link: bool = True,
        once_a_node: bool = True,
        on_loss: Literal["fail", "mask"] = "fail",
        store: dist.Store | None = None,
    ) -> None:
        """Collective.

        Args:
            group: A torch process group or an mpi4py communicator. Default: torch's default group.
                Or a `Replacement`, which waits until the running group calls `rejoin` for it.
            device: Default: the current GPU, or the CPU where there is none or `FERRY_DEVICE=cpu`.
            timeout: The seconds that a wait may go without progress. Default: `FERRY_TIMEOUT`, or 100.
            sms: The SMs, or CPU threads, of a call. Default: enough to fill the link.
            staging_bytes: The rings through which any batch streams.
            pool_bytes: The cap on the pool, which is mapped as needed. Default: `FERRY_POOL_MIB`, or 4 GiB.
            allow_slower_link: Whether GPUs without peer access may go through host memory.
            once_a_node: Whether a token crosses to each node once, and a combine sums within each node first.
            on_loss: With "mask", the others go on without a rank that dies or misses a deadline.
            store: Where a replacement finds a group that masks. It must outlive any rank, and serve no other group.
        """
        self._engine = Engine(
            group,
            device,
            staging_bytes=staging_bytes,
            pool_bytes=pool_bytes,
            sms=sms,
            timeout=timeout,
            allow_slower_link=allow_slower_link,
            once_a_node=once_a_node,
            on_loss=on_loss,
            store=store,
            names={"experts": "num_experts"},
        )
        self._number = next(self._numbers)
        _calls.engines[self._number] = self._engine
        # Graphs and backward passes know a placement only by its number.
        self._placements: list[Placement] = []

    @property
    def rank(self) -> int:
        return self._engine.rank

    @property
    def ranks(self) -> int:
        return self._engine.ranks

    @property
    def device(self) -> torch.device:
        return self._engine.device

    @property
    def nodes(self) -> Sequence[int]:
        """Each rank's node. They are numbered from 0, in the order of their first ranks."""
        return tuple(self._engine.nodes)

    def local_experts(self, num_experts: int, placement: Placement | None = None) -> Sequence[int]:
        """The ids of this rank's experts, in the order of their local ids."""
        return experts_of(self.rank, self.ranks, num_experts) if placement is None else placement._local

    def place(self, owners: Sequence[int]) -> Placement:
        """Puts expert e on rank `owners[e]`. Every rank passes the same list."""
        self._placements.append(Placement(self._engine, [int(owner) for owner in owners]))
        return self._placements[-1]

    def dispatch(
        self,
        x: Tensor,
        picks: Tensor,
        weights: Tensor | None = None,
        *,
        num_experts: int,
        layout: Layout = "expanded",
        alignment: int = 1,
        max_tokens: int = 0,
        max_rows: int = 0,
        placement: Placement | None = None,
        scales: Tensor | None = None,
        quantize: Quantizer | None = None,
        scale_group: int | Literal["token"] | None = None,
        global_scale: Tensor | None = None,
        scale_order: ScaleOrder = "row_major",
        zero_unused: bool | None = None,
        sms: int = 0,
    ) -> Received:
        """Sends each token to the ranks that hold its experts. Differentiable in `x` and `weights`.

        Args:
            x: [T, H] of any dtype.
            picks: [T, K] int32 or int64 expert ids, -1 for none.
            weights: [T, K] float32.
            num_experts: E.
            layout: "expanded" has a row a pick, grouped by expert; "slabs" has the same as [L, capacity, H];
                "compact" has a row for each token that picks an expert here.
            alignment: Each expert's rows start at a multiple of this.
            max_tokens: The most that any rank may pass. With it, outputs have a fixed size and the host does
                not wait, so the call can be captured in a graph.
            max_rows: The rows of such an output, or of each slab. Default: the worst case.
            placement: From `place`. Default: experts lie on the ranks in order.
            scales: [T, S] of any dtype, which travel with the rows.
            quantize: Casts the rows on the way: to FP8 with float32, power-of-two or packed UE8M0 scales, or to NVFP4.
            scale_group: The elements that share a scale. FP8: 128 (the default), 32 or "token". NVFP4: 16.
            global_scale: [1] float32, by which NVFP4 multiplies its scales.
            scale_order: How received scales are stored. DeepGEMM takes "column_major", and Blackwell's block-scaled
                GEMMs "tiled": [ceil(N / 128), S, 32, 4].
            zero_unused: Zeroes the rows that hold no token. Default: where gradients are enabled, since anything
                in them would reach the experts' gradients.
            sms: Caps this call, and those that follow its route.
        """
        shape = self._shape_of(picks, num_experts, layout, alignment, max_tokens, placement, sms)
        scaling = Scaling.of(self._engine, quantize, scale_group, scale_order)
        self._check_gradients(x, plain=quantize is None and scales is None)
        tensors, zero = (x, picks, weights, scales, global_scale), _zeroes(zero_unused)
        if not _goes_through_ops(tensors, (*shape, max_rows)):
            got = _calls.dispatch(*tensors, self._number, shape, max_rows, scaling, zero)
            route = Route(
                got.route.table, got.route.origins, shape, [x.shape[0], *got.rows.shape[:-1]], None, placement
            )
            counts = None if max_tokens else torch.tensor(got.host_counts, dtype=torch.int32, device="cpu")
            return Received(got.rows, got.scales, got.experts, got.weights, route, counts)

        rows, labels, anchor, row_scales, ids, table, origins, counts = _ops.dispatch(
            *tensors, self._number, list(shape), max_rows, list(scaling), zero
        )
        return Received(
            rows,
            None if scales is None and quantize is None else row_scales,
            None if shape.layout == SLABS else ids,
            None if weights is None else labels,
            Route(table, origins, shape, [x.shape[0], *rows.shape[:-1]], anchor, placement),
            None if max_tokens else counts,
        )

    def redispatch(self, x: Tensor, route: Route, *, zero_unused: bool | None = None, sms: int = 0) -> Tensor:
        """Sends other [T, H] rows to where a dispatch's went. The host never waits. Differentiable."""
        self._check_route(route)
        self._check_gradients(x, plain=True)
        zero = _zeroes(zero_unused)
        where = (route._table, route._origins, self._number)
        if not _goes_through_ops((x,), (sms,)):
            return _calls.redispatch(x, None, *where, route._shape, route._sizes, zero, sms).rows
        rows: Tensor = _ops.redispatch(x, None, *where, list(route._shape), route._sizes, zero, sms)[0]
        return rows

    def combine(
        self,
        rows: Tensor,
        route: Route,
        weights: Tensor | None = None,
        *,
        token_weights: Tensor | None = None,
        bias: Tensor | None = None,
        round_once: bool = False,
        sms: int = 0,
    ) -> Tensor:
        """Returns [T, H]: the sum, taken in FP32, of each token's rows. The host never waits. Differentiable.

        Args:
            rows: [N, H] bfloat16, float16 or float32, in the layout of the dispatch and of any width.
            route: That of the dispatch.
            weights: [N] float32, by which this rank multiplies its rows: usually `Received.weights`.
            token_weights: [T, K] float32, applied by the token's rank instead. It implies `round_once`.
            bias: [T, H], which the sum starts from.
            round_once: Sends every row back, and not a sum a rank, so the bits do not depend on the placement.
            sms: Default: the dispatch's.
        """
        self._check_route(route)
        tensors = (rows, weights, token_weights, None, bias)
        where = (route._table, route._origins, self._number)
        if not _goes_through_ops((*tensors, route._anchor), (sms,)):
            return _calls.combine(*tensors, *where, route._shape, route._sizes, round_once, sms).out
        out: Tensor = _ops.combine(
            *tensors, route._anchor, *where, list(route._shape), route._sizes, bool(round_once), sms
        )[0]
        return out

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """A tensor for the experts' output. A compact combine without weights reads it in place.

        On a GPU it is an ordinary tensor in every other way. On a CPU its storage cannot be resized.
        """
        shape = tuple(shape)
        if any(size < 0 for size in shape):
            raise InvalidArgument(f"ferry: rank {self.rank}: cannot make a tensor of shape {list(shape)}", self.rank)
        if self._engine.pool is not None:
            return self._engine.pool.empty_with_slack(shape, (), dtype)
        if self.device.type == "cuda" or 0 in shape:
            return torch.empty(shape, dtype=dtype, device=self.device)
        return self._engine.core.allocate_on_host(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

    def barrier(self) -> None:
        """Holds the current stream, or a CPU's caller, until every rank has got here."""
        self._engine.core.barrier(_core.Launch(self._engine.stream()))

    def set_timeout(self, seconds: float) -> None:
        """Changes this rank's deadline, also for the calls that are running and those that graphs have captured."""
        self._engine.core.set_timeout(checked_timeout(seconds))

    def check(self) -> None:
        """Raises the oldest failure that has not been raised yet. It does not wait for the device."""
        self._engine.core.check()

    def reset(self) -> None:
        """Collective: drops failures, and works again after a timeout or Ctrl-C."""
        self._engine.core.reset()

    def members(self) -> list[Member]:
        """By rank. Survivors agree on who is masked, and since when, once they have made a further call together."""
        return [Member(m.sequence if m.masked else None, m.rejoining) for m in self._engine.core.members()]

    def mask(self, rank: int) -> None:
        """Leaves a rank out from this point of the current stream. The others follow, and that rank fails."""
        self._engine.core.mask(self._engine.checked_ranks([rank])[0], self._engine.stream())

    def lost_tokens(self, route: Route) -> Tensor:
        """[T] bool: the tokens that pick a masked rank. After a combine, every other sum is exact.

        It runs in the current stream, and can be captured.
        """
        engine = self._engine
        if not isinstance(route, Route):
            raise InvalidArgument(f"ferry: rank {self.rank}: route is {kind_of(route)}; expected a Route", self.rank)
        along = core_route(engine, route._table, route._origins, route._shape, route._sizes)
        return engine.core.lost_tokens(along, engine.stream())

    def rejoin(self, ranks: Iterable[int]) -> None:
        """Lets `ranks` back in. They call it, and so does every rank that is in, between the same two calls.

        It drops failures and routes, and graphs stay valid. A rank that has not come by the deadline is masked.
        """
        self._engine.core.rejoin(self._engine.checked_ranks(ranks), True)

    def memory(self) -> MemoryUse:
        use = self._engine.core.memory()
        return MemoryUse(use.staging, use.pool_mapped, use.pool_cap)

    def close(self) -> None:
        """Waits for the device, and for no peer. Tensors that calls returned stay valid."""
        self._engine.close()

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _shape_of(
        self,
        picks: Tensor,
        experts: int,
        layout: Layout,
        alignment: int,
        max_tokens: int,
        placement: Placement | None,
        sms: int,
    ) -> Shape:
        refuse = self._engine.refuse
        if not isinstance(picks, Tensor):
            refuse(f"passed {kind_of(picks)} for picks; expected a tensor")
        if picks.dim() != 2:
            refuse(f"passed picks of shape {list(picks.shape)}; expected 2 dimensions")
        if picks.dtype not in (torch.int64, torch.int32):
            refuse(f"passed picks of dtype {picks.dtype}; expected torch.int64 or torch.int32")
        if not isinstance(experts, int):
            refuse(f"passed {experts!r} for num_experts; expected an int")
        if layout not in LAYOUTS:
            refuse(f"passed {layout!r} for layout; expected one of {list(LAYOUTS)}")
        if placement is not None and not isinstance(placement, Placement):
            refuse(f"passed {kind_of(placement)} for placement; expected what Group.place returns")
        return Shape(
            self.rank,
            self.ranks,
            experts,
            len(self.local_experts(experts, placement)),
            picks.shape[1],
            picks.dtype.itemsize,
            alignment,
            sms,
            LAYOUTS.index(layout),
            0 if placement is None else placement._number,
            max_tokens,
        )

    def _check_gradients(self, x: Tensor, *, plain: bool) -> None:
        if _needs_gradients(x) and not (plain and x.dtype in _ops.SUMMABLE):
            self._engine.refuse(
                "passed an x that requires gradients, which come back only for bfloat16, float16 or float32 "
                "rows that are neither quantized nor scaled; detach it"
            )

    def _check_route(self, route: Route) -> None:
        if not isinstance(route, Route):
            self._engine.refuse(f"passed {kind_of(route)} for route; expected the `route` of a dispatch's result")
