"""The payloads of a private buffer on a PyTorch device.

Applying an entry must not fail. So `put` takes the device memory that the entry will need beforehand.
"""

from collections.abc import Container

import numpy as np

from rollstore._base.errors import BackendError, FullError
from rollstore._format.entries import Entry
from rollstore._format.entries_2 import Update
from rollstore._format.state.state import EntryId, State
from rollstore._payloads.device_frames import DeviceFramedPools
from rollstore._payloads.device_pools import DevicePools, Overwrite
from rollstore._payloads.memory import MemoryPayloads
from rollstore._records import tensors
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT, keep_for_current_stream
from rollstore._records.frames import Framing
from rollstore._storage.chunk import Chunk
from rollstore._tables.table import Rows


class DevicePayloads(MemoryPayloads):
    _pools: DevicePools
    _framed: DeviceFramedPools | None

    def __init__(self, state: State, device: tensors.Device) -> None:
        super().__init__(state, lends=False)
        self.device, self._pools = device, DevicePools(state.records.table, device)
        self._overwrites: list[Overwrite] = []
        self._order = tensors.StreamOrder(device)

    def put(self, entry: Entry, batch: ColumnSet) -> tuple[Entry, list[Chunk]]:
        self._discard(self._arriving)  # if the last entry was interrupted before it was applied
        self._arriving, self._overwrites = None, []
        self._order.follow()
        try:
            if isinstance(entry, Update):
                self._prepare_update(self._state.records.table.find(entry.ids), batch)
            else:
                self._arriving = self._prepared(batch, batch.length, evicts=True)
        except RuntimeError as error:
            self._explain(error, FullError, f"store {batch.length:,} records. Nothing was changed")
            raise
        return entry, []

    def _prepare_update(self, rows: np.ndarray, values: ColumnSet) -> None:
        if self._pools.has_room_for(rows, values):
            self._overwrites = self._pools.plan_overwrite(rows, values)
            return
        whole = (self._framed or self._pools).take(rows, None)
        for name in values.top_level_names():
            whole = whole.with_field(name, values.only({name}))
        self._arriving = self._prepared(whole, len(rows), evicts=False)

    def _prepared(self, batch: ColumnSet, more: int, evicts: bool) -> ColumnSet:
        settings, records = self._state.settings, self._state.records
        bounds = [settings.capacity] if settings.capacity else []
        if settings.max_bytes:
            dense = sum(column.nbytes for column in batch.columns.values() if column.kind != OBJECT)
            bounds.append(settings.max_bytes * batch.length // max(dense, 1))
        bound = min(bounds, default=None)
        if settings.frames:
            self._framed = self._framed or DeviceFramedPools(self._pools, self.device)
            batch = self._framed.share_on_device(batch, Framing(settings.frames, None), bound or 0)
        try:
            is_firm = not records.has_marks and (evicts or not settings.max_bytes)
            return self._pools.prepare(batch, more, bound, is_firm)
        except BaseException:
            self._discard(batch)
            raise

    def patch(self, rows: np.ndarray, among: np.ndarray, fields: list[str]) -> None:
        # Nothing comes between `put` and the entry, so these are the rows that it prepared for.
        self._pools.carry_out(self._overwrites)
        if (whole := self._arriving) is not None:
            self._arriving = None
            self.release(rows)
            self._pools.put(rows, whole, None, None)

    def admit(self, entry_id: EntryId, rows: slice) -> None:
        if (batch := self._parked.pop(entry_id, None)) is None:
            batch, self._arriving = self._arriving, None
        else:
            self._order.follow()
            keep_for_current_stream(batch.columns)
        assert batch is not None
        self._pools.put(rows, batch, None, None)

    def fill(self, rows: Rows, batch: ColumnSet) -> None:
        self._order.follow()
        try:
            self._pools.put(rows, self._prepared(batch, batch.length, evicts=False), None, None)
        except RuntimeError as error:
            self._explain(error, FullError, "restore the snapshot, which is unchanged")
            raise

    def finish(self, entry_id: EntryId) -> None:
        parked, left = self._state.parked, self._arriving
        self._arriving, self._overwrites = None, []
        if left is not None and entry_id in parked:
            self._parked[entry_id] = left.copy()
        else:
            self._discard(left)
        if self._parked:
            for refused in self._parked.keys() - parked.keys():
                self._discard(self._parked.pop(refused))

    def _discard(self, prepared: ColumnSet | None) -> None:
        if prepared is not None and self._framed:
            self._framed.discard(prepared)

    def gather(self, rows: np.ndarray, fields: Container[str] | None, cache: bool) -> ColumnSet:
        self._order.follow()
        try:
            return super().gather(rows, fields, cache)
        except RuntimeError as error:
            # A lease that fails with this kind of error does not count against its records.
            self._explain(error, BackendError, f"read {len(rows):,} records. They are still in the buffer")
            raise

    def plain_pool(self) -> None:
        return None

    def close(self) -> None:
        self._order.finish()
        self._pools, self._framed = DevicePools(self._state.records.table, self.device), None
        self._parked = {}

    def _explain(self, error: RuntimeError, kind: type[Exception], failed: str) -> None:
        if tensors.is_out_of_memory(error):
            records = self._state.records
            raise kind(
                f"{self.device} is out of memory, and cannot {failed}. The buffer holds {records.count:,} "
                f"records of {records.bytes:,} bytes: free some memory, lower the capacity, or share frames."
            ) from error
