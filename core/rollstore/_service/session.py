"""In the server: one client's engine, and the calls that differ from those of a local handle."""

import asyncio
import contextlib
import math
import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from rollstore._base.errors import LeaseLostError
from rollstore._base.waiting import Deadline, Steps
from rollstore._engine.interface import Command, Found
from rollstore._engine.local import LocalEngine
from rollstore._records.column_set import no_records
from rollstore._selection.decision import Status, explain, gives_up, has_ended, least_units
from rollstore._selection.read import Read
from rollstore._service import messages
from rollstore._service.messages import Again, Join, ReadCall, Request, WriteCall

_LONGEST_WAIT = 10.0
_TURN_SECONDS = 0.1


class Turn(NamedTuple):
    """A reader was told that its units are there. For a moment, no other is woken for the same ones."""

    read: Read
    until: float


class ServerSession:
    """Runs on the server's event loop, so nothing else happens between two `await`s."""

    def __init__(self, engine: LocalEngine, turns: dict[int, Turn]) -> None:
        self.engine, self._session, self._replica = engine, engine.session, engine.replica
        self.epoch = -1
        self.heard = time.monotonic()
        self._turns = turns
        self._last_beat = -math.inf
        self._cancelled = deque[int](maxlen=1024)  # a cancellation can overtake its call
        self._writes: dict[int, Steps[np.ndarray]] = {}
        self._call_of_lease: dict[int, int] = {}
        self._expired = False
        self._replica.on_expiry[self._session.handle] = self._note_expiry

    def resume(self, epoch: int, join: Join) -> None:
        """Let go of all that the client does not know it holds: the reply that granted it was lost."""
        self.epoch, session = epoch, self._session
        for steps in self._writes.values():
            steps.close()
        with session:
            self._replica.sync()
            # The log may have forgotten the handle, or an earlier life of this server may still append.
            session.resume(epoch << 32, join.writers, join.leases)
            if epoch:
                session.beat()

    def _note_expiry(self) -> None:
        self._expired = True

    def was_expired(self) -> bool:
        """Whether the client has been declared dead since this was last asked."""
        expired, self._expired = self._expired, False
        return expired

    async def answer(self, request: Request) -> Any:
        self.heard, engine = time.monotonic(), self.engine
        match call := request.call:
            case WriteCall():
                return await self._write(request, call)
            case ReadCall():
                return await self._read(request, call)
            case messages.Ack():
                return engine.ack(*call)
            case Command():
                return await asyncio.to_thread(engine.execute, call) if call.slow else engine.execute(call)
            case messages.GiveBack():
                return engine.give_back(*call)
            case messages.SetWriters():
                return engine.change_writers(call.writers - self._session.writers)
            case messages.Cancel():
                return self._cancel(call.serial)
            case messages.Ping():
                return self._ping()
            case messages.Leave():
                return engine.leave()
        raise TypeError(f"{type(call).__name__} is not a call")

    def _wanted(self, request: Request) -> bool:
        return request.epoch == self.epoch and request.serial not in self._cancelled

    def _cancel(self, serial: int) -> None:
        self._cancelled.append(serial)
        if steps := self._writes.get(serial):
            steps.close()
        for lease in [lease for lease, call in self._call_of_lease.items() if call == serial]:
            with contextlib.suppress(LeaseLostError):
                self.engine.give_back(lease, "unseen", 0)

    async def _write(self, request: Request, call: WriteCall) -> np.ndarray | Again:
        steps = self._writes[request.serial] = self.engine.write(*call)
        try:
            # The call of a dead client may go on, and it must not keep its turn among the waiting writes.
            while (
                self._wanted(request) and time.monotonic() - self.heard < self.engine.settings.lease_seconds
            ):
                await next(steps).wait()
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
        finally:
            del self._writes[request.serial]
            steps.close()
        return Again()

    async def _read(self, request: Request, call: ReadCall) -> Found | Again:
        """Takes units only if they are there at once. Otherwise it waits for them and has the client ask
        again, because the transport may not tell if the client died in the meantime."""
        if not self._wanted(request):
            return Again()
        (read, timeout, waited), session = call, self._session
        self._turns.pop(request.handle, None)
        with session:
            found = self.engine.reading.attempt(read, waited >= timeout)
            if isinstance(found, Found):
                self._call_of_lease = {
                    k: call for k, call in self._call_of_lease.items() if k in session.leases
                }
                self._call_of_lease[found.lease] = request.serial
                return found
            if gives_up(read, found, session.name, timeout if waited >= timeout else None):
                return Found(None, no_records())
            deadline = Deadline(min(timeout - waited, _LONGEST_WAIT))
            pause = session.pause(deadline, str)
        while True:
            await pause.wait()
            with session:
                session.catch_up()
                status = self.engine.reading.survey(read)[1]
                if not (self._wanted(request) and deadline.left):
                    return Again(explain(read, status, session.name, round(waited + deadline.waited)))
                if not (wait := self._until_worth_trying(request.handle, read, status)):
                    return Again()
                pause = session.pause(Deadline(min(wait, deadline.left)), str)

    def _until_worth_trying(self, handle: int, read: Read, status: Status) -> float:
        if not least_units(read, status, last_try=False):
            frees_writers = not read.leasing and status.waiting_writes
            return 0 if has_ended(status) or frees_writers else math.inf
        if not read.leasing or status.stream != "open":
            return 0
        now = time.monotonic()
        for other in [other for other, turn in self._turns.items() if turn.until < now]:
            del self._turns[other]
        promised = sum(t.read.n for t in self._turns.values() if t.read.subscription == read.subscription)
        if status.available - promised < read.n:
            return _TURN_SECONDS
        self._turns[handle] = Turn(read, now + _TURN_SECONDS)
        return 0

    def _ping(self) -> None:
        session = self._session
        due = self.heard - self._last_beat >= self.engine.settings.lease_seconds / 5
        if due and (session.writers or session.leases or session.parked):
            with session:
                session.beat()
            self._last_beat = self.heard
