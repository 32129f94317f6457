"""DeepEP's `ElasticBuffer` (2.1) and `EPBuffer` (2.5)."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from deep_ep import _prefaces
from deep_ep._handle import EPHandle
from deep_ep._transport import Transport, rows_of, wait_on_host
from deep_ep.utils.event import EventHandle, EventOverlap
from ferry import _core
from ferry._engine import STREAMING_BYTES, Engine, kind_of
from ferry._route import experts_of, round_up
from ferry._scales import ORDERS

Rows = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Bias = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None
Dispatched = tuple[Rows, torch.Tensor | None, torch.Tensor | None, EPHandle, EventOverlap]
Combined = tuple[torch.Tensor, torch.Tensor | None, EventOverlap]

_COMPACT, _EXPANDED = _core.Layout.compact, _core.Layout.expanded


def _domain_of(engine: Engine) -> tuple[int, int]:
    return max(engine.nodes) + 1, engine.nodes.count(engine.nodes[engine.rank])


def _logical_domain_of(engine: Engine, hybrid: bool) -> tuple[int, int]:
    """Clients take it for a grid, so nodes that are unequal or interleaved read as one."""
    nodes, size = _domain_of(engine)
    is_grid = nodes * size == engine.ranks and all(node == rank // size for rank, node in enumerate(engine.nodes))
    return (nodes, size) if hybrid and is_grid else (1, engine.ranks)


def _probe(group: dist.ProcessGroup) -> contextlib.closing[Engine]:
    return contextlib.closing(Engine(group, "cpu", staging_bytes=0, pool_bytes=0))


def get_physical_domain_size(group: dist.ProcessGroup) -> tuple[int, int]:
    """Collective. The nodes of a group, and the ranks on this one."""
    with _probe(group) as engine:
        return _domain_of(engine)


def get_logical_domain_size(group: dist.ProcessGroup, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    """Collective. The same, or 1 and all ranks if rows go from rank to rank."""
    with _probe(group) as engine:
        return _logical_domain_of(engine, allow_hybrid_mode)


@functools.lru_cache(maxsize=256, typed=True)
def _worst_rows(rank: int, ranks: int, experts: int, max_tokens: int, picks: int, alignment: int) -> int:
    """Of the expanded layout. DeepEP's worst case has no token pick an expert twice."""
    local = len(experts_of(rank, ranks, experts))
    return round_up(ranks * max_tokens * min(picks, local) + (alignment - 1) * local, alignment)


class _Buffer:
    """The two classes differ only in the arguments that they take."""

    def _open(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None,
        shape: tuple[int, int, int, bool],
        modes: tuple[bool, bool, bool, bool],
        num_allocated_qps: int,
        timeouts: tuple[int, int],
        explicitly_destroy: bool,
    ) -> None:
        self.deterministic, self.allow_hybrid_mode, self.allow_multiple_reduction, self.prefer_overlap_with_compute = (
            modes
        )
        self.group = group
        self.explicitly_destroy = explicitly_destroy
        self.num_max_tokens_per_rank = shape[0]
        self.num_allocated_qps = num_allocated_qps or 1
        self.num_bytes = self.get_buffer_size_hint(group, *shape, *modes[1:3]) if num_bytes is None else num_bytes
        # There is one deadline, for host and device. An argument left at DeepEP's default leaves it to ours.
        chosen = [seconds for seconds, default in zip(timeouts, (300, 100), strict=True) if seconds != default]
        self._transport = Transport(
            group,
            lanes=1,
            staging_bytes=min(self.num_bytes, STREAMING_BYTES),
            kept=explicitly_destroy,
            prefaces=_prefaces.ELASTIC,
            timeout=min(chosen, default=None),
            once_a_node=self.allow_hybrid_mode,
        )
        self.rank_idx, self.num_ranks = self._transport.rank, self._transport.ranks
        self.num_scaleout_ranks, self.num_scaleup_ranks = _logical_domain_of(self._transport, self.allow_hybrid_mode)
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(self.rank_idx, self.num_scaleup_ranks)
        self.num_rdma_ranks, self.num_nvlink_ranks = _domain_of(self._transport)

    def destroy(self) -> None:
        self._transport.close()

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """What holds a batch whole. Clients compare these to tell when to build anew, so it grows without bound.

        Any size works, and a buffer takes no more than a batch streams through.
        """
        rows = group.size() * num_max_tokens_per_rank * (1 if allow_multiple_reduction else num_topk or 8)
        return round_up(max(rows, 1) * (2 * hidden + 512) * 17 // 16, 2 << 20)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_comm_stream(self) -> torch.Stream:
        return self._transport.comm_stream

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        """The SMs that fill the link. If nothing is to run beside the calls, at least 64 where the rank has them."""
        transport = self._transport
        sms = transport.default_sms
        if nvlink_gbs > 0:  # an SM sends and receives at once
            sms = max(1, round(2 * nvlink_gbs / (sm_write_gbs or 50)))
        return min(sms if self.prefer_overlap_with_compute else max(sms, 64), transport.max_sms)

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """No call uses a queue pair. This is the least that a client may ask for."""
        return 1

    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        transport = self._transport
        with transport.call((), False) as call:
            transport.core.barrier(call.launch())
        if with_cpu_sync and transport.on_gpu:
            wait_on_host(torch.cuda.current_stream(transport.device).record_event())
            transport.core.check()

    def _dispatch(
        self,
        tokens: tuple[Rows, torch.Tensor | None, torch.Tensor | None, torch.Tensor | None],
        shape: tuple[int | None, int | None, int | None],
        num_sms: int,
        events: tuple[object, ...],
        asynchronous: bool,
        handle: EPHandle | None,
        copy: bool,
        sync: bool | None,
        expand: bool,
        zero_padding: bool,
        column_major: bool,
    ) -> Dispatched:
        transport = self._transport
        x, topk_idx, topk_weights, load = tokens
        sent = _core.Tokens(*transport.split_rows(x), topk_weights)
        if handle is None:
            sync = sync is None or bool(sync)
            routing = self._routing(topk_idx, *shape, sync, bool(expand))
            num_sms = num_sms or self.get_theoretical_num_sms(0, 0)
        else:
            self._check_cached(handle, topk_idx, shape, sync, expand)
            route, expand, num_sms = handle._current_route(), handle.do_expand, num_sms or handle.num_sms
            sync = bool(handle._host_counts)
        outputs = _core.Outputs(
            transport.row_makers[sync],
            False,
            bool(zero_padding),
            ORDERS[bool(column_major)],
            not expand,
            load,
            None,
            True,
        )

        with transport.call((tokens, handle and route), asynchronous, *events) as call:
            launch = call.launch(transport.sms(num_sms))
            if handle is None:
                got = transport.core.dispatch(sent, routing, launch, outputs)
                assert topk_idx is not None
                alignment, nodes = shape[2] or 1, self.num_scaleout_ranks
                handle = EPHandle(got.route, got.host_counts, alignment, num_sms, topk_idx, copy, bool(expand), nodes)
            else:
                got = transport.core.redispatch(sent, route, launch, outputs)
            call.made = (got,)
        return rows_of(got), got.experts, got.weights, handle, call.event

    def _routing(
        self,
        topk_idx: torch.Tensor | None,
        experts: int | None,
        max_tokens: int | None,
        alignment: int | None,
        sync: bool,
        expand: bool,
    ) -> _core.Routing:
        max_tokens = self.num_max_tokens_per_rank if max_tokens is None else max_tokens
        alignment = 1 if alignment is None else alignment
        if not sync and not max_tokens:
            self._transport.refuse("passed do_cpu_sync=False, which needs a num_max_tokens_per_rank above 0")
        rows = 0
        if expand and not sync and topk_idx is not None:
            # The call will refuse whichever is malformed.
            with contextlib.suppress(ArithmeticError, AttributeError, IndexError, TypeError):
                rows = _worst_rows(self.rank_idx, self.num_ranks, experts, max_tokens, topk_idx.shape[1], alignment)
        return _core.Routing(topk_idx, experts, _EXPANDED if expand else _COMPACT, alignment, max_tokens, rows, sync)

    def _check_handle(self, handle: object) -> None:
        if not isinstance(handle, EPHandle):
            self._transport.refuse(f"passed {kind_of(handle)} for handle; expected the EPHandle of a dispatch")
        if "recv_src_metadata" not in vars(handle):
            return
        metadata, whole = handle.recv_src_metadata, handle._route.origins
        if metadata is not whole and not (
            isinstance(metadata, torch.Tensor) and metadata.shape[1:] == whole.shape[1:] and len(metadata) <= len(whole)
        ):
            self._transport.refuse(f"passed a handle whose recv_src_metadata is no tensor of {list(whole.shape)}")

    def _check_cached(
        self,
        handle: EPHandle,
        topk_idx: torch.Tensor | None,
        shape: tuple[int | None, int | None, int | None],
        sync: bool | None,
        expand: bool,
    ) -> None:
        self._check_handle(handle)
        refuse = self._transport.refuse
        if topk_idx is not None or sync:
            refuse(f"passed a handle with {'do_cpu_sync' if sync else 'topk_idx'}; expected one of the two")
        names = ("num_experts", "num_max_tokens_per_rank", "expert_alignment", "do_expand")
        for name, value in zip(names, (*shape, bool(expand) or None), strict=True):
            if value is not None and value != getattr(handle, name):
                refuse(f"passed {value} for {name}; expected the handle's {getattr(handle, name)}")

    def _combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: torch.Tensor | None,
        bias: Bias,
        num_sms: int,
        events: tuple[object, ...],
        asynchronous: bool,
    ) -> Combined:
        transport = self._transport
        self._check_handle(handle)
        total = _core.Sum(None, None, bias, not self.allow_multiple_reduction)
        with transport.call((x, handle._route, topk_weights, bias), asynchronous, *events) as call:
            launch = call.launch(transport.sms(num_sms or handle.num_sms))
            got = transport.core.combine(x, None, topk_weights, handle._current_route(), total, launch)
            call.made = (got,)
        return got.out, got.values, call.event


class ElasticBuffer(_Buffer):
    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        self._open(
            group,
            num_bytes,
            (num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch),
            (deterministic, allow_hybrid_mode, allow_multiple_reduction, prefer_overlap_with_compute),
            num_allocated_qps,
            (num_cpu_timeout_secs, num_gpu_timeout_secs),
            explicitly_destroy,
        )

    def dispatch(
        self,
        x: Rows,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> Dispatched:
        """Returns the rows, their ids and weights, a handle and an event. With a `handle`, only `x` is needed."""
        return self._dispatch(
            (x, topk_idx, topk_weights, cumulative_local_expert_recv_stats),
            (num_experts, num_max_tokens_per_rank, expert_alignment),
            num_sms,
            (previous_event, previous_event_before_epilogue),
            async_with_compute_stream,
            handle,
            do_handle_copy,
            do_cpu_sync,
            do_expand,
            do_zero_padding,
            use_tma_aligned_col_major_sf,
        )

    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: torch.Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Combined:
        """Returns the sums, `topk_weights` as [T, K] and an event. The weights travel back; they scale nothing."""
        events = (previous_event, previous_event_before_epilogue)
        return self._combine(x, handle, topk_weights, bias, num_sms, events, async_with_compute_stream)


def _deferred(results: Callable[[], tuple[Any, ...]]) -> EventOverlap:
    """An event whose wait returns the results, less their own event."""

    def finish() -> tuple[Any, ...]:
        *values, event = results()
        event.current_stream_wait()
        return tuple(values)

    event = EventOverlap(EventHandle())
    event.register_hook_after_wait(finish)
    return event


class EPBuffer(_Buffer):
    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: object = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        self._open(
            group,
            num_bytes,
            (num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch),
            (deterministic, allow_hybrid_mode, allow_multiple_reduction, prefer_overlap_with_compute),
            num_allocated_qps,
            (num_cpu_timeout_secs, num_gpu_timeout_secs),
            explicitly_destroy,
        )

    def dispatch(
        self,
        x: Rows,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Dispatched | EventOverlap:
        """With `defer_epilogue` it returns only an event, whose `current_stream_wait` returns the rest. The
        caller then does not wait for the counts until it waits for that."""
        on_thread = defer_epilogue and handle is None and (do_cpu_sync is None or do_cpu_sync)
        previous = (previous_event or EventHandle()) if on_thread else previous_event

        def dispatch() -> Dispatched:
            return self._dispatch(
                (x, topk_idx, topk_weights, cumulative_local_expert_recv_stats),
                (num_experts, num_max_tokens_per_rank, expert_alignment),
                num_sms,
                (previous,),
                async_with_compute_stream or defer_epilogue,
                handle,
                do_handle_copy,
                do_cpu_sync,
                do_expand,
                do_zero_padding,
                use_tma_aligned_col_major_sf,
            )

        if on_thread:
            return _deferred(self._transport.defer(dispatch))
        results = dispatch()
        return _deferred(lambda: results) if defer_epilogue else results

    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: torch.Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Combined | EventOverlap:
        asynchronous = async_with_compute_stream or defer_epilogue
        results = self._combine(x, handle, topk_weights, bias, num_sms, (previous_event,), asynchronous)
        return _deferred(lambda: results) if defer_epilogue else results
