"""The extension. include/ferry documents what the arguments mean.

Those of type `object` are checked during the call's turn, so that peers hear of any that is wrong.
"""

import enum
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

VERSION: str
SEGMENT_FUNCTIONS: tuple[int, int]

def cuda_devices() -> int: ...
def network_cards() -> list[tuple[str, str, str, bool]]:
    """The provider, interface and PCI address of each, and whether it reaches a GPU's memory."""

def set_log_pipe(descriptor: int, /) -> None: ...
def table_words(ranks: int, experts: int, local_experts: int) -> int:
    """The size of the table of a route with no picks."""

class Layout(enum.Enum):
    compact = 0
    expanded = 1
    slabs = 2

class Quantizer(enum.Enum):
    none = 0
    fp8 = 1
    fp8_power_of_two = 2
    fp8_ue8m0 = 3
    nvfp4 = 4

class ScaleOrder(enum.Enum):
    row_major = 0
    column_major = 1
    tiled = 2

class Link(enum.Enum):
    shared_memory = 0
    gpu_peer = 1
    pinned_host = 2

class Placement: ...

class OnTimeout:
    def __init__(self, prefaces: Mapping[str, str], end_process: bool, dump_directory: str, /) -> None: ...

class Launch:
    def __init__(
        self, stream: int, after: int | None = None, sms: object = 0, split: bool = False, waits: object = None
    ) -> None: ...

class Tokens:
    def __init__(
        self,
        x: object,
        scales: object = None,
        weights: object = None,
        quantizer: Quantizer = ...,
        scale_group: object = 0,
        global_scale: object = None,
    ) -> None: ...

class Routing:
    def __init__(
        self,
        picks: object,
        experts: object,
        layout: Layout = ...,
        alignment: object = 1,
        max_tokens: object = 0,
        max_rows: object = 0,
        sync: bool = False,
        placement: Placement | None = None,
    ) -> None: ...

class Outputs:
    def __init__(
        self,
        make_rows: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] | None = None,
        zeroed: bool = False,
        zero_padding: bool = False,
        scale_order: ScaleOrder = ...,
        experts: bool = True,
        expert_load: object = None,
        all_rank_ends: object = None,
        joined_route: bool = False,
    ) -> None: ...

class Sum:
    def __init__(
        self,
        out: object = None,
        weights: object = None,
        biases: object = None,
        round_once: bool = False,
        add_values: bool = False,
    ) -> None: ...

class Route:
    table: Tensor
    """While `own_origins` is None, the origins follow in the same tensor. Reading `origins` parts them."""
    origins: Tensor
    own_origins: Tensor | None
    table_words: int
    ranks: int
    experts: int
    local_experts: int
    picks: int
    tokens: int
    max_tokens: int
    rows: int
    slab_rows: int
    def __init__(
        self,
        table: Tensor,
        origins: Tensor,
        shape: Sequence[int],  # rank, ranks, experts, local experts, picks, bytes of an id, alignment, SMs
        sizes: Sequence[int],  # tokens, max_tokens, rows, slab_rows
        layout: Layout,
        placement: Placement | None,
    ) -> None: ...

class Hook:
    def receive(self, stream: int, /) -> None: ...

class Dispatched:
    """A refused send leaves all but the hook None. A redispatch leaves `route` and `host_counts` so."""

    rows: Tensor
    scales: Tensor | None
    experts: Tensor | None
    weights: Tensor | None
    route: Route
    host_counts: list[int]
    hook: Hook | None

class Combined:
    out: Tensor
    values: Tensor | None
    hook: Hook | None

class MemoryUse:
    staging: int
    pool_mapped: int
    pool_cap: int

class Member:
    masked: bool
    sequence: int
    rejoining: bool

class Traffic:
    sent: int
    pulled: int

class Group:
    def __init__(
        self,
        rank: int,
        ranks: int,
        all_gather: Callable[[bytes], bytes] | None,  # None: it is a replacement
        device: torch.device,
        stream: int,
        lanes: int,
        staging_bytes: int,
        pool_bytes: int,
        sms: int,
        timeout: float,
        allow_slower_link: bool,
        once_a_node: bool,
        names: Mapping[str, str],
        on_timeout: OnTimeout,
        masks: bool,
        store: tuple[Callable[[str, bytes], None], Callable[[str], bytes | None]] | None,
    ) -> None: ...
    def dispatch(self, tokens: Tokens, routing: Routing, launch: Launch, outputs: Outputs, /) -> Dispatched: ...
    def redispatch(self, tokens: Tokens, route: Route, launch: Launch, outputs: Outputs, /) -> Dispatched: ...
    def combine(
        self, rows: object, weights: object, values: object, route: Route, sum: Sum, launch: Launch
    ) -> Combined: ...
    def count(self, picks: object, experts: object, stream: int) -> tuple[Tensor, Tensor, Tensor]: ...
    def refuse(self, reason: str, launch: Launch, /) -> Hook:
        """Raises, unless the launch is split: then the hook does."""
    def barrier(self, launch: Launch, /) -> None: ...
    def members(self) -> list[Member]: ...
    def mask(self, rank: int, stream: int, /) -> None: ...
    def list_masked(self, flags: object, stream: int, /) -> None: ...
    def lost_tokens(self, route: Route, stream: int, /) -> Tensor: ...
    def rejoin(self, ranks: Sequence[int], wait: bool, /) -> None: ...
    def close(self) -> None: ...
    def check(self) -> None: ...
    def reset(self) -> None: ...
    def dump(self, directory: str, /) -> str: ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def traffic(self) -> list[Traffic]: ...
    def memory(self) -> MemoryUse: ...
    def nodes(self) -> list[int]: ...
    def link(self) -> Link: ...
    def default_sms(self) -> int: ...
    def max_sms(self) -> int: ...
    def place(self, owners: Sequence[int], /) -> Placement: ...
    def allocate_on_host(self, size: int, /) -> Tensor: ...
    def lend_segments(self) -> int:
        """Has `SEGMENT_FUNCTIONS` take this thread's next segments from this pool, and returns its room."""

class Groups:
    def __init__(self, bounds: object, ends: bool, alignment: object, used: object, /) -> None: ...

class Permuter:
    def __init__(self, device: torch.device, names: Mapping[str, str], /) -> None: ...
    def scatter(
        self,
        x: object,
        scales: object,
        picks: object,
        first_expert: object,
        groups: Groups,
        out: object,
        out_scales: object,
        places: object,
        labels: object,
        ends: object,
        stream: int,
        /,
    ) -> None: ...
    def gather(
        self,
        rows: object,
        places: object,
        weights: object,
        out: object,
        picks: object,
        addends: object,
        factor: float,
        stream: int,
        /,
    ) -> None: ...
    def to_slabs(
        self,
        x: object,
        scales: object,
        groups: Groups,
        slab_rows: int,
        out: object,
        out_scales: object,
        counts: object,
        stream: int,
        /,
    ) -> None: ...
    def from_slabs(
        self, rows: object, groups: Groups, slab_rows: int, out: object, weights: object, stream: int, /
    ) -> None: ...
    def label(self, groups: Groups, labels: object, stream: int, /) -> None: ...
    def check(self) -> None: ...
