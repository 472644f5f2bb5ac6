"""In the server: one client's engine, and the calls that differ from those of a local handle."""

import asyncio
import contextlib
import functools
import math
import tempfile
import time
from collections import deque
from typing import IO, Any

import numpy as np

from rollstore._base.errors import BackendError, ConfigError, LeaseLostError, RollstoreError
from rollstore._base.waiting import Steps, UntilChange
from rollstore._engine import snapshots
from rollstore._engine.commands import Size
from rollstore._engine.interface import Command, Found
from rollstore._engine.local import LocalEngine
from rollstore._engine.set_aside import FirstOfEachReason
from rollstore._records.column_set import no_records
from rollstore._selection.decision import Status, gives_up, has_ended, least_units
from rollstore._service import admission, messages
from rollstore._service.ahead import LeasesAhead
from rollstore._service.lending import Lending
from rollstore._service.line import TURN_SECONDS, Line
from rollstore._service.messages import Again, Join, Located, ReadCall, Request, Stored, WriteCall
from rollstore._service.replies import Replies
from rollstore._service.shared_memory import HEAD_BYTES, Slots

SNAPSHOT_PART_BYTES = 1 << 20
_LONGEST_WAIT = 10.0
_SURELY_THERE_SECONDS = 0.25  # for so long after its request, a client is taken to be waiting for the reply


class ServerSession:
    """Runs on the server's event loop, so no other call of this client runs between two `await`s."""

    def __init__(
        self, engine: LocalEngine, line: Line, ahead: LeasesAhead, slots: Slots | None, most_bytes: int | None
    ) -> None:
        """With `most_bytes`, the client is not trusted to have checked its calls."""
        self.engine, self._session, self._replica = engine, engine.session, engine.replica
        self.epoch = -1
        self.heard = time.monotonic()
        self.replies = Replies()
        self._line, self._lending, self._most_bytes = line, Lending(engine, slots), most_bytes
        self._ahead = ahead
        self._last_beat = -math.inf
        self._cancelled = deque[int](maxlen=1024)  # a cancellation can overtake its call
        self._writes: dict[int, Steps[np.ndarray]] = {}
        self._call_of_lease: dict[int, int] = {}
        self._snapshots: dict[int, IO[bytes]] = {}
        self._expired = False
        self._replica.on_expiry[self._session.handle] = self._note_expiry
        self._warnings = deque[str]()
        self._replica.on_set_aside[self._session.handle] = FirstOfEachReason(
            self._session.name, self._warnings.append
        )

    def resume(self, epoch: int, join: Join) -> None:
        """Let go of all that the client does not know it holds: the reply that granted it was lost."""
        self.epoch, session = epoch, self._session
        self.stop_writes()
        self.replies.forget()
        with session:
            self._replica.sync()
            # The log may have forgotten the handle, or an earlier life of this server may still append.
            session.resume(epoch << 32, join.writers, join.leases)
            if epoch:
                session.beat()

    def stop_writes(self) -> None:
        for steps in self._writes.values():
            steps.close()

    def free_memory(self) -> None:
        """Of a client that has left or fallen silent. Should it come back, it does without."""
        self._lending.abandon_slots()
        self.replies.forget()
        while self._snapshots:
            self._snapshots.popitem()[1].close()

    def _note_expiry(self) -> None:
        self._expired = True

    def was_expired(self) -> bool:
        """Whether the client has been declared dead since this was last asked."""
        expired, self._expired = self._expired, False
        return expired

    def new_warnings(self) -> tuple[str, ...]:
        """Those that the client has not been sent yet."""
        return tuple(self._warnings.popleft() for _ in range(len(self._warnings))) if self._warnings else ()

    async def answer(self, request: Request) -> Any:
        self.heard, engine, call = time.monotonic(), self.engine, request.call
        if self._most_bytes is not None and isinstance(call, tuple | Command):
            admission.check_call(call, engine, self._most_bytes)
        match call:
            case WriteCall():
                return await self._write(request, call)
            case ReadCall():
                return await self._read(request, call)
            case messages.Ack():
                return self._ack(request, call)
            case Command():
                if type(call) is not Size:
                    await self._ahead.outcome(request.handle)
                result = await asyncio.to_thread(engine.execute, call) if call.slow else engine.execute(call)
                return self._granted(request, result) if isinstance(result, Found) else result
            case messages.SlotWrite():
                return await self._write_from_slot(request, call)
            case messages.TakeSlot():
                return self._lending.give_slot(*call)
            case messages.TakeTurn():
                return self._lending.give_turn(call)
            case messages.FindWrite():
                return self._lending.find_write(call.key)
            case messages.GiveBack():
                self._ahead.settled(request.handle)
                return engine.give_back(*call)
            case messages.SetWriters():
                return engine.change_writers(call.writers - self._session.writers)
            case messages.Cancel():
                return self._cancel(call.serial)
            case messages.Ping():
                return self._ping()
            case messages.StartSnapshot():
                return await self._start_snapshot(request.serial)
            case messages.FetchSnapshot():
                return self._fetch_snapshot(*call)
            case messages.Leave():
                self._ahead.settled(request.handle)
                self.free_memory()
                return engine.leave()
        raise ConfigError(f"{type(call).__name__} is not a call")

    def _wanted(self, request: Request) -> bool:
        return request.epoch == self.epoch and not (self._cancelled and request.serial in self._cancelled)

    def _cancel(self, serial: int) -> None:
        self._cancelled.append(serial)
        if steps := self._writes.get(serial):
            steps.close()
        for lease in [lease for lease, call in self._call_of_lease.items() if call == serial]:
            with contextlib.suppress(LeaseLostError):
                self.engine.give_back(lease, "unseen", 0)
        self._line.look_soon()

    async def _write_from_slot(self, request: Request, call: messages.SlotWrite) -> Stored | None:
        if (slot := self._lending.take_back(call.token)) is None:
            return None
        with self._lending.filled_from(slot, call.call.batch):
            ids = await self._write(request, call.call)
        return Stored(ids, self._lending.give_slot(slot.size - HEAD_BYTES))

    async def _write(self, request: Request, call: WriteCall) -> np.ndarray | Again:
        if self._most_bytes is not None:
            call = admission.checked_write(call, self.engine.limits)
        steps = self._writes[request.serial] = self.engine.write(*call)
        try:
            # The call of a dead client may go on, and it must not keep its turn among the waiting writes.
            while (
                self._wanted(request) and time.monotonic() - self.heard < self.engine.settings.lease_seconds
            ):
                pause = next(steps)
                assert isinstance(pause, UntilChange)
                seconds = min(pause.seconds, self.engine.settings.lease_seconds / 4, 1.0)
                await self._line.wait(self._session, self._write_may_go_on, seconds, 0, None)
        except StopIteration as done:
            return Again() if done.value is None else done.value  # None if it was closed
        finally:
            del self._writes[request.serial]
            steps.close()
        return Again()

    def _write_may_go_on(self) -> bool | None:
        parked = self._session.parked
        is_cancelled = len(parked) < len(self._writes) or self._session.closed
        return is_cancelled or not parked.isdisjoint(self._session.on_record.parked_outcomes) or None

    def _ack(self, request: Request, call: messages.Ack) -> Found | Located | None:
        self._ahead.settled(request.handle)
        self.engine.ack(call.leases, call.change)
        if call.then is None or self._line.has_others_for(read := call.then.read):
            return None
        if self._most_bytes is not None:
            admission.check_call(call.then, self.engine, self._most_bytes)
        try:
            with self._session:
                is_allowed = self._ahead.allow(read, self._replica.state)
                found = self._attempt(request, call.then) if is_allowed else None
        except BackendError:
            raise  # so the client joins again, which lets go of a lease that may have been logged
        except RollstoreError:
            return None  # the read itself will meet it
        if found is not None:
            self._ahead.given(request.handle, read)
        return found

    async def _read(self, request: Request, call: ReadCall) -> Found | Located | Again:
        read, timeout, waited, line = call.read, call.timeout, call.waited, self._line
        if read.leasing and not call.loops:
            await self._ahead.outcome(request.handle, read.subscription)
        if not self._wanted(request):
            return Again()
        has_turn = line.turns.pop(request.handle, None)
        if has_turn or waited >= timeout or not line.has_others_for(read):
            if (found := self._attempt(request, call)) is not None:
                return found
        else:
            line.look_soon(even_if_empty=True)
        began = time.monotonic()
        check = functools.partial(self._look_for, request, call, began)
        result = await line.wait(self._session, check, min(timeout - waited, _LONGEST_WAIT), waited, read)
        if result is not None:
            return result  # type: ignore[no-any-return]
        with self._session:
            status = self.engine.reading.survey(read)[1]
            return Again(
                self.engine.reading.why_it_waits(read, status, round(waited + time.monotonic() - began))
            )

    def _attempt(self, request: Request, call: ReadCall) -> Found | Located | None:
        read, last_try = call.read, call.waited >= call.timeout
        with self._session:
            found = self._lending.attempt(call, last_try)
            if not isinstance(found, Status):
                self._granted(request, found.found if isinstance(found, Located) else found)
                return found
            describe = functools.partial(self.engine.reading.why_it_waits, read, found)
            if gives_up(read, found, self._session.name, call.timeout if last_try else None, describe):
                return Found(None, no_records())
        return None

    def _granted(self, request: Request, found: Found) -> Found:
        if found.lease is not None:
            held = self._session.leases
            self._call_of_lease = {
                lease: call for lease, call in self._call_of_lease.items() if lease in held
            }
            self._call_of_lease[found.lease] = request.serial
        return found

    def _look_for(self, request: Request, call: ReadCall, began: float) -> Found | Located | Again | None:
        """A client that has waited for long may have died or be paused. It is given nothing, but is told to
        ask again, and for a moment no other reader gets its units.
        """
        read, line = call.read, self._line
        if not self._wanted(request):
            return Again()
        with self._session:
            status = self.engine.reading.survey(read)[1]
        if not least_units(read, status, last_try=False):
            frees_writers = not read.leasing and status.waiting_writes
            if not (has_ended(status) or frees_writers):
                return None
        elif line.turns and read.leasing and status.stream == "open":
            promised = line.promised(read.subscription)
            if promised and status.available - promised < read.n:
                return None
        if time.monotonic() - began < _SURELY_THERE_SECONDS:
            return self._attempt(request, call)
        if read.leasing:
            line.turns[request.handle] = (read, time.monotonic() + TURN_SECONDS)
        return Again()

    def _ping(self) -> None:
        session = self._session
        due = self.heard - self._last_beat >= self.engine.settings.lease_seconds / 5
        if due and (session.writers or session.leases or session.parked):
            with session:
                session.beat()
                session.end_overdue_leases()
            self._last_beat = self.heard

    async def _start_snapshot(self, number: int) -> int:
        """In a file without a name, since no client chooses a path of the server."""
        await self._ahead.outcome(self._session.handle)
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives until it has been fetched)
        await asyncio.to_thread(snapshots.save, self._session, self.engine.reading, file)
        self.heard, self._snapshots[number] = time.monotonic(), file
        return number

    def _fetch_snapshot(self, number: int, offset: int) -> np.ndarray:
        if (file := self._snapshots.get(number)) is None:
            raise BackendError("the server no longer has the snapshot that was being fetched: take it again")
        file.seek(offset)
        if not (data := file.read(SNAPSHOT_PART_BYTES)):
            self._snapshots.pop(number).close()
        return np.frombuffer(data, np.uint8)
