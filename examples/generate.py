"""Generates text with a Mixture-of-Experts model whose experts are spread over the ranks. Each rank has a prompt.

torchrun --nproc-per-node 2 examples/generate.py ibm-granite/granite-3.1-1b-a400m-instruct
"""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import ferry

PROMPTS = ["What is a ferry?", "Name the capital of Norway, and the sea that lies beside it."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="the ranks take them in turn")
    parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
    parser.add_argument("--dtype", default="auto", choices=["auto", "bfloat16", "float16", "float32"])
    parser.add_argument("--record", metavar="FILE", help="saves the routing, for `ferry bench --recording`")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)

    with ferry.Group() as group, contextlib.ExitStack() as stack:
        ferry.nn.shard(model, group).to(group.device)
        recording = stack.enter_context(ferry.nn.record(model)) if arguments.record else None
        prompt = text = arguments.prompts[group.rank % len(arguments.prompts)]
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        inputs = tokenizer(text, return_tensors="pt", add_special_tokens=not tokenizer.chat_template).to(group.device)
        tokens = model.generate(**inputs, max_new_tokens=arguments.tokens, do_sample=False)
        answer = tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        print(f"rank {group.rank}: {prompt} -> {answer}\n", end="", flush=True)
        if recording is not None:
            recording.save(arguments.record)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
