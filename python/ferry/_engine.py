"""One rank's group as both interfaces use it: the extension's, with its device, stream and pool."""

import atexit
import operator
import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NoReturn, SupportsIndex

import torch
import torch.distributed as dist

from ferry import _core, _log, _settings
from ferry._errors import InvalidArgument
from ferry._members import Replacement, members_of, store_functions
from ferry._pool import Pool

# The rings that a call streams through stay in L2, so more than this only serves split calls.
STREAMING_BYTES = 24 << 20


_open: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def dump(directory: str | os.PathLike[str]) -> list[Path]:
    """Writes the flight recorder of every open group and `deep_ep` buffer in this process, for `ferry explain`.

    It involves no peer and waits for no call, so a signal handler or another thread may call it.
    """
    return [Path(engine.core.dump(os.fspath(directory))) for engine in list(_open)]


@atexit.register
def _deliver() -> None:
    """A call may end before its rows have left the node, and a proxy ends with its process."""
    for engine in list(_open):
        if engine.owner == os.getpid() and any(engine.nodes):
            engine.close()


def kind_of(value: object) -> str:
    """For a message about an argument of the wrong type."""
    return "None" if value is None else f"a {type(value).__name__}"


def checked_timeout(seconds: object) -> float:
    least, most = _settings.LEAST_TIMEOUT, _settings.MOST_TIMEOUT
    if not isinstance(seconds, int | float) or not least <= seconds <= most:
        raise InvalidArgument(f"ferry: timeout is {seconds!r}; expected {least:g} to {most:g} seconds")
    return float(seconds)


class Engine:
    def __init__(
        self,
        group: object,
        device: torch.device | str | int | None = None,
        *,
        lanes: int = 1,
        staging_bytes: int = STREAMING_BYTES,
        pool_bytes: int | None = None,
        sms: int = 0,
        timeout: float | None = None,
        allow_slower_link: bool = True,
        once_a_node: bool = True,
        on_loss: str = "fail",
        store: dist.Store | None = None,
        names: Mapping[str, str] | None = None,
        prefaces: Mapping[str, str] | None = None,
        may_end_process: bool = False,
    ) -> None:
        if isinstance(group, Replacement):
            on_loss, store = "mask", group.store
        patience, objection = _settings.DEFAULT_TIMEOUT, ""
        try:
            patience = checked_timeout(_settings.timeout() if timeout is None else timeout)
            on_timeout = _core.OnTimeout(
                prefaces or {}, may_end_process and _settings.exit_on_failure(), _settings.dump_directory()
            )
            pool_bytes = _settings.pool_bytes() if pool_bytes is None else pool_bytes
            for name, value, bits in (
                ("staging_bytes", staging_bytes, 63),
                ("pool_bytes", pool_bytes, 63),
                ("sms", sms, 31),
            ):
                if not isinstance(value, int) or not 0 <= value < 1 << bits:
                    raise InvalidArgument(f"{name} is {value!r}; expected an int from 0 to 2**{bits}")
            if on_loss not in ("fail", "mask"):
                raise InvalidArgument(f"on_loss is {on_loss!r}; expected 'fail' or 'mask'")
            if store is not None and (on_loss != "mask" or not isinstance(store, dist.Store)):
                raise InvalidArgument(f"store is {kind_of(store)}; expected a torch Store, and on_loss='mask'")
            self.device = _settings.device(device)
        except (RuntimeError, TypeError) as error:
            objection = str(error).removeprefix("ferry: ")
        members = members_of(group, patience)
        members.agree(objection)
        assert pool_bytes is not None
        self.rank, self.ranks, all_gather = members
        self._index: int | None = self.device.index
        _log.route()
        self.core = _core.Group(
            self.rank,
            self.ranks,
            all_gather,
            self.device,
            self.stream(),
            lanes=lanes,
            staging_bytes=staging_bytes,
            pool_bytes=pool_bytes,
            sms=sms,
            timeout=patience,
            allow_slower_link=bool(allow_slower_link),
            once_a_node=bool(once_a_node),
            names=names or {},
            on_timeout=on_timeout,
            masks=on_loss == "mask",
            store=None if store is None else store_functions(store, self.ranks),
        )
        self.nodes, self.owner = self.core.nodes(), os.getpid()
        self._use(Pool.open(self.core, self.device))
        _open.add(self)

    def stream(self) -> int:
        """torch's current stream, without the microseconds that a `Stream` object takes."""
        return 0 if self._index is None else torch._C._cuda_getCurrentRawStream(self._index)

    def refuse(self, reason: str) -> NoReturn:
        """Takes a call's turn to tell the peers why this rank cannot make it. `reason` follows "rank N"."""
        self.core.refuse(reason, _core.Launch(self.stream()))
        raise AssertionError("only the refusal of a split call returns")

    def checked_ranks(self, ranks: Iterable[SupportsIndex]) -> list[int]:
        try:
            numbers = [operator.index(rank) for rank in ranks]
            if all(0 <= rank < self.ranks for rank in numbers):
                return numbers
        except TypeError:
            pass
        raise InvalidArgument(
            f"ferry: rank {self.rank}: got ranks {ranks!r}; expected 0 to {self.ranks - 1}", self.rank
        )

    def close(self) -> None:
        _open.discard(self)
        self.core.close()
        self._use(None)

    def _use(self, pool: Pool | None) -> None:
        self.pool = pool
        # What makes a dispatch's rows, by whether their number depends on the routing.
        self.row_makers = (None, None) if pool is None else (pool.empty, pool.empty_with_slack)
