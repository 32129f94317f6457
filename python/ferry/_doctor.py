"""`ferry doctor`: what this machine has, whether a round trip works, and how to mend what does not."""

import concurrent.futures
import ctypes
import importlib.util
import itertools
import multiprocessing
import os
import resource
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist

import ferry
from ferry import _cluster, _core, _settings

_LINKS = {
    _core.Link.shared_memory: "shared memory",
    _core.Link.gpu_peer: "GPU memory, read and written in place",
    _core.Link.pinned_host: "pinned host memory",
}


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    text: str
    remedy: str = ""


def _gpus(count: int) -> Iterator[Finding]:
    if count == 0:
        remedy = "for a GPU, check nvidia-smi, CUDA_VISIBLE_DEVICES and FERRY_DEVICE, and use a CUDA build of torch"
        yield Finding("note", "no GPU in use, so groups run on the CPU", remedy)
    elif _core.cuda_devices() == 0:
        remedy = "install it again with nvcc 12.8 or later in PATH, and no newer than the driver"
        yield Finding("FAIL", f"torch sees {count} GPUs, and Ferry none", remedy)
    for index in range(count):
        gpu = torch.cuda.get_device_properties(index)
        text = f"GPU {index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs"
        yield Finding("ok", text) if gpu.major >= 8 else Finding("FAIL", text, "Ferry needs sm_80 or later")
        apart = [peer for peer in range(count) if peer != index and not torch.cuda.can_device_access_peer(index, peer)]
        if apart:
            remedy = "see `nvidia-smi topo -p2p r`; an IOMMU or PCIe ACS often stands in the way"
            yield Finding("note", f"GPU {index} has no peer access to {apart}, so rows go through the host", remedy)
        elif count > 1:
            yield Finding("ok", f"GPU {index} has peer access to all others")


def _host(ranks: int, gpus: int) -> Iterator[Finding]:
    try:
        # Not every build of Python has os.memfd_create.
        if (memory := ctypes.CDLL(None, use_errno=True).memfd_create(b"ferry-doctor", 0)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.close(memory)
        free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
        yield Finding("ok", f"shared memory: memfd works, with {free} MiB free; /dev/shm is not used")
    except OSError as error:
        yield Finding("FAIL", f"shared memory: {error}", "allow memfd_create in the container's seccomp profile")
    files, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], 64 + 4 * ranks
    if files != resource.RLIM_INFINITY and files < needed:
        yield Finding("FAIL", f"a process may open only {files} files", f"run `ulimit -n {needed}`")
    if 0 < gpus < ranks and "CUDA_MPS_PIPE_DIRECTORY" not in os.environ:
        remedy = "for speed, start MPS: `nvidia-cuda-mps-control -d`"
        yield Finding("note", f"{ranks} ranks share fewer GPUs, and without MPS they take turns", remedy)


def _network() -> Iterator[Finding]:
    try:
        cards = _core.network_cards()
    except ferry.SystemFailure as error:
        yield Finding(
            "note", f"groups cannot span nodes: {error}", "for several nodes, install libfabric 1.17 or later"
        )
        return
    if not cards:
        yield Finding("note", "libfabric has no provider that Ferry can use", "see `fi_info`, and unset FI_PROVIDER")
    for provider, some in itertools.groupby(cards, lambda card: card[0]):
        names = ", ".join(name + f" ({pci})" * bool(pci) + " with GPU Direct" * direct for _, name, pci, direct in some)
        yield Finding("ok", f"provider {provider}: {names}")


def _between_ranks() -> Iterator[Finding]:
    try:
        if lines := list(_cluster.matrix()):
            yield Finding("ok", "\n     ".join(lines))
    except ferry.Error as error:
        yield Finding("FAIL", str(error), "mend what this names")


def _drop_in() -> Finding:
    ours = Path(ferry.__file__).parent / "compat"
    found = importlib.util.find_spec("deep_ep")
    if found is not None and found.origin is not None and Path(found.origin).is_relative_to(ours):
        return Finding("ok", "`import deep_ep` gives Ferry's")
    text = "`import deep_ep` finds nothing" if found is None else f"`import deep_ep` gives {found.origin}"
    return Finding("note", text, "to switch to Ferry's: export PYTHONPATH=$(ferry compat-path):$PYTHONPATH")


def _round_trip(rank: int, ranks: int, store: str) -> str:
    """Every token visits every rank. Returns the name of the link."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    with ferry.Group(device=_cluster.gpu_of(rank), timeout=30) as group:
        x = (torch.arange(256 * 1024, device=group.device) % 251 + rank).float().view(256, 1024)
        picks = (torch.arange(min(ranks, 64), device=group.device) + rank).remainder(ranks).expand(len(x), -1)
        received = group.dispatch(x, picks, num_experts=ranks)
        right = torch.equal(group.combine(received.rows, received.route), x * picks.shape[1])
        group.check()
        if not right:
            raise ferry.Error(f"rank {rank} got wrong rows back", rank)
        return _LINKS[group._engine.core.link()]


def _trial(ranks: int) -> Iterator[Finding]:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ProcessPoolExecutor(ranks, context) as workers:
        runs = [workers.submit(_round_trip, rank, ranks, f"{folder}/store") for rank in range(ranks)]
        failures = [(rank, error) for rank, run in enumerate(runs) if (error := run.exception())]
    for rank, error in failures:
        yield Finding("FAIL", f"round trip, rank {rank}: {error}", "mend what is marked above, or what this names")
    if not failures:
        yield Finding("ok", f"link between each pair of the {ranks} ranks: {runs[0].result()}")
        yield Finding("ok", "round trip: every element came back right")


def _findings(ranks: int | None) -> Iterator[Finding]:
    yield Finding("ok", f"Ferry {ferry.__version__}, torch {torch.__version__}")
    try:
        gpus = torch.cuda.device_count() if _settings.on_gpu() else 0
        ranks = ranks or _cluster.local_ranks() or max(2, gpus)
        yield from _gpus(gpus)
        yield from _host(ranks, gpus)
        yield _drop_in()
        yield from _network()
        yield from _between_ranks() if _cluster.is_launched() else _trial(ranks)
    except ferry.InvalidArgument as error:
        yield Finding("FAIL", str(error), "correct that setting, or unset it")


def examine(ranks: int | None) -> int:
    """Prints what it finds, and returns the command's exit status."""
    failed, who = False, f"rank {os.environ['RANK']}: " if _cluster.is_launched() else ""
    for finding in _findings(ranks):
        remedy = f"     -> {finding.remedy}\n" if finding.remedy else ""
        print(f"{finding.verdict:<5}{who}{finding.text}\n{remedy}", end="", flush=True)
        failed |= finding.verdict == "FAIL"
    return int(failed)
