"""One case of compare.py: its ranks check a round trip, and then time each call.

It measures whichever `deep_ep` is importable, and prints one line of JSON.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist

Calls = dict[str, Callable[[], object]]


@dataclass(frozen=True)
class Case:
    interface: Literal["elastic", "normal", "low_latency", "native"]
    ranks: int
    tokens: int
    sms: int
    graph: bool = False
    hidden: int = 7168
    experts: int = 256
    picks: int = 8
    calls: int = 10
    on_gpu: bool = True


class Batch:
    def __init__(self, case: Case, rank: int) -> None:
        noise = torch.Generator().manual_seed(rank)
        device = "cuda" if case.on_gpu else "cpu"
        self.x = torch.randn(case.tokens, case.hidden, generator=noise).to(device, torch.bfloat16)
        self.weights, self.ids = torch.rand(case.tokens, case.experts, generator=noise).to(device).topk(case.picks)
        self.fp8 = self.x.to(torch.float8_e4m3fn), torch.ones(case.tokens, case.hidden // 128, device=device)
        picked = torch.zeros(case.tokens, case.ranks, device=device)
        self.ranks_picked = picked.scatter_(1, self.ids * case.ranks // case.experts, 1).sum(1)

    def check(self, sums: torch.Tensor, times: torch.Tensor) -> None:
        """The experts have returned their input, so each token comes back so many `times`."""
        torch.testing.assert_close(sums.float(), self.x.float() * times[:, None], rtol=0.03, atol=1e-3)


def elastic(case: Case, batch: Batch) -> Calls:
    import deep_ep  # noqa: PLC0415

    buffer = deep_ep.ElasticBuffer(
        dist.group.WORLD, num_max_tokens_per_rank=case.tokens, hidden=case.hidden, num_topk=case.picks
    )

    def calls_of(layout: str, times: torch.Tensor, **options: object) -> Calls:
        def dispatch(x: object) -> Any:
            routing = {"topk_idx": batch.ids, "topk_weights": batch.weights, "num_experts": case.experts}
            return buffer.dispatch(x, num_sms=case.sms, do_cpu_sync=not case.graph, **routing, **options)

        received, _, _, handle, _ = dispatch(batch.x)
        rows = received.clone()
        batch.check(buffer.combine(rows, handle)[0], times)
        return {
            f"{layout} dispatch": lambda: dispatch(batch.fp8),
            f"{layout} combine": lambda: buffer.combine(rows, handle),
        }

    every_pick = torch.full_like(batch.ranks_picked, case.picks)
    return calls_of("compact", batch.ranks_picked) | calls_of(
        "expanded", every_pick, do_expand=True, expert_alignment=128
    )


def normal(case: Case, batch: Batch) -> Calls:
    from deep_ep import Buffer  # noqa: PLC0415

    Buffer.set_num_sms(case.sms)
    configs = Buffer.get_dispatch_config(case.ranks), Buffer.get_combine_config(case.ranks)
    buffer = Buffer(dist.group.WORLD, max(c.get_nvl_buffer_size_hint(2 * case.hidden, case.ranks) for c in configs))

    def dispatch(x: object) -> Any:
        of_ranks, _, of_experts, mask, _ = buffer.get_dispatch_layout(batch.ids, case.experts)
        layout = {"num_tokens_per_rank": of_ranks, "num_tokens_per_expert": of_experts, "is_token_in_rank": mask}
        return buffer.dispatch(x, topk_idx=batch.ids, topk_weights=batch.weights, **layout)

    received, *_, handle, _ = dispatch(batch.x)
    rows = received.clone()
    batch.check(buffer.combine(rows, handle)[0], batch.ranks_picked)
    return {"compact dispatch": lambda: dispatch(batch.fp8), "compact combine": lambda: buffer.combine(rows, handle)}


def low_latency(case: Case, batch: Batch) -> Calls:
    from deep_ep import Buffer  # noqa: PLC0415

    size = Buffer.get_low_latency_rdma_size_hint(case.tokens, case.hidden, case.ranks, case.experts)
    buffer = Buffer(dist.group.WORLD, 0, size, low_latency_mode=True, num_qps_per_rank=case.experts // case.ranks)
    arguments = batch.x, batch.ids, case.tokens, case.experts
    received, _, handle, _, _ = buffer.low_latency_dispatch(*arguments, use_fp8=False)
    results = received.clone(), batch.ids, batch.weights, handle
    batch.check(buffer.low_latency_combine(*results)[0], batch.weights.sum(1))
    # The combine first: in DeepEP, later dispatches use up its handle.
    return {
        "low-latency combine": lambda: buffer.low_latency_combine(*results),
        "low-latency dispatch": lambda: buffer.low_latency_dispatch(*arguments, use_fp8=True),
    }


def native(case: Case, batch: Batch) -> Calls:
    import ferry  # noqa: PLC0415

    group = ferry.Group(sms=case.sms if case.on_gpu else 0)
    got = group.dispatch(batch.x, batch.ids, num_experts=case.experts, layout="compact")
    rows = group.empty(got.rows.shape).copy_(got.rows)
    batch.check(group.combine(rows, got.route), batch.ranks_picked)
    return {"compact combine": lambda: group.combine(rows, got.route)}


def seconds_of(run: Callable[[], None], on_gpu: bool) -> float:
    run()  # brings the ranks into step
    if not on_gpu:
        began = time.perf_counter()
        run()
        return time.perf_counter() - began
    start = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
    run()
    end = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def microseconds_of(call: Callable[[], object], case: Case) -> float:
    """The slowest rank's mean over a run, and the median of five runs."""

    def run() -> None:
        for _ in range(case.calls):
            call()

    run()
    if case.graph and case.on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        run = graph.replay
    dist.barrier()
    slowest = torch.tensor([seconds_of(run, case.on_gpu) for _ in range(5)])
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return 1e6 * statistics.median(slowest.tolist()) / case.calls


def be_rank(rank: int, case: Case, store: str) -> None:
    if case.on_gpu:
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=case.ranks)
    batch = Batch(case, rank)
    prepare = {"elastic": elastic, "normal": normal, "low_latency": low_latency, "native": native}[case.interface]
    calls = prepare(case, batch)
    times = {name: microseconds_of(call, case) for name, call in calls.items()}
    copies = batch.ranks_picked.sum().cpu()
    dist.all_reduce(copies)
    if rank == 0:
        gpus = min(torch.cuda.device_count(), case.ranks) if case.on_gpu else 0
        hardware = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "the CPU"
        print(json.dumps({"hardware": hardware, "copies": copies.item(), "us": times}), flush=True)
    dist.barrier()
    os._exit(0)  # DeepEP can hang as it closes


if __name__ == "__main__":
    chosen = Case(**json.loads(sys.argv[1]))
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(be_rank, (chosen, f"{folder}/store"), chosen.ranks, start_method="fork")
