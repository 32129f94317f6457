"""Cases of compare.py, all with as many ranks. In each, they check a round trip and then time every call.

It measures whichever `deep_ep` is importable, and prints a line of JSON for each case.
"""

import json
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist

Calls = dict[str, Callable[[], object]]
Interface = Literal["elastic", "normal", "low_latency", "native"]
GEMM = "time that a GEMM loses to a compact round trip"
TRIPS_BESIDE_GEMM = 20
# Short eager calls go at the host's pace, which can change by half within a few runs.
LEAST_EAGER_SECONDS = 0.05


@dataclass(frozen=True)
class Case:
    interface: Interface
    ranks: int
    tokens: int
    sms: int
    graph: bool
    skewed: bool  # rank 0 gets about ranks / 2 times its share
    beside_gemm: bool
    on_gpu: bool
    hidden: int
    experts: int
    picks: int
    groups: int
    top_groups: int


class Batch:
    def __init__(self, case: Case, rank: int) -> None:
        device = "cuda" if case.on_gpu else "cpu"
        noise = torch.Generator(device).manual_seed(rank)
        self.x = torch.randn(case.tokens, case.hidden, generator=noise, device=device, dtype=torch.bfloat16)
        self.weights, self.ids = self._scores(case, noise).topk(case.picks)
        scales = torch.ones(case.tokens, case.hidden // 128, device=device)
        self.sent = self.x if case.hidden % 128 != 0 else (self.x.to(torch.float8_e4m3fn), scales)
        picked = torch.zeros(case.tokens, case.ranks, device=device)
        self.ranks_picked = picked.scatter_(1, self.ids * case.ranks // case.experts, 1).sum(1)

    @staticmethod
    def _scores(case: Case, noise: torch.Generator) -> torch.Tensor:
        scores = torch.rand(case.tokens, case.experts, generator=noise, device=noise.device)
        if case.skewed:
            # Such a score is the largest of `ranks - 1` draws, so rank 0 draws as often as all the others.
            scores[:, : case.experts // case.ranks] **= 1 / (case.ranks - 1)
        by_group = scores.view(case.tokens, case.groups, -1)
        worst = by_group.topk(2).values.sum(2).argsort(1)[:, : case.groups - case.top_groups]
        by_group[torch.arange(case.tokens, device=noise.device)[:, None], worst] = 0
        return scores

    def check(self, sums: torch.Tensor, times: torch.Tensor, cast_error: float = 0) -> None:
        """The experts have returned their input, so each token comes back so many `times`."""
        torch.testing.assert_close(sums.float(), self.x.float() * times[:, None], rtol=0.03 + cast_error, atol=1e-3)


def elastic(case: Case, batch: Batch, afterwards: ExitStack) -> Calls:
    import deep_ep  # noqa: PLC0415

    buffer = deep_ep.ElasticBuffer(
        dist.group.WORLD,
        num_max_tokens_per_rank=case.tokens,
        hidden=case.hidden,
        num_topk=case.picks,
        explicitly_destroy=True,
    )
    afterwards.callback(buffer.destroy)

    def calls_of(layout: str, times: torch.Tensor, **options: object) -> Calls:
        def dispatch(x: object) -> Any:
            routing = {"topk_idx": batch.ids, "topk_weights": batch.weights, "num_experts": case.experts}
            return buffer.dispatch(x, num_sms=case.sms, do_cpu_sync=not case.graph, **routing, **options)

        received, _, _, handle, _ = dispatch(batch.x)
        rows = received.clone()
        batch.check(buffer.combine(rows, handle)[0], times)
        return {
            f"{layout} dispatch": lambda: dispatch(batch.sent),
            f"{layout} combine": lambda: buffer.combine(rows, handle),
        }

    every_pick = torch.full_like(batch.ranks_picked, case.picks)
    expanded = calls_of("expanded", every_pick, do_expand=True, expert_alignment=128)
    return calls_of("compact", batch.ranks_picked) | expanded


def normal(case: Case, batch: Batch, afterwards: ExitStack) -> Calls:
    from deep_ep import Buffer  # noqa: PLC0415

    Buffer.set_num_sms(case.sms)
    configs = Buffer.get_dispatch_config(case.ranks), Buffer.get_combine_config(case.ranks)
    size = max(config.get_nvl_buffer_size_hint(2 * case.hidden, case.ranks) for config in configs)
    buffer = Buffer(dist.group.WORLD, size, explicitly_destroy=True)
    afterwards.callback(buffer.destroy)

    def dispatch(x: object) -> Any:
        of_ranks, _, of_experts, mask, _ = buffer.get_dispatch_layout(batch.ids, case.experts)
        layout = {"num_tokens_per_rank": of_ranks, "num_tokens_per_expert": of_experts, "is_token_in_rank": mask}
        return buffer.dispatch(x, topk_idx=batch.ids, topk_weights=batch.weights, **layout)

    received, *_, handle, _ = dispatch(batch.x)
    rows = received.clone()
    batch.check(buffer.combine(rows, handle)[0], batch.ranks_picked)
    return {"compact dispatch": lambda: dispatch(batch.sent), "compact combine": lambda: buffer.combine(rows, handle)}


def low_latency(case: Case, batch: Batch, afterwards: ExitStack) -> Calls:
    from deep_ep import Buffer  # noqa: PLC0415

    size = Buffer.get_low_latency_rdma_size_hint(case.tokens, case.hidden, case.ranks, case.experts)
    queues = case.experts // case.ranks
    buffer = Buffer(dist.group.WORLD, 0, size, low_latency_mode=True, num_qps_per_rank=queues, explicitly_destroy=True)
    afterwards.callback(buffer.destroy)

    def dispatch() -> Any:
        return buffer.low_latency_dispatch(batch.x, batch.ids, case.tokens, case.experts, use_fp8=True)

    (values, scales), _, handle, _, _ = dispatch()
    rows = values.bfloat16()
    rows.view(*scales.shape, 128).mul_(scales[..., None])
    results = rows, batch.ids, batch.weights, handle
    batch.check(buffer.low_latency_combine(*results)[0], batch.weights.sum(1), torch.finfo(values.dtype).eps / 2)
    # The combine first: in DeepEP, later dispatches use up its handle.
    return {"low-latency combine": lambda: buffer.low_latency_combine(*results), "low-latency dispatch": dispatch}


def native(case: Case, batch: Batch, afterwards: ExitStack) -> Calls:
    import ferry  # noqa: PLC0415

    group = afterwards.enter_context(ferry.Group(sms=case.sms if case.on_gpu else 0))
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
    """The slowest rank's mean over a run, and the median of at least five runs."""
    calls = max(1, min(20, 40_960 // case.tokens))

    def run() -> None:
        for _ in range(calls):
            call()

    run()
    eager = not (case.graph and case.on_gpu)
    if not eager:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        run = graph.replay
    times: list[float] = []
    while not times or (eager and sum(times) < LEAST_EAGER_SECONDS):
        dist.barrier()
        slowest = torch.tensor([seconds_of(run, case.on_gpu) for _ in range(5)])
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        times += slowest.tolist()
    return 1e6 * statistics.median(times) / calls


def microseconds_lost_by_gemm(calls: Calls, trip_microseconds: float) -> float:
    """How much longer a stream of GEMMs takes for each round trip beside it. One rank of each GPU runs them."""
    size = 8192 if dist.get_rank() < torch.cuda.device_count() else 0
    matrix = torch.randn(size, size, device="cuda", dtype=torch.bfloat16)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())

    def milliseconds(gemms: int, trips: int) -> float:
        dist.barrier()
        with torch.cuda.stream(stream):
            start = stream.record_event(torch.cuda.Event(enable_timing=True))
            for _ in range(gemms):
                matrix @ matrix
            end = stream.record_event(torch.cuda.Event(enable_timing=True))
        for _ in range(trips):
            calls["compact dispatch"]()
            calls["compact combine"]()
        torch.cuda.synchronize()
        slowest = torch.tensor(start.elapsed_time(end))
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return slowest.item()

    # Enough to outlast the round trips, which they slow down in turn.
    one_gemm = min(milliseconds(10, 0) for _ in range(2)) / 10
    gemms = 1 + int(3 * TRIPS_BESIDE_GEMM * trip_microseconds / 1e3 / one_gemm)
    lost = [milliseconds(gemms, TRIPS_BESIDE_GEMM) - milliseconds(gemms, 0) for _ in range(3)]
    return 1e3 * statistics.median(lost) / TRIPS_BESIDE_GEMM


def measure(case: Case, afterwards: ExitStack) -> dict[str, object]:
    batch = Batch(case, dist.get_rank())
    prepare = {"elastic": elastic, "normal": normal, "low_latency": low_latency, "native": native}[case.interface]
    calls = prepare(case, batch, afterwards)
    times = {name: microseconds_of(call, case) for name, call in calls.items()}
    if case.beside_gemm and case.on_gpu:
        times[GEMM] = microseconds_lost_by_gemm(calls, times["compact dispatch"] + times["compact combine"])
    copies = batch.ranks_picked.sum().cpu()
    dist.all_reduce(copies)
    gpus = min(torch.cuda.device_count(), case.ranks) if case.on_gpu else 0
    hardware = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "the CPU"
    return {"hardware": hardware, "copies": copies.item(), "us": times}


def be_rank(rank: int, cases: list[Case], seconds: int, store: str) -> None:
    if cases[0].on_gpu:
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=cases[0].ranks)
    for case in cases:
        signal.alarm(seconds)  # ends a rank that hangs
        with ExitStack() as afterwards:
            report = measure(case, afterwards)
            if rank == 0:
                print(json.dumps(report), flush=True)
            dist.barrier()
            if case is cases[-1]:
                os._exit(0)
            signal.alarm(20)  # DeepEP can hang as it closes
        torch.cuda.empty_cache()
        dist.barrier()


if __name__ == "__main__":
    chosen = [Case(**fields) for fields in json.load(sys.stdin)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = chosen, int(sys.argv[1]), f"{folder}/store"
        torch.multiprocessing.start_processes(be_rank, arguments, chosen[0].ranks, start_method="fork")
