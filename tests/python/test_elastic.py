"""`deep_ep.ElasticBuffer` and `EPBuffer`, and what their clients rely on."""

import inspect
import itertools
import weakref

import pytest
import torch
import torch.distributed as dist

import deep_ep
import deep_ep_cpp
import ferry
from batch import Batch, aligned, quantized, same
from ranks import DEVICE, ON_GPU, graphed, one_node, ranks, refused, take_away


def elastic(tokens=16, kind=deep_ep.ElasticBuffer, **options):
    return kind(dist.group.WORLD, num_max_tokens_per_rank=tokens, hidden=256, num_topk=3, **options)


def dispatch(buffer, batch, **options):
    return buffer.dispatch(batch.x, batch.ids, batch.weights, num_experts=batch.experts, **options)


def test_what_clients_probe():
    assert deep_ep_cpp.Config is deep_ep.Config
    assert deep_ep_cpp.EventHandle is deep_ep.utils.EventHandle
    assert not issubclass(deep_ep.EPBuffer, deep_ep.ElasticBuffer)
    assert "defer_epilogue" in inspect.signature(deep_ep.EPBuffer.dispatch).parameters
    assert "defer_epilogue" not in inspect.signature(deep_ep.ElasticBuffer.dispatch).parameters
    assert "overlap" not in inspect.signature(deep_ep.Buffer.low_latency_combine).parameters
    assert not hasattr(deep_ep, "HybridEPBuffer")
    assert not hasattr(deep_ep.ElasticBuffer, "engram_fetch")
    assert not hasattr(deep_ep.EPBuffer, "lb_reduce_grads")


@one_node
@ranks(3)
def test_the_handle(rank):
    batch = Batch([16, 0, 9], experts=11)
    buffer = elastic()
    assert weakref.ref(buffer)() is buffer
    assert buffer.get_physical_domain_size() == deep_ep.get_logical_domain_size(buffer.group) == (1, 3)
    assert 1 <= buffer.get_theoretical_num_qps(buffer.get_theoretical_num_sms(11, 3)) <= buffer.num_allocated_qps
    load = torch.ones(len(batch.local), dtype=torch.int32, device=DEVICE)
    rows, ids, weights, handle, event = dispatch(
        buffer, batch, expert_alignment=4, cumulative_local_expert_recv_stats=load
    )
    buffer.barrier(with_cpu_sync=True)

    assert event.event is None
    batch.check_compact(rows, ids, weights)
    assert (load - 1).tolist() == handle.num_unaligned_recv_tokens_per_expert.tolist() == batch.counts()
    assert handle.num_recv_tokens_per_expert_list == batch.counts(4)
    assert handle.psum_num_recv_tokens_per_expert.tolist() == list(itertools.accumulate(batch.counts(4)))
    here = batch.tokens_here()
    assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == [sum(s <= r for s, _ in here) for r in range(3)]
    assert handle.recv_src_metadata[:, 0].tolist() == [16 * source + token for source, token in here]
    assert handle.num_recv_tokens == len(here)
    for owner in range(3):
        slots = handle.dst_buffer_slot_idx.cpu()[torch.tensor([*batch.owners, -1])[batch.ids.cpu()] == owner]
        assert slots[slots >= 0].tolist() == list(range((slots >= 0).sum()))
    assert (handle.dst_buffer_slot_idx >= 0).sum() == sum(
        len({batch.owners[e] for e in row if e >= 0}) for row in batch.ids.tolist()
    )

    chosen = batch.ids.clone()
    batch.ids.zero_()
    same(handle.topk_idx, chosen)
    assert dispatch(buffer, batch, do_handle_copy=False)[3].topk_idx is batch.ids


@ranks(2)
def test_handles_while_sizes_hold_and_jump(rank):
    buffer = elastic(tokens=64)
    for expand in (False, True):
        for seed, tokens in enumerate((60, 64, 56, 20, 18, 64)):
            batch = Batch([tokens, tokens], seed=seed, ids=[0, 6, -1])
            rows, _, _, handle, _ = dispatch(buffer, batch, do_expand=expand)
            same(buffer.combine(rows, handle)[0], batch.once_a_rank())
            assert handle.num_recv_tokens == len(rows) == 2 * tokens
            assert handle.recv_src_metadata[:, 0].tolist() == [64 * s + t for s, t in batch.tokens_here()]
            same(buffer.combine(rows, handle)[0], batch.once_a_rank())


@ranks(2)
def test_sm_counts(rank):
    class Spy:
        def __getattr__(self, name):
            return getattr(ferry._core, name)

        def Launch(self, stream, after, sms, *rest):
            launched.append(sms)
            return ferry._core.Launch(stream, after, sms, *rest)

    launched = []
    deep_ep._transport._core = Spy()
    batch = Batch([5, 6])
    buffer = elastic()
    buffer._transport.max_sms = 64  # on a CPU, the cores would hide every choice
    estimate = buffer.get_theoretical_num_sms(12, 3)
    assert dispatch(buffer, batch)[3].num_sms == estimate
    handle = dispatch(buffer, batch, num_sms=5, do_expand=True, expert_alignment=8)[3]
    rows, ids, _, again, _ = buffer.dispatch(batch.x, handle=handle)
    assert (ids, again) == (None, handle)
    batch.check_grouped(rows, handle.psum_num_recv_tokens_per_expert)
    buffer.dispatch(batch.x, handle=handle, num_sms=3)
    buffer.combine(rows, handle)
    same(buffer.combine(rows, handle, num_sms=7)[0], batch.once_a_pick())
    assert launched == [estimate, 5, 5, 3, 5, 7]


@ranks(3)
def test_sglang_decode_and_prefill(rank):
    buffer = elastic(use_fp8_dispatch=True, prefer_overlap_with_compute=False, allow_hybrid_mode=False, sl_idx=0)
    assert buffer.num_bytes > 0
    batch = Batch([4, 0, 7])
    fp8 = tuple(part.to(DEVICE) for part in quantized(batch.x))
    options = {"num_experts": 12, "num_max_tokens_per_rank": 16, "expert_alignment": 128, "do_cpu_sync": False}

    def decode():
        (rows, scales), ids, weights, handle, _ = buffer.dispatch(
            fp8, batch.ids, batch.weights, do_expand=True, use_tma_aligned_col_major_sf=True, **options
        )
        assert ids is None
        assert (rows.shape, weights.shape) == ((aligned(3 * 16 * 3 + 127 * 4, 128), 256), rows.shape[:1])
        assert scales.stride() == (1, len(rows))
        restored = (rows.float().unflatten(1, (2, 128)) * scales[..., None]).flatten(1).round().bfloat16()
        return restored, weights, handle, buffer.combine(restored, handle)[0]

    replay = graphed(decode)
    for seed in (1, 2):
        batch.become(Batch([4, 0, 7], seed=seed))
        for part, new in zip(fp8, quantized(batch.x), strict=True):
            part.copy_(new)
        rows, weights, handle, out = replay()
        starts = [0, *itertools.accumulate(batch.counts(128))]
        ends = handle.psum_num_recv_tokens_per_expert
        assert ends.tolist() == [start + count for start, count in zip(starts, batch.counts(), strict=False)]
        batch.check_grouped(rows + 0, ends, weights)
        same(out, batch.once_a_pick())

        prefill = Batch([16, 1, 12], seed=seed)
        rows, _, _, handle, _ = dispatch(buffer, prefill, num_sms=buffer.get_theoretical_num_sms(12, 3))
        assert len(rows) == handle.psum_num_recv_tokens_per_scaleup_rank[-1]
        same(buffer.combine(rows, handle)[0], prefill.once_a_rank())


@ranks(2)
def test_vllm_graphs_of_changing_capacity(rank):
    buffer = elastic(allow_multiple_reduction=False, explicitly_destroy=True)

    def graph_for(capacity):
        batch = Batch([capacity, capacity // 2])

        def step():
            rows, ids, _, handle, _ = dispatch(buffer, batch, num_max_tokens_per_rank=capacity, do_cpu_sync=False)
            assert (len(rows), handle.num_recv_tokens_per_expert_list) == (2 * capacity, [])
            local = ids.clone()
            ids.add_(1000)
            out, _, event = buffer.combine(rows, handle, async_with_compute_stream=True, allocate_on_comm_stream=True)
            event.current_stream_wait()
            return rows, local, out

        return batch, graphed(step)

    graphs = {capacity: graph_for(capacity) for capacity in (8, 4, 1)}
    for seed, capacity in enumerate((1, 8, 4, 1)):
        batch, replay = graphs[capacity]
        batch.become(Batch([capacity, capacity // 2], seed=seed))
        rows, ids, out = replay()
        batch.check_compact(rows, ids)
        same(out, batch.once_a_rank())

    # One rounding of 256 + 1 + 1 gives 258, where a sum on each rank would lose a 1.
    batch = Batch([1, 1], ids=[0, 1, 11])
    rows, ids, _, handle, _ = dispatch(buffer, batch, do_expand=True)
    assert ids is None
    rows.fill_(1)[: 2 * (rank == 0)] = 256
    assert buffer.combine(rows, handle)[0].unique().tolist() == [258]
    buffer.destroy()


@ranks(2)
def test_megatron_backward_on_a_larger_buffer(rank):
    batch = Batch([300, 200])
    old = elastic(300, num_bytes=2 << 20, deterministic=True)
    assert (old.group, old.num_bytes, old.num_max_tokens_per_rank) == (dist.group.WORLD, 2 << 20, 300)
    rows, _, weights, handle, event = dispatch(
        old, batch, previous_event=old.capture(), async_with_compute_stream=True, allocate_on_comm_stream=True
    )
    event.current_stream_wait()
    kept = take_away(rows)

    new = elastic(600)
    del old
    same(new.dispatch(batch.x, handle=handle, num_sms=handle.num_sms)[0], kept)
    out, back, _ = new.combine(kept, handle, topk_weights=weights, bias=(batch.x, batch.x))
    same(out, batch.once_a_rank() + 2 * batch.x)
    same(back, batch.weights * (batch.ids >= 0))


@ranks(2)
def test_torchtitan(rank):
    size = deep_ep.ElasticBuffer.get_buffer_size_hint(dist.group.WORLD, 16, 256, num_topk=3, use_fp8_dispatch=False)
    buffer = elastic(num_bytes=size)
    assert buffer.get_buffer_size_hint(buffer.group, 8192, 7168) > buffer.get_buffer_size_hint(buffer.group, 4096, 7168)
    for tokens in (16, 3):
        batch = Batch([tokens, tokens])

        def step(batch=batch, tokens=tokens):
            rows, _, weights, handle, _ = dispatch(
                buffer, batch, num_max_tokens_per_rank=tokens, do_expand=True, do_cpu_sync=False
            )
            out, _, event = buffer.combine(rows * weights[:, None].bfloat16(), handle, async_with_compute_stream=True)
            event.current_stream_wait()
            return handle.psum_num_recv_tokens_per_expert, out

        ends, out = graphed(step)()
        assert ends.tolist() == list(itertools.accumulate(batch.counts()))
        same(out, batch.weighted())


@pytest.mark.parametrize("in_place", [True, False])
@ranks(2)
def test_lightllm_moves_the_rows(rank, in_place):
    batch = Batch([16, 9])
    buffer = elastic()
    rows, _, _, handle, _ = dispatch(buffer, batch, do_expand=True, expert_alignment=128)
    if not in_place:
        handle.recv_src_metadata = handle.recv_src_metadata.clone()
    places = handle.recv_src_metadata[:, 2:]
    dense = rows[places[places >= 0].long()]
    assert len(dense) == handle.num_unaligned_recv_tokens_per_expert.sum() < len(rows)
    places[places >= 0] = torch.arange(len(dense), dtype=torch.int32, device=DEVICE)
    same(buffer.combine(dense, handle)[0], batch.once_a_pick())


@ranks(2)
def test_a_deferred_epilogue(rank):
    batch = Batch([16, 9])
    buffer = elastic(kind=deep_ep.EPBuffer)
    deferred = {"async_with_compute_stream": True, "defer_epilogue": True}
    # Rank 1 calls only once rank 0 has its event, so rank 0 cannot have waited for the counts.
    if rank == 1:
        dist.barrier()
    first = dispatch(buffer, batch, **deferred)
    if rank == 0:
        dist.barrier()
    second = dispatch(buffer, batch, do_expand=True, do_cpu_sync=False, **deferred)
    rows, ids, weights, handle = first.current_stream_wait()
    batch.check_compact(rows, ids, weights)
    assert handle.num_recv_tokens_per_expert_list == batch.counts()
    rows, _, weights, handle = second.current_stream_wait()
    out, back = buffer.combine(rows, handle, weights, **deferred).current_stream_wait()
    same(out, batch.once_a_pick())
    same(back, batch.weights * (batch.ids >= 0))

    for _ in range(20):  # a refusal comes after the deferred call before it
        first = dispatch(buffer, batch, **deferred)
        with refused(rank, 1, "passed a tuple of 1 for x", buffer._transport.core.check):
            buffer.dispatch((batch.x,) if rank == 1 else batch.x, batch.ids, num_experts=12)
        batch.check_compact(*first.current_stream_wait()[:2])


@pytest.mark.parametrize("with_event", [False, True])
@ranks(2)
def test_memory_stays_flat_while_the_host_runs_ahead(rank, with_event):
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = True
    batch = Batch([128, 100], hidden=2048)
    expected = batch.once_a_rank()
    buffer = elastic(128)
    wrong = torch.zeros((), dtype=torch.int64, device=DEVICE)
    memory, outputs = [], []

    def options():
        return {"previous_event": buffer.capture() if with_event else None, "async_with_compute_stream": True}

    for _ in range(200):
        if ON_GPU:
            torch.cuda._sleep(2_000_000)
        rows, _, _, handle, event = buffer.dispatch(
            batch.x + 0, batch.ids, num_experts=12, do_cpu_sync=False, **options()
        )
        event.current_stream_wait()
        out, _, event = buffer.combine(rows + 0, handle, **options())
        outputs.append(torch.multiprocessing.reductions.StorageWeakRef(rows.untyped_storage()))
        del rows, handle
        event.current_stream_wait()
        wrong += (out != expected).sum()
        memory.append(torch.cuda.memory_reserved() if ON_GPU else sum(not output.expired() for output in outputs))
    assert wrong == 0
    assert memory[-1] == memory[50]


@ranks(2)
def test_wrong_arguments(rank):
    batch = Batch([5, 6])
    buffer = elastic()
    rows, _, _, handle, _ = dispatch(buffer, batch)
    fresh = (buffer.dispatch, {"x": batch.x, "topk_idx": batch.ids, "num_experts": 12})
    cached = (buffer.dispatch, {"x": batch.x, "handle": handle})
    combine = (buffer.combine, {"x": rows, "handle": handle})
    for (call, good), wrong, text in (
        (fresh, {"topk_idx": batch.ids.short()}, "passed topk_idx of dtype torch.int16; expected torch.int64 or"),
        (fresh, {"num_experts": None}, "passed None for num_experts"),
        (fresh, {"x": (batch.x,)}, "passed a tuple of 1 for x"),
        (fresh, {"x": (batch.x, batch.x[1:])}, "passed the scales of x of shape [5, 256]; expected [6, any]"),
        (fresh, {"previous_event": True}, "passed a bool for previous_event"),
        (fresh, {"do_cpu_sync": False, "num_max_tokens_per_rank": 0}, "needs a num_max_tokens_per_rank"),
        (cached, {"expert_alignment": 2}, "passed 2 for expert_alignment; expected the handle's 1"),
        (cached, {"topk_idx": batch.ids}, "passed a handle with topk_idx"),
        (combine, {"handle": ()}, "passed a tuple for handle"),
        (combine, {"x": rows[1:], "async_with_compute_stream": True}, "passed x of shape"),
        (combine, {"bias": (batch.x,) * 3}, "passed a tuple of 3 for bias"),
    ):
        with refused(rank, 1, text, buffer._transport.core.check):
            call(**(good | wrong if rank == 1 else good))
    same(buffer.combine(rows, handle)[0], batch.once_a_rank())
