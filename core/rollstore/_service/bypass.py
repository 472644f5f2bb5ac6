"""In the client: moves large payloads round the server. If that fails, the server carries them."""

import contextlib
import threading
import time
from collections.abc import Callable

import numpy as np

from rollstore._base.errors import RollstoreError
from rollstore._base.logs import logger
from rollstore._base.waiting import Steps
from rollstore._engine.interface import Found
from rollstore._engine.writing import write_entry
from rollstore._format.entries import chunk_keys
from rollstore._format.headers import Header, encode_header
from rollstore._format.state.state import State
from rollstore._payloads import chunking
from rollstore._payloads.chunk_loading import copied_from
from rollstore._payloads.interface import MissingChunk
from rollstore._payloads.stored import StoredPayloads
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT, are_large_and_alike, column_of
from rollstore._records.fields import ragged_paths
from rollstore._records.projection import Fields, projected, top_level
from rollstore._records.sizes import total_bytes
from rollstore._service import messages, record_bytes
from rollstore._service.connection import Connection
from rollstore._service.lending import LEAST_RECORD_BYTES
from rollstore._service.messages import Again, InChunk, InSlots, Located, MemoryName, Slot, WriteCall
from rollstore._service.shared_memory import HEAD_BYTES, SharedMemory
from rollstore._service.shared_payloads import SlotReused, copy_out
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Caller

OpenStorage = Callable[[], tuple[Backend, Caller]]

_LEAST_SLOT_BYTES = 128 << 10
_LEAST_STORED_WRITE_BYTES = 1 << 20


def _stacked(batch: ColumnSet) -> ColumnSet:
    """As the server would have got it."""
    columns = dict(batch.columns)
    for path, column in columns.items():
        if column.kind == OBJECT and are_large_and_alike(arrays := column.values.tolist()):
            columns[path] = column_of(arrays)
    return batch.with_columns(columns)


class Bypass:
    """It knows no transport. `open_storage` gives the server's storage, if this process may reach it."""

    def __init__(self, connection: Connection, open_storage: OpenStorage | None, shares_memory: bool) -> None:
        self._shares_memory = shares_memory
        self._connection, self._open_storage = connection, open_storage
        self._tried: MemoryName | None = None
        self._spare: list[Slot] = []
        self._storage: tuple[Backend, Caller] | None = None
        self._storage_lock = threading.Lock()  # a backend takes one call at a time

    def _shared_memory(self) -> SharedMemory | None:
        if self._shares_memory and (name := self._connection.welcome.memory) != self._tried:
            self._tried, self._connection.memory = name, None
            try:
                self._connection.memory = name and SharedMemory.of_server(name)
            except OSError as error:
                logger.info("Payloads pass through the server, whose memory is out of reach: %s", error)
        return self._connection.memory

    @property
    def reaches(self) -> messages.Reach:
        if self._connection.welcome.sharing == "private":
            return "memory" if self._shared_memory() else None
        return "storage" if self._open_storage and self._connection.welcome.sharing != "process" else None

    def write(self, call: WriteCall) -> Steps[np.ndarray | Again]:
        size = total_bytes(call.sizes, call.batch.length)
        ids: np.ndarray | Again | None = None
        if size >= _LEAST_SLOT_BYTES and size >= LEAST_RECORD_BYTES * call.batch.length:
            # A file has one lock for all writers, which a client that is paused would keep from them.
            in_network = self._connection.welcome.sharing == "network"
            if in_network and self._open_storage and size >= _LEAST_STORED_WRITE_BYTES:
                ids = yield from self._write_to_storage(call, size)
            if ids is None and (memory := self._shared_memory()):
                ids = yield from self._write_to_slot(call, memory)
        return (yield from self._connection.call(call)) if ids is None else ids

    def _write_to_slot(self, call: WriteCall, memory: SharedMemory) -> Steps[np.ndarray | Again | None]:
        packed, slot = record_bytes.pack(call.batch), None
        with contextlib.suppress(IndexError):
            slot = self._spare.pop()
        if slot is None or not slot.size // 4 < packed.size + HEAD_BYTES <= slot.size:
            unused = slot.token if slot else 0
            slot = yield from self._connection.call(messages.TakeSlot(packed.size, unused))
        if slot is None or slot.memory != memory.name.label:
            return None
        try:
            memory.write(slot, packed.pieces, packed.size)
        except OSError as error:
            logger.warning("Payloads will pass through the server, as shared memory failed: %s", error)
            self._connection.memory = None
            return None
        without_columns = call._replace(batch=call.batch.with_columns({}))
        stored = yield from self._connection.call(messages.SlotWrite(slot.token, without_columns))
        if stored is None:
            return None
        if stored.next_slot:
            self._spare.append(stored.next_slot)
        return stored.ids  # type: ignore[no-any-return]

    def _stored_payloads(self, state: State) -> StoredPayloads:
        assert self._open_storage is not None
        self._storage = self._storage or self._open_storage()
        return StoredPayloads(state, *self._storage, cache_bytes=0, lends=False)

    def _give_up_storage(self, error: RollstoreError) -> None:
        if self._storage is None:  # it was never reached
            logger.warning("Payloads will pass through the server, as its storage is out of reach: %s", error)
            self._open_storage = None

    def _write_to_storage(self, call: WriteCall, size: int) -> Steps[np.ndarray | None]:
        """The client appends the entry itself, in its session's name. Its key shows whether it was stored."""
        connection, state = self._connection, State()
        if call.batch.meta.attempts is not None or call.batch.meta.reservation is not None:
            return None  # what became of such a write cannot be told from its key
        turn = yield from connection.call(messages.TakeTurn(call.batch.length, size, call.key))
        if turn is None:
            return None
        state.format, state.next_id, state.settings = turn.format, turn.next_id, connection.settings
        try:
            with self._storage_lock:
                if self._open_storage is None:
                    return None
                batch = _stacked(call.batch)
                entry = write_entry(batch, call.sizes, state.settings, call.key, may_wait=False)
                whole, chunks = self._stored_payloads(state).put(entry, batch)
                header = Header(connection.handle, turn.sequence, turn.oldest_open, whole, time.time())
                data = encode_header(header, max(turn.format, whole.needs_format()))
                keyed = dict(
                    zip(chunk_keys(header.handle, header.sequence, len(chunks)), chunks, strict=True)
                )
                assert self._storage is not None
                backend, caller = self._storage
                caller.call_once(backend.append_after, (turn.position, turn.header), data, keyed, 2)
        except RollstoreError as error:
            self._give_up_storage(error)
            return None
        return (yield from connection.call(messages.FindWrite(call.key)))  # type: ignore[no-any-return]

    def fetch(self, located: Located, fields: Fields) -> Found | None:
        """None if the records have left or moved meanwhile."""
        (lease, batch), places = located
        if isinstance(places, InSlots):
            memory = self._connection.memory
            if memory is None or memory.name.label != places.memory:
                return None
            try:
                batch.columns = copy_out(memory, places, top_level(fields)).columns
            except SlotReused:
                return None
        else:
            try:
                with self._storage_lock:
                    if self._open_storage is None:
                        return None
                    batch.columns = self._load(places, batch.length, top_level(fields)).columns
            except MissingChunk:
                return None
            except RollstoreError as error:
                self._give_up_storage(error)
                return None
        batch.ragged = ragged_paths(projected(batch, fields), self._connection.settings.fields)
        return Found(lease, batch)

    def _load(self, places: list[InChunk], length: int, fields: frozenset[str] | None) -> ColumnSet:
        state = State()
        state.settings = self._connection.settings
        batch, payloads = ColumnSet({}, length), self._stored_payloads(state)
        for field in dict.fromkeys(place.field for place in places):
            wanted = [chunking.Located(*place[1:]) for place in places if place.field == field]
            parts = [copied_from(chunk, each.inside, fields) for each, chunk in payloads.loaded(wanted)]
            values = ColumnSet.in_order(parts, [each.among for each in wanted])
            mask = np.isin(np.arange(length), np.concatenate([each.among for each in wanted]))
            batch = values if field is None else batch.with_field(field, values, mask)
        return batch

    def close(self) -> None:
        with self._storage_lock:
            storage, self._storage, self._open_storage = self._storage, None, None
            self._connection.memory = None
        if storage is not None:
            with contextlib.suppress(RollstoreError):
                storage[1].call_once(storage[0].close)
