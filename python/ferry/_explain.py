"""`ferry explain`: what a folder of dumps says of a failure, or of a slow job."""

import collections
import itertools
import statistics
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from ferry import _dumps, _pictures
from ferry._dumps import Dump

_STATES = {"alive": "alive but late", "unknown": "silent"}


def _ranks(ranks: Iterable[int]) -> str:
    """As in "ranks 0-2, 5"."""
    runs = [
        [rank for _, rank in run] for _, run in itertools.groupby(enumerate(sorted(ranks)), lambda at: at[1] - at[0])
    ]
    text = ", ".join(f"{run[0]}" if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def _time(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e6:.2f} ms" if nanoseconds >= 1e5 else f"{nanoseconds / 1e3:.1f} us"


def _failure(dumps: list[Dump]) -> Iterator[str]:
    failures = {dump.rank: dump.failure for dump in dumps if dump.failure}
    blames = {rank: failure.missing[0].rank for rank, failure in failures.items()}
    # A rank that blames another is a victim itself, so a vote for it passes on.
    votes: collections.Counter[int] = collections.Counter()
    for rank, blamed in blames.items():
        culprit, passed = blamed, {rank}
        while culprit in blames and culprit not in passed:
            passed.add(culprit)
            culprit = blames[culprit]
        votes[culprit] += 1
    for culprit, _ in votes.most_common():
        seen = [(failure, rank) for failure in failures.values() for rank in failure.missing if rank.rank == culprit]
        order = ("dead", "stopped", "unreachable", "alive", "unknown")
        failure, best = min(seen, key=lambda pair: order.index(pair[1].liveness) if pair[1].liveness in order else 9)
        state = _STATES.get(best.liveness, best.liveness)
        call = f"{failure.operation} {failure.sequence}"
        where = f" on {best.node}" if best.node else ""
        yield f"Root cause: rank {culprit}{where} was {state} in {call}. Last heard: {best.activity}."
    victims = failures.keys() | {rank.rank for failure in failures.values() for rank in failure.missing if rank.victim}
    if victims := victims - votes.keys():
        yield f"Victims: {_ranks(victims)}."
    for rank in sorted(victims & failures.keys()):
        failure = failures[rank]
        deed = "masked it while" if failure.masked else "gave up"
        yield f"  rank {rank} {deed} waiting for {failure.phase} in {failure.operation} {failure.sequence}"


def _pace(dumps: list[Dump]) -> Iterator[str]:
    """A late rank keeps its peers from starting. A slow transfer is long after all have started."""
    made = {dump.rank: sum(_last_of_each_lane(dump)) for dump in dumps}
    timed = [dump for dump in dumps if dump.waited_ns and made[dump.rank]]
    transfers = {
        dump.rank: statistics.median(times)
        for dump in dumps
        if (times := [call.transfer_ns for call in dump.calls if call.transfer_ns is not None])
    }
    if not timed or not transfers:
        return
    lateness = {
        peer: statistics.mean(waits)
        for peer in range(dumps[0].ranks)
        if (waits := [dump.waited_ns[peer] / made[dump.rank] for dump in timed if dump.rank != peer])
    }
    usual, slowest = statistics.median_low(transfers.values()), max(transfers, key=transfers.__getitem__)
    latest = max(lateness, key=lateness.__getitem__, default=None)
    others = [late for peer, late in lateness.items() if peer != latest]
    if latest is not None and lateness[latest] > max(transfers[slowest] - usual, usual / 4, 2 * max(others, default=0)):
        late = _time(lateness[latest])
        yield f"Straggler: rank {latest} arrives late, by {late} a call. Look at what it does between calls."
    elif transfers[slowest] > 1.5 * usual:
        slow = _time(transfers[slowest])
        yield f"Straggler: rank {slowest} transfers slowly, in {slow} a call. Look at its load and its link."
    else:
        yield "No straggler."
    yield f"Once all ranks have arrived, a call takes {_time(usual)}."


def _last_of_each_lane(dump: Dump) -> Iterable[int]:
    return {
        (call.era, call.lane): call.sequence for call in sorted(dump.calls, key=lambda call: call.sequence)
    }.values()


def _load(dumps: list[Dump]) -> Iterator[str]:
    by_rank = {dump.rank: sum(dump.expert_picks) for dump in dumps if dump.whole}
    if not (total := sum(by_rank.values())):
        return
    busiest = max(by_rank, key=by_rank.__getitem__)
    share = by_rank[busiest] * len(by_rank) / total
    yield f"Load: rank {busiest} has the most picks, {share:.2f} times the mean. Busiest experts:"
    experts = [
        (picks, dump.rank, local) for dump in dumps if dump.whole for local, picks in enumerate(dump.expert_picks)
    ]
    for picks, rank, local in sorted(experts, key=lambda expert: -expert[0])[:5]:
        yield f"  rank {rank}, local expert {local}: {picks} picks, {picks / total:.1%}"


def _account(dumps: list[Dump]) -> Iterator[str]:
    failed = any(dump.failure for dump in dumps)
    yield from _failure(dumps) if failed else _pace(dumps)
    yield from _load(dumps)
    ranks = dumps[0].ranks
    yield f"Group {dumps[0].group}: dumps of {len(dumps)} of its {ranks} ranks."
    if absent := set(range(ranks)) - {dump.rank for dump in dumps}:
        yield f"  No dump: {_ranks(absent)}."
    if short := [dump.rank for dump in dumps if not dump.whole]:
        yield f"  Cut short: {_ranks(short)}."


def explain(directory: Path, trace: Path | None, matrix: Path | None) -> int:
    """Prints its account, and returns the command's exit status. The pictures are of the first group."""
    groups: dict[tuple[str, int], dict[int, Dump]] = collections.defaultdict(dict)
    skipped = []
    for path in sorted(directory.rglob("*.json"), key=lambda path: -path.lstat().st_mtime):
        try:
            dump = _dumps.read(path)
            groups[dump.group, dump.ranks].setdefault(dump.rank, dump)
        except (OSError, ValueError) as error:
            skipped.append(f"Skipped {path}: {error}.")
    # Groups that failed come first, and the newest first among those.
    ordered = [[dumps[rank] for rank in sorted(dumps)] for dumps in groups.values()]
    ordered.sort(key=lambda dumps: not any(dump.failure for dump in dumps))
    if text := "\n\n".join(filter(None, [*("\n".join(_account(dumps)) for dumps in ordered), "\n".join(skipped)])):
        print(text)
    if not ordered:
        print(f"ferry: no dump in {directory}; set FERRY_DUMP_DIR, or call ferry.dump", file=sys.stderr)
        return 1
    try:
        if trace is not None:
            _pictures.write_trace(ordered[0], trace)
        if matrix is not None:
            _pictures.write_matrix(ordered[0], matrix)
    except (OSError, ValueError, ImportError) as error:
        print(f"ferry: cannot write the picture: {error}", file=sys.stderr)
        return 1
    return 0
