"""A group's dumps as a Perfetto trace, and as a picture of who waited for whom."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from ferry._dumps import Dump


def _events(dump: Dump, origin: int) -> Iterator[dict[str, object]]:
    yield {"ph": "M", "name": "process_name", "pid": dump.rank, "args": {"name": f"rank {dump.rank}"}}
    for call in dump.calls:
        name = f"{call.operation} {call.sequence}" + ("" if call.end_ns else ", unfinished")
        spans = [(name, call.start_ns, max(call.start_ns + call.waited_ns, call.headed_ns, call.end_ns))]
        if call.transfer_ns is not None:
            spans.append(("transfer", call.headed_ns, call.end_ns))
        for label, start, end in spans:
            times = {"ts": (start - origin) / 1e3, "dur": (end - start) / 1e3}
            details = {"tokens": call.tokens, "waited for peers, us": call.waited_ns / 1e3}
            yield {"ph": "X", "name": label, "pid": dump.rank, "tid": call.lane, **times, "args": details}


def write_trace(dumps: list[Dump], path: Path) -> None:
    """In Chrome's trace format. Each lane is a thread."""
    origin = min((call.start_ns for dump in dumps for call in dump.calls), default=0)
    path.write_text(json.dumps({"traceEvents": [event for dump in dumps for event in _events(dump, origin)]}))


def write_matrix(dumps: list[Dump], path: Path) -> None:
    from matplotlib.figure import Figure  # noqa: PLC0415

    ranks = dumps[0].ranks
    known = {dump.rank: [wait / 1e6 for wait in dump.waited_ns] for dump in dumps if dump.waited_ns}
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow([known.get(rank, [math.nan] * ranks) for rank in range(ranks)]), label="ms in all")
    axes.set(xlabel="the rank waited for", ylabel="the rank that waited")
    axes.locator_params(integer=True)
    figure.savefig(path)
