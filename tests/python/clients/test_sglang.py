"""SGLang's dispatchers."""

import enum
import importlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ferry
from batch import Batch, same
from frameworks import load
from ranks import graphed, ranks


class Mode(enum.Enum):
    NORMAL, LOW_LATENCY, AUTO = range(3)

    def enable_normal(self):
        return self is not Mode.LOW_LATENCY

    def enable_low_latency(self):
        return self is not Mode.NORMAL

    def resolve(self, is_extend):
        return Mode.NORMAL if is_extend else Mode.LOW_LATENCY


def quantize(x, group, **layout):
    """Exact for a batch's small integers."""
    return (2 * x).to(torch.float8_e4m3fn), torch.full((len(x), x.shape[1] // group), 0.5, device=x.device)


def restored(got):
    rows, scales = got.hidden_states, got.hidden_states_scale
    if scales is None:
        return rows
    return (rows.float().unflatten(-1, (-1, 128)) * scales[..., None]).flatten(-2).round().bfloat16()


def sglang(name, state, fp8, expand_prefill=False, **more):
    dtypes, settings = mock.MagicMock(), mock.MagicMock()
    for setting, value in {
        "DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK": 8,
        "DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK": 64,
        "DEEPEP_V2_NUM_SMS": 0,
        "DEEPEP_V2_ENABLE_PREFILL_EXPAND": expand_prefill,
        "IN_DEEPGEMM_PRECOMPILE_STAGE": False,
    }.items():
        getattr(settings, f"SGLANG_{setting}").get.return_value = value
    resources = SimpleNamespace(buffers={})
    absent = ("is_npu", "is_hip", "is_sail", "is_blackwell", "is_flashinfer_available", "use_aiter", "is_tbo_enabled")
    module = load(
        f"sglang.srt.layers.moe.token_dispatcher.{name}",
        envs=settings,
        deep_gemm_wrapper=SimpleNamespace(
            ENABLE_JIT_DEEPGEMM=True, DEEPGEMM_SCALE_UE8M0=False, DEEPGEMM_BLACKWELL=False
        ),
        get_is_extend_in_batch=lambda: state.prefill,
        get_resources=lambda: resources,
        get_deepep_config=lambda: "",
        get_deepep_output_dtype=lambda _: dtypes.FP8 if fp8 else dtypes.BF16,
        get_deepep_v2_fp8_scale_format=lambda: SimpleNamespace(tma_aligned=True, ue8m0=False),
        sglang_per_token_group_quant_fp8=quantize,
        DeepEPMode=Mode,
        DispatcherOutputDtype=dtypes,
        **dict.fromkeys(absent, lambda: False),
        **more,
    )
    module.logger = mock.MagicMock()
    return module


def picks_of(batch):
    return SimpleNamespace(topk_ids=batch.ids, topk_weights=batch.weights)


def serve(state, prefill, decode):
    """Prefill steps between the replays of a decode graph."""
    small = Batch([5, 0])
    state.prefill = False
    same(decode(small), small.weighted())
    replay = graphed(lambda: decode(small))
    for seed in (1, 2):
        large = Batch([60, 0 if seed == 1 else 41], seed=seed)
        state.prefill = True
        same(prefill(large), large.weighted())
        small.become(Batch([5, 0], seed=seed))
        state.prefill = False
        same(replay(), small.weighted())
        same(decode(small), small.weighted())


def compact_experts(got):
    return restored(got) * (got.topk_weights * (got.topk_ids >= 0)).sum(1, keepdim=True).bfloat16()


@pytest.mark.parametrize(("fp8", "hooks"), [(True, True), (False, False)])
@ranks(2)
def test_v1(rank, fp8, hooks):
    state = SimpleNamespace()
    dispatcher = sglang("deepep", state, fp8).DeepEPDispatcher(
        dist.group.WORLD, 3, True, 12, 6, 256, torch.bfloat16, async_finish=True, return_recv_hook=hooks
    )

    def prefill(batch):
        got = dispatcher.dispatch(batch.x, picks_of(batch))
        assert got.num_recv_tokens_per_expert == batch.counts(128)
        return dispatcher.combine((compact_experts(got), got.topk_ids, got.topk_weights))

    def decode(batch):
        got = dispatcher.dispatch(batch.x, picks_of(batch))
        return dispatcher.combine((restored(got), got.topk_ids, got.topk_weights))

    serve(state, prefill, decode)


@ranks(2)
def test_v2(rank):
    state = SimpleNamespace()
    module = sglang("deepep_v2", state, True)
    dispatcher = module.DeepEPv2Dispatcher(dist.group.WORLD, 3, 12, 6, 256, torch.bfloat16, use_fp8_dispatch=True)

    def step(batch):
        got = dispatcher.dispatch(batch.x, picks_of(batch))
        assert got.is_expanded != state.prefill
        rows = restored(got) * got.topk_weights[:, None].bfloat16() if got.is_expanded else compact_experts(got)
        return dispatcher.combine(module.DeepEPv2CombineInput(rows, None))

    serve(state, step, step)


def grouped_experts(given):
    """Each row comes back as it went, if it carries an expert's label."""
    rows = restored(given)
    return rows if given.use_masked_gemm else torch.where(given.m_indices[:, None] >= 0, rows, torch.nan)


@pytest.mark.parametrize(("fp8", "expand_prefill"), [(True, False), (False, False), (True, True)])
@ranks(2)
def test_v2_through_the_permutes(rank, fp8, expand_prefill):
    state = SimpleNamespace()
    module = sglang(
        "deepep_v2",
        state,
        fp8,
        expand_prefill,
        **dict.fromkeys(("is_musa", "is_cuda"), lambda: False),
        **dict.fromkeys(("RunnerInput", "RunnerOutput", "MoeQuantInfo", "MoeRunnerCore"), object),
        **dict.fromkeys(("register_pre_permute", "register_post_permute"), lambda *formats: lambda function: function),
        dispose_tensor=lambda tensor: tensor.set_(tensor.new_empty(0)),
    )
    os.environ["FERRY_SGLANG_PERMUTE"] = "1"
    importlib.reload(importlib.import_module("deep_ep"))
    runner = load("sglang.srt.layers.moe.moe_runner.deep_gemm")
    kernels = load("sglang.kernels.ops.moe.ep_moe_kernels")
    ours = {name for name in ferry.sglang.REPLACES if getattr(kernels, name, None) is getattr(ferry.sglang, name)}
    assert ours == set(ferry.sglang.REPLACES) - {"ep_expand_init_m_indices_from_psum"}
    dispatcher = module.DeepEPv2Dispatcher(dist.group.WORLD, 3, 12, 6, 256, torch.bfloat16, use_fp8_dispatch=fp8)
    config = SimpleNamespace(activation="silu", no_combine=False)

    def step(batch):
        running = {}
        given = runner.pre_permute_deepep_v2_to_deep_gemm(
            dispatcher.dispatch(batch.x, picks_of(batch)), None, config, running
        )
        assert given.use_masked_gemm != state.prefill
        assert ("output_index" in running) == (state.prefill and not expand_prefill)
        results = runner.DeepGemmRunnerOutput(grouped_experts(given))
        return dispatcher.combine(runner.post_permute_deep_gemm_to_deepep_v2(results, None, config, running))

    serve(state, step, step)
    ferry.sglang.check()
