"""Groups that span nodes. With FERRY_TEST_NODE_SIZE, the other tests run on such groups too."""

import itertools
import json
import os
import sys

import pytest
import torch.distributed as dist

import deep_ep
import ferry
from batch import Batch, same
from ranks import SMALL_BENCH, TORCHRUN, exit_codes, graphed, python, ranks, synchronize


@ranks(4)
def test_all_four_of_deep_eps_interfaces(rank):
    os.environ["FERRY_NODE"] = "ab"[rank // 2]
    world, batch = dist.group.WORLD, Batch([9, 0, 30, 4])
    assert deep_ep.get_physical_domain_size(world) == (2, 2)
    for kind, hybrid in itertools.product((deep_ep.ElasticBuffer, deep_ep.EPBuffer), (True, False)):
        buffer = kind(world, num_max_tokens_per_rank=3000, hidden=256, allow_hybrid_mode=hybrid)
        nodes, size = (2, 2) if hybrid else (1, 4)
        assert buffer.get_logical_domain_size() == deep_ep.get_logical_domain_size(world, hybrid) == (nodes, size)
        assert (buffer.scaleout_rank_idx, buffer.scaleup_rank_idx) == divmod(rank, size)
        assert buffer.get_physical_domain_size() == (2, 2)
        rows, ids, weights, handle, _ = buffer.dispatch(batch.x, batch.ids, batch.weights, num_experts=12)
        batch.check_compact(rows, ids, weights)
        ends = [sum(source % size <= place for source, _ in batch.tokens_here()) for place in range(size)]
        assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == ends
        same(buffer.combine(rows, handle)[0], batch.once_a_rank())

    buffer = deep_ep.Buffer(world, 1 << 20, 8 << 20, low_latency_mode=True)
    options = {"topk_idx": batch.ids, "num_tokens_per_expert": batch.ids.new_zeros(12)}
    rows, ids, _, _, handle, _ = buffer.dispatch(batch.x, **options)
    batch.check_compact(rows, ids)
    same(buffer.combine(rows, handle)[0], batch.once_a_rank())

    def low_latency():
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            batch.x, batch.ids, 30, 12, use_fp8=False, return_recv_hook=True
        )
        hook()
        return buffer.low_latency_combine(rows, batch.ids, batch.weights, handle)[0]

    replay = graphed(low_latency)
    for seed in (1, 2):
        batch.become(Batch([9, 0, 30, 4], seed=seed))
        same(replay(), batch.weighted())

    dist.barrier()
    if rank < 3:
        buffer._transport.core.set_timeout(0.5)
        with pytest.raises(ferry.Timeout, match=r"^DeepEP error: timeout \(dispatch CPU\)") as caught:
            buffer.dispatch(batch.x, **options)
        assert (caught.value.record.missing[0].rank, caught.value.record.missing[0].node) == (3, "b")
    synchronize()
    dist.barrier()


@ranks(4)
def test_rows_cross_once_a_node_unless_that_is_turned_off(rank):
    os.environ["FERRY_NODE"] = "ab"[rank // 2]
    batch = Batch([200] * 4, experts=4, picks=4, hidden=1024, ids=[0, 1, 2, 3])
    for once_a_node, copies in ((True, 1), (False, 2)):
        with ferry.Group(once_a_node=once_a_node) as group:
            got = group.dispatch(batch.x, batch.ids, num_experts=4)
            same(group.combine(got.rows, got.route), batch.once_a_rank())
            synchronize()
            crossed = sum(
                peer.sent for other, peer in enumerate(group._engine.core.traffic()) if other // 2 != rank // 2
            )
            assert crossed == 2 * copies * batch.x.nbytes


ENDS_AT_ONCE = """
import os, sys, torch, torch.distributed as dist, ferry
rank = int(sys.argv[2])
os.environ["FERRY_NODE"] = str(rank)
dist.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=2)
group = ferry.Group(timeout=60)
x = torch.ones(2000 * rank, 1024, device=group.device)
rows = group.dispatch(x, torch.zeros(len(x), 1, dtype=torch.int64, device=x.device), num_experts=2).rows
assert rows.sum() == 2000 * 1024 * (1 - rank)
"""


def test_a_process_that_ends_first_delivers_what_it_has_sent(tmp_path):
    assert exit_codes(ENDS_AT_ONCE, tmp_path) == [0, 0]


def on_two_nodes(*arguments):
    """Returns what `ferry` prints, under a torchrun whose processes each play a node."""
    node = ["--no-python", "sh", "-c", 'FERRY_NODE=n$RANK exec "$@"', "sh", sys.executable, "-m", "ferry"]
    done = python(*TORCHRUN, *node, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_doctor_on_every_node():
    text = on_two_nodes("doctor")
    assert "provider tcp: " in text
    assert "on 2 nodes; every byte came right" in text
    assert all(float(speed) > 0 for speed in text.partition("node 1  rank 1")[2].split()[:2])


def test_bench_on_every_node():
    first = json.loads(on_two_nodes("bench", *SMALL_BENCH))["results"][0]
    assert first["wire_bytes"] == first["link_bytes"] > 0
