"""`ferry.Group`: layouts, streams, graphs and memory."""

import gc
import itertools

import pytest
import torch

import ferry
from batch import Batch, aligned, same
from ranks import DEVICE, ON_GPU, cpu_only, gpu_only, graphed, one_node, ranks


def dispatch(group, batch, **options):
    return group.dispatch(batch.x, batch.ids, batch.weights, num_experts=batch.experts, **options)


@ranks(3)
def test_every_layout(rank):
    batch = Batch([17, 0, 40], experts=11, hidden=72)
    with ferry.Group() as group:
        assert (group.rank, group.ranks, list(group.local_experts(11))) == (rank, 3, batch.local)
        for max_tokens, id_type in ((0, torch.int64), (40, torch.int32)):
            batch.ids = batch.ids.to(id_type)
            got = dispatch(group, batch, layout="compact", alignment=4, max_tokens=max_tokens)
            assert got.experts.dtype == id_type
            assert len(got.rows) == (120 if max_tokens else len(batch.tokens_here()))
            assert got.route.expert_ends.tolist() == list(itertools.accumulate(batch.counts(4)))
            assert got.route.rank_ends[-1] == len(batch.tokens_here())
            assert got.host_counts is None if max_tokens else got.host_counts.tolist() == batch.counts()
            batch.check_compact(got.rows, got.experts, got.weights)
            same(group.combine(got.rows, got.route), batch.once_a_rank())

            got = dispatch(group, batch, alignment=8, max_tokens=max_tokens, zero_unused=True)
            batch.check_grouped(got.rows, got.route.expert_ends, got.weights)
            assert not got.rows[got.experts < 0].any()
            same(group.redispatch(batch.x, got.route, zero_unused=True), got.rows)
            same(group.combine(got.rows, got.route, got.weights), batch.weighted())
            same(group.combine(got.rows, got.route, bias=batch.x, round_once=True), batch.once_a_pick() + batch.x)

            got = dispatch(group, batch, layout="slabs", max_tokens=max_tokens)
            batch.check_slabs(got.rows, got.route.expert_counts)
            same(group.combine(got.rows, got.route, got.weights), batch.weighted())
            same(group.combine(got.rows, got.route, token_weights=batch.weights), batch.weighted())


@ranks(2)
def test_outputs_that_were_made_beforehand(rank):
    def spare_bytes(tensor):
        return tensor.untyped_storage().nbytes() - tensor.nbytes

    # Each step's tokens, and those for which its outputs have room.
    steps = [(64, 64), (60, 60), (56, 64), (64, 64), (70, 70), (55, 70), (40, 40), (36, 36), (0, 0), (40, 40)]
    with ferry.Group() as group:
        for layout in ("compact", "expanded"):
            kept = []
            for seed, (tokens, room) in enumerate(steps):
                batch = Batch([tokens, tokens], seed=seed, ids=[0, 6, -1])
                got = dispatch(group, batch, layout=layout)
                assert got.rows.shape == (2 * tokens, 256)
                assert all(tensor.is_contiguous() for tensor in (got.rows, got.experts, got.weights))
                assert spare_bytes(got.weights) * tokens == got.weights.nbytes * (room - tokens), (layout, seed)
                kept.append((batch, got))
            for batch, got in kept:
                if layout == "compact":
                    batch.check_compact(got.rows, got.experts, got.weights)
                else:
                    batch.check_grouped(got.rows, got.route.expert_ends, got.weights)
                same(group.combine(got.rows, got.route), batch.once_a_rank())


@cpu_only
@ranks(2)
def test_scales_that_were_made_beforehand(rank):
    small, large = (Batch([tokens, tokens], hidden=8704, ids=[0, 6, -1]) for tokens in (320, 384))
    for layout, order in itertools.product(("compact", "expanded"), ("row_major", "column_major", "tiled")):
        with ferry.Group() as group:
            options = {"layout": layout, "quantize": "fp8_ue8m0", "scale_group": 32, "scale_order": order}
            exact, _, spare = (
                dispatch(group, batch, zero_unused=False, **options).scales for batch in (small, large, small)
            )
            assert spare.untyped_storage().nbytes() > exact.untyped_storage().nbytes()
            assert (spare.dtype, spare.shape, spare.stride()) == (exact.dtype, exact.shape, exact.stride())
            same(spare, exact)


@ranks(2)
def test_any_dtype_and_strided_rows(rank):
    with ferry.Group() as group:
        for dtype in (torch.float64, torch.int16, torch.uint8, torch.float8_e5m2, torch.float16):
            batch = Batch([9, 5], hidden=33, dtype=dtype)
            batch.x = torch.cat([batch.x, batch.x], 1)[:, 33:]
            got = dispatch(group, batch, layout="compact")
            batch.check_compact(got.rows, got.experts, got.weights)


@ranks(2)
def test_a_placement(rank):
    batch = Batch([9, 5], experts=5)
    batch.owners = [1, 0, 1, 1, 0]
    with ferry.Group() as group:
        placement = group.place(batch.owners)
        assert list(group.local_experts(5, placement)) == batch.local
        got = dispatch(group, batch, placement=placement)
        batch.check_grouped(got.rows, got.route.expert_ends, got.weights)
    del group, placement
    with ferry.Group() as other:
        same(other.combine(got.rows, got.route, got.weights), batch.weighted())


@ranks(2)
def test_scales_travel_in_either_order(rank):
    batch = Batch([9, 6])
    scales = [x[:, :3].float() for x in batch.all_x]
    with ferry.Group() as group:
        for order in ("row_major", "column_major"):
            mine = scales[rank].to(DEVICE).T.contiguous().T
            got = dispatch(group, batch, scales=mine, scale_order=order)
            assert got.scales.stride() == ((1, aligned(len(got.rows), 4)) if order == "column_major" else (3, 1))
            batch.check_grouped(got.scales, got.route.expert_ends, None, scales)


@one_node
@ranks(2)
def test_rows_are_read_in_place_from_a_registered_tensor(rank):
    batch = Batch([300, 200], hidden=1024)
    with ferry.Group() as group:
        got = dispatch(group, batch, layout="compact")
        for rows, pulled in ((got.rows.clone(), False), (group.empty(got.rows.shape).copy_(got.rows), True)):
            same(group.combine(rows, got.route), batch.once_a_rank())
            assert (group._engine.core.traffic()[1 - rank].pulled > 0) == pulled
        assert 0 < group.memory().pool <= group.memory().pool_cap


@ranks(2)
def test_results_outlive_their_group(rank):
    batch = Batch([300, 200], hidden=1024)
    with ferry.Group() as group:
        got = dispatch(group, batch, layout="compact")
        registered = group.empty(got.rows.shape).copy_(got.rows)
    with pytest.raises(ferry.InvalidArgument, match="closed"):
        group.barrier()
    del group
    gc.collect()
    batch.check_compact(got.rows, got.experts, got.weights)
    with ferry.Group() as other:
        same(other.combine(registered, got.route), batch.once_a_rank())


@ranks(2)
def test_a_graph_follows_its_inputs(rank):
    batch = Batch([6, 4])
    with ferry.Group() as group:

        def step():
            got = dispatch(group, batch, max_tokens=6)
            return group.combine(got.rows, got.route, got.weights)

        replay = graphed(step)
        for seed in range(1, 4):
            batch.become(Batch([6, 4], seed=seed))
            same(replay(), batch.weighted())
            same(step(), batch.weighted())


@ranks(2)
def test_calls_run_on_the_current_stream(rank):
    batch = Batch([300, 200])
    with ferry.Group() as group, torch.cuda.stream(torch.cuda.Stream() if ON_GPU else None):
        late = torch.zeros_like(batch.x)
        if ON_GPU:
            torch.cuda._sleep(50_000_000)
        late.copy_(batch.x)
        got = group.dispatch(late, batch.ids, num_experts=12, max_tokens=300)
        same(group.combine(got.rows, got.route), batch.once_a_pick())


@gpu_only
@one_node
@ranks(2)
def test_a_full_pool_stages_and_then_serves_again(rank):
    batch = Batch([1024, 1024], experts=2, picks=2, hidden=4096, ids=[0, 1])
    with ferry.Group(pool_bytes=64 << 20) as group:

        def is_in_the_pool(got):
            pulled = group._engine.core.traffic()[1 - rank].pulled
            same(group.combine(got.rows, got.route), 2 * batch.x)
            return group._engine.core.traffic()[1 - rank].pulled > pulled

        kept = [dispatch(group, batch, layout="compact") for _ in range(6)]
        assert is_in_the_pool(kept[0])
        assert not is_in_the_pool(kept[-1])
        del kept
        assert is_in_the_pool(dispatch(group, batch, layout="compact"))
        assert group.memory().pool <= 64 << 20
