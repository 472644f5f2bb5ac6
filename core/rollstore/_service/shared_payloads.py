"""The payloads of a served buffer in memory. Large writes stay in the slots that clients filled."""

import itertools
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from rollstore._base.errors import CorruptionError
from rollstore._format.entries import Entry
from rollstore._format.state.state import EntryId, State
from rollstore._payloads.memory import MemoryPayloads
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT
from rollstore._service import record_bytes
from rollstore._service.messages import InSlots, Slot
from rollstore._service.shared_memory import SharedMemory, Slots
from rollstore._storage.chunk import Chunk
from rollstore._tables.table import Rows

_SPARE_BYTES = 64 << 20


class SlotReused(Exception):
    """Records left the buffer while they were being copied."""


def _joined(memory: SharedMemory, places: InSlots, fields: Container[str] | None) -> ColumnSet:
    """Each record's fields from its slot, together with those from `places.others`.

    Columns of numbers are copies. The arrays inside columns of objects still point into the slots.
    """
    tokens, indices = places.tokens.tolist(), places.indices.tolist()
    views = {
        token: record_bytes.unpack(memory.view(offset, memory.size_if_holds(offset, token)), fields)
        for offset, token in _slots_of(places)
    }
    starts = [
        i
        for i, token in enumerate(tokens)
        if not i or token != tokens[i - 1] or (token and indices[i] != indices[i - 1] + 1)
    ]
    parts = []
    for start, end in itertools.pairwise([*starts, len(tokens)]):
        part = places.others.take(slice(start, end))
        if token := tokens[start]:
            written = views[token].take(slice(indices[start], indices[start] + end - start))
            part.columns = written.columns | part.columns
        parts.append(part)
    return ColumnSet.join(parts)


def _slots_of(places: InSlots) -> set[tuple[int, int]]:
    slots = zip(places.offsets.tolist(), places.tokens.tolist(), strict=True)
    return {(offset, token) for offset, token in slots if token}


def copy_out(memory: SharedMemory, places: InSlots, fields: Container[str] | None) -> ColumnSet:
    """The records in these places. May raise SlotReused."""
    slots = _slots_of(places)
    try:
        batch = _joined(memory, places, fields)
        batch.columns = {path: c.copy() if c.kind == OBJECT else c for path, c in batch.columns.items()}
    except Exception as error:  # bytes that are being overwritten can fail in any way
        if all(memory.size_if_holds(*slot) for slot in slots):
            raise CorruptionError(f"records in shared memory are damaged: {error}") from error
        raise SlotReused from None
    if not all(memory.size_if_holds(*slot) for slot in slots):
        raise SlotReused
    return batch


@dataclass(eq=False)
class _Filled:
    slot: Slot
    length: int  # of the write
    fields: list[str]  # known only once `put` has seen the batch
    live: int = 0
    is_being_written: bool = True


class SharedPayloads(MemoryPayloads):
    """The pools hold those fields of each record that are not in a slot, such as those that updates add.

    An update of a field that is in a slot moves the whole record to the pools.
    """

    def __init__(self, state: State, slots: Slots) -> None:
        super().__init__(state, lends=True)
        self._slots = slots
        self._filled: dict[int, _Filled] = {}  # by token
        self._offered: dict[int, _Filled] = {}  # by the id of the batch
        self._arriving_slot: _Filled | None = None
        self._parked_slots: dict[EntryId, _Filled | None] = {}
        self._wasted_bytes = 0.0  # in slots that some of their records have left
        self.attach(state)

    def attach(self, state: State) -> None:
        super().attach(state)
        table = state.records.table
        self._tokens = table.local_column("shared token", np.int64)
        self._offsets = table.local_column("shared offset", np.int64)
        self._indices = table.local_column("shared index", np.int32)

    @property
    def has_slots(self) -> bool:
        return bool(self._filled)

    def offer(self, batch: ColumnSet, slot: Slot) -> None:
        """If this batch is written before `withdraw`, its records stay in the slot."""
        self._offered[id(batch)] = self._filled[slot.token] = _Filled(slot, batch.length, [])
        self._slots.memory.label(slot, slot.token)

    def withdraw(self, batch: ColumnSet) -> None:
        filled = self._offered.pop(id(batch))
        filled.is_being_written = False
        self._free_if_unused(filled)
        if self._wasted_bytes > 2 * self._state.records.bytes + _SPARE_BYTES:  # a slot may be half empty
            self._empty_sparse_slots()

    def put(self, entry: Entry, batch: ColumnSet) -> tuple[Entry, list[Chunk]]:
        self._arriving_slot = None if self._state.settings.framing else self._offered.get(id(batch))
        if self._arriving_slot:
            self._arriving_slot.fields = batch.top_level_names()
            batch = ColumnSet({}, batch.length)
        return super().put(entry, batch)

    def admit(self, entry_id: EntryId, rows: slice) -> None:
        super().admit(entry_id, rows)
        if (filled := self._parked_slots.pop(entry_id, self._arriving_slot)) is None:
            return
        filled.live = filled.length
        self._tokens[rows], self._offsets[rows] = filled.slot.token, filled.slot.offset
        self._indices[rows] = np.arange(filled.length)

    def finish(self, entry_id: EntryId) -> None:
        super().finish(entry_id)
        parked = self._state.parked
        if entry_id in parked:
            self._parked_slots[entry_id] = self._arriving_slot
        elif len(self._parked_slots) > len(parked):
            self._parked_slots = {each: self._parked_slots[each] for each in parked}
        self._arriving_slot = None

    def places(self, rows: np.ndarray, fields: Container[str] | None) -> InSlots:
        label, others = self._slots.memory.name.label, super().gather(rows, fields, False)
        return InSlots(label, self._offsets[rows], self._tokens[rows], self._indices[rows], others)

    def _has_any(self, rows: Rows) -> bool:
        return bool(self._filled and self._tokens[rows].any())

    def gather(self, rows: np.ndarray, fields: Container[str] | None, cache: bool) -> ColumnSet:
        if not self._has_any(rows):
            return super().gather(rows, fields, cache)
        return copy_out(self._slots.memory, self.places(rows, fields), fields)

    def peek(self, rows: np.ndarray, fields: Container[str]) -> ColumnSet | None:
        return _joined(self._slots.memory, self.places(rows, fields), fields) if self._has_any(rows) else None

    def patch(self, rows: np.ndarray, among: np.ndarray, fields: list[str]) -> None:
        tokens = self._tokens[rows]
        in_slots = set(tokens.tolist()) - {0}
        outdated = [token for token in in_slots if set(fields) & set(self._filled[token].fields)]
        if outdated:
            self._move_to_pools(rows[np.isin(tokens, outdated)])
        super().patch(rows, among, fields)

    def release(self, rows: Rows) -> None:
        super().release(rows)
        if not self._has_any(rows):
            return
        counts = Counter(self._tokens[rows].tolist())
        counts.pop(0, 0)
        self._tokens[rows] = 0
        for token, count in counts.items():
            filled = self._filled[token]
            filled.live -= count
            left = count if filled.live else count - filled.length
            self._wasted_bytes += filled.slot.size * left / filled.length
            self._free_if_unused(filled)

    def _free_if_unused(self, filled: _Filled) -> None:
        if not (filled.live or filled.is_being_written):
            self._slots.free(self._filled.pop(filled.slot.token).slot)

    def _move_to_pools(self, rows: np.ndarray) -> None:
        batch = self.gather(rows, None, False)
        self.release(rows)
        self.fill(rows, batch)

    def _empty_sparse_slots(self) -> None:
        """Or a few records that stay, as with eviction by priority, would keep the memory of the others."""
        sparse = [token for token, filled in self._filled.items() if 0 < 2 * filled.live <= filled.length]
        rows = self._state.records.table.living()
        rows = rows[np.isin(self._tokens[rows], sparse)]
        for start in range(0, len(rows), 256):
            self._move_to_pools(rows[start : start + 256])
