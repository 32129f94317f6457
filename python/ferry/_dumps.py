"""Reads dumps of the flight recorder, as far as each is whole. docs/troubleshooting.md has the format."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

VERSION = 1
_BETWEEN = re.compile(r"[\s:,]*")


@dataclasses.dataclass
class Call:
    lane: int
    sequence: int
    operation: str
    tokens: int
    start_ns: int
    waited_ns: int
    headed_ns: int
    end_ns: int
    era: int = 0

    @property
    def transfer_ns(self) -> int | None:
        """From the last header to the end."""
        return self.end_ns - self.headed_ns if 0 < self.headed_ns <= self.end_ns else None


@dataclasses.dataclass
class Missing:
    rank: int
    liveness: str
    victim: bool
    activity: str
    node: str = ""


@dataclasses.dataclass
class Failure:
    message: str
    operation: str
    sequence: int
    phase: str
    missing: list[Missing]
    masked: bool = False


@dataclasses.dataclass
class Dump:
    group: str
    rank: int
    ranks: int
    failure: Failure | None
    waited_ns: list[int]
    expert_picks: list[int]
    calls: list[Call]
    whole: bool


def _members(text: str) -> tuple[dict[str, Any], bool]:
    """Those of a JSON object up to where it breaks off, and whether it does not."""
    members: dict[str, Any] = {}
    decoder, place = json.JSONDecoder(), text.find("{") + 1

    def take() -> Any:
        nonlocal place
        skipped = _BETWEEN.match(text, place)
        value, place = decoder.raw_decode(text, skipped.end() if skipped else place)
        return value

    while True:
        try:
            key, value = take(), take()
        except json.JSONDecodeError:
            return members, text[place:].strip() == "}"
        if place < len(text):  # a number that ends the text may have lost digits
            members[str(key)] = value


def _build(kind: Any, fields: dict[str, Any]) -> Any:
    """A later release may add fields."""
    values = {field.name: fields.get(field.name, field.default) for field in dataclasses.fields(kind)}
    if absent := [name for name, value in values.items() if value is dataclasses.MISSING]:
        raise KeyError(absent[0])
    for field in dataclasses.fields(kind):
        if isinstance(field.type, type) and field.type in (int, str) and not isinstance(values[field.name], field.type):
            raise TypeError(field.name)
    return kind(**values)


def read(path: Path) -> Dump:
    """Raises `ValueError` with what is wrong, or `OSError`."""
    members, whole = _members(path.read_text(encoding="utf-8-sig", errors="replace"))
    if members.get("format") != "ferry flight recorder":
        raise ValueError("it is no dump of Ferry's, or is cut short at its start")
    if members.get("version", VERSION) != VERSION:
        raise ValueError(f"it has version {members['version']}, and this Ferry reads {VERSION}")
    try:
        if failure := members.get("failure"):
            failure = _build(Failure, failure | {"missing": [_build(Missing, rank) for rank in failure["missing"]]})
            if not failure.missing:
                raise LookupError("missing")
        lists = {name: [int(count) for count in members.get(name, [])] for name in ("waited_ns", "expert_picks")}
        calls = [_build(Call, call) for call in members.get("calls", [])]
        dump: Dump = _build(Dump, members | lists | {"failure": failure or None, "calls": calls, "whole": whole})
    except (AttributeError, LookupError, OverflowError, TypeError) as error:
        raise ValueError(f"it is damaged, or is cut short at its start ({error!r})") from error
    if not 0 <= dump.rank < dump.ranks <= 1 << 16 or len(dump.waited_ns) not in (0, dump.ranks):
        raise ValueError("it is damaged: its ranks do not add up")
    return dump
