"""Stops a process at a chosen point inside a call, so that faults land in the storage code."""

import os
import sys

from rollstore._engine.commands import Compact

_WATCHED = (
    "rollstore_backends",
    *(os.path.join("rollstore", name) for name in ("_ray", "_service", "_sockets")),
)


class Tripwire:
    """It measures one call in steps, and runs `action` at `fraction` of the way through the next."""

    def __init__(self, fraction, action):
        self._fraction, self._action = fraction, action
        self._goal = self._steps = 0
        self.tripped = False

    def __enter__(self):
        self._goal, self._steps = self._steps and int(self._steps * self._fraction) + 1, 0
        sys.setprofile(self._step)

    def __exit__(self, *_):
        sys.setprofile(None)

    def _step(self, frame, *_):
        if not self.tripped and any(part in frame.f_code.co_filename for part in _WATCHED):
            self._steps += 1
            if self._steps == self._goal:
                self.tripped = True
                self._action()


def die_while_compacting(actor, fraction):
    """To run inside the Ray actor."""
    wire = Tripwire(fraction, lambda: os.kill(os.getpid(), 9))
    engine = next(iter(actor.server.sessions.values())).engine
    while True:
        with wire:
            engine.execute(Compact())
