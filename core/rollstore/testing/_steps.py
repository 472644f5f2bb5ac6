"""Stops a backend in the middle of a call, at the places where that is most likely to hurt.

A kill or a race at a random moment rarely meets the instant between two requests to the store. So the
kit traces the backend's own code, and takes its slowest steps for those that reach the store.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from rollstore._storage.backend import Backend

T = TypeVar("T")


class Step(NamedTuple):
    """A line of the backend's code that is about to run, or a call that the line makes to other code."""

    file: str
    line: int
    repeat: int  # how many steps of this call were on that line before

    def __str__(self) -> str:
        return f"line {self.line} of {self.file}"


def traced(backend: Backend, call: Callable[[], T], on_step: Callable[[Step], object]) -> T:
    """Make the call, and tell `on_step` of each step that the backend's packages take in this thread."""
    kinds = [kind for kind in type(backend).__mro__ if issubclass(kind, Backend) and kind is not Backend]
    packages, repeats = {kind.__module__.partition(".")[0] for kind in kinds}, Counter[tuple[str, int]]()

    def is_own(frame: FrameType) -> bool:
        return frame.f_globals.get("__name__", "").partition(".")[0] in packages

    def step(frame: FrameType) -> None:
        place = frame.f_code.co_filename, frame.f_lineno
        repeats[place] += 1
        on_step(Step(*place, repeats[place] - 1))

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            step(frame)
        return on_line

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        if is_own(frame):
            return on_line
        if frame.f_back and is_own(frame.f_back):
            step(frame.f_back)
        return None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        return call()
    finally:
        sys.settrace(before)


class StepTimes:
    """Over some runs of one call, the least time that passed just before each step."""

    def __init__(self) -> None:
        self._least: dict[Step, float] = {}
        self._runs = Counter[Step]()
        self._last: float | None = None

    def start_run(self) -> None:
        self._last = None

    def note(self, step: Step) -> None:
        seconds = 0.0 if self._last is None else time.perf_counter() - self._last
        self._least[step] = min(seconds, self._least.get(step, seconds))
        self._runs[step] += 1
        self._last = time.perf_counter()

    def after_the_slowest(self, count: int) -> list[Step]:
        """Steps that came in only one run are left out, since they may never come again."""
        usual = [step for step in self._least if self._runs[step] > 1]
        return sorted(usual, key=self._least.__getitem__, reverse=True)[:count]
