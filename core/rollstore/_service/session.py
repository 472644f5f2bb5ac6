"""In the actor: one client's engine, and the calls that differ from those of a local handle."""

import asyncio
import contextlib
import math
import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from rollstore._base.errors import FullError, LeaseLostError, WaitTimeoutError
from rollstore._base.waiting import Deadline
from rollstore._batches.batch import Batch
from rollstore._engine.interface import Read, Steps
from rollstore._engine.local import LocalEngine
from rollstore._format.rules import room
from rollstore._selection.decision import describe_shortfall
from rollstore._service.messages import Again, Request
from rollstore._service.shard import Census, draw, take_census

_LONGEST_WAIT = 10.0
_TURN_SECONDS = 0.1


class Turn(NamedTuple):
    """A reader was told that its units are there. For a moment, no other is woken for the same ones."""

    read: Read
    until: float


class Guest:
    """Runs on the actor's event loop, so nothing else happens between two `await`s."""

    def __init__(self, engine: LocalEngine, turns: dict[int, Turn]) -> None:
        self.engine, self._session, self._replica = engine, engine.session, engine.replica
        self.epoch = -1
        self.heard = time.monotonic()
        self._turns = turns
        self._last_beat = -math.inf
        self._cancelled = deque[int](maxlen=1024)  # a cancellation can overtake its call
        self._writes: dict[int, Steps[np.ndarray]] = {}
        self._call_of_lease: dict[int, int] = {}

    def resume(self, epoch: int, writers: int | None, leases: frozenset[int]) -> None:
        """Let go of all that the client does not know it holds: the reply that granted it was lost."""
        self.epoch, session = epoch, self._session
        for steps in self._writes.values():
            steps.close()
        with session:
            self._replica.sync()
            # The log may have forgotten the handle, or an earlier life of this actor may still append.
            session.number = max(session.number, epoch << 32)
            session.writers = session.on_record.writers if writers is None else writers
            session.leases = set(leases)
            if epoch:
                session.beat()

    async def answer(self, request: Request) -> Any:
        self.heard = time.monotonic()
        if request.method in ("write", "read"):
            return await getattr(self, request.method)(request, *request.args)
        if request.method == "snapshot":
            return await asyncio.to_thread(self.engine.snapshot, *request.args)
        return getattr(self if hasattr(self, request.method) else self.engine, request.method)(*request.args)

    def _wanted(self, request: Request) -> bool:
        return request.epoch == self.epoch and request.number not in self._cancelled

    def cancel(self, number: int) -> None:
        self._cancelled.append(number)
        if steps := self._writes.get(number):
            steps.close()
        for lease in [lease for lease, call in self._call_of_lease.items() if call == number]:
            with contextlib.suppress(LeaseLostError):
                self.engine.give_back(lease, "unseen", 0)

    async def write(self, request: Request, *args: Any) -> np.ndarray | Again:
        steps = self._writes[request.number] = self.engine.write(*args)
        try:
            # Ray lets the call of a dead client go on, and it must not keep its place in the line.
            while self._wanted(request) and self._silence() < self.engine.settings.lease_seconds:
                await next(steps).wait()
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
        finally:
            del self._writes[request.number]
            steps.close()
        return Again()

    def _silence(self) -> float:
        return time.monotonic() - self.heard

    async def read(self, request: Request, read: Read, leasing: bool, timeout: float, waited: float) -> Any:
        """Takes units only if they are there at once. Otherwise it waits for them and has the client ask
        again, because Ray would not tell if the client died in the meantime."""
        if not self._wanted(request):
            return Again()
        self._turns.pop(request.handle, None)
        deadline = Deadline(min(timeout - waited, _LONGEST_WAIT))
        start = self.engine.lease if leasing else self.engine.sample
        with self._session, contextlib.closing(start(read, math.inf if waited < timeout else 0)) as steps:
            try:
                next(steps)
            except StopIteration as done:
                if leasing:
                    held = self._session.leases
                    self._call_of_lease = {k: call for k, call in self._call_of_lease.items() if k in held}
                    self._call_of_lease[done.value[0]] = request.number
                return done.value
            except WaitTimeoutError:
                raise WaitTimeoutError(self._shortfall(read, leasing, timeout)) from None
            pause = self._session.pause(deadline, str)
        while True:
            await pause.wait()
            with self._session:
                if not (self._wanted(request) and deadline.left):
                    return Again(self._shortfall(read, leasing, round(waited + deadline.waited)))
                wait = self._until_worth_trying(request.handle, read, leasing)
                if not wait:
                    return Again()
                pause = self._session.pause(Deadline(min(wait, deadline.left)), str)

    def _until_worth_trying(self, handle: int, read: Read, leasing: bool) -> float:
        census, state = take_census(self.engine, read, leasing, False), self._replica.state
        if census.stream != "open":
            return 0
        if not leasing:
            enough = census.available and census.size >= (state.settings.min_size or 0)
            return 0 if state.parked or (enough and state.ratio_allows_sample()) else math.inf
        if census.available < read.n:
            return math.inf
        now = time.monotonic()
        for other in [other for other, turn in self._turns.items() if turn.until < now]:
            del self._turns[other]
        promised = sum(t.read.n for t in self._turns.values() if t.read.subscription == read.subscription)
        if census.available - promised < read.n:
            return _TURN_SECONDS
        self._turns[handle] = Turn(read, now + _TURN_SECONDS)
        return 0

    def _shortfall(self, read: Read, leasing: bool, waited: float) -> str:
        count = min(take_census(self.engine, read, leasing, False).available, read.n - 1)
        return describe_shortfall(self._replica.state, self._session.name, read, count, waited, leasing)

    def ping(self) -> None:
        session = self._session
        due = self.heard - self._last_beat >= self.engine.settings.lease_seconds / 5
        if due and (session.writers or session.leases or session.parked):
            with session:
                session.beat()
            self._last_beat = self.heard

    def set_writers(self, count: int) -> int:
        """Unlike a change, it is safe to repeat."""
        return self.engine.change_writers(count - self._session.writers)

    # What follows is for the clients of shards.

    def census(self, read: Read, leasing: bool) -> Census:
        return take_census(self.engine, read, leasing, True)

    def draw(self, read: Read) -> Batch | None:
        return draw(self.engine, read)

    def holds(self, leases: list[int]) -> bool:
        with self._session:
            self._replica.sync()
            return self._session.on_record.leases.keys() >= set(leases)

    def has_room(self, load: tuple[int, int, int], key: int | str | None) -> bool:
        """Whether a write of this size would now be answered without waiting."""
        with self._session:
            self._session.catch_up()
            state = self._replica.state
            records, settings = state.records, state.settings
            if key in state.recent_keys or state.stream.status == "ended":
                return True
            if room.excess(settings, room.Load(*load)):
                raise FullError(
                    f"{load[0]:,} records of {load[1]:,} bytes can never fit in "
                    f"{self._session.name!r}. Nothing was written."
                )
            unread = 1 - records.consumed / max(records.count, 1)  # consumed records make room
            held = (records.count, records.bytes, records.group_count)
            after = room.Load(*(round(unread * now) + more for now, more in zip(held, load, strict=True)))
            return settings.on_full == "evict" or not (state.parked or room.excess(settings, after))
