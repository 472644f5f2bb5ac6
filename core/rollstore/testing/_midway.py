"""Calls that are held up or killed between two of their steps."""

import contextlib
import functools
import importlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rollstore._config.config import StorageConfig
from rollstore._extensions.registry import find_backend
from rollstore._storage.backend import Backend
from rollstore.testing._examples import Log, all_chunks, chunks_of, expect_chunks, follow, header_of, read_log
from rollstore.testing._expecting import Broken, expect, expect_equal
from rollstore.testing._scratch import Scratch, open_backend
from rollstore.testing._steps import Step, StepTimes, traced
from rollstore.testing._workers import Process, in_fork, in_thread

_TIMED_RUNS = 3
_LEAST_STALL_SECONDS = 0.04

_OnStep = Callable[[Step], object]


def _appending_methods(scratch: Scratch) -> list[str]:
    return ["append", *["append_after"] * scratch.has("append_after")]


def _append(backend: Backend, method: str, known: tuple[int, bytes], header: bytes, on_step: _OnStep) -> None:
    arguments = (header, chunks_of(header)) if method == "append" else (known, header, chunks_of(header), 2)
    outcome = traced(backend, functools.partial(getattr(backend, method), *arguments), on_step)
    expect(outcome is not None, f"{method} refused an append to a log that holds the known header")


@contextlib.contextmanager
def _blamed_on(cause: str) -> Iterator[None]:
    try:
        yield
    except Broken as error:
        raise Broken(f"{error}\n{cause}") from None


class _Stalls:
    """One handle appends. While it is held up, another reads, appends and reads again."""

    def __init__(self, slow: Backend, other: Backend) -> None:
        self._slow, self._other = slow, other
        self._appended: list[bytes] = []
        self._seen: Log = []
        started = time.monotonic()
        self._overtake()
        self._stall_seconds = _LEAST_STALL_SECONDS + min(time.monotonic() - started, 0.2)

    def _next_header(self) -> bytes:
        self._appended.append(header := header_of(1, len(self._appended)))
        return header

    def _overtake(self) -> None:
        follow(self._other, self._seen)
        header = self._next_header()
        position = self._other.append(header, chunks_of(header))
        follow(self._other, self._seen)
        expect(
            (position, header) in self._seen, f"append returned position {position}, but is not read there"
        )

    def append(self, method: str, on_step: _OnStep) -> None:
        _append(self._slow, method, self._seen[-1], self._next_header(), on_step)

    def append_with_a_stall(self, method: str, at: Step) -> None:
        done, overtakers = threading.Event(), []

        def overtake() -> None:
            try:
                self._overtake()
            finally:
                done.set()

        def stall(step: Step) -> None:
            if step == at:
                overtakers.append(in_thread("an append beside one that was held up", overtake))
                done.wait(self._stall_seconds)  # it rightly waits if the first holds a lock

        try:
            self.append(method, stall)
        finally:
            for finished in overtakers:
                finished()
        follow(self._other, self._seen)
        expect_equal("the headers", sorted(header for _, header in self._seen), sorted(self._appended))


def stalled_append(scratch: Scratch) -> str:
    """While an append is held up between two steps, other handles see no gap and lose nothing."""
    scratch.needs_handles()
    name, count = scratch.name(), 0
    stalls = _Stalls(scratch.backend(name), scratch.backend(name))
    for method in _appending_methods(scratch):
        times = StepTimes()
        for _ in range(_TIMED_RUNS):
            times.start_run()
            stalls.append(method, times.note)
        for step in times.after_the_slowest(scratch.amount(16, 200)):
            with _blamed_on(f"while {method} was held up at {step}"):
                in_thread(f"{method}, once it could go on,", stalls.append_with_a_stall, method, step)()
            count += 1
    return f"held up at {count} steps"


@dataclass
class _Promises:
    """What must still be stored. A process that is to die reports each change as soon as it is made."""

    first: int = 1  # earlier headers and their chunks may be gone
    headers: set[bytes] = field(default_factory=set)
    appends: int = 0


class _Victim:
    """A handle that checks what the one before it has left, and then makes calls to be killed in."""

    def __init__(self, backend: Backend, promises: _Promises, report: Callable[[Any], None]) -> None:
        self._backend, self._promises, self._report = backend, promises, report

    def _next_header(self) -> bytes:
        self._promises.appends += 1
        self._report(self._promises)
        return header_of(1, self._promises.appends)

    def _promise(self, header: bytes) -> None:
        self._promises.headers.add(header)
        self._report(self._promises)

    def check(self) -> Log:
        """It appends first, since a position that was lost shows only as a gap before the next."""
        header, first = self._next_header(), self._promises.first
        position = self._backend.append(header, chunks_of(header))
        self._promise(header)
        log = read_log(self._backend, first)
        expect_equal("the positions", [each for each, _ in log], list(range(first, position + 1)))
        expect_equal("the appends that were lost", sorted(self._promises.headers - {h for _, h in log}), [])
        expect_chunks(self._backend, all_chunks(log))
        return log

    def call(self, method: str, on_step: _OnStep) -> None:
        *old, newest = self.check()
        if method.startswith("append"):
            _append(self._backend, method, newest, header := self._next_header(), on_step)
            self._promise(header)
            return
        self._promises.first, self._promises.headers = newest[0], {newest[1]}
        self._report(self._promises)
        argument = newest[0] if method == "trim" else list(all_chunks(old[-1:]))
        traced(self._backend, functools.partial(getattr(self._backend, method), argument), on_step)


def _dying(pause: object, config: StorageConfig, kills: dict[str, int]) -> Iterator[bool]:
    """Forks a process for each kill, which is much faster than starting one. Yields whether it was killed."""
    find_backend(config.storage_type or "")
    promises, cause = _Promises(), "before any kill"

    def in_a_victim(work: Callable[[_Victim], Any]) -> Any:
        nonlocal promises

        def run(report: Callable[[Any], None]) -> Any:
            with contextlib.closing(open_backend(config)) as backend:
                return work(_Victim(backend, promises, report))

        with _blamed_on(cause):
            reports, result = in_fork(run)
        promises = reports[-1]
        return result

    def choose_steps(victim: _Victim) -> tuple[list[tuple[str, Step]], list[str]]:
        steps = []
        for method, count in kills.items():
            times = StepTimes()
            for _ in range(_TIMED_RUNS):
                times.start_run()
                victim.call(method, times.note)
            steps += [(method, step) for step in times.after_the_slowest(count)]
        return steps, list(sys.modules)

    def die(method: str, at: Step, victim: _Victim) -> str:
        victim.call(method, lambda step: os.kill(os.getpid(), signal.SIGKILL) if step == at else None)
        return "it took another path"

    steps, modules = in_a_victim(choose_steps)
    for module in modules:  # or each fork would import again what the driver imports on first use
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    for method, step in steps:
        yield in_a_victim(functools.partial(die, method, step)) is None
        cause = f"after a process was killed in {method}, at {step}"
    in_a_victim(_Victim.check)


def killed_midway(scratch: Scratch) -> str:
    """SIGKILL between two steps of `append`, `trim` or `drop` leaves no gap and loses nothing."""
    scratch.needs_durability()
    kills = dict.fromkeys(_appending_methods(scratch), scratch.amount(14, 200))
    kills |= dict.fromkeys(["trim", "drop"], scratch.amount(5, 100))
    process = Process(_dying, scratch.config(scratch.name()), kills)
    scratch.at_end(process.kill)
    return f"killed at {sum(process)} steps"


GUARANTEES = [stalled_append, killed_midway]
