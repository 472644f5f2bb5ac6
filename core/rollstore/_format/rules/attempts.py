"""The rules for a group that is rolled out again under its key. A write without an attempt has attempt 0."""

import numpy as np

from rollstore._format.entries import Write
from rollstore._format.entries_2 import ExtendedWrite
from rollstore._format.state.state import State

RECENT_ATTEMPTS = 65_536


def attempts_of(entry: Write) -> list[int] | None:
    """One for each record, or None if the write has none."""
    return entry.attempts if isinstance(entry, ExtendedWrite) else None


def replace_lower(state: State, entry: Write) -> None:
    """Where the write has a higher attempt than a key has seen, remove the incomplete groups under that key.

    This comes before the write asks for room, which those groups may be taking.
    """
    records, groups = state.records, state.records.groups
    for key, attempt in zip(entry.groups or (), attempts_of(entry) or (), strict=False):
        if key is None or attempt <= state.attempts.get(key, 0):
            continue
        state.attempts[key] = attempt
        state.attempts.move_to_end(key)
        if len(state.attempts) > RECENT_ATTEMPTS:
            state.attempts.popitem(last=False)
        for group_id in groups.incomplete_under(key):
            rows = records.table.find(groups.by_id[group_id].ids)
            groups.close(group_id)
            with records.dropping("replaced"):
                records.remove(rows)


def late_members(state: State, entry: Write) -> np.ndarray | None:
    """A mask of the records whose key has seen a higher attempt, or None if there is no such record."""
    if not state.attempts or not entry.groups:
        return None
    pairs = zip(entry.groups, attempts_of(entry) or [0] * entry.count, strict=True)
    late = [key is not None and attempt < state.attempts.get(key, 0) for key, attempt in pairs]
    return np.array(late) if any(late) else None
