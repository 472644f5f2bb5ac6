"""Makes signal handlers wait while a call is half done.

Python runs a handler between any two lines of the main thread. Ctrl-C could then leave a lock held or a
lease without an owner, and a SIGTERM handler that saves a snapshot could find a buffer half changed.
"""

import _thread
import functools
import importlib
import os
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

# The C module under `signal`, whose Python wrappers cost ten times as much.
_signal = importlib.import_module("_signal")
_DEFERRED = [getattr(_signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "USR1", "USR2", "ALRM")]
_SECONDS_BEFORE_FORCE = 1.0


class _Deferral:
    """Stands in for the program's handlers, and notes the signals that arrive."""

    __slots__ = ("caught", "depth", "handlers", "since")

    def __init__(self) -> None:
        self.depth, self.since = 1, 0.0
        self.handlers: dict[int, Callable[..., Any]] = {}
        self.caught: list[tuple[int, FrameType | None]] = []

    def note(self, number: int, frame: FrameType | None) -> None:
        self.since = self.since or time.monotonic()
        # A storage that hangs must not make the program deaf, so a later signal gets through.
        if self.depth and time.monotonic() - self.since > _SECONDS_BEFORE_FORCE:
            self.end()
        if self.depth:
            self.caught.append((number, frame))
        else:
            self.handlers[number](number, frame)

    def restore(self) -> None:
        global _current
        _current, self.depth = None, 0
        for number, handler in self.handlers.items():
            _signal.signal(number, handler)

    def end(self) -> None:
        self.restore()
        if self.caught:
            self._run_handlers()

    def _run_handlers(self) -> None:
        if self.caught:
            number, frame = self.caught.pop(0)
            try:
                self.handlers[number](number, frame)
            finally:
                self._run_handlers()


_current: _Deferral | None = None
_main_thread = threading.main_thread().ident


def defer() -> None:
    """Hold signals back until the matching `resume`. Pairs may be nested."""
    global _current
    if _thread.get_ident() != _main_thread:
        return
    if _current is not None:
        _current.depth += 1
        return
    deferral = _Deferral()
    try:
        for number in _DEFERRED:
            if callable(handler := _signal.getsignal(number)):
                deferral.handlers[number] = handler
                _signal.signal(number, deferral.note)
    except BaseException:
        deferral.end()
        raise
    _current = deferral


def resume() -> None:
    """Run the handlers of the signals that arrived since the outermost `defer`."""
    if (deferral := _current) is not None and _thread.get_ident() == _main_thread:
        if deferral.depth > 1:
            deferral.depth -= 1
        else:
            deferral.end()


def resume_after_return() -> list[object]:
    """Like `resume`, for a caller whose result would be lost if a handler raised now.

    Delete the result just before returning. The signals then arrive again, when the caller has returned.
    """
    if (deferral := _current) is None or deferral.depth > 1 or _thread.get_ident() != _main_thread:
        resume()
        return []
    deferral.restore()
    return [on_return(number) for number, _ in deferral.caught]


def on_return(number: int) -> object:
    """An object that raises the signal when it is freed. No Python code runs then, and so no handler."""
    arrive = staticmethod(functools.partial(_thread.interrupt_main, number))  # type: ignore[arg-type]
    return type("LateSignal", (), {"__del__": arrive})()


class _Deferred:
    def __enter__(self) -> None:
        defer()

    def __exit__(self, *_: object) -> None:
        resume()


deferred = _Deferred()
"""`with deferred:` is `defer` and `resume` around a block."""


def _after_fork() -> None:
    global _main_thread
    _main_thread = _thread.get_ident()
    if _current is not None:
        _current.restore()


os.register_at_fork(after_in_child=_after_fork)
