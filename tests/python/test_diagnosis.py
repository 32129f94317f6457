"""What a timeout says: in the exception, in the log, in dumps, and through `ferry explain`."""

import json
import logging
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import deep_ep
import ferry
from batch import Batch
from ferry import _core
from ferry._explain import explain
from ranks import cpu_only, gpu_only, graphed, one_node, ranks, run, synchronize, wait_until

SCANNER = re.compile(
    r"^(Warning: DeepEP timeout for (dispatch|combine) receive, rank (?P<rank>\d+), local_expert_idx \d+, "
    r"src_rank (?P<source>\d+)|Warning: DeepEP timeout for barrier, rank \d+, dst_rank \d+"
    r"|DeepEP timeout check failed|DeepEP timeout for (dispatch|combine) (receivers|senders)"
    r"|DeepEP error: CPU recv timeout|DeepEP NVLink barrier timeout|Dispatch CPU wait)\b.*\b(FATAL|masked-survivable)\b"
)
# Of a barrier that rank 2 of 3 never made. Every release must read them.
STORED = Path(__file__).parent / "dumps-v1"


def timeout_of(call, check):
    with pytest.raises(ferry.Timeout) as caught:
        call()
        synchronize()
        check()
    return caught.value


def buffer_call(kind, batch):
    """Returns the buffer, and the call that is to time out."""
    if kind.startswith("elastic"):
        buffer = deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=8, hidden=256)
        return buffer, lambda: buffer.dispatch(batch.x, batch.ids, num_experts=12, do_cpu_sync=kind == "elastic, host")
    buffer = deep_ep.Buffer(dist.group.WORLD, 1 << 20, 4 << 20, low_latency_mode=True)
    if kind == "low-latency dispatch":
        return buffer, lambda: buffer.low_latency_dispatch(batch.x, batch.ids, 8, 12)
    if kind == "low-latency combine":
        rows, _, handle, *_ = buffer.low_latency_dispatch(batch.x, batch.ids, 8, 12, use_fp8=False)
        return buffer, lambda: buffer.low_latency_combine(rows, batch.ids, batch.weights, handle)
    options = {"topk_idx": batch.ids, "num_tokens_per_expert": batch.ids.new_zeros(12)}
    return buffer, lambda: buffer.dispatch(batch.x, **options, num_worst_tokens=16 * (kind == "normal"))


@one_node
def test_lines_begin_as_deep_eps_do(capfd):
    beginnings = {
        "low-latency dispatch": "Warning: DeepEP timeout for dispatch receive, rank 0, local_expert_idx 0, src_rank 1",
        "low-latency combine": "Warning: DeepEP timeout for combine receive, rank 0, local_expert_idx 0, src_rank 1",
        "normal": "DeepEP timeout check failed",
        "normal, host": "DeepEP error: CPU recv timeout",
        "elastic": "DeepEP NVLink barrier timeout",
        "elastic, host": "Dispatch CPU wait",
    }

    def body(rank):
        for kind, beginning in beginnings.items():
            buffer, call = buffer_call(kind, Batch([5, 6]))
            synchronize()
            if rank == 0:
                buffer._transport.core.set_timeout(0.05)
                assert str(timeout_of(call, buffer._transport.core.check)).startswith(beginning)
            dist.barrier()

    run(2, body)
    lines = [line for line in capfd.readouterr().err.splitlines() if "ferry:" in line]
    assert [line.partition(": ferry: ")[0] for line in lines] == list(beginnings.values())
    assert all(SCANNER.match(line) for line in lines)


@ranks(3)
def test_lines_about_rows_begin_as_deep_eps_do(rank):
    """Rank 2 sends, and takes no rows. So rank 0 waits for credits, and rank 1 for rank 0's rows."""
    batch = Batch([2000, 0, 0], ids=[4, 8, -1])
    buffer = deep_ep.Buffer(dist.group.WORLD, 1, 0)
    core = buffer._transport.core
    dist.barrier()
    if rank == 2:
        launch = _core.Launch(buffer._transport.stream(), None, 1, True)
        routing = _core.Routing(batch.ids, 12, max_tokens=2000)
        pending = core.dispatch(_core.Tokens(batch.x), routing, launch, _core.Outputs())
        synchronize()
    dist.barrier()
    if rank != 2:
        core.set_timeout(2.0)
        options = {"topk_idx": batch.ids, "num_tokens_per_expert": batch.ids.new_zeros(12), "num_worst_tokens": 2000}
        line = str(timeout_of(lambda: buffer.dispatch(batch.x, **options), core.check))
        assert line.startswith(f"DeepEP timeout for dispatch {'receivers' if rank else 'senders'}: ")
        assert SCANNER.match(line)
    dist.barrier()
    if rank == 2:
        assert "has given up" in str(timeout_of(lambda: pending.hook.receive(0), core.check))


def test_a_buffer_that_shrinks_says_so_in_each_line(capfd):
    def body(rank):
        batch = Batch([3, 3, 3, 3])
        buffer = deep_ep.Buffer(dist.group.WORLD, 0, 4 << 20, low_latency_mode=True, enable_shrink=True)
        dist.barrier()
        buffer._transport.core.set_timeout(2.0 if rank == 0 else 3600.0)
        if rank != 1:
            rows, _, handle, *_ = buffer.low_latency_dispatch(batch.x, batch.ids, 3, 12, use_fp8=False)
        if rank in (0, 3):
            buffer.low_latency_combine(rows, batch.ids, batch.weights, handle)
        if rank == 0:
            buffer.clean_low_latency_buffer(3, 256, 12)
        synchronize()
        buffer._transport.core.check()
        dist.barrier()

    run(4, body)
    lines = [line for line in capfd.readouterr().err.splitlines() if "ferry: rank 0" in line]
    assert [line.partition(": ferry: ")[0] for line in lines] == [
        "Warning: DeepEP timeout for dispatch receive, rank 0, local_expert_idx 0, src_rank 1",
        "Warning: DeepEP timeout for combine receive, rank 0, local_expert_idx 0, src_rank 2",
        "Warning: DeepEP timeout for barrier, rank 0, dst_rank 3",
    ]
    assert all(SCANNER.match(line) and "masked-survivable" in line for line in lines)


@one_node
def test_a_timeout_has_fields_a_logged_line_and_a_dump(tmp_path, capfd):
    def body(rank):
        os.environ["FERRY_DUMP_DIR"] = str(tmp_path / "dumps")
        logging.getLogger("ferry").addHandler(logging.FileHandler(log := tmp_path / f"{rank}.log"))
        batch = Batch([5, 6, 7])
        with ferry.Group() as group:
            group.dispatch(batch.x, batch.ids, num_experts=12)
            barrier = graphed(group.barrier)
            dist.barrier()
            group.set_timeout(0.5 if rank == 0 else 3600)
            if rank != 2:
                error = timeout_of(barrier, group.check)
                record = error.record
                assert (record.rank, record.operation, record.sequence, record.phase) == (rank, "barrier", 2, "headers")
                assert record.missing == (ferry.MissingRank(2, "headed", 2, 1, "finished dispatch 1", "alive", False),)
                assert (record.waited >= record.limit) == (rank == 0)
                source = (Path(__file__).parents[2] / record.file).read_text().splitlines()
                assert "FERRY_WAIT_FOR(header)" in source[record.line - 1]
                wait_until(log.read_text)
                assert log.read_text() == f"{error}\n"
            dist.barrier()

    run(3, body)
    assert "timed out" not in capfd.readouterr().err
    assert explain(tmp_path / "dumps", None, None) == 0
    assert capfd.readouterr().out.splitlines()[:2] == [
        "Root cause: rank 2 was alive but late in barrier 2. Last heard: finished dispatch 1.",
        "Victims: ranks 0-1.",
    ]


@ranks(2)
def test_a_dump_that_cannot_be_written_loses_nothing_else(rank):
    os.environ["FERRY_DUMP_DIR"] = f"{__file__}/dumps"
    with ferry.Group() as group:
        with pytest.raises(ferry.SystemFailure, match="Not a directory"):
            ferry.dump(f"{__file__}/dumps")
        if rank == 0:
            group.set_timeout(0.05)
            assert timeout_of(group.barrier, group.check).culprit == 1
        dist.barrier()


@cpu_only
def test_explain_reads_what_is_left_of_the_dumps(tmp_path, capsys):
    first, second = (path.read_text() for path in sorted(STORED.iterdir()))
    cause = "Root cause: rank 2 was alive but late in barrier 2. Last heard: finished dispatch 1."
    (tmp_path / "second.json").write_text(json.dumps(json.loads(second), indent=2))
    for size in range(len(first.rstrip())):
        (tmp_path / "first.json").write_text(first[:size])
        assert explain(tmp_path, None, None) == 0
        lines = capsys.readouterr().out.splitlines()
        assert lines[0] == cause
        assert "  Cut short: rank 0." in lines or lines[-1].startswith(f"Skipped {tmp_path / 'first.json'}")
        assert ("Victims: ranks 0-1." in lines) == (size > first.index(',"waited_ns":['))

    (tmp_path / "second.json").write_text(second.replace('"version":1', '"version":2'))
    (tmp_path / "first.json").write_text("[1, 2]")
    assert explain(tmp_path, None, None) == 1
    assert "it has version 2, and this Ferry reads 1" in capsys.readouterr().out


@cpu_only
@pytest.mark.parametrize("damage", [{"calls": [1]}, {"failure": {"missing": [2]}}, {"waited_ns": [float("inf")] * 3}])
def test_explain_skips_a_damaged_dump(
    tmp_path: Path, capsys: pytest.CaptureFixture[str], damage: dict[str, object]
) -> None:
    first, second = (json.loads(path.read_text()) for path in sorted(STORED.iterdir()))
    (tmp_path / "first.json").write_text(json.dumps(first | damage))
    (tmp_path / "second.json").write_text(json.dumps(second))
    assert explain(tmp_path, None, None) == 0
    assert f"Skipped {tmp_path / 'first.json'}: it is damaged" in capsys.readouterr().out


def test_explain_names_a_late_rank_and_draws_it(tmp_path):
    def body(rank):
        batch = Batch([4, 4, 4], ids=[5, 5, 0])
        with ferry.Group(sms=1) as group:
            for _ in range(100):
                dist.barrier()
                time.sleep(0.005 * (rank == 1))
                group.dispatch(batch.x, batch.ids, num_experts=12)
            synchronize()
            assert len(ferry.dump(tmp_path / "dumps")) == 1

    run(3, body)
    pictures = ["--trace", tmp_path / "trace.json", "--matrix", tmp_path / "waits.png"]
    command = [sys.executable, "-m", "ferry", "explain", tmp_path / "dumps", *pictures]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(re.match(r"Straggler: rank 1 arrives late, by ([\d.]+) ms a call", text)[1]) > 2.5
    assert "Load: rank 1 has the most picks, 2.00 times the mean" in text
    assert "  rank 1, local expert 1: 2400 picks, 66.7%" in text
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("dispatch") and event["dur"] > 0 for event in events) == 300
    assert (tmp_path / "waits.png").read_bytes().startswith(b"\x89PNG")


@cpu_only
@pytest.mark.parametrize(
    ("transfer", "verdict"), [(900_000, "Straggler: rank 1 transfers slowly, in 0.90 ms"), (110_000, "No straggler.")]
)
def test_explain_tells_a_slow_transfer_from_a_late_arrival(tmp_path, capsys, transfer, verdict):
    stored = json.loads(min(STORED.iterdir()).read_text())
    for rank, time_taken in enumerate((100_000, transfer, 100_000)):
        call = stored["calls"][0] | {"start_ns": 1, "headed_ns": 1000, "end_ns": 1000 + time_taken}
        dump = stored | {"rank": rank, "failure": None, "waited_ns": [900] * 3, "calls": [call]}
        (tmp_path / f"{rank}.json").write_text(json.dumps(dump))
    assert explain(tmp_path, None, None) == 0
    assert capsys.readouterr().out.startswith(verdict)


ONLY_REPLAYS = """
import sys, time, torch, torch.distributed as dist, deep_ep
dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
buffer = deep_ep.Buffer(dist.group.WORLD, 0, 4 << 20, low_latency_mode=True)
x, ids = torch.ones(2, 128, device="cuda").bfloat16(), torch.tensor([[0, 1]] * 2, device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    buffer.low_latency_dispatch(x, ids, 2, 2)
graph.replay()
torch.cuda.synchronize()
dist.barrier()
if dist.get_rank() == 0:
    graph.replay()
    torch.cuda.synchronize()
    time.sleep(8)
"""


@gpu_only
@pytest.mark.parametrize("setting", ["", "0"])
def test_a_process_that_only_replays_ends_with_the_cause(tmp_path, setting):
    settings = {"FERRY_EXIT_ON_FAILURE": setting, "FERRY_TIMEOUT": "3600", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", ONLY_REPLAYS, f"file://{tmp_path}/store"]
    programs = [
        subprocess.Popen([*command, str(rank)], env=os.environ | settings, stderr=subprocess.PIPE, text=True)
        for rank in range(2)
    ]
    logs = [program.communicate(timeout=120)[1] for program in programs]
    assert [program.returncode for program in programs] == [0 if setting else 1, 0]
    first = next(line for line in logs[0].splitlines() if "ferry:" in line)
    assert SCANNER.match(first)["source"] == "1"
    assert "rank 1 is dead" in first
