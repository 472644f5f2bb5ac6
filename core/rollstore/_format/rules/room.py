"""Decides whether a write fits, and which records leave to make it fit."""

import msgspec
import numpy as np

from rollstore._format.settings import Settings
from rollstore._format.state.records import ACTIVE, Records
from rollstore._format.state.selections import GroupSelection, for_eviction
from rollstore._format.state.state import State
from rollstore._tables.indexes import PRIORITY
from rollstore._tables.table import NO_ROWS, Rows, count_of
from rollstore._tables.trees import MaxTree


class Usage(msgspec.Struct):
    """An amount in the three measures that settings can bound."""

    records: int
    bytes: int
    groups: int


def excess(settings: Settings, usage: Usage) -> Usage | None:
    """How far this is over each bound; None if it is within all."""
    records = usage.records - settings.capacity if settings.capacity else 0
    size = usage.bytes - settings.max_bytes if settings.max_bytes else 0
    groups = usage.groups - settings.max_groups if settings.max_groups else 0
    return Usage(records, size, groups) if records > 0 or size > 0 or groups > 0 else None


def make_room(state: State, usage: Usage, writer: int, reserved: bool = False) -> bool:
    """Free enough for `usage` and return True, or else change nothing.

    Consumed records go first. Unread ones go only with `on_full="evict"`, and leased ones never. Groups go
    whole. A write into `reserved` room has its share of the capacity, however full the buffer is.
    """
    records, settings = state.records, state.settings
    count = 0 if reserved else records.count + state.reserved + usage.records
    held = Usage(count, records.bytes + usage.bytes, records.group_count + usage.groups)
    needed = excess(settings, held)
    if needed is None:
        return True
    if _evicts_from_the_front(state):
        first = records.table.first
        _evict(state, slice(first, first + needed.records), writer)
        return True
    consumed, still_needed = _victims(records, "consumed", needed) if records.consumed else (NO_ROWS, needed)
    unread = NO_ROWS
    if still_needed and settings.on_full == "evict":
        unread, still_needed = _victims(records, settings.evict, still_needed)
    if still_needed:
        return False
    for group in records.groups.of(unread) if records.groups.open else ():
        if group is not None and group.missing:
            group.evicted = True
    still_consumed = records.retention[unread] != ACTIVE
    records.retire(np.concatenate([consumed, unread[still_consumed]]))
    _evict(state, unread[~still_consumed], writer)
    return True


def _evicts_from_the_front(state: State) -> bool:
    """The usual replay buffer, whose victims are simply the first rows."""
    records, settings = state.records, state.settings
    return (
        settings.on_full == "evict"
        and settings.evict == "oldest"
        and not (settings.max_bytes or settings.max_groups or records.consumed or records.groups.in_use)
        and records.in_a_run
        and not (records.any_protected or state.reservations)
    )


def _evict(state: State, rows: Rows, writer: int) -> None:
    state.observer.evicting(writer, rows)
    state.totals.evicted += count_of(rows)
    with state.records.dropping("evicted"):
        state.records.retire(rows)


def evict_late_members(state: State, group_ids: list[int], writer: int) -> None:
    """Members that arrive after their group was evicted go too."""
    groups = [state.records.groups.by_id[group_id] for group_id in group_ids]
    if ids := [group.ids for group in groups if group.evicted]:
        _evict(state, state.records.find_present(np.concatenate(ids)), writer)


def _victims(records: Records, order: str, needed: Usage) -> tuple[np.ndarray, Usage | None]:
    """The first whole groups in this order that free what is needed, or all and what is then still needed."""
    selection = GroupSelection(records, for_eviction(records, order == "consumed"), incomplete_too=True)

    def lowness(anchors: np.ndarray) -> np.ndarray:
        return -selection.combine(records.priority, anchors, np.maximum)

    most = max(needed.records, needed.groups, 8)
    while True:
        if order == "lowest_priority":
            anchors = selection.tree(MaxTree, "lowest", PRIORITY, lowness).best(most)
        else:
            anchors = selection.oldest(most)
        rows, owners = selection.all_members(anchors)
        visible = records.visible(rows)
        rows, owners = rows[visible], owners[visible]
        freed = np.zeros((3, len(anchors) + 1))
        freed[0, 1:] = np.bincount(owners, minlength=len(anchors))
        freed[1, 1:] = np.bincount(owners, records.size[rows], minlength=len(anchors))
        freed[2, 1:] = 1
        left = np.array([[needed.records], [needed.bytes], [needed.groups]]) - freed.cumsum(axis=1)
        enough = (left <= 0).all(axis=0)
        if enough[-1]:
            return rows[owners < enough.argmax()], None
        if len(anchors) < most:
            return rows, Usage(*map(int, left[:, -1]))
        most *= 4


def guaranteed_capacity(state: State) -> int:
    """How many records without groups would be stored at once, the same in one write as in several."""
    records, settings = state.records, state.settings
    if state.parked or state.stream.status == "ended" or settings.required_fields:
        return 0
    if settings.max_bytes or settings.max_groups or settings.samples_per_insert:
        return 0
    if settings.capacity is None:
        return 2**62
    return (
        settings.capacity
        if _evicts_from_the_front(state)
        else settings.capacity - records.count - state.reserved
    )


def jammed_by_groups(state: State, usage: Usage) -> bool:
    """Whether incomplete groups alone leave no room for `usage`, with nothing set up to clear them."""
    records = state.records
    if state.settings.group_timeout or state.leases_single_records or not records.groups.open:
        return False
    groups = [records.groups.by_id[group_id] for group_id in records.groups.open.values()]
    rows = records.find_present(np.concatenate([group.ids for group in groups]))
    started = sum(group.counted > 0 for group in groups)
    stuck = Usage(len(rows) + usage.records, records.size.total(rows) + usage.bytes, started + usage.groups)
    return excess(state.settings, stuck) is not None
