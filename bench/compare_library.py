"""What compare.py times, and one `deep_ep` that runs it in processes of its own."""

import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from compare_case import GEMM, Case, Interface


class Model(NamedTuple):
    hidden: int = 7168
    experts: int = 256
    picks: int = 8
    groups: int = 1
    top_groups: int = 1


class Work(NamedTuple):
    """Its time is that of its `calls` together, in the best of the interfaces that the library has."""

    calls: tuple[str, ...]
    ranks: int = 8
    tokens: int = 4096
    sms: int = 16
    graph: bool = False
    interfaces: tuple[Interface, ...] = ("elastic",)
    model: Model = Model()
    skewed: bool = False

    def __str__(self) -> str:
        how = ", as a graph" * self.graph + ", from the pool" * ("native" in self.interfaces)
        return f"{self.ranks} x {self.tokens} tokens, {self.sms} SMs{how}: {' plus '.join(self.calls)}"


class Library:
    def __init__(self, name: str, path: Sequence[str]) -> None:
        self.name, self.hardware = name, ""
        self._environment = {"GLOO_SOCKET_IFNAME": "lo"} | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(path)}
        self._reports: dict[Case, dict[str, Any]] = {}

    def is_installed(self) -> bool:
        search = "import importlib.util, sys; sys.exit(importlib.util.find_spec('deep_ep') is None)"
        return subprocess.run([sys.executable, "-c", search], env=self._environment, check=False).returncode == 0

    def run(self, works: Iterable[Work], seconds: int) -> None:
        """A case that fails, or takes more than `seconds`, is left out."""
        cases = dict.fromkeys(case for work in works for case in self._cases_of(work))
        for ranks in sorted({case.ranks for case in cases}):
            # DeepEP's `Buffer` may hang as it closes, which the last case need not do.
            left = sorted((case for case in cases if case.ranks == ranks), key=lambda case: case.interface != "elastic")
            while left:
                done = self._launch(left, seconds)
                if done == 0:
                    print(f"{self.name} failed on {left[0]}", file=sys.stderr)
                left = left[max(done, 1) :]

    def microseconds(self, work: Work) -> float | None:
        """None if it could not run."""
        times = [report["us"] for report in self._reports_of(work) if report["us"].keys() >= set(work.calls)]
        return min((sum(time[call] for call in work.calls) for time in times), default=None)

    def rows_received(self, work: Work) -> float:
        """In the compact layout, by all ranks together."""
        return float(self._reports_of(work)[0]["copies"])

    def _reports_of(self, work: Work) -> list[dict[str, Any]]:
        return [self._reports[case] for case in self._cases_of(work) if case in self._reports]

    def _cases_of(self, work: Work) -> list[Case]:
        on_gpu = os.environ.get("FERRY_DEVICE") != "cpu"
        how = work.ranks, work.tokens, work.sms, work.graph, work.skewed, GEMM in work.calls, on_gpu
        return [Case(name, *how, *work.model) for name in work.interfaces if self._takes(name, work.model)]

    def _takes(self, interface: Interface, model: Model) -> bool:
        """DeepEP's combine compiles only for multiples of 256."""
        return self.name == "Ferry" or (interface != "native" and model.hidden % 256 == 0)

    def _launch(self, cases: Sequence[Case], seconds: int) -> int:
        """Returns how many of them it got through."""
        done = subprocess.run(
            [sys.executable, Path(__file__).with_name("compare_case.py"), str(seconds)],
            input=json.dumps([dataclasses.asdict(case) for case in cases]),
            env=self._environment,
            stdout=subprocess.PIPE,
            text=True,
            check=False,
        )
        reports = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"hardware"')]
        for case, report in zip(cases, reports, strict=False):
            self._reports[case], self.hardware = report, report["hardware"]
        if done.returncode != 0 and self.name == "Ferry":
            sys.exit(f"Ferry failed on {cases[min(len(reports), len(cases) - 1)]}")
        return len(reports)
