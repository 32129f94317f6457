"""Routes in the forms that DeepEP's clients read. What few of them read is worked out only when it is read."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ferry import _core, _route


class EPHandle:
    """What `ElasticBuffer.dispatch` learned. It serves any buffer of the same ranks."""

    token_metadata_at_forward = None
    channel_linked_list = None

    def __init__(
        self,
        route: _core.Route,
        host_counts: Sequence[int],
        expert_alignment: int,
        num_sms: int,
        topk_idx: torch.Tensor,
        copy: bool,
        expand: bool,
        nodes: int,
    ) -> None:
        self._route = route
        self._nodes = nodes  # of the logical domain
        self._id_dtype = topk_idx.dtype
        if not copy:
            self.topk_idx = topk_idx
        self.do_expand = expand
        self.num_experts = route.experts
        self.expert_alignment = expert_alignment
        self.num_max_tokens_per_rank = route.max_tokens
        self.num_sms = num_sms
        self._host_counts = host_counts

    @functools.cached_property
    def num_recv_tokens_per_expert_list(self) -> list[int]:
        return [_route.round_up(count, self.expert_alignment) for count in self._host_counts]

    @functools.cached_property
    def recv_src_metadata(self) -> torch.Tensor:
        return self._route.origins

    @property
    def num_recv_tokens(self) -> int:
        """Without a CPU sync, the worst case."""
        return self._route.origins.shape[0]

    @property
    def num_expanded_tokens(self) -> int:
        return self._route.rows

    @functools.cached_property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> torch.Tensor:
        """Across nodes, an entry takes in the ranks that have the same place on each."""
        ends = self._route.table[: self._route.ranks]
        if self._nodes == 1:
            return ends
        counts = ends.diff(prepend=ends.new_zeros(1))
        return counts.view(self._nodes, -1).sum(0).cumsum(0, dtype=torch.int32)

    @functools.cached_property
    def psum_num_recv_tokens_per_expert(self) -> torch.Tensor:
        return _route.expert_ends(self._route.table, self._route.ranks, self._route.local_experts)

    @functools.cached_property
    def num_unaligned_recv_tokens_per_expert(self) -> torch.Tensor:
        return _route.expert_counts(self._route.table, self._route.ranks, self._route.local_experts)

    @functools.cached_property
    def topk_idx(self) -> torch.Tensor:
        """The route has its own record of the ids, so a copy costs nothing until it is read."""
        return self._plan().view(torch.int16)[..., 0].to(self._id_dtype)

    @functools.cached_property
    def dst_buffer_slot_idx(self) -> torch.Tensor:
        """For a token's last pick on each rank, its place among the tokens sent there. Otherwise -1."""
        plan = self._plan()
        return torch.where(plan[..., 0] < 0, plan[..., 3], -1)

    def _plan(self) -> torch.Tensor:
        """The words of each `core::Pick`. The first has the id in its low half, and `last` as its sign."""
        route = self._route
        shape = (route.tokens, route.picks, _route.WORDS_A_PICK)
        return route.table[route.table_words - shape[0] * shape[1] * shape[2] : route.table_words].view(shape)

    def _current_route(self) -> _core.Route:
        """A caller may put other metadata in the handle. A slice from its start stands for all of it."""
        metadata, route = vars(self).get("recv_src_metadata"), self._route
        if metadata is not None and metadata.data_ptr() != route.origins.data_ptr():
            route.origins.narrow(0, 0, len(metadata)).copy_(metadata)
        return route


class LowLatencyHandle(Sequence[Any]):
    """Reads as DeepEP's tuple: each row's source token, each expert's range of rows by source rank, the most
    tokens of a rank, the hidden size, and the experts."""

    def __init__(self, route: _core.Route, hidden: int) -> None:
        self._route, self._hidden = route, hidden

    def __len__(self) -> int:
        return 5

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[i] for i in range(len(self))[index])
        # Not kept: under a graph, the route changes with each replay.
        item = (self._source_tokens, self._ranges, self._route.max_tokens, self._hidden, self._route.experts)[index]
        return item() if callable(item) else item

    def _shape(self) -> tuple[int, int, int]:
        return self._route.local_experts, self._route.slab_rows, self._hidden

    def _picks(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each received pick's row, or one past the last where there is none; and its origin."""
        route = self._route
        origins = route.origins.long()
        received = torch.arange(len(origins), device=origins.device) < route.table[route.ranks - 1]
        rows = origins[:, 2:]
        here = received[:, None] & (rows >= 0)
        return torch.where(here, rows, route.rows).flatten(), torch.where(here, origins[:, :1], 0).flatten()

    def _source_tokens(self) -> torch.Tensor:
        route = self._route
        rows, origins = self._picks()
        tokens = rows.new_full((route.rows + 1,), -1).scatter_(0, rows, origins % route.max_tokens)
        return tokens[:-1].view(route.local_experts, route.slab_rows).int()

    def _ranges(self) -> torch.Tensor:
        route = self._route
        rows, origins = self._picks()
        cells = rows // route.slab_rows * route.ranks + origins // route.max_tokens
        counts = rows.new_zeros(route.local_experts * route.ranks + 1).scatter_add_(0, cells, torch.ones_like(cells))
        counts = counts[:-1].view(route.local_experts, route.ranks)
        return (counts.cumsum(1) - counts) << 32 | counts
