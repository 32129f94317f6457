"""Trains a small Qwen3-MoE on the bytes of a file. Experts are spread over the ranks, and each rank has a batch.

torchrun --nproc-per-node 2 examples/train.py README.md
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import ferry

BATCH, LENGTH = 8, 64


def build() -> torch.nn.Module:
    torch.manual_seed(0)  # every rank starts from the same weights
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
    )
    model: torch.nn.Module = AutoModelForCausalLM.from_config(config)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    if not arguments.text.is_file() or arguments.text.stat().st_size < LENGTH:
        parser.error(f"{arguments.text} is no file of at least {LENGTH} bytes")
    windows = torch.tensor(list(arguments.text.read_bytes())).unfold(0, LENGTH, 1)

    dist.init_process_group("gloo")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    with ferry.Group() as group:
        model = ferry.nn.shard(build(), group).to(group.device)
        experts = set(ferry.nn.expert_parameters(model))
        shared = [parameter for parameter in model.parameters() if parameter not in experts]
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        torch.manual_seed(group.rank)
        for step in range(arguments.steps):
            batch = windows[torch.randint(len(windows), (BATCH,))].to(group.device)
            loss = model(batch, labels=batch).loss / group.ranks
            optimizer.zero_grad()
            loss.backward()
            # An expert's gradient is already the sum over all ranks' tokens.
            for tensor in (loss.detach(), *(parameter.grad for parameter in shared)):
                dist.all_reduce(tensor)
            optimizer.step()
            if group.rank == 0 and (step % 10 == 0 or step == arguments.steps - 1):
                print(f"step {step}: loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
