"""The commands that only an operator needs. They load no payload, so damaged records do not stop them."""

import numpy as np

from rollstore._engine.commands import Delete, ListIds
from rollstore._engine.local import LocalEngine
from rollstore._format import entries
from rollstore._format.state.subscriptions import ASIDE


def _set_aside_ids(engine: LocalEngine) -> np.ndarray:
    records = engine.current_state().records
    rows = records.table.living()
    return records.table.ids[rows[records.with_status(rows, ASIDE)]]  # type: ignore[no-any-return]


class ListSetAsideIds(ListIds):
    def run(self, engine: LocalEngine) -> np.ndarray:
        return _set_aside_ids(engine)


class DeleteSetAside(Delete):
    """Spares those that were requeued while the operator was being asked."""

    def run(self, engine: LocalEngine) -> int:
        return engine.session.count(entries.Delete(np.intersect1d(self.ids, _set_aside_ids(engine))))
