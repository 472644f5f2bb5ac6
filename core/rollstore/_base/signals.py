"""Holds back Ctrl-C and SIGTERM handlers while a buffer in memory is half changed.

Programs save a snapshot in just those handlers, and such a buffer has no log to rebuild itself from.
"""

import importlib
import threading
from collections.abc import Callable
from typing import Any

from rollstore._engine.interface import T

# The module under `signal`, whose wrappers would add a fifth to the cost of a small write.
_signal = importlib.import_module("_signal")
_HELD_BACK = (_signal.SIGINT, _signal.SIGTERM)


def undisturbed(action: Callable[..., T], *args: Any) -> T:
    if threading.get_ident() != threading.main_thread().ident:  # handlers run only there
        return action(*args)
    handlers, caught = {}, []
    try:
        for number in _HELD_BACK:
            if callable(handler := _signal.getsignal(number)):
                handlers[number] = handler
                _signal.signal(number, lambda *arrival: caught.append(arrival))
        return action(*args)
    finally:
        for number in reversed(handlers):
            _signal.signal(number, handlers[number])
        for number, frame in caught:
            handlers[number](number, frame)
