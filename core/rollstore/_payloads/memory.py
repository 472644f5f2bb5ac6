"""The payloads of a private buffer. They are held once, and never encoded."""

from collections.abc import Container

import numpy as np

from rollstore._format.entries import Entry
from rollstore._format.state.state import EntryId, State
from rollstore._payloads.framed_pools import FramedPools
from rollstore._payloads.interface import Payloads
from rollstore._payloads.pools import PlainPool, Pools
from rollstore._records.column_set import ColumnSet
from rollstore._storage.chunk import Chunk
from rollstore._tables.table import Rows


class MemoryPayloads(Payloads):
    def __init__(self, state: State, lends: bool) -> None:
        self._state, self._pools = state, Pools(state.records.table, lends)
        self._framed: FramedPools | None = None  # from the first write that needs it
        self._arriving: ColumnSet | None = None
        self._parked: dict[EntryId, ColumnSet] = {}

    def attach(self, state: State) -> None:
        self._state = state
        self._pools.attach(state.records.table)

    def put(self, entry: Entry, batch: ColumnSet) -> tuple[Entry, list[Chunk]]:
        self._arriving = batch
        return entry, []

    def keeps_sizes(self, rows: np.ndarray, batch: ColumnSet) -> bool:
        return self._pools.has_room_for(rows, batch)

    def patch(self, rows: np.ndarray, among: np.ndarray, fields: list[str]) -> None:
        assert self._arriving is not None
        values = self._arriving if len(among) == self._arriving.length else self._arriving.take(among)
        if self._pools.has_room_for(rows, values):
            self._pools.overwrite(rows, values)
        elif len(rows):
            # Not `self.gather` and `self.release`: fields that a subclass keeps elsewhere must stay there.
            pools = self._framed or self._pools
            whole = pools.take(rows, None)
            for name in fields:
                whole = whole.with_field(name, values.only({name}))
            pools.release(rows)
            self.fill(rows, whole)

    def admit(self, entry_id: EntryId, rows: slice) -> None:
        batch = self._parked.pop(entry_id, self._arriving)
        assert batch is not None
        self.fill(rows, batch)

    def fill(self, rows: Rows, batch: ColumnSet) -> None:
        settings = self._state.settings
        if framing := settings.framing:
            self._framed = self._framed or FramedPools(self._pools)
            batch = self._framed.share(batch, framing)
        self._pools.put(rows, batch, settings.capacity, settings.max_bytes)

    def finish(self, entry_id: EntryId) -> None:
        parked = self._state.parked
        if parked and self._arriving is not None and entry_id in parked:
            self._parked[entry_id] = self._arriving.copy()
        elif len(self._parked) > len(parked):
            self._parked = {each: self._parked[each] for each in parked}
        self._arriving = None

    def gather(self, rows: np.ndarray, fields: Container[str] | None, cache: bool) -> ColumnSet:
        return (self._framed or self._pools).take(rows, fields)

    def plain_pool(self) -> PlainPool | None:
        return None if self._framed else self._pools.plain_pool()

    def release(self, rows: Rows) -> None:
        (self._framed or self._pools).release(rows)
