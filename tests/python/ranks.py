"""Runs a test on several processes, on the device that FERRY_DEVICE names."""

import contextlib
import functools
import inspect
import multiprocessing
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ferry

DEVICE = os.environ["FERRY_DEVICE"]
ON_GPU = DEVICE == "cuda"
gpu_only = pytest.mark.skipif(not ON_GPU, reason="needs FERRY_DEVICE=cuda")
cpu_only = pytest.mark.skipif(ON_GPU, reason="does not depend on the device")
one_node = pytest.mark.skipif("FERRY_TEST_NODE_SIZE" in os.environ, reason="expects the ranks to share a node")
# Arguments of `python`, and of `ferry bench`.
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
SMALL_BENCH = ["--device", DEVICE, "--tokens", "16", "--hidden", "256", "--calls", "1", "--runs", "1", "--json"]


def _be_rank(rank, count, store, body, report):
    try:
        if size := os.environ.get("FERRY_TEST_NODE_SIZE"):
            os.environ["FERRY_NODE"] = f"node-{rank // int(size)}"
        if ON_GPU:
            torch.cuda.set_device(rank % torch.cuda.device_count())
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=count)
        body(rank)
        synchronize()
        report.send(None)
    except BaseException:
        report.send(f"rank {rank}: {traceback.format_exc()}")


def run(count, body):
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        processes, reports = [], []
        for rank in range(count):
            reader, writer = context.Pipe(duplex=False)
            processes.append(context.Process(target=_be_rank, args=(rank, count, f"{folder}/store", body, writer)))
            processes[-1].start()
            writer.close()
            reports.append(reader)
        try:
            while reports:
                ready = multiprocessing.connection.wait(reports, timeout=600)
                assert ready, "the ranks hang"
                failures = [failure for report in ready if (failure := report.recv())]
                if failures:
                    pytest.fail("\n".join(failures), pytrace=False)
                reports = [report for report in reports if report not in ready]
            for process in processes:
                process.join(60)
            assert [process.exitcode for process in processes] == [0] * count
        finally:
            for process in processes:
                process.kill()


def ranks(count):
    """The test's first parameter is its rank."""

    def decorate(test):
        @functools.wraps(test)
        def wrapper(**arguments):
            run(count, functools.partial(test, **arguments))

        signature = inspect.signature(test)
        wrapper.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return wrapper

    return decorate


def python(*arguments: str | Path, **settings: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=300, check=False)


def exit_codes(program: str, folder: Path) -> list[int]:
    """Runs `program` in two new interpreters. Its arguments are the address of a store, and its rank."""
    command = [sys.executable, "-c", program, f"file://{folder}/store"]
    processes = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    return [process.wait(120) for process in processes]


def synchronize():
    if ON_GPU:
        torch.cuda.synchronize()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def take_away(rows):
    """Frees received rows as Megatron-LM's overlap schedule does, and returns a copy."""
    kept = rows.clone()
    if ON_GPU:
        rows.record_stream(torch.cuda.Stream())
    rows.untyped_storage().resize_(0)
    return kept


def graphed(step):
    """Returns what replays `step` and gives its results. A CPU just runs it again."""
    if not ON_GPU:
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    return lambda: graph.replay() or results


@contextlib.contextmanager
def refused(rank, culprit, text, check):
    """The block's call is refused on every rank, in the culprit's name: at once, or when the device has run it."""
    with pytest.raises(ferry.InvalidArgument if rank == culprit else ferry.Refused) as caught:
        yield
        synchronize()
        check()
    assert caught.value.culprit == culprit
    assert text in str(caught.value)
