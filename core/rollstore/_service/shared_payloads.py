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
from rollstore._tables.table import Rows, listed

_SPARE_BYTES = 64 << 20


class SlotReused(Exception):
    """Records left the buffer while they were being copied."""


def copy_out(memory: SharedMemory, places: InSlots, fields: Container[str] | None) -> ColumnSet:
    """The records in these places. May raise SlotReused."""
    offsets, tokens, indices = places.offsets.tolist(), places.tokens.tolist(), places.indices.tolist()
    slots = {(offset, token) for offset, token in zip(offsets, tokens, strict=True) if token}
    sizes = {token: memory.size_if_holds(offset, token) for offset, token in slots}
    if not all(sizes.values()):
        raise SlotReused
    try:
        views = {
            token: record_bytes.unpack(memory.view(offset, sizes[token]), fields) for offset, token in slots
        }
        starts = [
            i
            for i, token in enumerate(tokens)
            if not i or (token, indices[i] - 1) != (tokens[i - 1], indices[i - 1])
        ]
        batch = ColumnSet.join(
            [
                (views[tokens[start]] if tokens[start] else places.others).take(
                    slice(indices[start], indices[start] + end - start)
                )
                for start, end in itertools.pairwise([*starts, len(tokens)])
            ]
        )
        # Joining has copied the arrays of numbers, but not the arrays that lie in columns of objects.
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
    live: int = 0
    is_being_written: bool = True


class SharedPayloads(MemoryPayloads):
    """A record lies wholly in a slot or wholly in the pools. An update moves it to the pools."""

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
        self._offered[id(batch)] = self._filled[slot.token] = _Filled(slot, batch.length)
        self._slots.memory.label(slot, slot.token)

    def withdraw(self, batch: ColumnSet) -> None:
        filled = self._offered.pop(id(batch))
        filled.is_being_written = False
        self._free_if_unused(filled)
        if self._wasted_bytes > 2 * self._state.records.bytes + _SPARE_BYTES:  # a slot may be half empty
            self._empty_sparse_slots()

    def put(self, entry: Entry, batch: ColumnSet) -> tuple[Entry, list[Chunk]]:
        self._arriving_slot = None if self._state.settings.framing else self._offered.get(id(batch))
        return (entry, []) if self._arriving_slot else super().put(entry, batch)

    def admit(self, entry_id: EntryId, rows: slice) -> None:
        if (filled := self._parked_slots.pop(entry_id, self._arriving_slot)) is None:
            super().admit(entry_id, rows)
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
        tokens, indices, others = self._tokens[rows], self._indices[rows], ColumnSet({}, 0)
        if not tokens.all():
            others = super().gather(rows[tokens == 0], fields, False)
            indices[tokens == 0] = np.arange(others.length)
        return InSlots(self._slots.memory.name.label, self._offsets[rows], tokens, indices, others)

    def _has_any(self, rows: Rows) -> bool:
        return bool(self._filled and self._tokens[rows].any())

    def gather(self, rows: np.ndarray, fields: Container[str] | None, cache: bool) -> ColumnSet:
        if not self._has_any(rows):
            return super().gather(rows, fields, cache)
        return copy_out(self._slots.memory, self.places(rows, fields), fields)

    def keeps_sizes(self, rows: np.ndarray, batch: ColumnSet) -> bool:
        return not self._has_any(rows) and super().keeps_sizes(rows, batch)

    def patch(self, rows: np.ndarray, among: np.ndarray, fields: list[str]) -> None:
        if self._has_any(rows):
            self._move_to_pools(rows[self._tokens[rows] != 0])
        super().patch(rows, among, fields)

    def release(self, rows: Rows) -> None:
        if not self._has_any(rows):
            super().release(rows)
            return
        tokens = self._tokens[rows]
        counts = Counter(tokens.tolist())
        if counts.pop(0, 0):
            super().release(listed(rows)[tokens == 0])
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
