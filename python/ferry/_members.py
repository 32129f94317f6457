"""How ranks find each other. Only building and resetting a group use this, and rows never do."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from ferry._errors import InvalidArgument, Timeout

_RANKS = "ferry-ranks"


@dataclasses.dataclass(frozen=True)
class Replacement:
    """Takes the place of a process group, in a process that is to be `rank` of the running group that has `store`."""

    store: dist.Store
    rank: int


class Members(NamedTuple):
    rank: int
    ranks: int
    all_gather: Callable[[bytes], bytes] | None
    """None for a replacement."""

    def agree(self, objection: str) -> None:
        """Raises on every rank if any has an objection."""
        if self.all_gather is None:
            if objection:
                raise InvalidArgument(f"ferry: rank {self.rank}: set-up failed: {objection}", self.rank)
            return
        size = 256
        gathered = self.all_gather(objection.encode()[:size].ljust(size))
        for rank in range(self.ranks):
            if text := gathered[rank * size : (rank + 1) * size].rstrip().decode(errors="ignore"):
                raise InvalidArgument(f"ferry: rank {self.rank}: set-up failed on rank {rank}: {text}", rank)


def members_of(group: object, timeout: float) -> Members:
    """`group` is a torch process group, an mpi4py communicator, a `Replacement`, or None for the default group."""
    if isinstance(group, Replacement):
        return _in_place_of(group)
    if group is None and dist.is_initialized():
        group = dist.group.WORLD
    if isinstance(group, dist.ProcessGroup):
        # Its store needs no communicator, so an NCCL group stays as lazy as it was.
        return _in_store(group.get_group_store(), group.rank(), group.size(), timeout)
    if hasattr(group, "Iallgather"):
        return _in_communicator(group, timeout)
    raise InvalidArgument(
        f"ferry: the group is {group!r}; expected a torch process group that holds this rank, or an mpi4py "
        "communicator. For the default group, call torch.distributed.init_process_group first"
    )


def store_functions(
    store: dist.Store, ranks: int
) -> tuple[Callable[[str, bytes], None], Callable[[str], bytes | None]]:
    untyped: Any = store  # it takes bytes too
    store.set(_RANKS, str(ranks))
    return untyped.set, lambda key: store.get(key) if store.check([key]) else None


def _in_place_of(replacement: Replacement) -> Members:
    store, rank = replacement.store, replacement.rank
    if not isinstance(store, dist.Store) or not store.check([_RANKS]):
        raise InvalidArgument('ferry: a Replacement needs the store of a group that was built with on_loss="mask"')
    ranks = int(store.get(_RANKS))
    if not isinstance(rank, int) or not 0 <= rank < ranks:
        raise InvalidArgument(f"ferry: there is no rank {rank!r} among {ranks} to replace")
    return Members(rank, ranks, None)


def _arrives(ready: Callable[[], bool], deadline: float) -> bool:
    """Polls, since a blocking collective has no deadline of ours and does not answer Ctrl-C."""
    pause = 1e-4
    while not ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
    return True


def _in_store(store: Any, rank: int, ranks: int, timeout: float) -> Members:
    def all_gather(mine: bytes) -> bytes:
        turn = store.add(f"ferry/turns/{rank}", 1)
        store.set(f"ferry/{turn}/{rank}", mine)
        if turn > 2:  # every rank has posted the last turn, and so has read the one before
            store.delete_key(f"ferry/{turn - 2}/{rank}")
        keys = [f"ferry/{turn}/{peer}" for peer in range(ranks)]
        if not _arrives(lambda: store.check(keys), time.monotonic() + timeout):
            for peer, key in enumerate(keys):
                if not store.check([key]):
                    raise Timeout(f"ferry: rank {rank}: rank {peer} did not join within {timeout:g} s", peer)
        return b"".join(store.get(key) for key in keys)

    return Members(rank, ranks, all_gather)


def _in_communicator(comm: Any, timeout: float) -> Members:
    rank, ranks = comm.Get_rank(), comm.Get_size()

    def all_gather(mine: bytes) -> bytes:
        gathered = bytearray(len(mine) * ranks)
        if not _arrives(comm.Iallgather(mine, gathered).Test, time.monotonic() + timeout):
            raise Timeout(f"ferry: rank {rank}: not every rank joined within {timeout:g} s")
        return bytes(gathered)

    return Members(rank, ranks, all_gather)
