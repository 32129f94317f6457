"""Hands the library's log to the logger "ferry", if that has handlers of its own. Otherwise it goes to stderr."""

import atexit
import logging
import os
import threading

from ferry import _core

_END = "\0\n"
_logger = logging.getLogger("ferry")
_readers: dict[int, threading.Thread] = {}  # by process, since a thread does not survive a fork


def _forward(pipe: int) -> None:
    with open(pipe, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if line == _END:
                return
            _logger.log(logging.ERROR if " timed out: " in line else logging.WARNING, "%s", line.rstrip("\n"))


def _flush(pipe: int, reader: threading.Thread) -> None:
    if reader is _readers.get(os.getpid()):
        _core.set_log_pipe(-1)
        os.set_blocking(pipe, True)
        os.write(pipe, _END.encode())
        reader.join(1)


def route() -> None:
    """Called whenever something is built that may log."""
    if not _logger.handlers or os.getpid() in _readers:
        return
    source, sink = os.pipe()
    os.set_blocking(sink, False)  # a line that does not fit goes to stderr
    reader = _readers[os.getpid()] = threading.Thread(target=_forward, args=(source,), name="ferry-log", daemon=True)
    reader.start()
    atexit.register(_flush, sink, reader)
    _core.set_log_pipe(sink)


os.register_at_fork(after_in_child=lambda: _core.set_log_pipe(-1))
