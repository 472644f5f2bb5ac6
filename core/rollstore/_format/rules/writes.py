"""The rules for writes: stored at once, parked until there is room, or refused."""

import itertools

import numpy as np

from rollstore._format.entries import Withdraw, Write, chunk_keys
from rollstore._format.rules import room
from rollstore._format.state.records import ASIDE, DONE, NO_VERSION, READY
from rollstore._format.state.state import EntryId, Outcome, Refusal, State
from rollstore._tables.table import listed

RECENT_KEYS = 65_536


def write(state: State, entry_id: EntryId, entry: Write) -> Outcome:
    outcome = _try(state, entry_id, entry, first_in_line=not state.parked)
    if outcome is Refusal.PARKED:
        if entry.may_wait:
            state.parked[entry_id] = entry
        else:
            outcome = _discard(state, entry_id, entry, Refusal.FULL)
    return outcome


def withdraw(state: State, entry_id: EntryId, entry: Withdraw) -> Outcome:
    refuse_parked(state, EntryId(entry_id.handle, entry.number), Refusal.WITHDRAWN)
    return 0


def refuse_parked(state: State, entry_id: EntryId, reason: Refusal) -> None:
    if entry_id in state.parked:
        _finish_parked(state, entry_id, _discard(state, entry_id, state.parked[entry_id], reason))


def admit_parked(state: State) -> None:
    first_in_line = True
    for entry_id, entry in list(state.parked.items()):
        if first_in_line or entry.group_sizes:
            outcome = _try(state, entry_id, entry, first_in_line)
            if outcome is Refusal.PARKED:
                first_in_line = False
            else:
                _finish_parked(state, entry_id, outcome)


def _finish_parked(state: State, entry_id: EntryId, outcome: Outcome) -> None:
    del state.parked[entry_id]
    state.handles[entry_id.handle].parked_outcomes[entry_id.number] = outcome


def _discard(state: State, entry_id: EntryId, entry: Write, outcome: Outcome) -> Outcome:
    state.chunks.freed += chunk_keys(*entry_id, len(entry.chunks))
    return outcome


def load_of(state: State, entry: Write) -> room.Load | None:
    groups = state.records.groups.starts(entry.groups, entry.group_sizes) if entry.groups else entry.count
    size = entry.sizes.item() * entry.count if len(entry.sizes) == 1 else entry.sizes.sum()
    return None if groups is None else room.Load(entry.count, int(size), groups)


def _try(state: State, entry_id: EntryId, entry: Write, first_in_line: bool) -> Outcome:
    if entry.key is not None and entry.key in state.recent_keys:
        return _discard(state, entry_id, entry, state.recent_keys[entry.key])
    if state.stream.status == "ended":
        return _discard(state, entry_id, entry, Refusal.ENDED)
    load = load_of(state, entry)
    if load is None:
        return _discard(state, entry_id, entry, Refusal.GROUP_SIZE)
    largest_group = max(entry.group_sizes or [0])
    if room.excess(state.settings, room.Load(max(load.records, largest_group), load.bytes, load.groups)):
        return _discard(state, entry_id, entry, Refusal.TOO_LARGE)
    # Members of groups that have started may pass the line, which may be waiting for just those groups.
    if (not first_in_line and load.groups) or not state.ratio_allows_write():
        return Refusal.PARKED
    priorities = _priorities(state, entry)
    if room.make_room(state, load, entry_id.handle):
        return _store(state, entry_id, entry, priorities, load.bytes)
    if state.settings.on_full == "error":
        return _discard(state, entry_id, entry, Refusal.FULL)
    return Refusal.PARKED


def _priorities(state: State, entry: Write) -> np.ndarray | float:
    if entry.priorities is None:
        return state.records.default_priority()
    absent = np.isnan(entry.priorities)
    return (
        np.where(absent, state.records.default_priority(), entry.priorities)
        if absent.any()
        else entry.priorities
    )


def _store(
    state: State, entry_id: EntryId, entry: Write, priorities: np.ndarray | float, size: int
) -> Outcome:
    records, first = state.records, state.next_id
    state.next_id += entry.count
    state.totals.written += entry.count
    rows = records.add(np.arange(first, state.next_id), entry.sizes, size)
    records.priority[rows] = priorities
    if entry.versions is not None:
        records.version[rows] = np.where(entry.versions < 0, NO_VERSION, entry.versions)
    if entry.chunks:
        state.chunks.add(
            *entry_id, list(itertools.accumulate(entry.chunks[:-1], initial=first)), entry.chunks
        )
    state.observer.admitted(entry_id, rows)
    if entry.episodes and entry.episode_ends:
        records.episodes.link(entry_id.handle, rows, entry.episodes, entry.episode_ends)
    numbers = join_groups(state, listed(rows), entry.groups, entry.group_sizes) if entry.groups else []
    if entry.set_aside is not None:
        lacking = listed(rows)[entry.set_aside]
        records.set_aside(lacking)
        state.settle(lacking)
    if numbers:
        _share_fate(state, numbers, entry_id.handle)
    if entry.key is not None:
        state.recent_keys[entry.key] = (first, entry.count)
        if len(state.recent_keys) > RECENT_KEYS:
            state.recent_keys.popitem(last=False)
    return first, entry.count


def join_groups(
    state: State, rows: np.ndarray, keys: list[int | str | None], sizes: list[int] | None
) -> list[int]:
    groups = state.records.groups
    first_new = groups.next_number
    numbers = groups.join(rows, keys, sizes)
    for number in numbers:
        if number >= first_new and groups.is_open(number):
            state.observer.timer_started("group", number)
    return numbers


def _share_fate(state: State, numbers: list[int], writer: int) -> None:
    records = state.records
    room.evict_late_members(state, numbers, writer)
    for group in filter(None, map(records.groups.by_number.get, numbers)):
        if state.settings.required_fields:  # or the other members would take up room and never be read
            members = records.table.find(group.ids)
            if records.with_status(members, ASIDE).any():
                records.set_aside(members)
                state.settle(members)
        for subscription in filter(None, map(records.subscriptions.get, group.stale_for)):
            late = subscription.having(records.table.find(group.ids), READY)
            records.mark(subscription, late, READY, DONE)
            state.totals.stale += len(late)
            state.settle(late)
