"""The `ferry` command."""

import importlib
import json
import os
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import ferry
from ferry import _doctor
from ranks import ON_GPU, SMALL_BENCH, TORCHRUN, cpu_only, python

BENCH_SCRIPTS = Path(__file__).parents[2] / "bench"


@cpu_only
def test_compat_path_wins_over_another_deep_ep(tmp_path):
    (tmp_path / "deep_ep.py").write_text("raise ImportError('the other one')")
    compat = python("-m", "ferry", "compat-path").stdout.strip()
    path = os.pathsep.join([compat, str(tmp_path), os.environ.get("PYTHONPATH", "")])
    program = "import deep_ep, deep_ep_cpp, torch; print(deep_ep.__version__, torch.cuda.is_initialized())"
    assert python("-c", program, PYTHONPATH=path).stdout.split() == ["2.5.0+ferry", "False"]


@cpu_only
def test_bench():
    report = json.loads(python("-m", "ferry", "bench", "--ranks", "3", "--no-baseline", *SMALL_BENCH).stdout)
    assert (report["ranks"], report["results"][0]["call"]) == (3, "dispatch")


def test_bench_under_torchrun():
    report = json.loads(python(*TORCHRUN, "-m", "ferry", "bench", *SMALL_BENCH).stdout)
    assert report["ranks"] == 2
    assert report["results"][0]["link_bytes"] > 0


@cpu_only
def test_the_comparison_runs_every_row_and_draws_its_plots(tmp_path):
    small = ["--most-hidden", "128", "--most-ranks", "4", "--most-tokens", "1", "--sms", "16"]
    done = python(BENCH_SCRIPTS / "compare.py", "--plots", tmp_path, "--sweep", "deepseek-v3", *small)
    assert done.returncode == 0, done.stderr
    rows = [line.split("|") for line in done.stdout.splitlines() if " SMs" in line or "deepseek-v3" in line]
    times = [float(row[2]) for row in rows if "GEMM" not in row[1]]
    assert len(times) == 10 + 3 * 4
    assert min(times) > 0
    assert ["Ferry, compact combine" in plot.read_text() for plot in tmp_path.glob("*.svg")] == [True, True]


@cpu_only
def test_the_comparison_has_the_presets_of_ferry_bench(monkeypatch):
    monkeypatch.syspath_prepend(BENCH_SCRIPTS)
    bench = Path(ferry.__file__).parent / "ferry-bench"
    tiny = ["--device", "cpu", "--tokens", "1", "--calls", "1", "--runs", "1", "--no-baseline", "--json"]
    usage = subprocess.check_output([bench, "--help"], text=True)
    presets = {}
    for name in re.search(r"--preset TEXT:{(.*?)}", usage)[1].split(","):
        report = json.loads(subprocess.check_output([bench, "--preset", name, *tiny]))
        presets[name] = tuple(report[key] for key in ("hidden", "experts", "topk", "groups", "top_groups"))
    assert presets == importlib.import_module("compare").MODELS


@cpu_only
def test_the_comparison_gives_the_range_of_ratios_over_the_cases_that_both_ran(monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCH_SCRIPTS)
    compare = importlib.import_module("compare")
    limits = {"most_tokens": 8, "most_ranks": 2, "most_hidden": 128}
    choice = compare.Choice(SimpleNamespace(tokens=[1, 4, 8], sweep=["mixtral"], plots=None, sms=[], **limits))
    theirs = {"compact dispatch": 30, "expanded dispatch": 5, "compact combine": 12, "expanded combine": None}
    ours = SimpleNamespace(microseconds=lambda work: {1: 10, 4: None, 8: 20}[work.tokens])
    compare.print_ranges(ours, SimpleNamespace(microseconds=lambda work: theirs[work.calls[0]]), choice)
    assert [line for line in capsys.readouterr().out.splitlines() if "ranks" in line] == [
        "| 2 ranks, dispatch | 0.50 to 3.00 |  | 0.25 to 1.50 |",
        "| 2 ranks, combine | 1.20 to 1.20 |  | 0.60 to 0.60 |",
    ]


def test_doctor():
    done = python("-m", "ferry", "doctor")
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("GPU 0:" if ON_GPU else "ranks: shared memory") in done.stdout
    assert "ok   round trip" in done.stdout


@cpu_only
def test_doctor_says_what_to_mend():
    done = python("-m", "ferry", "doctor", "--ranks", "1", FERRY_POOL_MIB="plenty")
    assert done.returncode == 1
    assert "FAIL round trip" in done.stdout
    assert "FERRY_POOL_MIB is 'plenty'" in done.stdout


@cpu_only
@pytest.mark.parametrize(("local_ranks", "gpus"), [(1, 1), (8, 2)])
def test_doctor_counts_the_ranks_that_a_launcher_put_here(
    monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str], local_ranks: int, gpus: int
) -> None:
    for name, value in {"FERRY_DEVICE": "cuda", "RANK": 0, "WORLD_SIZE": 16, "LOCAL_WORLD_SIZE": local_ranks}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("CUDA_MPS_PIPE_DIRECTORY", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    for step in ("_gpus", "_network", "_between_ranks"):
        monkeypatch.setattr(_doctor, step, lambda *arguments: ())
    _doctor.examine(None)
    assert re.findall(r"(\d+) ranks share fewer GPUs", capsys.readouterr().out) == ["8"] * (local_ranks > gpus)
