"""Megatron-LM's and torchtitan's dispatchers, forward and backward."""

import pytest
import torch
import torch.distributed as dist

from batch import Batch, same
from frameworks import load
from ranks import graphed, ranks


def check_training(layer):
    """The experts return their input."""
    for tokens in ([60, 41], [7, 0]):
        batch = Batch(tokens, hidden=16)
        x, weights = batch.x.clone().requires_grad_(), batch.weights.clone().requires_grad_()
        out = layer(x, batch.ids, weights)
        out.backward(batch.x)
        same(out, batch.weighted())
        same(x.grad, batch.weighted())
        same(weights.grad, batch.x.float().square().sum(1, keepdim=True) * (batch.ids >= 0))


@pytest.mark.parametrize("asynchronous", [False, True])
@ranks(2)
def test_megatron(rank, asynchronous):
    megatron = load("megatron.core.transformer.moe.fused_a2a")
    group, streams = dist.group.WORLD, {"async_finish": asynchronous, "allocate_on_comm_stream": asynchronous}

    def experts(rows, ids, weights):
        return (rows * (weights * (ids >= 0)).sum(1, keepdim=True)).bfloat16()

    def v1(x, ids, weights):
        *received, _, handle = megatron.fused_dispatch(x, ids, weights, 12, group, **streams)
        return megatron.fused_combine(experts(*received), group, handle, **streams)[0]

    def v2(x, ids, weights):
        buffer = megatron.get_elastic_buffer(group, 64, 16, 3)
        *received, _, handle = megatron.deepepv2_dispatch(buffer, x, ids, weights, 12, 64, **streams)
        return megatron.deepepv2_combine(buffer, experts(*received), handle, **streams)[0]

    check_training(v1)
    check_training(v2)


@ranks(2)
def test_torchtitan(rank):
    titan = load("torchtitan.distributed.deepep.deepep", region=lambda op, name, recompute: op)
    titan.get_buffer(dist.group.WORLD, hidden=16, num_max_tokens_per_rank=64, num_topk=3)
    region = {"remat_region_name": "ep", "recompute": False}

    def layer(x, ids, weights):
        rows, _, state = titan.dispatch_tokens(
            x, ids, weights, 6, 12, num_tokens_per_rank=64, cuda_graph_compatible=True, **region
        )
        out = titan.combine_tokens(rows, state, **region)
        titan.sync_combine()
        return out

    check_training(layer)
    with torch.no_grad():
        batch = Batch([9, 4], hidden=16)
        replay = graphed(lambda: layer(batch.x, batch.ids, batch.weights))
        batch.become(Batch([9, 4], hidden=16, seed=1))
        same(replay(), batch.weighted())
