"""What Ferry raises."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class MissingRank:
    """It has yet to raise `counter` from `seen` to `expected`. A `victim` is itself held up by another rank."""

    rank: int
    counter: str
    expected: int
    seen: int
    activity: str
    liveness: Literal["alive", "stopped", "dead", "unknown", "unreachable"]
    victim: bool
    node: str = ""
    """Its name, if the group has several."""


@dataclasses.dataclass(frozen=True)
class TimeoutRecord:
    """What `rank` knew when it gave up. Times are in seconds, and the culprit comes first in `missing`."""

    rank: int
    operation: str
    sequence: int
    lane: int
    phase: str
    file: str
    line: int
    waited: float
    limit: float
    missing: tuple[MissingRank, ...]


class Error(RuntimeError):
    """`culprit` is the rank at fault, if one is."""

    def __init__(self, message: str, culprit: int | None = None) -> None:
        super().__init__(message)
        self.culprit = culprit


class InvalidArgument(Error):
    """This rank's arguments are wrong. Its peers refuse the same call, and the group goes on working."""


class Refused(Error):
    """The ranks compared their calls and all turned this one down. The group goes on working."""


class Timeout(Error):
    """A rank missed a deadline, or died. Every later call raises this again until `Group.reset`.

    In a group that masks, only the lost rank itself raises it, until `Group.rejoin`.
    """

    record: TimeoutRecord | None = None
    """None if it was building or resetting a group that timed out."""


class SystemFailure(Error):
    """The operating system or the GPU driver could not do what was asked."""
