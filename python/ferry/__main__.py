"""The `ferry` command."""

import argparse
import os
import secrets
import socket
import sys
from pathlib import Path
from typing import NoReturn

from torch.distributed.rendezvous import rendezvous

import ferry
from ferry import _cluster, _explain

_PACKAGE = Path(ferry._core.__file__).parent


def _meeting_place() -> list[str]:
    """Rank 0 tells the others its address and a token, through the launcher's store."""
    store, rank, ranks = next(rendezvous("env://"))
    if rank == 0:
        family, _, _, _, master = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe, socket.socket(family) as listener:
            probe.connect(master)  # It sends nothing, and tells which of this machine's addresses faces the others.
            listener.bind((probe.getsockname()[0], 0))
            host, port = listener.getsockname()[:2]
        store.set("ferry-bench", f"[{host}]:{port} {secrets.token_hex(16)}")
    address, os.environ["FERRY_TOKEN"] = store.get("ferry-bench").decode().split()
    store.set(f"ferry-bench/{rank}", "")
    if rank == 0:  # it may be the store's host
        store.wait([f"ferry-bench/{peer}" for peer in range(ranks)])
    return ["--rank", str(rank), "--ranks", str(ranks), "--rendezvous", address]


def _bench(flags: list[str]) -> NoReturn:
    program = _PACKAGE / "ferry-bench"
    os.execv(program, [program.name, *flags, *(_meeting_place() if _cluster.is_launched() else [])])


def main() -> int:
    parser = argparse.ArgumentParser(prog="ferry", description=ferry.__doc__)
    parser.add_argument("--version", action="version", version=ferry.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("compat-path", help="print the folder to put first in PYTHONPATH, for Ferry's deep_ep")
    commands.add_parser("bench", add_help=False, help="check and time the calls, alone or under torchrun")
    doctor = commands.add_parser(
        "doctor", help="look this machine over, and try a round trip; under torchrun, every link"
    )
    doctor.add_argument("--ranks", type=int, help="default: one for each GPU, and at least 2")
    explain = commands.add_parser("explain", help="say why a job failed or is slow, from its dumps")
    explain.add_argument("directory", type=Path)
    explain.add_argument("--trace", type=Path, metavar="FILE", help="write a trace for ui.perfetto.dev")
    explain.add_argument("--matrix", type=Path, metavar="PNG", help="draw who waited for whom; it needs matplotlib")
    arguments, rest = parser.parse_known_args()

    if arguments.command == "bench":
        _bench(rest)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if arguments.command == "compat-path":
        print(Path(__file__).parent / "compat")
        return 0
    if arguments.command == "explain":
        return _explain.explain(arguments.directory, arguments.trace, arguments.matrix)
    if arguments.ranks is not None and arguments.ranks < 1:
        parser.error("--ranks must be at least 1")
    from ferry._doctor import examine  # noqa: PLC0415

    return examine(arguments.ranks)


if __name__ == "__main__":
    sys.exit(main())
