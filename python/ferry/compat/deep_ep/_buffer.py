"""DeepEP's `Buffer` and `Config`."""

import dataclasses
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from deep_ep import _prefaces
from deep_ep._elastic import Bias, Combined, Rows
from deep_ep._low_latency import LANES, LowLatency
from deep_ep._transport import Transport, rows_of
from deep_ep.utils.event import EventHandle, EventOverlap
from ferry import InvalidArgument, _core
from ferry._engine import STREAMING_BYTES, kind_of
from ferry._route import experts_of, round_up

# The engine's limit on ranks x tokens x picks.
_MAX_GROUP_PICKS = 1 << 30


@dataclasses.dataclass
class Config:
    """Only `num_sms` acts. Ferry sizes its chunks by itself."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Any size works. This one holds 256 rows from each rank, as far as they stay in the cache."""
        return min(round_up(256 * num_ranks * (hidden_bytes + 512), 2 << 20), STREAMING_BYTES)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0


class Handle(NamedTuple):
    rank_prefix_matrix: torch.Tensor
    """[R, R] int32. Column r is the inclusive sum of the tokens that rank r received from each rank."""
    route: _core.Route


class Buffer(LowLatency):
    num_sms: int = 20

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        use_fabric: bool = False,
    ) -> None:
        if group is None and comm is None:
            raise InvalidArgument("ferry: a Buffer needs a group or a comm")
        self.group = comm if group is None else group
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.explicitly_destroy = low_latency_mode, explicitly_destroy
        self.enable_shrink = enable_shrink

        lanes = LANES if low_latency_mode else 1
        staging = max(min(num_nvl_bytes + num_rdma_bytes, lanes * STREAMING_BYTES), num_rdma_bytes * low_latency_mode)
        self._transport = Transport(
            self.group,
            lanes=lanes,
            staging_bytes=staging,
            kept=explicitly_destroy,
            prefaces=_prefaces.BUFFER,
            masks=bool(enable_shrink),
        )
        self.rank, self.group_size = self._transport.rank, self._transport.ranks
        self._zero_copy_rows = {}
        self._scratch: dict[bool, torch.Tensor] = {}

    def destroy(self) -> None:
        self._transport.close()
        self._zero_copy_rows, self._scratch = {}, {}

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Clients ask in order to learn whether FP8 works. It does on every device."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    def get_comm_stream(self) -> torch.Stream:
        return self._transport.comm_stream

    def get_local_buffer_tensor(
        self, dtype: torch.dtype, size: torch.Size | None = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> torch.Tensor:
        """Scratch of the size that the caller gave, made on first use. No call reads or writes it."""
        total = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
        if use_rdma_buffer not in self._scratch:
            self._scratch[use_rdma_buffer] = torch.zeros(total, dtype=torch.uint8, device=self._transport.device)
        room = (total - offset) // dtype.itemsize
        elements = room if size is None else torch.Size(size).numel()
        if offset < 0 or offset % dtype.itemsize != 0 or not 0 <= elements <= room:
            raise InvalidArgument(f"ferry: {elements} of {dtype} at byte {offset} do not fit a buffer of {total} bytes")
        flat = self._scratch[use_rdma_buffer][offset : offset + elements * dtype.itemsize].view(dtype)
        return flat if size is None else flat.view(size)

    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, None, torch.Tensor, torch.Tensor, EventOverlap]:
        """Returns the tokens of each rank, None, the picks of each expert, a [T, R] mask and an event."""
        transport = self._transport
        with transport.call((topk_idx,), async_finish, previous_event) as call:
            try:
                of_ranks, of_experts, mask = call.made = transport.core.count(topk_idx, num_experts, transport.stream())
            except InvalidArgument as error:  # the peers go on to their dispatch
                transport.refuse(f"could not lay out its dispatch ({error})")
            if call.after is not None:  # it ran in the current stream, and its event is the other's
                transport.comm_stream.wait_stream(torch.cuda.current_stream())
        return of_ranks, None, of_experts, mask, call.event

    def dispatch(
        self,
        x: Rows,
        handle: Handle | None = None,
        num_tokens_per_rank: torch.Tensor | None = None,
        num_tokens_per_rdma_rank: torch.Tensor | None = None,
        is_token_in_rank: torch.Tensor | None = None,
        num_tokens_per_expert: torch.Tensor | None = None,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, torch.Tensor | None, torch.Tensor | None, list[int] | None, Handle | None, EventOverlap]:
        """Returns the rows, their ids and weights, each local expert's aligned count, a handle and an event.

        It goes by `handle` if there is one, or else by `topk_idx`, or else by `is_token_in_rank`.
        """
        transport = self._transport
        sent = _core.Tokens(*transport.split_rows(x), topk_weights)
        sms = self._sms_of(config)
        inputs = (x, handle, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights)
        if handle is not None:
            route = self._route_of(handle)
            if topk_idx is not None:
                transport.refuse("passed a handle with topk_idx; expected one of the two")
            outputs = _core.Outputs(transport.row_makers[True], experts=False)
            with transport.call(inputs, async_finish, previous_event) as call:
                got = transport.core.redispatch(sent, route, call.launch(sms), outputs)
                call.made = (got,)
            return rows_of(got), None, got.weights, None, None, call.event

        routing = self._routing(topk_idx, is_token_in_rank, num_tokens_per_expert, expert_alignment, num_worst_tokens)
        with transport.call(inputs, async_finish, previous_event) as call:
            matrix = torch.empty((self.group_size, self.group_size), dtype=torch.int32, device=transport.device)
            maker = transport.row_makers[not num_worst_tokens]
            outputs = _core.Outputs(maker, experts=topk_idx is not None, all_rank_ends=matrix, joined_route=True)
            got = transport.core.dispatch(sent, routing, call.launch(sms), outputs)
            call.made = (got, matrix)
            counts = got.host_counts
            if topk_idx is None and not num_worst_tokens:
                assert num_tokens_per_expert is not None
                counts = self._add_over_ranks(num_tokens_per_expert)
        counts = [round_up(count, expert_alignment) for count in counts]
        return rows_of(got), got.experts, got.weights, counts, Handle(matrix, got.route), call.event

    def combine(
        self,
        x: torch.Tensor,
        handle: Handle,
        topk_weights: torch.Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Combined:
        """Returns the sums, `topk_weights` summed over the ranks, and an event. The weights scale nothing."""
        transport = self._transport
        route, sms = self._route_of(handle), self._sms_of(config)
        total = _core.Sum(None, None, bias, False, True)
        with transport.call((x, route, topk_weights, bias), async_finish, previous_event) as call:
            got = transport.core.combine(x, None, topk_weights, route, total, call.launch(sms))
            call.made = (got,)
        return got.out, got.values, call.event

    def _sms_of(self, config: Config | None) -> object:
        if config is not None and not isinstance(config, Config):
            self._transport.refuse(f"passed {kind_of(config)} for config; expected a Config")
        return self._transport.sms(Buffer.num_sms if config is None else config.num_sms)

    def _route_of(self, handle: object) -> _core.Route:
        # By position, since a framework may have rebuilt the tuple.
        route = handle[-1] if isinstance(handle, tuple | list) and handle else None
        if not isinstance(route, _core.Route):
            self._transport.refuse(f"passed {kind_of(handle)} for handle; expected that of a Buffer.dispatch")
        return route

    def _routing(
        self, topk_idx: torch.Tensor | None, mask: torch.Tensor | None, of_experts: object, alignment: int, worst: int
    ) -> _core.Routing:
        refuse = self._transport.refuse
        if not isinstance(of_experts, torch.Tensor) or of_experts.dim() != 1:
            refuse("passed a num_tokens_per_expert that is no tensor of [num_experts]; see get_dispatch_layout")
        if topk_idx is None and not (isinstance(mask, torch.Tensor) and mask.dtype == torch.bool):
            refuse("passed no handle, no topk_idx and no bool tensor for is_token_in_rank; expected one of them")
        picks = mask if topk_idx is None else topk_idx
        # The caller bounds the rows that it receives, and not the tokens that a rank sends.
        columns = picks.shape[-1] if isinstance(picks, torch.Tensor) and picks.dim() == 2 else 1
        max_tokens = _MAX_GROUP_PICKS // self.group_size // max(columns, 1) if worst else 0
        experts = 0 if topk_idx is None else len(of_experts)
        return _core.Routing(picks, experts, _core.Layout.compact, alignment, max_tokens, worst)

    def _add_over_ranks(self, of_experts: torch.Tensor) -> list[int]:
        """A mask tells the engine of no expert, so the counts take a dispatch of their own, to every rank."""
        transport = self._transport
        everywhere = torch.ones((1, self.group_size), dtype=torch.bool, device=transport.device)
        got = transport.core.dispatch(
            _core.Tokens(of_experts.contiguous()[None]),
            _core.Routing(everywhere, 0),
            _core.Launch(transport.stream(), None, 1),
            _core.Outputs(experts=False),
        )
        mine = experts_of(self.rank, self.group_size, len(of_experts))
        counts: list[int] = got.rows[:, mine.start : mine.stop].sum(0).tolist()
        return counts
