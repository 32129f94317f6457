"""Shards a Hugging Face transformers model. It reads the model's attributes, and imports nothing of that library."""

import functools
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist
from torch import nn

from ferry._errors import InvalidArgument
from ferry._group import Group
from ferry._ops import SUMMABLE
from ferry.nn._layer import MoE, layers_of

Model = TypeVar("Model", bound=nn.Module)


def _weight_names(experts: Any) -> dict[str, str]:
    """From the layer's name for each tensor to the model's."""
    up = "gate_up_proj" if experts.has_gate else "up_proj"
    biases = {"up_bias": f"{up}_bias", "down_bias": "down_proj_bias"} if experts.has_bias else {}
    return {"up": up, "down": "down_proj"} | biases


def _check(name: str, experts: Any) -> None:
    tensors = experts.state_dict()
    if tensors.keys() != set(_weight_names(experts).values()) or getattr(experts, "has_post_expert_norm", False):
        raise InvalidArgument(f"ferry: {name} has {sorted(tensors)}; only plain experts can be sharded")
    if any(tensor.dtype not in SUMMABLE for tensor in tensors.values()):
        raise InvalidArgument(f"ferry: {name} is not bfloat16, float16 or float32; load the model in one of those")


def _layer_of(experts: Any, group: Group, max_tokens: int) -> MoE:
    count = len(experts.down_proj)
    mine = list(group.local_experts(count))
    weights: dict[str, Any] = {}
    for ours, theirs in _weight_names(experts).items():
        whole = getattr(experts, theirs)
        part = whole.detach()[mine]
        transposed = experts.is_transposed and part.dim() == 3
        weights[ours] = nn.Parameter(part.mT.contiguous() if transposed else part, whole.requires_grad)
        delattr(experts, theirs)  # the module lives on in its activation
    activation = experts._apply_gate if experts.has_gate else experts.act_fn
    return MoE(group, count, activation=activation, max_tokens=max_tokens, **weights).train(experts.training)


def _refuse_to_save(*arguments: object, **options: object) -> NoReturn:
    raise InvalidArgument("ferry: from_pretrained could not load a sharded model; save each rank's state_dict")


def shard(model: Model, group: Group, *, max_tokens: int = 0) -> Model:
    """Replaces each layer's experts, in place, with an `MoE` that holds this rank's. It involves no peer.

    It takes the MoE models of transformers 5, on any device; move the model to the group's afterwards. From then on
    all ranks call the model together, each on its own batch. `generate` keeps a rank that has finished in step with
    the others, through torch's default process group.
    """
    found = {name: module for name, module in model.named_modules() if hasattr(module, "has_gate")}
    if not found:
        state = "is sharded already" if layers_of(model) else "has no experts of the kind that transformers 5 builds"
        raise InvalidArgument(f"ferry: this {type(model).__name__} {state}")
    for name, experts in found.items():
        _check(name, experts)
    for name, experts in found.items():
        model.set_submodule(name, _layer_of(experts, group, max_tokens))
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = _refuse_to_save
    if hasattr(model, "generate") and dist.is_initialized():
        vars(model)["generate"] = functools.partial(vars(model).get("generate", model.generate), synced_gpus=True)
    return model
