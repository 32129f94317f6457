"""Wrong arguments, late ranks, Ctrl-C, and leaving."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry
from batch import Batch, same
from ranks import DEVICE, ON_GPU, cpu_only, exit_codes, ranks, refused, synchronize

ELSEWHERE = "cpu" if ON_GPU else "meta"


def round_trip(group, batch):
    got = group.dispatch(batch.x, batch.ids, batch.weights, num_experts=batch.experts)
    same(group.combine(got.rows, got.route, got.weights), batch.weighted())
    return got


@pytest.mark.parametrize("training", [False, True])
@ranks(2)
def test_a_wrong_argument_of_dispatch(rank, training):
    batch = Batch([5, 6])
    good = {"x": batch.x, "picks": batch.ids, "weights": batch.weights.requires_grad_(training), "num_experts": 12}
    with ferry.Group() as group:
        for wrong, text in (
            ({"x": [1.0]}, "passed a list for x; expected a tensor"),
            ({"x": batch.x[0]}, "passed x of shape [256]; expected 2 dimensions"),
            ({"x": batch.x[:, ::2]}, "passed x with strides (256, 2); expected contiguous rows"),
            ({"x": batch.x.to(ELSEWHERE)}, f"passed x on device {ELSEWHERE}; expected {group.device}"),
            ({"x": batch.x.to_sparse()}, "passed x that is sparse"),
            ({"x": batch.x.int(), "quantize": "fp8"}, "passed x of dtype torch.int32; expected torch.bfloat16 or"),
            ({"x": batch.x.clone().requires_grad_(), "quantize": "fp8"}, "passed an x that requires gradients"),
            ({"picks": batch.ids.float()}, "passed picks of dtype torch.float32; expected torch.int64 or"),
            ({"picks": batch.ids[1:]}, "passed picks of shape [5, 3]; expected [6, any]"),
            ({"picks": None}, "passed None for picks"),
            ({"weights": batch.weights.double()}, "passed weights of dtype torch.float64; expected torch.float32"),
            ({"weights": batch.weights[:, :2]}, "passed weights of shape [6, 2]; expected [6, 3]"),
            ({"num_experts": 12.0}, "passed 12.0 for num_experts"),
            ({"num_experts": 2**40}, f"passed {2**40} for num_experts"),
            ({"layout": "dense"}, "passed 'dense' for layout"),
            ({"quantize": "fp4"}, "passed 'fp4' for quantize"),
            ({"quantize": "fp8", "scale_group": 64}, "passed 64 for scale_group; expected 128, 32 or"),
            ({"quantize": "nvfp4", "scale_group": "token"}, "for scale_group; expected 16"),
            ({"scale_group": 32}, "passed a scale_group, and no quantizer"),
            ({"global_scale": batch.x[0, :1].float()}, "passed a global scale, which only NVFP4 takes"),
            ({"scale_order": "swizzled"}, "passed 'swizzled' for scale_order"),
            ({"alignment": None}, "passed None for alignment"),
            ({"max_tokens": 5}, "passed 6 tokens, capacity is 5"),
            ({"placement": [0] * 12}, "passed a list for placement"),
            ({"sms": -1}, "passed -1 for sms"),
        ):
            with refused(rank, 1, text, group.check):
                group.dispatch(**(good | wrong if rank == 1 else good))
        round_trip(group, batch)


@ranks(2)
def test_a_wrong_argument_of_combine(rank):
    batch = Batch([5, 6])
    with ferry.Group() as group:
        got = round_trip(group, batch)
        good = {"rows": got.rows, "route": got.route}
        for wrong, text in (
            ({"rows": got.rows.to(torch.float8_e4m3fn)}, "passed rows of dtype torch.float8_e4m3fn; expected"),
            ({"rows": got.rows[1:]}, "256]; expected ["),
            ({"route": got}, "passed a Received for route"),
            ({"weights": got.weights[:, None]}, "expected 1 dimension"),
            ({"bias": batch.x.float()}, "passed bias of dtype torch.float32; expected torch.bfloat16"),
            ({"bias": (batch.x, batch.x)}, "passed a tuple for bias; expected a tensor"),
            ({"weights": got.weights, "round_once": True}, "would round twice"),
        ):
            with refused(rank, 0, text, group.check):
                group.combine(**(good | wrong if rank == 0 else good))
        round_trip(group, batch)


@ranks(2)
def test_a_bad_id_is_named_on_every_rank(rank):
    batch = Batch([5, 6])
    with ferry.Group() as group:
        ids = batch.ids.index_fill(0, torch.tensor([2], device=DEVICE), 2**32 + 1) if rank == 1 else batch.ids
        with pytest.raises(ferry.Refused, match=str(2**32 + 1)) as caught:
            group.dispatch(batch.x, ids, num_experts=12)
        assert caught.value.culprit == 1
        round_trip(group, batch)


@ranks(2)
def test_no_memory_for_the_output(rank):
    def exhausted(*form):
        raise torch.OutOfMemoryError("no room")

    batch = Batch([5, 6])
    with ferry.Group() as group:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(torch.OutOfMemoryError if rank else ferry.Refused):
            if rank == 1:
                patch.setattr(group._engine, "row_makers", (exhausted, exhausted))
            group.dispatch(batch.x, batch.ids, num_experts=12)
            synchronize()
            group.check()
        round_trip(group, batch)


@ranks(2)
def test_no_memory_for_the_expected_output(rank):
    def at_most_20_rows(sizes, strides, dtype):
        if sizes[0] > 20:
            raise torch.OutOfMemoryError("no room")
        return torch.empty_strided(sizes, strides, dtype=dtype, device=DEVICE)

    large, small = (Batch([tokens, tokens], ids=[0, 6, -1]) for tokens in (40, 10))
    with ferry.Group() as group, pytest.MonkeyPatch.context() as patch:
        for _ in range(2):
            group.dispatch(large.x, large.ids, num_experts=12)
        patch.setattr(group._engine, "row_makers", (at_most_20_rows, at_most_20_rows))
        with pytest.raises(ferry.Refused, match="alignment"):
            group.dispatch(small.x, small.ids, num_experts=12, alignment=1 + rank)
        got = group.dispatch(small.x, small.ids, small.weights, num_experts=12)
        small.check_grouped(got.rows, got.route.expert_ends, got.weights)


@ranks(2)
def test_no_memory_at_all_while_sizes_are_steady(rank):
    def unless_full(*form, make=torch.empty_strided, **options):
        if full:
            raise torch.OutOfMemoryError("no room")
        return make(*form, **options)

    batch, full = Batch([5, 6]), False
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty_strided", unless_full)
        with ferry.Group() as group:
            for _ in range(2):
                round_trip(group, batch)
            full = rank == 1
            with pytest.raises(torch.OutOfMemoryError if rank else ferry.Refused):
                round_trip(group, batch)
            full = False
            round_trip(group, batch)


@ranks(2)
def test_a_late_rank_holds_up_no_other_thread(rank):
    """The late rank comes only when the other's second thread has run."""
    batch = Batch([5, 6])
    with ferry.Group(timeout=10) as group:
        if rank == 0:
            ticker = threading.Thread(target=lambda: [time.sleep(0.01) for _ in range(100)] and dist.barrier())
            ticker.start()
        else:
            dist.barrier()
        round_trip(group, batch)
        if rank == 0:
            ticker.join()


@ranks(2)
def test_ctrl_c(rank):
    batch = Batch([5, 6])
    with ferry.Group(timeout=3600) as group:
        if rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                round_trip(group, batch)
        group.reset()
        round_trip(group, batch)


@ranks(2)
def test_ctrl_c_while_the_expected_outputs_are_made(rank):
    def interrupted(*form):
        raise KeyboardInterrupt

    batch = Batch([5, 6])
    with ferry.Group(timeout=3600) as group:
        for _ in range(2):
            round_trip(group, batch)
        if rank == 0:
            with mock.patch.object(group._engine, "row_makers", (interrupted,) * 2), pytest.raises(KeyboardInterrupt):
                round_trip(group, batch)
        dist.barrier()
        group.reset()
        round_trip(group, batch)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
@ranks(1)
def test_a_split_send_leaves_all_but_ctrl_c_to_its_hook(rank, failure):
    def unless_failing(*form, make=torch.empty_strided, **options):
        if failing:
            raise failure
        return make(*form, **options)

    batch, failing = Batch([5]), False
    with mock.patch.object(torch, "empty_strided", unless_failing):
        buffer = deep_ep.Buffer(dist.group.WORLD, 0, 1 << 20, low_latency_mode=True)
    failing = True

    def send():
        return buffer.low_latency_dispatch(batch.x, batch.ids, 8, 12, use_fp8=False, return_recv_hook=True)[-1]

    if failure is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            send()
    else:
        hook = send()
        with pytest.raises(ferry.Error, match="OutOfMemoryError"):
            hook()


@ranks(2)
def test_a_rank_that_never_calls(rank):
    os.environ["FERRY_TIMEOUT"] = "2"
    batch = Batch([5, 6])
    dist.barrier()
    with ferry.Group() as group:
        if rank == 0:
            with pytest.raises(ferry.Timeout, match="rank 1 did not make the call within 2 s") as caught:
                round_trip(group, batch)
            assert caught.value.culprit == 1
        dist.barrier()
        group.reset()
        round_trip(group, batch)


@ranks(2)
def test_a_rank_that_never_joins(rank):
    if rank == 0:
        with pytest.raises(ferry.Timeout, match="rank 1 did not join"):
            ferry.Group(timeout=0.2)
    dist.barrier()


def test_no_process_group():
    with pytest.raises(ferry.InvalidArgument, match="init_process_group"):
        ferry.Group(device="cpu")


@ranks(2)
def test_one_ranks_bad_setting_fails_all(rank):
    for settings, options, text in (
        ({"FERRY_TIMEOUT": "soon"}, {}, "FERRY_TIMEOUT is 'soon'"),
        ({"FERRY_TIMEOUT": "5e8"}, {}, "FERRY_TIMEOUT is '5e8'; expected a number from 0.001 to 1e+07"),
        ({"FERRY_DEVICE": "tpu"}, {}, "FERRY_DEVICE is 'tpu'"),
        ({}, {"sms": "4"}, "sms is '4'"),
        ({}, {"device": "meta"}, "the device is meta"),
    ):
        with mock.patch.dict(os.environ, settings if rank else {}), pytest.raises(ferry.InvalidArgument) as caught:
            ferry.Group(**options if rank else {})
        assert f"set-up failed on rank 1: {text}" in str(caught.value)


@ranks(2)
def test_groups_leave_nothing_behind(rank):
    def held():
        gc.collect()
        maps = Path("/proc/self/maps").read_text().count("memfd:")
        return maps, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    def reserved():
        return torch.cuda.memory_reserved() if ON_GPU else 0

    batch = Batch([5, 6])
    for turn in range(101):
        if turn == 5:
            before, device_before = held(), reserved()
        if turn % 2:
            deep_ep.ElasticBuffer(dist.group.WORLD).dispatch(batch.x, batch.ids, num_experts=12)
        else:
            with ferry.Group() as group:
                round_trip(group, batch)
    after = held()
    dist.barrier()  # a peer that left would close a socket here
    assert after == before
    assert reserved() <= device_before


@ranks(3)
def test_destroy_in_any_order_twice_and_after_the_process_group(rank):
    batch = Batch([5, 6, 7])
    buffer = deep_ep.ElasticBuffer(dist.group.WORLD, explicitly_destroy=True)
    rows, ids, *_ = buffer.dispatch(batch.x, batch.ids, num_experts=12)
    dist.barrier()
    time.sleep(0.2 * (2 - rank))
    dist.destroy_process_group()
    buffer.destroy()
    buffer.destroy()
    batch.check_compact(rows, ids)


LEAVES_IT_OPEN = """
import sys, torch, torch.distributed as dist, ferry
if sys.argv[1] == "mpi":
    from mpi4py import MPI
    group = ferry.Group(MPI.COMM_WORLD)
else:
    dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
    group = ferry.Group()
x = torch.full((3, 8), group.rank + 1.0, device=group.device)
got = group.dispatch(x, torch.tensor([[0, 1]] * 3, device=group.device), num_experts=2)
assert got.rows[:, 0].tolist() == [1, 1, 1, 2, 2, 2]
"""


def test_a_program_that_closes_nothing_exits_cleanly(tmp_path):
    assert exit_codes(LEAVES_IT_OPEN, tmp_path) == [0, 0]


@cpu_only
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs MPI")
@pytest.mark.parametrize("node", ["one", "$OMPI_COMM_WORLD_RANK"])
def test_a_group_from_an_mpi_communicator(node):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"]
    on_node = ["sh", "-c", f'FERRY_NODE={node} exec "$@"', "sh"]
    subprocess.run([*mpirun, *on_node, sys.executable, "-c", LEAVES_IT_OPEN, "mpi"], check=True, timeout=120)
