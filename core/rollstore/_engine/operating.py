"""The commands that only an operator needs. They load no payload, so damaged records do not stop them."""

import numpy as np

from rollstore._engine.commands import Delete, ListIds
from rollstore._engine.interface import Command
from rollstore._engine.local import LocalEngine
from rollstore._engine.set_aside import reasons_of
from rollstore._format import entries
from rollstore._format.state.dropping import AsideReason
from rollstore._format.state.state import Refusal


def _set_aside_ids(engine: LocalEngine, reason: AsideReason | None = None) -> np.ndarray:
    records = engine.current_state().records
    rows = records.set_aside_rows()
    rows = rows if reason is None else rows[reasons_of(records, rows) == reason]
    return records.table.ids[rows]  # type: ignore[no-any-return]


class ListSetAsideIds(ListIds):
    reason: AsideReason | None = None

    def run(self, engine: LocalEngine) -> np.ndarray:
        return _set_aside_ids(engine, self.reason)


class DeleteSetAside(Delete):
    """Spares those that were requeued while the operator was being asked."""

    def run(self, engine: LocalEngine) -> int:
        return engine.session.count(entries.Delete(np.intersect1d(self.ids, _set_aside_ids(engine))))


class ReleaseClient(Command[None]):
    """Treats a handle as if it had fallen silent."""

    handle: int

    def run(self, engine: LocalEngine) -> None:
        while (known := engine.current_state().handles.get(self.handle)) is not None:
            # Void if a heartbeat of the handle came first.
            if engine.session.count(entries.Expire(self.handle, known.sequence)) != Refusal.VOID:
                return
