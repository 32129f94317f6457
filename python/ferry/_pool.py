"""Ordinary CUDA tensors in memory that peers can address.

torch's allocator manages them, through a `MemPool` whose segments come from the group's pool. So
`record_stream`, `resize_` and reuse across streams work as for any tensor.
"""

import functools
import logging
import math

import torch

from ferry import _core

# What torch takes for a tensor of less than 10 MiB.
_SEGMENT_BYTES = 20 << 20
# torch keeps tensors up to this size in segments of their own.
_SMALL_BYTES = 1 << 20


@functools.cache
def _allocator() -> "torch._C._cuda_CUDAAllocator":
    """Kept for good, since a segment is freed through it after its pool is gone."""
    return torch._C._cuda_customAllocator(*_core.SEGMENT_FUNCTIONS)


class Pool:
    def __init__(self, core: _core.Group, device: torch.device) -> None:
        self._core = core
        self._device = device
        self._segments = torch.cuda.MemPool(_allocator())
        self._key = (device.index, self._segments.id)

    @classmethod
    def open(cls, core: _core.Group, device: torch.device) -> "Pool | None":
        """None where every call has to be staged."""
        if device.type != "cuda" or core.memory().pool_cap == 0:
            return None
        # A segment that held a tensor when its group closed is left in torch's cache, where nothing can use it.
        torch.cuda.empty_cache()
        try:
            with torch.cuda.device(device):
                pool = cls(core, device)
                pool.empty((1,), (1,), torch.uint8)
        except RuntimeError as error:
            logging.getLogger("ferry").warning("ferry: rows are staged, as torch takes no MemPool: %s", error)
            return None
        return pool

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """A dense tensor. It falls back on torch's own memory when the pool is full, and in a capture: only a
        graph's own pool keeps an address for as long as the graph lives."""
        size = shape[0] * strides[0] * dtype.itemsize
        if not torch._C._cuda_isCurrentStreamCapturing() and (
            size + _SEGMENT_BYTES <= self._core.lend_segments() or self._has_free_block(size)
        ):
            # The steps of torch.cuda.use_mem_pool, which itself takes longer than the allocation.
            torch._C._cuda_beginAllocateCurrentThreadToPool(*self._key)
            try:
                return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            except torch.OutOfMemoryError:
                pass  # torch empties its cache only for its own memory
            finally:
                torch._C._cuda_endAllocateToPool(*self._key)
                torch._C._cuda_releasePool(*self._key)
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def empty_with_slack(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """For sizes that differ a little in each call. A segment is never given back, so each new record
        would otherwise take another."""
        elements = math.prod(shape)
        step = 1 << max(elements.bit_length() - 4, 0)
        return self.empty((-(-elements // step) * step,), (1,), dtype).resize_(*shape)

    def _has_free_block(self, size: int) -> bool:
        stream = torch.cuda.current_stream(self._device).cuda_stream
        kind = "small" if size <= _SMALL_BYTES else "large"
        return any(
            block["state"] == "inactive" and block["size"] >= size
            for segment in self._segments.snapshot()  # type: ignore[no-untyped-call]
            if segment["stream"] == stream and segment["segment_type"] == kind
            for block in segment["blocks"]
        )
