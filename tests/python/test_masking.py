"""Groups that go on without a lost rank: the native interface, and DeepEP's `enable_shrink`."""

import multiprocessing
import os
import signal

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry
from batch import Batch, same
from ferry._explain import explain
from ranks import DEVICE, graphed, ranks, run, synchronize, wait_until


def test_a_replacement_takes_a_dead_ranks_place(tmp_path, capsys):
    tokens = [7, 5, 9]

    def layer(group, batch):
        got = group.dispatch(batch.x, batch.ids, batch.weights, num_experts=12, max_tokens=9)
        return group.combine(got.rows, got.route, got.weights), group.lost_tokens(got.route)

    def member(rank):
        os.environ["FERRY_DUMP_DIR"] = str(tmp_path / "dumps")
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/first", rank=rank, world_size=3)
        batch = Batch(tokens)
        group = ferry.Group(on_loss="mask", store=dist.FileStore(str(tmp_path / "store")), timeout=3600)
        replay = graphed(lambda: layer(group, batch))
        out, lost = replay()
        same(out, batch.weighted())
        assert not lost.any()
        dist.barrier()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in range(2):
            out, lost = replay()
            same(out, batch.weighted(without=0))
            same(lost, batch.picks_on(0).any(1))
        assert [member.masked_since for member in group.members()] == [3, None, None]
        group.check()
        (tmp_path / "noticed").touch()
        wait_until(lambda: group.members()[0].rejoining)
        group.rejoin([0])
        same(replay()[0], batch.weighted())
        assert group.members()[0] == ferry.Member(None, False)

    def replacement():
        wait_until((tmp_path / "noticed").exists)
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/second", rank=0, world_size=1)
        batch = Batch(tokens)
        group = ferry.Group(ferry.Replacement(dist.FileStore(str(tmp_path / "store")), 0))
        same(layer(group, batch)[0], batch.weighted())

    def outside_mps(body, *arguments):
        os.environ["CUDA_MPS_PIPE_DIRECTORY"] = "/nonexistent"  # killing one client can take the others with it
        body(*arguments)

    jobs = [(member, 0), (member, 1), (member, 2), (replacement,)]
    processes = [multiprocessing.get_context("fork").Process(target=outside_mps, args=job) for job in jobs]
    try:
        for process in processes:
            process.start()
        wait_until(lambda: all(process.exitcode is not None for process in processes))
    finally:
        for process in processes:
            process.kill()
    assert [process.exitcode for process in processes] == [-signal.SIGKILL, 0, 0, 0]
    assert explain(tmp_path / "dumps", None, None) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Root cause: rank 0 was dead in dispatch 3.")
    assert "  rank 1 masked it while waiting for headers in dispatch 3" in lines


@ranks(3)
def test_gradients_go_on_when_a_rank_is_lost_before_the_backward_pass(rank):
    batch = Batch([6, 4, 5], dtype=torch.float32)
    x = batch.x.clone().requires_grad_()
    with ferry.Group(on_loss="mask") as group:
        got = group.dispatch(x, batch.ids, batch.weights, num_experts=12)
        out = group.combine(got.rows * 2, got.route, got.weights)
        synchronize()
        dist.barrier()
        group.mask(1)
        if rank == 1:
            synchronize()
            with pytest.raises(ferry.Timeout, match="rank 1 has masked itself"):
                group.check()
        else:
            out.backward(batch.x)
            same(x.grad, 2 * batch.weighted(without=1))
        dist.barrier()


@ranks(3)
def test_the_mask_calls_of_a_buffer(rank):
    batch = Batch([4, 2, 3])
    buffer = deep_ep.Buffer(dist.group.WORLD, 0, 4 << 20, low_latency_mode=True, enable_shrink=True)
    status = torch.full((3,), 7, dtype=torch.int32, device=DEVICE)

    def step():
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            batch.x, batch.ids, 4, 12, use_fp8=False, return_recv_hook=True
        )
        hook()
        out = buffer.low_latency_combine(rows, batch.ids, batch.weights, handle)[0]
        buffer.low_latency_query_mask_buffer(status)
        return out

    replay = graphed(step)
    for unmask in (buffer.low_latency_clean_mask_buffer, lambda: buffer.low_latency_update_mask_buffer(0)):
        buffer.low_latency_update_mask_buffer(0, True)
        for _ in range(3 * (rank != 0)):
            same(replay(), batch.weighted(without=0))
            assert status.tolist() == [1, 0, 0]
        buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
        unmask()
        same(replay(), batch.weighted())
        assert status.tolist() == [0, 0, 0]
        dist.barrier()


def test_wrong_uses_are_named(tmp_path):
    def body(rank):
        def fails(text, call):
            with pytest.raises(ferry.InvalidArgument, match=text):
                call()

        store = dist.FileStore(str(tmp_path / "store"))
        fails("on_loss is 'ignore'", lambda: ferry.Group(on_loss="ignore"))
        fails("store is a FileStore; expected", lambda: ferry.Group(store=store))
        fails("needs the store of a group", lambda: ferry.Group(ferry.Replacement(store, 0)))
        fails("does not mask", ferry.Group().members)
        fails("enable_shrink=True", deep_ep.Buffer(dist.group.WORLD, 1 << 20).low_latency_clean_mask_buffer)
        group = ferry.Group(on_loss="mask", store=store)
        fails("no rank 1 among 1", lambda: ferry.Group(ferry.Replacement(store, 1)))
        fails("still has this rank", lambda: ferry.Group(ferry.Replacement(store, 0)))
        fails("expected 0 to 0", lambda: group.mask(2**40))
        fails("expected 0 to 0", lambda: group.rejoin(0))
        fails("route is None", lambda: group.lost_tokens(None))
        buffer = deep_ep.Buffer(dist.group.WORLD, 1 << 20, enable_shrink=True)
        fails("mask_status of dtype", lambda: buffer.low_latency_query_mask_buffer(torch.zeros(1, device=DEVICE)))
        group.barrier()
        synchronize()
        group.check()

    run(1, body)
