"""Stops a process at a chosen point inside a call, so that faults land in Rollstore's code."""

import functools
import inspect
import os
import sys

import rollstore
import rollstore_backends
from rollstore._engine.commands import Compact

_CORE, _BACKENDS = (os.path.dirname(each.__file__) + os.sep for each in (rollstore, rollstore_backends))
_STORAGE = (_BACKENDS, *(_CORE + name for name in ("_ray", "_service", "_sockets")))


def is_rollstore(frame):
    return frame.f_code.co_filename.startswith((_CORE, _BACKENDS))


def in_storage_code(frame, event):
    return frame.f_code.co_filename.startswith(_STORAGE)


def where_handlers_run(frame, event):
    """Python looks for signals when a function starts, and after it has called one in C."""
    starts = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
    return (starts or event == "c_return") and is_rollstore(frame)


class Tripwire:
    """It measures one call in steps, and runs `action` at `fraction` of the way through the next."""

    def __init__(self, fraction, action, is_step=in_storage_code):
        self._fraction, self._action, self._is_step = fraction, action, is_step
        self._goal = self._steps = 0
        self.tripped = False

    def __enter__(self):
        self._goal, self._steps = self._steps and int(self._steps * self._fraction) + 1, 0
        sys.setprofile(self._step)

    def __exit__(self, *_):
        sys.setprofile(None)

    def _step(self, frame, event, _):
        if self._is_step(frame, event):
            self._steps += 1
            if self._steps == self._goal:
                self.tripped = True
                sys.setprofile(None)
                self._action()


def die_while_compacting(actor, fraction):
    """To run inside the Ray actor."""
    wire = Tripwire(fraction, functools.partial(os.kill, os.getpid(), 9))
    engine = next(iter(actor.server.sessions.values())).engine
    while True:
        with wire:
            engine.execute(Compact())
