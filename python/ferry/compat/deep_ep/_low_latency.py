"""The low-latency calls of DeepEP's `Buffer`: the slab layout, and split calls for the receive hooks."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from deep_ep._handle import LowLatencyHandle
from deep_ep._transport import Transport, rows_of
from deep_ep.utils.event import EventOverlap
from ferry import InvalidArgument, _core, _route
from ferry._engine import kind_of

Hook = Callable[[], None]

LANES = 3
_QUANTIZER, _SLABS = _core.Quantizer, _core.Layout.slabs
_BY_COLUMN = _core.ScaleOrder.column_major

# What forks of DeepEP take in order to combine while a GEMM is still writing the rows.
_OVERLAP_OPTIONS = frozenset(
    (
        "overlap",
        "packed_recv_count",
        "comp_signal",
        "block_m",
        "threshold",
        "num_sms",
        "src_signals",
        "src_signal_expect_value",
    )
)


def _hook_of(pending: _core.Hook | None, stream: int) -> Hook | None:
    return None if pending is None else functools.partial(pending.receive, stream)


def _as_nvfp4(got: _core.Dispatched) -> tuple[torch.Tensor, torch.Tensor]:
    """As FlashInfer's masked GEMM takes them: [R * T, H / 2, L] and [32, 4, R * T / 128, 4, H / 64, L]."""
    assert got.scales is not None
    scales = got.scales[..., None].view(torch.float8_e4m3fn)
    return got.rows.permute(1, 2, 0), scales.permute(3, 4, 1, 5, 2, 0)


class LowLatency:
    enable_shrink: bool
    _transport: Transport
    # Two of each shape, kept for good since a graph may use them.
    _zero_copy_rows: dict[tuple[int, int, int], list[torch.Tensor | None]]

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """Any size works. In this one, calls of up to 8 picks a token can leave their receive to a hook."""
        # Every rank may send all the BF16 rows of a batch to one, in every lane at once. A row travels in
        # pieces of at most 16 KiB, each in a slot of whole lines, with 16 bytes of flags for 256.
        rows = 8 * num_max_dispatch_tokens_per_rank
        pieces = -(-2 * hidden // (16 << 10))
        slot = max(_route.round_up(-(-2 * hidden // pieces), 128), 256)
        return LANES * num_ranks * _route.round_up(rows * pieces * slot, 256) * 17 // 16

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """No call leaves anything that another would trip over, so this only raises what has failed.

        With `enable_shrink` it is a barrier, in which a lost rank is masked as in any call.
        """
        transport = self._transport
        if not self.enable_shrink:
            return transport.core.check()
        with transport.call((), False) as call:
            return transport.core.barrier(call.launch())

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masking takes effect in the current stream. To unmask a rank, every live rank makes this call."""
        transport = self._shrinking()
        ranks = transport.checked_ranks([rank_to_mask])
        if mask:
            transport.core.mask(ranks[0], transport.stream())
        else:
            transport.core.rejoin(ranks, False)

    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        """Sets [R] int32 `mask_status` to 1 for each masked rank, in the current stream."""
        transport = self._shrinking()
        transport.core.list_masked(mask_status, transport.stream())

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmasks all ranks, and brings those that make this call back into step. It waits for no peer."""
        transport = self._shrinking()
        transport.core.rejoin(list(range(transport.ranks)), False)

    def low_latency_dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        dispatch_wait_recv_cost_stats: torch.Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: torch.Tensor | None = None,
    ) -> tuple[Any, Any, Any, EventOverlap, Hook | None]:
        """Returns [L, R * T, H] rows (with their scales, if quantized), [L] counts, a handle, an event and a hook.

        `use_nvfp4` wins over `use_fp8`, and takes the first element of `x_global_scale`.
        """
        transport = self._transport
        tokens, load, waits = (
            num_max_dispatch_tokens_per_rank,
            cumulative_local_expert_recv_stats,
            dispatch_wait_recv_cost_stats,
        )
        quantizer, order, global_scale = _QUANTIZER.none, _BY_COLUMN, None
        if use_nvfp4:
            quantizer, order, global_scale = _QUANTIZER.nvfp4, _core.ScaleOrder.tiled, x_global_scale
            if isinstance(global_scale, torch.Tensor):
                global_scale = global_scale.as_strided((min(global_scale.numel(), 1),), (1,))
        elif use_fp8:
            quantizer = (
                _QUANTIZER.fp8_ue8m0 if use_ue8m0 else _QUANTIZER.fp8_power_of_two if round_scale else _QUANTIZER.fp8
            )
        if not tokens:
            tokens = -1  # refused by name; to the engine, 0 would mean no bound
        split = bool(return_recv_hook)
        sent = _core.Tokens(x, None, None, quantizer, 0, global_scale)
        routing = _core.Routing(topk_idx, num_experts, _SLABS, 1, tokens)
        outputs = _core.Outputs(
            None if split else transport.row_makers[False], False, False, order, False, load, None, True
        )

        with transport.call((x, topk_idx, load, waits, global_scale), async_finish and not split) as call:
            got = transport.core.dispatch(sent, routing, call.launch(self._sms(split), split, waits), outputs)
            call.made = (got,)
        hook = _hook_of(got.hook, call.stream)
        route: _core.Route | None = got.route
        if route is None:  # refused, which the hook raises
            return None, None, None, call.event, hook
        counts = _route.expert_counts(route.table, route.ranks, route.local_experts)
        return (
            _as_nvfp4(got) if use_nvfp4 else rows_of(got),
            counts,
            LowLatencyHandle(route, x.shape[1]),
            call.event,
            hook,
        )

    def low_latency_combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: torch.Tensor | None = None,
        combine_wait_recv_cost_stats: torch.Tensor | None = None,
        **fork_options: object,
    ) -> tuple[Any, EventOverlap, Hook | None]:
        """Returns the weighted sums, an event and a hook. Rows travel as they are, even with `use_logfmt`."""
        transport = self._transport
        known = isinstance(handle, LowLatencyHandle)
        split, waits = bool(return_recv_hook), combine_wait_recv_cost_stats
        pair = self._zero_copy_pair(handle) if zero_copy and known else None
        rows = x if pair is None else pair[0]

        with transport.call((rows, known and handle._route, topk_weights, waits), async_finish and not split) as call:
            launch = call.launch(self._sms(split), split, waits)
            pending: _core.Hook | None
            if objection := self._objection(handle, topk_idx, topk_weights, pair, fork_options):
                sums, pending = None, transport.core.refuse(objection, launch)
            else:
                got = transport.core.combine(rows, None, None, handle._route, _core.Sum(out, topk_weights), launch)
                call.made = (got,)
                sums, pending = got.out, got.hook
        if pair is not None:  # the caller may fill the next while this call still reads
            pair.reverse()
        return sums, call.event, _hook_of(pending, call.stream)

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> torch.Tensor:
        """The BF16 rows that the next combine with `zero_copy` reads in place of its `x`."""
        if not isinstance(handle, LowLatencyHandle):
            raise InvalidArgument(f"ferry: handle is {kind_of(handle)}; expected that of a low_latency_dispatch")
        pair = self._zero_copy_pair(handle)
        rows = pair[0]
        if rows is None:
            rows = pair[0] = torch.empty(handle._shape(), dtype=torch.bfloat16, device=self._transport.device)
        return rows

    def _shrinking(self) -> Transport:
        if not self.enable_shrink:
            raise InvalidArgument("ferry: the mask calls need a Buffer that was built with enable_shrink=True")
        return self._transport

    def _zero_copy_pair(self, handle: LowLatencyHandle) -> list[torch.Tensor | None]:
        return self._zero_copy_rows.setdefault(handle._shape(), [None, None])

    @staticmethod
    def _objection(
        handle: object,
        topk_idx: object,
        topk_weights: object,
        pair: list[torch.Tensor | None] | None,
        options: dict[str, object],
    ) -> str | None:
        if unknown := options.keys() - _OVERLAP_OPTIONS:
            return f"passed {', '.join(sorted(unknown))} to low_latency_combine, which has no such argument"
        if options.get("overlap"):
            return (
                "passed overlap=True to low_latency_combine, which would read rows that the GEMM has not finished; "
                "in SGLang, drop --enable-single-batch-overlap"
            )
        if not isinstance(handle, LowLatencyHandle):
            return f"passed {kind_of(handle)} for handle; expected that of a low_latency_dispatch"
        shape = (handle._route.tokens, handle._route.picks)
        if not isinstance(topk_idx, torch.Tensor) or topk_idx.shape != shape:
            return f"passed a topk_idx that is no tensor of shape {list(shape)}; expected that of the dispatch"
        if topk_weights is None:
            return "passed None for topk_weights; expected a tensor"
        if pair is not None and pair[0] is None:
            return "passed zero_copy=True without filling get_next_low_latency_combine_buffer(handle) first"
        return None

    def _sms(self, split: bool) -> int:
        return 0 if split else self._transport.latency_sms
