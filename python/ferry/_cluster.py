"""What `ferry doctor` does when a launcher runs it on every node: checked rows between all ranks, and timed pairs."""

import os
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

import ferry
from ferry import _settings

_ROWS, _ROW_BYTES = 2048, 8192


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def local_ranks() -> int:
    """Those that a launcher has started on this node, or 0 if none says."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "0")) if is_launched() else 0


def gpu_of(local_rank: int) -> int | None:
    """A node's ranks take its GPUs in turn."""
    return local_rank % torch.cuda.device_count() if _settings.on_gpu() and torch.cuda.is_available() else None


def _check_round_trip(group: ferry.Group) -> None:
    """Tokens pick several ranks of a node, so gateways pass rows on and sum them. Each rank scales by its number."""
    tokens, picks = max(512, group.ranks), min(group.ranks, 4)
    x = (torch.arange(tokens * 1024, device=group.device) + group.rank).remainder(251).float().view(tokens, -1)
    ids = (torch.arange(tokens)[:, None] + torch.arange(picks)).remainder(group.ranks).to(group.device)
    got = group.dispatch(x, ids, num_experts=group.ranks, layout="compact")
    sums = group.combine(got.rows * (group.rank + 1), got.route)
    _wait_for(group)
    if not torch.equal(sums, x * (ids + 1).sum(1, keepdim=True)):
        raise ferry.Error(f"ferry: rank {group.rank} got wrong sums back from a round trip", group.rank)


def _gigabytes_per_second(group: ferry.Group, source: int, target: int) -> float:
    """Every rank takes part, and the figure is the target's."""
    pattern = (torch.arange(_ROWS * _ROW_BYTES, device=group.device) % 251).byte().view(_ROWS, _ROW_BYTES)
    x = pattern[: _ROWS * (group.rank == source)]
    picks = torch.full((len(x), 1), target, device=group.device)
    times = []
    for _ in range(3):
        group.barrier()
        _wait_for(group)
        start = time.perf_counter()
        rows = group.dispatch(x, picks, num_experts=group.ranks).rows
        _wait_for(group)
        times.append(time.perf_counter() - start)
    if group.rank == target and not torch.equal(rows, pattern):
        raise ferry.Error(f"ferry: rank {target} got wrong rows from rank {source}", source)
    return pattern.numel() / min(times) / 1e9


def _wait_for(group: ferry.Group) -> None:
    if group.device.type == "cuda":
        torch.cuda.synchronize(group.device)
    group.check()


def matrix() -> Iterator[str]:
    """Collective. Rank 0 gets the lines."""
    dist.init_process_group("gloo")
    with ferry.Group(device=gpu_of(int(os.environ.get("LOCAL_RANK", "0")))) as group:
        _check_round_trip(group)
        ranks = range(group.ranks)
        speeds = [[_gigabytes_per_second(group, source, target) for source in ranks] for target in ranks]
        columns = [torch.empty(group.ranks) for _ in ranks]
        dist.all_gather(columns, torch.tensor(speeds[group.rank]))
        nodes = group.nodes
    dist.destroy_process_group()
    if os.environ["RANK"] != "0":
        return
    yield f"GB/s from each rank (down) to each (across), on {max(nodes) + 1} nodes; every byte came right"
    yield " " * 16 + "".join(f"{target:>8}" for target in ranks)
    for source in ranks:
        yield f"node {nodes[source]:<3}rank {source:<3}" + "".join(f"{column[source]:8.2f}" for column in columns)
