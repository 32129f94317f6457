"""`ferry.nn`: the layer, and sharded transformers models against unsharded ones."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from transformers import (
    DeepseekV3Config,
    DeepseekV3ForCausalLM,
    GptOssConfig,
    GptOssForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
)

import ferry
from batch import Batch, same
from ranks import DEVICE, TORCHRUN, gpu_only, graphed, python, ranks, run

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
SMALL |= {"num_key_value_heads": 4, "num_experts_per_tok": 2, "intermediate_size": 24, "initializer_range": 0.2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
MODELS = {
    "qwen3-moe": lambda: Qwen3MoeForCausalLM(Qwen3MoeConfig(**SMALL, num_experts=7, moe_intermediate_size=16)),
    # On 3 ranks, one has no expert.
    "mixtral": lambda: MixtralForCausalLM(MixtralConfig(**SMALL, num_local_experts=2)),
    # Its inner size is one that torch's grouped GEMM does not take.
    "deepseek-v3": lambda: DeepseekV3ForCausalLM(
        DeepseekV3Config(
            **SMALL,
            **LATENT,
            n_routed_experts=8,
            n_group=2,
            topk_group=1,
            moe_intermediate_size=10,
            first_k_dense_replace=0,
        )
    ),
    # Biases, transposed weights, and a gate of its own.
    "gpt-oss": lambda: GptOssForCausalLM(GptOssConfig(**SMALL, num_local_experts=5, head_dim=8)),
}
EXAMPLES = Path(__file__).parents[2] / "examples"


def build(name):
    torch.manual_seed(0)
    model = MODELS[name]()
    model.set_experts_implementation("eager")
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("bias"):
            parameter.detach().normal_(std=0.2)
    return model.to(DEVICE)


def prompt_of(rank):
    return torch.randint(1, 50, (1 + rank % 2, 3 + 4 * rank), generator=torch.Generator().manual_seed(rank)).to(DEVICE)


def check_gradients(whole, sharded, group):
    for rank in range(group.ranks):
        expected = whole(prompt_of(rank), labels=prompt_of(rank))
        expected.loss.backward()
        if rank == group.rank:
            found = sharded(prompt_of(rank), labels=prompt_of(rank))
            assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-5)
    found.loss.backward()

    theirs, experts = dict(whole.named_parameters()), set(ferry.nn.expert_parameters(sharded))
    for name, parameter in sharded.named_parameters():
        if parameter in experts:
            owner = name.rpartition(".")[0]
            module = whole.get_submodule(owner)
            expected = getattr(
                module, name.rpartition(".")[2].replace("up", "gate_up_proj").replace("down", "down_proj")
            )
            expected = expected.grad[list(group.local_experts(len(expected)))]
            expected = expected.mT if module.is_transposed and expected.dim() == 3 else expected
        else:
            dist.all_reduce(parameter.grad)
            expected = theirs[name].grad
        if len(parameter):
            assert_close(parameter.grad, expected, rtol=1e-3, atol=2e-5, msg=lambda text, name=name: f"{name}: {text}")
    assert len(experts) >= 4


def check_generation(whole, sharded, rank):
    """Rank 0 meets its end token early, and the others run out of tokens at different steps."""
    options = {"max_new_tokens": 9 - 2 * rank, "do_sample": False, "eos_token_id": None}
    prompt = prompt_of(rank)
    if rank == 0:
        options["eos_token_id"] = int(whole.generate(prompt, **options)[0, prompt.shape[1] + 1])
    expected = whole.generate(prompt, **options)
    assert expected.shape[1] - prompt.shape[1] in ((1, 2) if rank == 0 else (9 - 2 * rank,))
    same(sharded.generate(prompt, **options), expected)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_a_sharded_model_matches_the_whole(name, count):
    def body(rank):
        whole = build(name)
        with ferry.Group() as group:
            sharded = ferry.nn.shard(copy.deepcopy(whole), group)
            held = torch.tensor(sum(p.untyped_storage().nbytes() for p in ferry.nn.expert_parameters(sharded)))
            dist.all_reduce(held)
            assert held == sum(4 * p.numel() for n, p in whole.named_parameters() if ".experts." in n)
            check_gradients(whole, sharded, group)
            check_generation(whole.eval(), sharded.eval(), rank)

    run(count, body)


def layer_and_reference(group, batch, dtype, **options):
    torch.manual_seed(1)
    up, down, bias = (torch.randn(batch.experts, *shape).to(DEVICE, dtype) / 8 for shape in ((32, 64), (64, 16), (32,)))
    layer = ferry.nn.MoE(group, batch.experts, up[batch.local], down[batch.local], up_bias=bias[batch.local], **options)

    def reference(x):
        gate, rest = (torch.einsum("tkih,th->tki", up[batch.ids].float(), x.float()) + bias[batch.ids]).chunk(2, -1)
        rows = torch.einsum("tkhi,tki->tkh", down[batch.ids].float(), torch.nn.functional.silu(gate) * rest)
        return (rows * (batch.weights * (batch.ids >= 0))[..., None]).sum(1).to(dtype)

    return layer, reference


@pytest.mark.parametrize(("max_tokens", "ids"), [(0, None), (20, None), (0, [0, 1])])
@ranks(2)
def test_the_layer_trains_in_bfloat16(rank, max_tokens, ids):
    """With `ids`, rank 1 has no token and receives none."""
    batch = Batch([17, 0 if ids else 5], experts=6, picks=2, hidden=64, ids=ids)
    with ferry.Group() as group:
        layer, reference = layer_and_reference(group, batch, torch.bfloat16, max_tokens=max_tokens)
        x, twin = batch.x.clone().requires_grad_(), batch.x.clone().requires_grad_()
        found, expected = layer(x, batch.ids, batch.weights), reference(twin)
        found.sum().backward()
        expected.sum().backward()
    assert_close(found, expected, rtol=0.03, atol=0.03)
    assert_close(x.grad, twin.grad, rtol=0.03, atol=0.03)
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@ranks(2)
def test_only_the_experts_train_and_a_rank_has_none(rank):
    with ferry.Group() as group:
        up, down = (torch.ones(1 - rank, 16, 17, device=DEVICE)[..., :16] for _ in range(2))
        layer = ferry.nn.MoE(group, 1, up, down, activation=torch.nn.PReLU(device=DEVICE), max_tokens=16)
        torch.use_deterministic_algorithms(True, warn_only=True)  # new tensors hold NaN
        x, picks = torch.ones(16, device=DEVICE), torch.zeros(1, dtype=torch.int64, device=DEVICE)
        with ferry.nn.record(layer) as recording:
            out = torch.utils.checkpoint.checkpoint(layer, x, picks, x[:1], use_reentrant=False)
            out.sum().backward()
    assert out.tolist() == [256] * 16
    assert recording.picks[""].tolist() == [[0]]
    assert (layer.up.grad == 32).all()
    assert layer.activation.weight.grad == 0


@gpu_only
@ranks(2)
def test_the_layer_in_a_graph(rank):
    batch = Batch([9, 4], experts=6, picks=2, hidden=64)
    with ferry.Group() as group, torch.no_grad():
        layer, reference = layer_and_reference(group, batch, torch.bfloat16, max_tokens=9)
        layer(batch.x, batch.ids, batch.weights)
        replay = graphed(lambda: layer(batch.x, batch.ids, batch.weights))
        batch.become(Batch([9, 4], experts=6, picks=2, hidden=64, seed=1))
        assert_close(replay(), reference(batch.x), rtol=0.03, atol=0.03)


@ranks(1)
def test_what_cannot_be_sharded_is_left_whole(rank, tmp_path):
    model = build("mixtral")
    model.model.layers[1].mlp.experts.register_buffer("down_proj_scale", torch.ones(2))
    before = list(model.state_dict())
    with ferry.Group() as group:
        with pytest.raises(ferry.InvalidArgument, match=r"layers\.1\.mlp\.experts has .*down_proj_scale"):
            ferry.nn.shard(model, group)
        assert list(model.state_dict()) == before
        with pytest.raises(ferry.InvalidArgument, match="Linear has no experts"):
            ferry.nn.shard(torch.nn.Linear(2, 2), group)
        with pytest.raises(ferry.InvalidArgument, match="is sharded already"):
            ferry.nn.shard(ferry.nn.shard(build("mixtral"), group), group)
        with pytest.raises(ferry.InvalidArgument, match="save each rank's state_dict"):
            ferry.nn.shard(build("mixtral"), group).save_pretrained(tmp_path)
        with pytest.raises(ferry.InvalidArgument, match=r"up has shape \[3, 4, 4\].* 4 experts"):
            ferry.nn.MoE(group, 4, torch.ones(3, 4, 4), torch.ones(4, 4, 2))


def example(name, *arguments):
    settings = {} if DEVICE == "cuda" else {"CUDA_VISIBLE_DEVICES": ""}
    done = python(*TORCHRUN, EXAMPLES / name, *arguments, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_example_that_trains():
    losses = [float(line.split()[-1]) for line in example("train.py", __file__, "--steps", "21").splitlines()]
    assert losses[-1] < 0.75 * losses[0]


def test_the_example_that_generates(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: PLC0415
    from transformers import PreTrainedTokenizerFast  # noqa: PLC0415

    def save(rank):
        words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(50)}, unk_token="w0"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer, model = PreTrainedTokenizerFast(tokenizer_object=words), build("qwen3-moe")
        tokenizer.save_pretrained(tmp_path)
        model.save_pretrained(tmp_path)
        tokens = model.generate(torch.tensor([[7, 3, 9]], device=DEVICE), max_new_tokens=5, do_sample=False)
        (tmp_path / "expected").write_text(tokenizer.decode(tokens[0, 3:]))

    run(1, save)
    printed = example("generate.py", tmp_path, "w5", "w7 w3 w9", "--tokens", "5", "--record", tmp_path / "picks.npy")
    assert f"rank 1: w7 w3 w9 -> {(tmp_path / 'expected').read_text()}" in printed.splitlines()
    assert (tmp_path / "picks.npy").exists()
