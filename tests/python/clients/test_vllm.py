"""vLLM's three dispatchers, on the buffers that its own managers build."""

import os
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import triton
import triton.language

from batch import Batch, same
from frameworks import load
from ranks import graphed, ranks, wait_until

UNQUANTIZED = mock.MagicMock(is_block_quantized=False, quant_dtype=None, block_shape=None, a1_scale=None, a2_scale=None)
UNQUANTIZED.act_scale_is_tensor_wide.return_value = False


class Delegate:
    """The combine applies the weights."""


class WeightAndSum:
    """Of experts that return their input."""

    def __init__(self, rank):
        self.first = 6 * rank

    def apply(self, fused_expert_output, topk_weights, topk_ids, **unused):
        here = (topk_ids >= self.first) & (topk_ids < self.first + 6)
        return fused_expert_output * (topk_weights * here).sum(1, keepdim=True).bfloat16()


def vllm(name, state=None, fault_tolerance=False):
    config = SimpleNamespace(parallel_config=SimpleNamespace(enable_fault_tolerance=fault_tolerance))
    managers = load(
        "vllm.distributed.device_communicators.all2all",
        FusedMoEPrepareAndFinalizeModular=object,
        TopKWeightAndReduceDelegate=Delegate,
        moe_kernel_quantize_input=lambda x, *rest, **options: (x, None),
        get_current_vllm_config=lambda: config,
        get_forward_context=lambda: SimpleNamespace(dp_metadata=state),
        in_the_same_node_as=lambda *rest, **options: [True],
        current_platform=SimpleNamespace(is_rocm=lambda: False),
        dbo_enabled=lambda: False,
        dbo_current_ubatch_id=lambda: 0,
        dbo_get_previous_event=lambda capture: capture(),
        cdiv=triton.cdiv,
        triton=triton,
        tl=triton.language,
        VLLM_DEEPEP_BUFFER_SIZE_MB=1024,
        VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL=False,
        VLLM_DEEPEP_V2_ALLOW_HYBRID_MODE=True,
        VLLM_DEEPEP_V2_PREFER_OVERLAP=False,
        VLLM_DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION=False,
    )
    return managers, load(f"vllm.model_executor.layers.fused_moe.prepare_finalize.{name}")


def layer(dispatcher, batch, reduce):
    rows, _, _, ids, weights = dispatcher.prepare(batch.x, batch.weights, batch.ids, 12, None, False, UNQUANTIZED)
    if ids is None:
        ids, weights = batch.ids, batch.weights
    out = torch.empty_like(batch.x)
    steps = dispatcher.finalize_async(out, rows, weights, ids, False, reduce)
    for step in steps if isinstance(steps, tuple) else (steps,):
        step()
    return out


def check_graphed(step, tokens, hidden=256):
    batch = Batch(tokens, hidden=hidden)
    same(step(batch), batch.weighted())
    replay = graphed(lambda: step(batch))
    batch.become(Batch(tokens, hidden=hidden, seed=1))
    same(replay(), batch.weighted())


@ranks(2)
def test_high_throughput(rank):
    managers, module = vllm("deepep_ht")
    manager = managers.DeepEPHTAll2AllManager(dist.group.WORLD)
    dispatcher = module.DeepEPHTPrepareAndFinalize(manager.get_handle({}), 2, 2, 6 * rank)
    for tokens in ([300, 41], [0, 5]):
        batch = Batch(tokens)
        same(layer(dispatcher, batch, WeightAndSum(rank)), batch.weighted())
    manager.destroy()


@ranks(2)
def test_low_latency(rank):
    managers, module = vllm("deepep_ll")
    manager = managers.DeepEPLLAll2AllManager(dist.group.WORLD)
    shape = {"token_hidden_size": 2048, "num_ep_ranks": 2, "num_global_experts": 12, "num_local_experts": 6}
    dispatcher = module.DeepEPLLPrepareAndFinalize(manager.get_handle({"max_num_tokens_per_dp_rank": 8, **shape}), 8, 2)
    check_graphed(lambda batch: layer(dispatcher, batch, Delegate()), [8, 3], hidden=2048)
    manager.destroy()


@ranks(3)
def test_fault_tolerance(rank):
    """The steps of its worker's `retry`: after rank 2 was only late, and again after it has gone for good."""
    managers, module = vllm("deepep_ll", fault_tolerance=True)
    manager = managers.DeepEPLLAll2AllManager(dist.group.WORLD)
    shape = {"token_hidden_size": 2048, "num_ep_ranks": 3, "num_global_experts": 12, "num_local_experts": 4}
    buffer = manager.get_handle({"max_num_tokens_per_dp_rank": 8, **shape})
    dispatcher = module.DeepEPLLPrepareAndFinalize(buffer, 8, 3)
    batch, living = Batch([8, 3, 5], hidden=2048), dist.new_group([0, 1])
    same(layer(dispatcher, batch, Delegate()), batch.weighted())
    replay = graphed(lambda: layer(dispatcher, batch, Delegate()))
    for dead in ([], [2]):
        dist.barrier()
        buffer._transport.core.set_timeout(2.0)
        if rank != 2:
            same(replay(), batch.weighted(without=2))
        elif dead:
            return
        else:
            wait_until(lambda: buffer._transport.core.members()[2].masked)
            assert replay().isnan().all()
        assert manager.query_fault()
        assert manager.query_active_mask().tolist() == [0, 0, 1]
        buffer._transport.core.set_timeout(60.0)
        manager.clean_buffers()
        dist.barrier(living if dead else None)
        for lost in dead:
            manager.update_mask(lost, masked=True)
        same(replay(), batch.weighted(without=2 if dead else None))
        assert not manager.query_fault()


@ranks(2)
def test_v2(rank):
    os.environ["EP_DISABLE_GIN"] = "1"
    state = SimpleNamespace()
    managers, module = vllm("deepep_v2", state)
    manager = managers.DeepEPV2All2AllManager(dist.group.WORLD)
    shape = {"num_max_tokens_per_rank": 64, "hidden": 256, "num_topk": 3, "use_fp8_dispatch": False, "num_experts": 12}
    dispatcher = module.DeepEPV2PrepareAndFinalize(manager.get_handle(shape), 2, 2, 6 * rank, 12, 3)
    for tokens in ([50, 9], [1, 1]):
        state.num_tokens_across_dp_cpu = torch.tensor(tokens)
        check_graphed(lambda batch: layer(dispatcher, batch, WeightAndSum(rank)), tokens)
    manager.destroy()
