"""`deep_ep.Buffer`, normal and low-latency, and what its clients rely on."""

import itertools
import os
import tempfile
import threading
import time

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry
from batch import Batch, quantized, same
from ranks import DEVICE, ON_GPU, graphed, ranks, refused, synchronize, take_away


def dispatch(buffer, batch, with_ids=True, previous_event=None, async_finish=False, **options):
    of_ranks, _, of_experts, mask, event = buffer.get_dispatch_layout(
        batch.ids, batch.experts, previous_event, async_finish
    )
    if with_ids:
        options |= {"topk_idx": batch.ids, "topk_weights": batch.weights}
    return buffer.dispatch(
        batch.x, None, of_ranks, None, mask, of_experts, previous_event=event, async_finish=async_finish, **options
    )


def low_latency(tokens=8, hidden=256, **options):
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(tokens, hidden, dist.get_world_size(), 12)
    return deep_ep.Buffer(group=dist.group.WORLD, num_rdma_bytes=size, low_latency_mode=True, **options)


@ranks(3)
def test_layout_mask_and_worst_case(rank):
    batch = Batch([400, 0, 90], experts=11)
    buffer = deep_ep.Buffer(dist.group.WORLD, 1024)  # far less than the batch
    of_ranks, of_nodes, of_experts, mask, event = buffer.get_dispatch_layout(batch.ids, 11)
    goes = [[owner in {batch.owners[e] for e in row if e >= 0} for owner in range(3)] for row in batch.ids.tolist()]
    assert (mask.tolist(), of_ranks.tolist(), of_nodes, event.event) == (goes, mask.sum(0).tolist(), None, None)
    assert of_experts.tolist() == [(batch.ids == expert).sum() for expert in range(11)]

    here = batch.tokens_here()
    rows, ids, weights, counts, handle, _ = dispatch(buffer, batch, with_ids=False, expert_alignment=8)
    assert (ids, weights, counts) == (None, None, batch.counts(8))
    assert handle[0][:, rank].tolist() == [sum(source <= r for source, _ in here) for r in range(3)]
    same(rows, batch.rows_of(here))
    same(buffer.combine(rows, handle, bias=batch.x)[0], batch.once_a_rank() + batch.x)

    rows, ids, weights, counts, handle, _ = dispatch(buffer, batch, num_worst_tokens=480)
    assert (len(rows), counts) == (480, [])
    batch.check_compact(rows, ids, weights)
    same(buffer.combine(rows, handle, torch.ones_like(weights))[1], mask.sum(1, keepdim=True).float().expand(-1, 3))
    with pytest.raises(ferry.Refused, match="rank 0"):
        dispatch(buffer, batch, num_worst_tokens=100)
        synchronize()
        buffer.clean_low_latency_buffer(0, 0, 0)


@ranks(2)
def test_sglang_switches_between_modes(rank):
    config = deep_ep.Config(num_sms=24, num_max_nvl_chunked_send_tokens=6, num_max_nvl_chunked_recv_tokens=256)
    buffer = low_latency(num_nvl_bytes=config.get_nvl_buffer_size_hint(512, 2), allow_mnnvl=True, use_fabric=True)
    assert (buffer.low_latency_mode, buffer.group_size, deep_ep.Buffer.num_sms) == (True, 2, 20)
    decode = Batch([8, 3])

    def step():
        rows, counts, handle, _, hook = buffer.low_latency_dispatch(
            decode.x, decode.ids, 8, 12, use_fp8=False, return_recv_hook=True
        )
        hook()
        out, event, _ = buffer.low_latency_combine(rows, decode.ids, decode.weights, handle, async_finish=True)
        event.current_stream_wait()
        return rows, counts, out

    replay = graphed(step)
    for seed in range(3):
        prefill = Batch([200, 150], seed=seed)
        rows, ids, weights, counts, handle, event = dispatch(
            buffer, prefill, previous_event=buffer.capture(), async_finish=True, expert_alignment=128, config=config
        )
        event.current_stream_wait()
        assert counts == prefill.counts(128)
        prefill.check_compact(rows, ids, weights)
        result = rows.clone()
        rows.set_(torch.empty(0, dtype=rows.dtype, device=DEVICE))
        out, _, event = buffer.combine(result, handle, previous_event=buffer.capture(), async_finish=True)
        with event:
            pass
        same(out, prefill.once_a_rank())

        buffer.clean_low_latency_buffer(8, 256, 12)
        decode.become(Batch([8, 3], seed=seed))
        rows, counts, out = replay()
        decode.check_slabs(rows, counts)
        same(out, decode.weighted())


@ranks(2)
def test_vllm_drives_one_buffer_from_two_threads(rank):
    buffer = deep_ep.Buffer(group=dist.group.WORLD, num_nvl_bytes=1 << 30, num_qps_per_rank=1, explicitly_destroy=True)
    batches = [Batch([33, 0], seed=1), Batch([70, 90], seed=2)]
    turns = [threading.Semaphore(1), threading.Semaphore(0)]
    outs = [None, None]
    device = torch.cuda.current_device() if ON_GPU else None

    def micro_batch(index):
        with torch.cuda.device(device if ON_GPU else -1):
            turns[index].acquire(timeout=60)
            rows, _, _, _, handle, _ = dispatch(buffer, batches[index], previous_event=buffer.capture())
            turns[1 - index].release()
            turns[index].acquire(timeout=60)
            outs[index] = buffer.combine(rows, handle, previous_event=buffer.capture())[0]
            turns[1 - index].release()

    threads = [threading.Thread(target=micro_batch, args=(index,)) for index in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for batch, out in zip(batches, outs, strict=True):
        same(out, batch.once_a_rank())
    buffer.destroy()


@ranks(2)
def test_vllm_keeps_two_receives_pending_and_zeroes_the_buffer(rank):
    buffer = low_latency()
    batches = [Batch([8, 0], seed=1), Batch([5, 7], seed=2)]
    for _ in range(2):
        # Rank 1 sends only once rank 0 has sent both, so a send waits for no one.
        if rank == 1:
            dist.barrier()
        sent = [buffer.low_latency_dispatch(b.x, b.ids, 8, 12, use_fp8=False, return_recv_hook=True) for b in batches]
        if rank == 0:
            synchronize()
            dist.barrier()
        scratch = buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True)
        assert scratch.zero_().numel() == buffer.num_rdma_bytes
        for batch, (rows, counts, handle, _, receive) in zip(batches, sent, strict=True):
            receive()
            batch.check_slabs(rows, counts)
            out = torch.empty_like(batch.x)
            returned, _, hook = buffer.low_latency_combine(
                rows, batch.ids, batch.weights, handle, return_recv_hook=True, out=out
            )
            hook()
            assert returned is out
            same(out, batch.weighted())
    assert buffer.get_local_buffer_tensor(torch.int32, torch.Size((2, 3)), 8, True).data_ptr() == scratch.data_ptr() + 8


@ranks(2)
def test_megatron_backward_on_a_larger_buffer(rank):
    def buffer_for(hidden_bytes):
        config = deep_ep.Buffer.get_dispatch_config(2)
        sizes = config.get_nvl_buffer_size_hint(hidden_bytes, 2), config.get_rdma_buffer_size_hint(hidden_bytes, 2)
        buffer = deep_ep.Buffer(dist.group.WORLD, *sizes)
        assert (buffer.group, buffer.num_nvl_bytes, buffer.num_rdma_bytes) == (dist.group.WORLD, *sizes)
        return buffer

    batch = Batch([300, 200])
    before = deep_ep.utils.EventOverlap(deep_ep.utils.EventHandle())
    rows, _, weights, _, handle, event = dispatch(buffer_for(512), batch, previous_event=before, async_finish=True)
    event.current_stream_wait()
    kept = take_away(rows)

    larger = buffer_for(16384)
    again, *nothing, _ = larger.dispatch(batch.x, handle=handle)
    assert nothing == [None] * 4
    same(again, kept)
    out, back, _ = larger.combine(kept, handle, topk_weights=weights)
    same(out, batch.once_a_rank())
    same(back, batch.weights * (batch.ids >= 0))


@ranks(2)
def test_low_latency_scales_of_a_full_decode_batch(rank):
    batch = Batch([128, 120], experts=40, picks=8, hidden=7168)
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, 2, 40)
    buffer = deep_ep.Buffer(dist.group.WORLD, 0, size, low_latency_mode=True)
    noise = torch.Generator().manual_seed(0)
    for ue8m0, split in itertools.product((False, True), repeat=2):
        # Each group of each token gets a random scale.
        all_x = [
            x * 2 ** torch.randint(20, (len(x), 56), generator=noise).repeat_interleave(128, 1) for x in batch.all_x
        ]
        (_, scales), counts, _, _, hook = buffer.low_latency_dispatch(
            all_x[rank].to(DEVICE), batch.ids, 128, 40, round_scale=ue8m0, use_ue8m0=ue8m0, return_recv_hook=split
        )
        if split:
            hook()
        batch.check_slabs(scales, counts, [quantized(x, ue8m0, packed=ue8m0)[1] for x in all_x])


@ranks(3)
def test_low_latency_formats_handle_and_statistics(rank):
    batch = Batch([8, 0, 5], hidden=1024)
    buffer = low_latency(hidden=1024)
    load = torch.zeros(4, dtype=torch.int32, device=DEVICE)
    waits = torch.zeros(3, dtype=torch.int64, device=DEVICE)
    for late, (round_scale, ue8m0) in enumerate(((False, False), (True, False), (True, True))):
        dist.barrier()
        time.sleep(0.5 * (rank == late))
        (rows, scales), counts, handle, event, hook = buffer.low_latency_dispatch(
            batch.x, batch.ids, 8, 12, load, waits, round_scale=round_scale, use_ue8m0=ue8m0
        )
        assert (event.event, hook, rows.shape, counts.dtype) == (None, None, (4, 24, 1024), torch.int32)
        assert scales.mT.is_contiguous()
        every_rows, every_scales = zip(*(quantized(x, round_scale, packed=ue8m0) for x in batch.all_x), strict=True)
        batch.check_slabs(rows, counts, every_rows)
        batch.check_slabs(scales, counts, every_scales)
    assert load.tolist() == [3 * count for count in batch.counts()]
    assert waits.sign().tolist() == [peer != rank for peer in range(3)]

    sources, ranges, *sizes = handle
    assert sizes == [8, 1024, 12]
    for expert, picks in enumerate(batch.picks_here()):
        assert sources[expert, : len(picks)].tolist() == [token for _, token, _ in picks]
        counts = [sum(source == r for source, _, _ in picks) for r in range(3)]
        starts = [0, *itertools.accumulate(counts)]
        assert ranges[expert].tolist() == [start << 32 | count for start, count in zip(starts, counts, strict=False)]

    rows, _, handle, _, _ = buffer.low_latency_dispatch(batch.x, batch.ids, 8, 12, use_fp8=False)
    for factor in (2, 4):
        buffer.get_next_low_latency_combine_buffer(handle)[:] = factor * rows
        out, _, _ = buffer.low_latency_combine(rows, batch.ids, batch.weights, handle, use_logfmt=True, zero_copy=True)
        same(out, factor * batch.weighted())


@pytest.mark.parametrize(
    ("hidden", "picks", "splits"), [(8, 8, True), (2880, 8, True), (9000, 8, True), (2880, 9, False)]
)
@ranks(2)
def test_the_size_hint_is_just_enough_for_hooks(rank, hidden, picks, splits):
    log = tempfile.TemporaryFile()  # noqa: SIM115
    os.dup2(log.fileno(), 2)
    batch = Batch([7, 7], experts=20, picks=picks, hidden=hidden, ids=list(range(picks)))
    buffer = low_latency(7, hidden)
    rows, _, handle, _, hook = buffer.low_latency_dispatch(
        batch.x, batch.ids, 7, 20, use_fp8=False, return_recv_hook=True
    )
    hook()
    out, _, hook = buffer.low_latency_combine(rows, batch.ids, batch.weights, handle, return_recv_hook=True)
    hook()
    same(out, batch.weighted())
    log.seek(0)
    assert log.read().count(b"sends receive at once") == (not splits)


@pytest.mark.parametrize("with_hook", [False, True])
@ranks(2)
def test_wrong_low_latency_arguments(rank, with_hook):
    batch = Batch([5, 6])
    buffer = low_latency()
    rows, _, handle, _, _ = buffer.low_latency_dispatch(batch.x, batch.ids, 8, 12, use_fp8=False)
    there = (
        buffer.low_latency_dispatch,
        {"x": batch.x, "topk_idx": batch.ids, "num_max_dispatch_tokens_per_rank": 8, "num_experts": 12},
    )
    back = (
        buffer.low_latency_combine,
        {"x": rows, "topk_idx": batch.ids, "topk_weights": batch.weights, "handle": handle},
    )
    for (call, good), wrong, text in (
        (there, {"x": batch.x.long()}, "passed x of dtype torch.int64; expected torch.bfloat16 or"),
        (there, {"num_max_dispatch_tokens_per_rank": 5}, "passed 6 tokens, capacity is 5"),
        (back, {"x": rows[:, 1:]}, "passed x of shape [6, 15, 256]; expected slabs of 16 rows"),
        (back, {"x": rows.transpose(0, 1).contiguous().transpose(0, 1)}, "expected no gaps between its slabs"),
        (back, {"out": batch.x[1:]}, "passed out of shape [5, 256]; expected [6, 256]"),
        (back, {"overlap": True, "comp_signal": None}, "drop --enable-single-batch-overlap"),
        (back, {"handle": None}, "passed None for handle"),
        (back, {"zero_copy": True}, "get_next_low_latency_combine_buffer"),
    ):
        with refused(rank, 1, text, buffer._transport.core.check):
            hook = call(**(good | wrong if rank == 1 else good), return_recv_hook=with_hook)[-1]
            if with_hook:
                hook()
    same(buffer.low_latency_combine(**back[1], overlap=False, block_m=64)[0], batch.weighted())


@ranks(2)
def test_a_wrong_argument_leaves_another_pending_call_alone(rank):
    batch = Batch([8, 8], picks=8)
    buffer = low_latency()
    wrong = batch.x.double() if rank == 1 else batch.x
    hook = buffer.low_latency_dispatch(wrong, batch.ids, 8, 12, return_recv_hook=True)[-1]
    rows, counts, _, _, receive = buffer.low_latency_dispatch(
        batch.x, batch.ids, 8, 12, use_fp8=False, return_recv_hook=True
    )
    with refused(rank, 1, "passed x of dtype torch.float64", buffer._transport.core.check):
        hook()
    receive()
    batch.check_slabs(rows, counts)
