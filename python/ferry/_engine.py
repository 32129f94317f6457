"""One rank's group as both interfaces use it: the extension's, with its device, stream and pool."""

from collections.abc import Callable, Mapping
from typing import NoReturn

import torch

from ferry import _core, _settings
from ferry._members import members_of
from ferry._pool import Pool

# The rings that a call streams through stay in L2, so more than this only serves split calls.
STREAMING_BYTES = 24 << 20


def kind_of(value: object) -> str:
    """For a message about an argument of the wrong type."""
    return "None" if value is None else f"a {type(value).__name__}"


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
        names: Mapping[str, str] | None = None,
    ) -> None:
        timeout = float(_settings.timeout() if timeout is None else timeout)
        self.device = _settings.device(device)
        self._index: int | None = self.device.index
        self.rank, self.ranks, all_gather = members_of(group, timeout)
        self.core = _core.Group(
            self.rank,
            self.ranks,
            all_gather,
            self.device,
            self.stream(),
            lanes=lanes,
            staging_bytes=staging_bytes,
            pool_bytes=_settings.pool_bytes() if pool_bytes is None else pool_bytes,
            sms=sms,
            timeout=timeout,
            allow_slower_link=allow_slower_link,
            names=names or {},
        )
        self.pool = Pool.open(self.core, self.device)

    def stream(self) -> int:
        """torch's current stream, without the microseconds that a `Stream` object takes."""
        return 0 if self._index is None else torch._C._cuda_getCurrentRawStream(self._index)

    def row_maker(self, *, exact: bool) -> Callable[[tuple[int, ...], torch.dtype], torch.Tensor] | None:
        """What makes a dispatch's rows. `exact`: their number depends on the routing."""
        if self.pool is None:
            return None
        return self.pool.empty_with_slack if exact else self.pool.empty

    def refuse(self, reason: str) -> NoReturn:
        """Takes a call's turn to tell the peers why this rank cannot make it. `reason` follows "rank N"."""
        self.core.refuse(reason, _core.Launch(self.stream()))
        raise AssertionError("only the refusal of a split call returns")

    def close(self) -> None:
        self.core.close()
        self.pool = None
