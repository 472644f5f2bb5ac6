"""Puts notes in the log for records that were stored before `indexed` or `wait_for` asked for them."""

import contextlib

import numpy as np

from rollstore._engine.replica import RecordsRemoved
from rollstore._engine.session import Session
from rollstore._format.entries_2 import Describe
from rollstore._format.notes import UNKNOWN, notes_on
from rollstore._records.projection import top_level

_RECORDS_PER_ENTRY = 1 << 14
_BYTES_PER_ENTRY = 64 << 20


def describe_all(session: Session) -> None:
    """`reconfigure` does it. If that handle dies halfway, the next read that needs the notes goes on."""
    replica = session.replica
    while (state := replica.state).undescribed:
        records, rows = state.records, state.records.table.living()
        unknown = {name: field.kind[rows] == UNKNOWN for name, field in records.noted.items()}
        names = tuple(name for name, mask in unknown.items() if mask.any())
        rows = rows[np.any([np.zeros(len(rows), bool), *unknown.values()], axis=0)]
        some = rows[:_RECORDS_PER_ENTRY]
        some = some[: int(records.size[some].cumsum().searchsorted(_BYTES_PER_ENTRY)) + 1]
        with contextlib.suppress(RecordsRemoved):
            batch = replica.gather(some, top_level(names), cache=False) if names else None
            notes = {name: notes_on(batch, name) for name in names} if batch else {}
            session.commit(Describe(state.revision, records.table.ids[some], notes, len(some) == len(rows)))
