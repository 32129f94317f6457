"""Times `ferry.sglang`'s scatter and gather on a GPU, for what one rank of 8 receives.

    python bench/permute.py [--sglang FILE]

It adds SGLang's Triton kernels if SGLang is installed, or from the `ep_moe_kernels.py` that `--sglang` names.
"""

import __future__

import argparse
import ast
import functools
import importlib.util
import statistics
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language

import ferry

RANKS, HIDDEN, EXPERTS, PICKS = 8, 7168, 256, 8
LOCAL = EXPERTS // RANKS


def load_sglang(path: Path) -> Any:
    """Only the two functions and their kernels, so that the rest of SGLang need not import."""
    tree = ast.parse(path.read_text())
    tree.body = [
        node
        for node in tree.body
        if isinstance(node, ast.FunctionDef) and ("ep_scatter" in node.name or "ep_gather" in node.name)
    ]
    names = {"__name__": "sglang_kernels", "torch": torch, "triton": triton, "tl": triton.language}
    names |= {"ceil_div": triton.cdiv, "_is_musa": False, "_is_sail": False}
    exec(compile(tree, path, "exec", __future__.annotations.compiler_flag), names)
    return SimpleNamespace(**names)


def microseconds(call: Callable[[], object]) -> float:
    """The median, each time after 256 MiB have been written, as in Triton's `do_bench`. The GPU is held up until
    all calls are queued, so that neither library's host time counts."""
    call()
    cache = torch.empty(256 << 20, dtype=torch.uint8)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(50)]
    torch.cuda._sleep(50_000_000)
    for start, end in events:
        cache.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in events)


def measure(tokens: int, libraries: dict[str, Any]) -> None:
    torch.manual_seed(0)
    ids = torch.rand(RANKS * tokens, EXPERTS).topk(PICKS).indices
    ids = ids.masked_fill(ids >= LOCAL, -1)[(ids < LOCAL).any(1)]
    counts = ids[ids >= 0].bincount(minlength=LOCAL)
    psum = ((counts + 127) // 128 * 128).cumsum(0).int()
    received, picks, rows = len(ids), int(counts.sum()), int(psum[-1])
    x, scales = torch.randn(received, HIDDEN).to(torch.float8_e4m3fn), torch.rand(received, HIDDEN // 128)
    outputs = (
        torch.empty_like(psum),
        x.new_empty(rows, HIDDEN),
        scales.new_empty(rows, HIDDEN // 128),
        psum.new_empty(rows),
        index := torch.empty_like(ids),
    )
    results, weights = torch.randn(rows, HIDDEN).bfloat16(), torch.rand(received, PICKS)
    out = results.new_empty(received, HIDDEN)

    print(f"{received} rows and {picks} picks{'scatter, us':>22}{'gather, us':>12}")
    for name, library in libraries.items():
        scatter = microseconds(functools.partial(library.ep_scatter_from_psum, x, scales, ids, psum, *outputs))
        gather = microseconds(functools.partial(library.ep_gather, results, ids, weights, index, out))
        print(f"  {name:<34}{scatter:>10.1f}{gather:>12.1f}")
    floors = []
    for row_bytes in (HIDDEN + HIDDEN // 32, 2 * HIDDEN):
        source, target = torch.empty(2, (received + picks) // 2, row_bytes, dtype=torch.uint8)
        floors.append(microseconds(functools.partial(target.copy_, source)))
    print(f"  {'a plain copy of as many bytes':<34}{floors[0]:>10.1f}{floors[1]:>12.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sglang", type=Path)
    path = parser.parse_args().sglang
    if path is None and (installed := importlib.util.find_spec("sglang")) and installed.origin:
        path = Path(installed.origin).parent / "kernels/ops/moe/ep_moe_kernels.py"
    torch.set_default_device("cuda")
    libraries = {"Ferry": ferry.sglang} | ({} if path is None else {"SGLang": load_sglang(path)})
    for tokens in (4096, 128):
        measure(tokens, libraries)


if __name__ == "__main__":
    main()
