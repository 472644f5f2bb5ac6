"""In the server: lets one client's payloads go round it, through shared memory or the storage itself."""

import contextlib
from collections.abc import Iterator

import msgspec
import numpy as np

from rollstore._base.errors import RecordError
from rollstore._engine.interface import Found
from rollstore._engine.local import LocalEngine
from rollstore._engine.logged import LoggedReplica
from rollstore._format import entries
from rollstore._format.rules import room
from rollstore._payloads.chunking import locate
from rollstore._records.column_set import ColumnSet
from rollstore._records.projection import top_level
from rollstore._selection.decision import Status
from rollstore._selection.read import Read
from rollstore._selection.units import Unit
from rollstore._service import record_bytes
from rollstore._service.messages import InChunk, Located, ReadCall, Slot, TakeTurn, Turn
from rollstore._service.shared_memory import HEAD_BYTES, MOST_SLOT_BYTES, Slots
from rollstore._service.shared_payloads import SharedPayloads

LEAST_RECORD_BYTES = 4 << 10
"""Smaller records are faster to sample from the server's pools than from many slots or chunks."""

_LEAST_STORED_READ_BYTES = 1 << 20
_MOST_SLOTS = 64  # that one client may hold unfilled


class Lending:
    def __init__(self, engine: LocalEngine, slots: Slots | None) -> None:
        self._engine, self._replica, self._slots = engine, engine.replica, slots
        self._given: dict[int, Slot] = {}

    def give_slot(self, size: int, unused: int = 0) -> Slot | None:
        if self._slots is not None and unused in self._given:
            self._slots.free(self._given.pop(unused))
        if self._slots is None or not 0 < size <= MOST_SLOT_BYTES - HEAD_BYTES:
            return None
        if len(self._given) >= _MOST_SLOTS:
            self._slots.abandon(self._given.pop(next(iter(self._given))))
        try:
            slot = self._slots.take(size)
        except OSError:
            return None
        self._given[slot.token] = slot
        return slot

    def abandon_slots(self) -> None:
        while self._slots is not None and self._given:
            self._slots.abandon(self._given.popitem()[1])

    def take_back(self, token: int) -> Slot | None:
        return self._given.pop(token, None)

    @contextlib.contextmanager
    def filled_from(self, slot: Slot, batch: ColumnSet) -> Iterator[None]:
        """While the block runs, the batch has the columns that lie in the slot."""
        assert self._slots is not None
        payloads = self._replica.payloads
        if isinstance(payloads, SharedPayloads):
            payloads.offer(batch, slot)
        try:
            try:
                found = record_bytes.unpack(self._slots.memory.view(slot.offset, slot.size))
                if found.length != batch.length:
                    raise ValueError("the number of records differs")
            except ValueError as error:
                raise RecordError(f"the records in shared memory are malformed: {error}") from None
            batch.columns = found.columns
            yield
        finally:
            with self._replica.lock:
                if isinstance(payloads, SharedPayloads):
                    payloads.withdraw(batch)
                else:
                    self._slots.free(slot)

    def attempt(self, call: ReadCall, last_try: bool) -> Found | Located | Status:
        """As `Reading.attempt`. Where the client can get the payloads itself, it is told where they lie."""
        read, replica = call.read, self._replica
        if not (call.reaches and self._pays(read, call.reaches)):
            return self._engine.reading.attempt(read, last_try)
        found = self._engine.reading.attempt(msgspec.structs.replace(read, fields=()), last_try)
        if not isinstance(found, Found):
            return found
        rows, fields = replica.state.records.table.find(found.batch.metadata("ids")), top_level(read.fields)
        if isinstance(replica.payloads, SharedPayloads):
            return Located(found, replica.payloads.places(rows, fields))
        return Located(found, self._chunks_of(rows, fields))

    def _pays(self, read: Read, reaches: str) -> bool:
        state, payloads = self._replica.state, self._replica.payloads
        if read.fields == ():
            return False
        if isinstance(payloads, SharedPayloads):
            # A counted sample may use its records up, and a unit may compute its values from several.
            as_stored = not state.settings.shares_samples and type(read.unit).assemble is Unit.assemble
            return reaches == "memory" and payloads.has_slots and (read.leasing or as_stored)
        each = state.records.bytes // max(state.records.count, 1)
        large = each >= LEAST_RECORD_BYTES and each * read.n >= _LEAST_STORED_READ_BYTES
        # Samples are better served from the server's cache.
        return reaches == "storage" and self._replica.does_io and read.leasing and large

    def _chunks_of(self, rows: np.ndarray, fields: frozenset[str] | None) -> list[InChunk]:
        state = self._replica.state
        layers = {
            name: locate(state, rows, name)
            for name in state.chunks.layers
            if fields is None or name in fields
        }
        whole = {
            name for name, found in layers.items() if sum(len(each.among) for each in found) == len(rows)
        }
        own = [] if fields is not None and fields <= whole else locate(state, rows)
        return [
            InChunk(name, each.key, each.among, each.inside)
            for name, found in ((None, own), *layers.items())
            for each in found
        ]

    def give_turn(self, call: TakeTurn) -> Turn | None:
        replica, session = self._replica, self._engine.session
        with session:
            session.catch_up()
            session.register_again()
            state, records = replica.state, replica.state.records
            after = room.Usage(records.count + call.records, records.bytes + call.size, 0)
            may_wait = state.parked or (
                state.settings.on_full != "evict" and room.excess(state.settings, after)
            )
            must_upgrade = state.format == 1 and state.recent_keys.needs_two_windows(call.key)
            if may_wait or must_upgrade or not isinstance(replica, LoggedReplica):
                return None
            header = session.header(entries.Leave())  # only for its numbers
            return Turn(header.sequence, header.oldest_open, state.format, state.next_id, *replica.known)

    def find_write(self, key: int | str) -> np.ndarray | None:
        with self._engine.session:
            found = self._engine.current_state().recent_keys.get(key)
            self._replica.tidy(self._engine.session.header, entries.Delete(np.empty(0, np.int64)))
        return None if found is None else np.arange(found[0], found[0] + found[1])
