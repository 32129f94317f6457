"""Times Ferry through DeepEP's interfaces, beside any other `deep_ep` that is installed, and draws the plots.

    tools/share-gpu python bench/compare.py --plots plots

Ranks take the machine's GPUs in turn. With FERRY_DEVICE=cpu, it measures Ferry on the CPU.
"""

import argparse
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from compare_case import GEMM, Interface
from compare_library import Library, Model, Work

import ferry

COMPACT: tuple[Interface, ...] = ("elastic", "normal")
COMPACT_TRIP = ("compact dispatch", "compact combine")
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
    Work((GEMM,), ranks=2),
)
# The presets of ferry-bench.
MODELS = {
    "uniform": Model(),
    "deepseek-v3": Model(groups=8, top_groups=4),
    "kimi-k2": Model(experts=384),
    "qwen3-235b": Model(4096, 128),
    "gpt-oss-120b": Model(2880, 128, 4),
    "mixtral": Model(4096, 8, 2),
}
# Ranks, and whether rank 0 gets half of all picks. Of two ranks, it does anyway.
GROUPS = ((2, False), (4, False), (4, True), (8, False), (8, True))
# A sweep shares these out among its ranks, since DeepEP's epilogues take every SM whatever they are given.
SMS = 128


class Choice:
    """The work that the options ask for."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self.tokens = [count for count in options.tokens if count <= options.most_tokens]
        self.table = [self._fit(work) for work in TABLE]
        plotted = COMPACT_TRIP if options.plots else ()
        self.by_tokens = {call: self._at_each_size(Work((call,))) for call in plotted}
        self.by_sms = {call: [self._fit(Work((call,), sms=sms)) for sms in options.sms] for call in plotted}
        self.sweep = {
            f"{name}, {ranks} ranks{', skewed' * skewed}: {call}": self._at_each_size(
                Work((call,), ranks, sms=SMS // ranks, model=MODELS[name], skewed=skewed)
            )
            for name, (ranks, skewed), call in itertools.product(options.sweep, GROUPS, COMPACT_TRIP + EXPANDED_TRIP)
            if ranks <= options.most_ranks
        }

    def everything(self) -> list[Work]:
        return [*itertools.chain(self.table, *self.by_tokens.values(), *self.by_sms.values(), *self.sweep.values())]

    def _at_each_size(self, work: Work) -> list[Work]:
        return [self._fit(work._replace(tokens=count, graph=count <= 128)) for count in self.tokens]

    def _fit(self, work: Work) -> Work:
        options = self._options
        return work._replace(
            ranks=min(work.ranks, options.most_ranks),
            tokens=min(work.tokens, options.most_tokens),
            model=work.model._replace(hidden=min(work.model.hidden, options.most_hidden)),
        )


def print_rows(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for cells in rows:
        print("|", " | ".join(cells), "|")
    print()


def cells_of(libraries: Sequence[Library], work: Work) -> list[str]:
    """Each library's time, and then how many times as fast Ferry is."""
    ours, *others = times = [library.microseconds(work) for library in libraries]
    ratios = [f"{time / ours:.2f}x" if time and ours and min(time, ours) > 0 else "" for time in others]
    return [f"{time:.1f}" if time else "did not run" for time in times] + ratios


def print_ranges(ours: Library, other: Library, choice: Choice) -> None:
    ratios: dict[str, dict[int, list[float]]] = {}
    for work in itertools.chain(*choice.sweep.values()):
        if (mine := ours.microseconds(work)) and (theirs := other.microseconds(work)):
            row = ratios.setdefault(f"{work.ranks} ranks, {work.calls[0].split()[1]}", {})
            row.setdefault(work.tokens, []).append(theirs / mine)
    print("How many times as fast Ferry is, over all models, layouts and skews of the sweep.\n")
    print_rows(
        ["", *map(str, choice.tokens)],
        (
            [name, *(f"{min(row[n]):.2f} to {max(row[n]):.2f}" if n in row else "" for n in choice.tokens)]
            for name, row in ratios.items()
        ),
    )


def print_tables(libraries: Sequence[Library], choice: Choice) -> None:
    columns = [f"{library.name}, µs" for library in libraries] + ["Ferry is faster by"] * (len(libraries) - 1)
    print_rows(["Work", *columns], ([str(work), *cells_of(libraries, work)] for work in choice.table))
    if choice.sweep:
        print(f"By tokens a rank. {' / '.join(columns)}.\n")
        print_rows(
            ["Work", *map(str, choice.tokens)],
            (
                [name, *(" / ".join(cells_of(libraries, work)) for work in works)]
                for name, works in choice.sweep.items()
            ),
        )
        for other in libraries[1:]:
            print_ranges(libraries[0], other, choice)
    print(f"On {libraries[0].hardware}.")


def gigabytes_per_second(library: Library, work: Work) -> float | None:
    """Of the rows received, over all ranks."""
    row_bytes = work.model.hidden * (2 if "combine" in work.calls[0] else 1 + 4 / 128)
    time = library.microseconds(work)
    return time and library.rows_received(work) * row_bytes / time / 1e3


def draw_plots(libraries: Sequence[Library], choice: Choice, folder: Path) -> None:
    from matplotlib.figure import Figure  # noqa: PLC0415

    by_tokens, by_sms = Figure(layout="constrained"), Figure(layout="constrained")
    times = by_tokens.subplots(subplot_kw={"xscale": "log", "yscale": "log", "xlabel": "tokens a rank", "ylabel": "µs"})
    speeds = by_sms.subplots(subplot_kw={"xlabel": "SMs a rank", "ylabel": "GB/s of rows, all ranks together"})
    for library, line in zip(libraries, ("-o", "--o"), strict=False):
        for call, color in zip(COMPACT_TRIP, ("C0", "C1"), strict=True):
            style = {"color": color, "label": f"{library.name}, {call}"}
            times.plot(choice.tokens, [library.microseconds(work) for work in choice.by_tokens[call]], line, **style)
            works = choice.by_sms[call]
            speeds.plot([w.sms for w in works], [gigabytes_per_second(library, w) for w in works], line, **style)
    speeds.set_ylim(bottom=0)
    folder.mkdir(parents=True, exist_ok=True)
    for figure, name in ((by_tokens, "time-against-tokens"), (by_sms, "bandwidth-against-sms")):
        figure.axes[0].set_title(f"{choice.table[0].ranks} ranks on {libraries[0].hardware}")
        figure.axes[0].legend()
        figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plots", type=Path, help="the folder for the plots. Default: draw none")
    parser.add_argument("--sms", type=int, nargs="+", default=[2, 4, 8, 16], help="the SM counts to plot")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128, 1024, 4096, 8192], help="the sizes")
    parser.add_argument("--sweep", nargs="+", choices=MODELS, default=[], help="models to time at every size")
    parser.add_argument("--most-hidden", type=int, default=7168, help="a multiple of 128")
    parser.add_argument("--most-ranks", type=int, choices=(2, 4, 8), default=8)
    parser.add_argument("--most-tokens", type=int, default=8192)
    parser.add_argument("--timeout", type=int, default=300, help="the seconds that one case may take")
    options = parser.parse_args()
    counts = options.most_hidden, options.most_tokens, options.timeout, *options.tokens, *options.sms
    if min(counts) < 1 or options.most_hidden % 128 != 0:
        parser.error("every number must be positive, and --most-hidden a multiple of 128")

    compat = Path(ferry.__file__).parent / "compat"
    path = [part for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part and Path(part) != compat]
    other = Library("DeepEP", path)
    libraries = [Library("Ferry", [str(compat), *path]), *[other] * other.is_installed()]
    choice = Choice(options)
    for library in libraries:
        library.run(choice.everything(), options.timeout)
    print_tables(libraries, choice)
    if options.plots:
        draw_plots(libraries, choice, options.plots)


if __name__ == "__main__":
    main()
