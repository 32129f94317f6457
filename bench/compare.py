"""Times Ferry through DeepEP's interfaces, beside any other `deep_ep` that is installed, and draws the plots.

    tools/share-gpu python bench/compare.py --plots plots

Ranks take the machine's GPUs in turn. With FERRY_DEVICE=cpu, it measures Ferry on the CPU.
"""

import argparse
import dataclasses
import functools
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from compare_case import Case

import ferry


class Work(NamedTuple):
    """Its time is that of its `calls` together, in the best of the interfaces that the library has."""

    calls: tuple[str, ...]
    ranks: int = 8
    tokens: int = 4096
    sms: int = 16
    graph: bool = False
    interfaces: tuple[str, ...] = ("elastic",)

    def __str__(self) -> str:
        how = ", as a graph" * self.graph + ", from the pool" * ("native" in self.interfaces)
        return f"{self.ranks} x {self.tokens} tokens, {self.sms} SMs{how}: {' plus '.join(self.calls)}"


COMPACT = ("elastic", "normal")
EXPANDED_TRIP = ("expanded dispatch", "expanded combine")
TABLE = (
    Work(("compact dispatch",), interfaces=COMPACT),
    Work(("expanded dispatch",)),
    Work(("compact combine",), interfaces=COMPACT),
    Work(("expanded combine",)),
    Work(("compact combine",), interfaces=(*COMPACT, "native")),
    Work(("compact dispatch",), sms=4),
    Work(("low-latency dispatch",), 4, 128, 32, True, ("low_latency",)),
    Work(("low-latency combine",), 4, 128, 32, True, ("low_latency",)),
    Work(EXPANDED_TRIP, 4, 128, 32, True),
    Work(EXPANDED_TRIP, 8, 1, 16, True),
)


class Library:
    def __init__(self, name: str, path: Sequence[str], options: argparse.Namespace) -> None:
        self.name, self.hardware = name, ""
        self._options = options
        self._environment = {"GLOO_SOCKET_IFNAME": "lo"} | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(path)}
        self.report = functools.cache(self._run)

    def is_installed(self) -> bool:
        search = "import importlib.util, sys; sys.exit(importlib.util.find_spec('deep_ep') is None)"
        return subprocess.run([sys.executable, "-c", search], env=self._environment, check=False).returncode == 0

    def case_of(self, work: Work, interface: str) -> Case:
        options = self._options
        ranks, tokens = min(work.ranks, options.most_ranks), min(work.tokens, options.most_tokens)
        on_gpu = os.environ.get("FERRY_DEVICE") != "cpu"
        return Case(interface, ranks, tokens, work.sms, work.graph, hidden=options.hidden, on_gpu=on_gpu)

    def microseconds(self, work: Work) -> float | None:
        """None if it could not run."""
        interfaces = [name for name in work.interfaces if name != "native" or self.name == "Ferry"]
        reports = [self.report(self.case_of(work, name)) for name in interfaces]
        return min((sum(report["us"][call] for call in work.calls) for report in reports if report), default=None)

    def _run(self, case: Case) -> dict[str, Any] | None:
        command = [sys.executable, Path(__file__).with_name("compare_case.py"), json.dumps(dataclasses.asdict(case))]
        with subprocess.Popen(command, env=self._environment, stdout=subprocess.PIPE, start_new_session=True) as ranks:
            try:
                output = ranks.communicate(timeout=self._options.timeout)[0]
            except (subprocess.TimeoutExpired, KeyboardInterrupt) as reason:
                os.killpg(ranks.pid, signal.SIGKILL)
                if isinstance(reason, KeyboardInterrupt):
                    raise
        if ranks.returncode == 0:
            report: dict[str, Any] = json.loads(output.splitlines()[-1])
            self.hardware = report["hardware"]
            return report
        if self.name == "Ferry":
            sys.exit(f"Ferry failed on {case}")
        print(f"{self.name} failed on {case}", file=sys.stderr)
        return None


def print_table(libraries: Sequence[Library]) -> None:
    columns = [
        "Work",
        *(f"{library.name}, µs" for library in libraries),
        *["Ferry is faster by"] * (len(libraries) - 1),
    ]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for work in TABLE:
        case = libraries[0].case_of(work, "elastic")
        ours, *others = times = [library.microseconds(work) for library in libraries]
        cells = [f"{time:.1f}" if time else "did not run" for time in times]
        ratios = [f"{time / ours:.2f}x" if time and ours else "" for time in others]
        print("|", " | ".join([str(work._replace(ranks=case.ranks, tokens=case.tokens)), *cells, *ratios]), "|")
    print(f"\nOn {libraries[0].hardware}.")


def draw_plots(libraries: Sequence[Library], options: argparse.Namespace) -> None:
    from matplotlib.figure import Figure  # noqa: PLC0415

    def gigabytes_per_second(library: Library, work: Work) -> float | None:
        """Of the rows received, over all ranks."""
        report = library.report(library.case_of(work, "elastic"))
        row_bytes = options.hidden * (2 if "combine" in work.calls[0] else 1 + 4 / 128)
        return report and report["copies"] * row_bytes / report["us"][work.calls[0]] / 1e3

    by_tokens, by_sms = Figure(layout="constrained"), Figure(layout="constrained")
    times = by_tokens.subplots(subplot_kw={"xscale": "log", "yscale": "log", "xlabel": "tokens a rank", "ylabel": "µs"})
    speeds = by_sms.subplots(subplot_kw={"xlabel": "SMs a rank", "ylabel": "GB/s of rows, all ranks together"})
    tokens = [count for count in (1, 16, 128, 1024, 4096, 8192) if count <= options.most_tokens]
    for library, line in zip(libraries, ("-o", "--o"), strict=False):
        for call, color in (("compact dispatch", "C0"), ("compact combine", "C1")):
            style = {"color": color, "label": f"{library.name}, {call}"}
            works = [Work((call,), tokens=count, graph=count <= 128) for count in tokens]
            times.plot(tokens, [library.microseconds(work) for work in works], line, **style)
            works = [Work((call,), sms=sms) for sms in options.sms]
            speeds.plot(options.sms, [gigabytes_per_second(library, work) for work in works], line, **style)
    options.plots.mkdir(parents=True, exist_ok=True)
    for figure, name in ((by_tokens, "time-against-tokens"), (by_sms, "bandwidth-against-sms")):
        figure.axes[0].set_title(f"{min(8, options.most_ranks)} ranks on {libraries[0].hardware}")
        figure.axes[0].legend()
        figure.savefig(options.plots / f"{name}.svg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plots", type=Path, help="the folder for the plots. Default: draw none")
    parser.add_argument("--sms", type=int, nargs="+", default=[2, 4, 8, 16], help="the SM counts to plot")
    parser.add_argument("--hidden", type=int, default=7168, help="a multiple of 128")
    parser.add_argument("--most-ranks", type=int, choices=(2, 4, 8), default=8)
    parser.add_argument("--most-tokens", type=int, default=8192)
    parser.add_argument("--timeout", type=float, default=300, help="the seconds that one case may take")
    options = parser.parse_args()
    if options.hidden < 1 or options.hidden % 128 != 0 or options.most_tokens < 1:
        parser.error("--hidden must be a positive multiple of 128, and --most-tokens positive")

    compat = Path(ferry.__file__).parent / "compat"
    path = [part for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part and Path(part) != compat]
    other = Library("DeepEP", path, options)
    libraries = [Library("Ferry", [str(compat), *path], options), *[other] * other.is_installed()]
    print_table(libraries)
    if options.plots:
        draw_plots(libraries, options)


if __name__ == "__main__":
    main()
