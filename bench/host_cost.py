"""What `deep_ep` costs on a GPU besides its kernels: host time for an eager call, and memory under many graphs.

It measures whichever `deep_ep` is importable:

    tools/share-gpu torchrun --standalone --nproc-per-node 4 bench/host_cost.py
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import deep_ep

TOKENS, HIDDEN, EXPERTS, PICKS = 128, 7168, 256, 8
GRAPHS, LAYERS = 30, 60


def host_microseconds(call: Callable[[], object]) -> float:
    """The median of 500 calls. The device catches up between bursts, so that no launch waits for room."""
    samples = []
    for _ in range(10):
        torch.cuda.synchronize()
        dist.barrier()
        for _ in range(50):
            start = time.perf_counter()
            call()
            samples.append(time.perf_counter() - start)
    return 1e6 * statistics.median(samples)


def device_mib() -> float:
    """Of all ranks on this GPU."""
    torch.cuda.synchronize()
    dist.barrier()
    free, total = torch.cuda.mem_get_info()
    dist.barrier()
    return (total - free) / 2**20


def floors(device: torch.device) -> dict[str, Callable[[], object]]:
    """What torch alone takes on this host: to launch a kernel, and to make the tensors that a call returns."""
    word = torch.zeros(1, device=device)

    def launch_with(tensors: int) -> object:
        return [torch.empty_strided((4,), (1,), dtype=torch.int32, device=device) for _ in range(tensors)], word.zero_()

    return {
        "floor: an in-place torch op": lambda: word.add_(1),
        "floor: a launch and one tensor": lambda: launch_with(1),
        "floor: a launch and four tensors": lambda: launch_with(4),
    }


def main() -> None:
    dist.init_process_group("gloo")
    group, rank, ranks = dist.new_group(), dist.get_rank(), dist.get_world_size()
    torch.cuda.set_device(rank % torch.cuda.device_count())
    sharing = -(-ranks // torch.cuda.device_count())
    x = torch.randn(TOKENS, HIDDEN, device="cuda").bfloat16()
    weights, ids = torch.rand(TOKENS, EXPERTS, device="cuda").topk(PICKS)
    results = torch.zeros(EXPERTS // ranks, ranks * TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda")
    figures = {}

    before = device_mib()
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, ranks, EXPERTS)
    buffer = deep_ep.Buffer(group, 0, size, low_latency_mode=True, num_qps_per_rank=EXPERTS // ranks)
    figures["low-latency buffer, MiB a rank"] = (device_mib() - before) / sharing

    def layer() -> None:
        handle = buffer.low_latency_dispatch(x, ids, TOKENS, EXPERTS)[2]
        buffer.low_latency_combine(results, ids, weights, handle)

    layer()
    graphs, pool = [torch.cuda.CUDAGraph() for _ in range(GRAPHS)], torch.cuda.graph_pool_handle()
    for graph in graphs:
        with torch.cuda.graph(graph, pool):
            for _ in range(LAYERS):
                layer()
        graph.replay()
    figures[f"with {GRAPHS} graphs of {LAYERS} layers, MiB a rank"] = (device_mib() - before) / sharing

    slabs = buffer.low_latency_dispatch(x, ids, TOKENS, EXPERTS)[2]
    elastic = deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=TOKENS, hidden=HIDDEN, num_topk=PICKS)
    rows, _, _, handle, _ = elastic.dispatch(x, ids, weights, num_experts=EXPERTS, do_expand=True, do_cpu_sync=False)
    calls: dict[str, Callable[[], object]] = {
        "low-latency dispatch": lambda: buffer.low_latency_dispatch(x, ids, TOKENS, EXPERTS),
        "low-latency combine": lambda: buffer.low_latency_combine(results, ids, weights, slabs),
        "elastic dispatch": lambda: elastic.dispatch(x, ids, weights, None, EXPERTS, do_expand=True, do_cpu_sync=False),
        "elastic combine": lambda: elastic.combine(rows, handle),
    }
    calls |= floors(x.device)
    figures |= {f"{name}, host us": host_microseconds(call) for name, call in calls.items()}
    if rank == 0:
        print("\n".join(f"{figure:8.1f}  {name}" for name, figure in figures.items()))
    torch.cuda.synchronize()
    dist.barrier()  # no rank leaves while a peer's calls still run


if __name__ == "__main__":
    main()
