"""What all of DeepEP's buffers share: one engine, and the streams that its calls run on.

A call runs in one of three ways.

- In the current stream, if it is neither asynchronous nor given an event.
- Beside it, if it is asynchronous. The communication stream follows the current one, which owns the outputs.
- Ahead of it, if it is given an event. It waits for that alone, so it cannot have memory that the current
  stream has freed since. The communication stream owns the outputs, and lends them by `record_stream`.
"""

import collections
import concurrent.futures
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn, TypeVar

import torch

from deep_ep.utils.event import EventHandle, EventOverlap
from ferry import InvalidArgument, _core
from ferry._engine import Engine, kind_of

Result = TypeVar("Result")

_NAMES = {
    "picks": "topk_idx",
    "weights": "topk_weights",
    "token_weights": "topk_weights",
    "values": "topk_weights",
    "rows": "x",
    "scales": "the scales of x",
    "experts": "num_experts",
    "alignment": "expert_alignment",
    "max_tokens": "num_max_tokens_per_rank",
    "sms": "num_sms",
    "global_scale": "x_global_scale",
    "expert_load": "cumulative_local_expert_recv_stats",
    "flags": "mask_status",
    "waits": "wait_recv_cost_stats",
    "the route's origins": "handle.recv_src_metadata",
}

# Lent memory comes back only when the device has caught up, so a host that ran further ahead would pile it up.
_CALLS_AHEAD = 4


_kept: set["Transport"] = set()


def _tensors_in(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            yield value
        elif isinstance(value, tuple):
            yield from _tensors_in(value)
        elif isinstance(value, _core.Route):
            yield from _tensors_in((value.table, value.own_origins))
        elif isinstance(value, _core.Dispatched):
            yield from _tensors_in((value.rows, value.scales, value.experts, value.weights, value.route))
        elif isinstance(value, _core.Combined):
            yield from _tensors_in((value.out, value.values))


def wait_on_host(event: torch.cuda.Event) -> None:
    """Unlike `event.synchronize`, this answers Ctrl-C."""
    while not event.query():  # type: ignore[no-untyped-call]
        time.sleep(2e-5)


class _CallEnd(EventHandle):
    """Holds the tensors that a call touches until their own stream has waited for it. `record_stream` would
    keep their memory for longer: in a capture, until its end."""

    def __init__(self, stream: torch.cuda.Stream, owner: torch.cuda.Stream, tensors: Iterable[torch.Tensor]) -> None:
        self._stream, self._owner = stream, owner
        self._tensors = [tensor.detach() for tensor in tensors]  # the caller may empty its own with `set_`
        self._event = stream.record_event()

    def current_stream_wait(self) -> None:
        super().current_stream_wait()
        if torch.cuda.current_stream() == self._owner:
            self._tensors = []

    def __del__(self) -> None:
        for tensor in self._tensors:
            tensor.record_stream(self._stream)


class Call:
    """A call in the current stream. Its outputs are made inside the `with` block, and listed in `made`."""

    made: tuple[object, ...] = ()

    def __init__(self, stream: int, after: int | None = None, marked: bool = False) -> None:
        self.stream, self.after, self._marked = stream, after, marked

    def launch(self, sms: object = 0, split: bool = False, waits: object = None) -> _core.Launch:
        return _core.Launch(self.stream, self.after, sms, split, waits)

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, *exception: object) -> None:
        self.event = EventOverlap(EventHandle() if self._marked else None)


class _Beside(Call):
    def __init__(self, transport: "Transport", inputs: tuple[object, ...]) -> None:
        self._comm, self._inputs = transport.comm_stream, inputs
        self._current = torch.cuda.current_stream(transport.device)
        super().__init__(self._comm.cuda_stream, self._current.cuda_stream)

    def __exit__(self, *exception: object) -> None:
        self.event = EventOverlap(_CallEnd(self._comm, self._current, _tensors_in((self._inputs, self.made))))


class _Ahead(Call):
    def __init__(
        self, transport: "Transport", inputs: tuple[object, ...], events: list[EventHandle], marked: bool
    ) -> None:
        self._comm, self._inputs, self._events = transport.comm_stream, inputs, events
        self._current = torch.cuda.current_stream(transport.device)
        self._unfinished = None if torch.cuda.is_current_stream_capturing() else transport.unfinished
        super().__init__(self._comm.cuda_stream, marked=marked)

    def __enter__(self) -> Call:
        with contextlib.suppress(IndexError):  # another thread took the last
            while self._unfinished is not None and len(self._unfinished) >= _CALLS_AHEAD:
                wait_on_host(self._unfinished.popleft())
        torch.cuda.set_stream(self._comm)
        for event in self._events:
            event.current_stream_wait()
        return self

    def __exit__(self, *exception: object) -> None:
        torch.cuda.set_stream(self._current)
        for tensor in _tensors_in(self.made):
            tensor.record_stream(self._current)
        end = _CallEnd(self._comm, self._current, _tensors_in(self._inputs))
        if self._unfinished is not None and end._event is not None:
            self._unfinished.append(end._event)
        if not self._marked or exception[0] is not None:
            end.current_stream_wait()
        self.event = EventOverlap(end if self._marked else None)


class Transport(Engine):
    def __init__(
        self,
        group: object,
        *,
        lanes: int,
        staging_bytes: int,
        kept: bool,
        prefaces: dict[str, str],
        timeout: float | None = None,
        masks: bool = False,
        once_a_node: bool = True,
    ) -> None:
        """`kept`: it lasts until `close` even if it is dropped, for the graphs that were captured on it."""
        super().__init__(
            group,
            lanes=lanes,
            staging_bytes=staging_bytes,
            timeout=timeout,
            once_a_node=once_a_node,
            names=_NAMES,
            prefaces=prefaces,
            on_loss="mask" if masks else "fail",
            may_end_process=not masks,  # a masked rank waits to be let back in
        )
        if kept:
            _kept.add(self)
        self.on_gpu = self.device.type == "cuda"
        self.default_sms = self.core.default_sms()
        # Clients choose SM counts for a GPU of their own. On a CPU, they would be that many threads.
        self.max_sms = self.core.max_sms() if self.on_gpu else self.default_sms
        # Nothing runs beside a whole low-latency call, and its latency falls with more SMs, inside a node.
        self.latency_sms = self.default_sms if any(self.nodes) else max(self.default_sms, self.max_sms // 2)
        self.unfinished: collections.deque[torch.cuda.Event] = collections.deque()
        self._deferred: threading.Thread | None = None

    @functools.cached_property
    def comm_stream(self) -> torch.cuda.Stream:
        if not self.on_gpu:
            raise InvalidArgument("ferry: a buffer on the CPU has no communication stream")
        return torch.cuda.Stream(self.device, priority=-1)  # type: ignore[no-untyped-call]

    def sms(self, wanted: object) -> object:
        """What is no integer is left for the call to refuse."""
        return min(wanted, self.max_sms) if isinstance(wanted, int) else wanted

    def call(
        self, inputs: tuple[object, ...], asynchronous: bool, previous: object = None, also: object = None
    ) -> Call:
        """`previous` is the event that the call follows in place of the current stream, and `also` another."""
        if self._deferred is not None:
            self._settle()
        if previous is not None or also is not None:
            first, second = self._handle_of(previous), self._handle_of(also)
            if first is not None and self.on_gpu:
                return _Ahead(self, inputs, [first] if second is None else [first, second], asynchronous)
            if second is not None:
                second.current_stream_wait()
        return _Beside(self, inputs) if asynchronous and self.on_gpu else Call(self.stream(), None, asynchronous)

    def defer(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Makes a call that waits for its counts on another thread. Later calls come after it."""
        self._settle()
        future: concurrent.futures.Future[Result] = concurrent.futures.Future()
        stream = torch.cuda.current_stream(self.device) if self.on_gpu else None

        def run() -> None:
            try:
                if stream is not None:
                    torch.cuda.set_stream(stream)
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        thread = threading.Thread(target=run, name="ferry-deferred", daemon=True)
        self._deferred = thread
        thread.start()
        return future.result

    def split_rows(self, x: object) -> tuple[object, object]:
        """Rows, and their scales or None."""
        if not isinstance(x, tuple):
            return x, None
        if len(x) != 2:
            self.refuse(f"passed a tuple of {len(x)} for x; expected a tensor, or rows and their scales")
        return x[0], x[1]

    def refuse(self, reason: str) -> NoReturn:
        self._settle()
        super().refuse(reason)

    def close(self) -> None:
        self._settle()
        super().close()
        _kept.discard(self)

    def _settle(self) -> None:
        """Waits until a deferred call has taken its turn."""
        if self._deferred is not None and self._deferred is not threading.current_thread():
            self._deferred.join()
            self._deferred = None

    def _handle_of(self, event: object) -> EventHandle | None:
        handle = event.event if isinstance(event, EventOverlap) else event
        if handle is not None and not isinstance(handle, EventHandle):
            self.refuse(f"passed {kind_of(event)} for previous_event; expected what `capture` returns")
        return handle


def rows_of(got: _core.Dispatched) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    return got.rows if got.scales is None else (got.rows, got.scales)
