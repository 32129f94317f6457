"""Points in a stream that another can wait for. On the CPU, calls return when they are done, so none waits."""

from collections.abc import Callable
from typing import Any

import torch

from ferry import _settings


class EventHandle:
    """Marks what the current stream has been given so far."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if _settings.on_gpu() else None

    def current_stream_wait(self) -> None:
        if self._event is not None:
            self._event.wait()


class EventOverlap:
    """The end of an asynchronous call. `event` is None after a synchronous one.

    As a context manager, it has the current stream wait when the block ends.
    """

    hook_after_wait: Callable[[], Any] | None = None
    _release_on_exit = False

    def __init__(self, event: EventHandle | None = None, extra_tensors: tuple[torch.Tensor, ...] | None = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Returns the results of a call that was made with `defer_epilogue`."""
        event, hook = self.event, self.hook_after_wait
        self.hook_after_wait = None
        if release_handle:
            self.event = None
        if event is not None:
            event.current_stream_wait()
        return None if hook is None else hook()

    def register_hook_after_wait(self, hook_after_wait: Callable[[], Any]) -> None:
        if self.hook_after_wait is not None:
            raise RuntimeError("ferry: this EventOverlap has a hook already")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *exception: object) -> None:
        release, self._release_on_exit = self._release_on_exit, False
        self.current_stream_wait(release)
