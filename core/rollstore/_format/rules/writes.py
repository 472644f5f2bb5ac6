"""The rules for writes: stored at once, parked until there is room, or refused."""

import itertools

import numpy as np

from rollstore._format.entries import Withdraw, Write, chunk_keys
from rollstore._format.entries_2 import ExtendedWrite
from rollstore._format.rules import attempts, room
from rollstore._format.state.dropping import AsideReason
from rollstore._format.state.records import NO_VERSION
from rollstore._format.state.state import EntryId, Outcome, Refusal, State
from rollstore._format.state.subscriptions import ASIDE, DONE, READY, WAITING
from rollstore._records.sizes import total_bytes
from rollstore._tables.table import listed


def write(state: State, entry_id: EntryId, entry: Write) -> Outcome:
    """Store all the records if they fit. Otherwise park the write until they do, or refuse it if it may not
    wait.
    """
    outcome = _try(state, entry_id, entry, first_in_line=not state.parked)
    if outcome is Refusal.PARKED and state.parked and attempts.attempts_of(entry):
        admit_parked(state)  # the groups that it replaced may have left room for all
        outcome = _try(state, entry_id, entry, first_in_line=not state.parked)
    if outcome is Refusal.PARKED:
        if entry.may_wait:
            entry.make_encodable()
            state.parked[entry_id] = entry
            state.note_beginning(entry_id)
        else:
            outcome = _discard(state, entry_id, entry, Refusal.FULL)
    return outcome


def withdraw(state: State, entry_id: EntryId, entry: Withdraw) -> Outcome:
    """Take back a parked write, unless it has been stored meanwhile."""
    refuse_parked(state, EntryId(entry_id.handle, entry.sequence), Refusal.WITHDRAWN)
    return 0


def refuse_parked(state: State, entry_id: EntryId, reason: Refusal) -> None:
    """End a parked write without storing it. Its handle finds `reason` as the outcome."""
    if entry_id in state.parked:
        _finish_parked(state, entry_id, _discard(state, entry_id, state.parked[entry_id], reason))


def admit_parked(state: State) -> None:
    """Store the parked writes that now fit, in their order. It runs after every entry."""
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
    handle = state.handles[entry_id.handle]
    handle.parked_outcomes[entry_id.sequence] = outcome
    if began := handle.began.pop(entry_id.sequence, 0):
        state.history.write_wait += max(state.time - began, 0)


def _discard(state: State, entry_id: EntryId, entry: Write, outcome: Outcome) -> Outcome:
    state.chunks.freed += chunk_keys(*entry_id, entry.chunk_count())
    return outcome


def usage_of(state: State, entry: Write) -> room.Usage | None:
    """What a write would add; None if its group size contradicts that of an open group."""
    if entry.groups and (late := attempts.late_members(state, entry)) is not None:
        keys = list(itertools.compress(entry.groups, ~late))
        sizes = list(itertools.compress(entry.group_sizes or (), ~late))
        groups = state.records.groups.starts(keys, sizes)
        size = int(np.broadcast_to(entry.sizes, entry.count)[~late].sum())
        return None if groups is None else room.Usage(len(keys), size, groups)
    groups = state.records.groups.starts(entry.groups, entry.group_sizes) if entry.groups else entry.count
    return None if groups is None else room.Usage(entry.count, total_bytes(entry.sizes, entry.count), groups)


def _try(state: State, entry_id: EntryId, entry: Write, first_in_line: bool) -> Outcome:
    """Store the write, refuse it for good, or give PARKED if it could be stored later."""
    if entry.key is not None and entry.key in state.recent_keys:
        return _discard(state, entry_id, entry, state.recent_keys[entry.key])
    if state.stream.status == "ended":
        return _discard(state, entry_id, entry, Refusal.ENDED)
    if state.records.noted and not (
        isinstance(entry, ExtendedWrite) and entry.notes.keys() >= state.records.noted.keys()
    ):
        return _discard(state, entry_id, entry, Refusal.LACKS_NOTES)
    largest_group = max(entry.group_sizes or [0])
    if attempts.attempts_of(entry):  # a write that can never be stored must not replace anything
        size = total_bytes(entry.sizes, entry.count)
        if room.excess(state.settings, room.Usage(max(entry.count, largest_group), size, 0)):
            return _discard(state, entry_id, entry, Refusal.TOO_LARGE)
        attempts.replace_lower(state, entry)
    usage = usage_of(state, entry)
    if usage is None:
        return _discard(state, entry_id, entry, Refusal.GROUP_SIZE)
    if not usage.records:  # all are late, and need no room
        return _store(state, entry_id, entry, 1.0)
    if room.excess(state.settings, room.Usage(max(usage.records, largest_group), usage.bytes, usage.groups)):
        return _discard(state, entry_id, entry, Refusal.TOO_LARGE)
    reservation = _reservation_for(state, entry_id, entry, usage.records) if state.reservations else None
    # Writes wait in order. One that only adds to incomplete groups goes first, so that those can finish.
    if (not first_in_line and usage.groups and reservation is None) or not state.ratio_allows_write():
        return Refusal.PARKED
    priorities = _priorities(state, entry)
    if room.make_room(state, usage, entry_id.handle, reserved=reservation is not None):
        if reservation is not None:
            state.reservations[reservation] -= usage.records
        return _store(state, entry_id, entry, priorities)
    if state.settings.on_full == "error":
        return _discard(state, entry_id, entry, Refusal.FULL)
    return Refusal.PARKED


def _reservation_for(state: State, entry_id: EntryId, entry: Write, count: int) -> EntryId | None:
    """A write whose reservation has expired is like any other."""
    if not isinstance(entry, ExtendedWrite) or entry.reservation is None:
        return None
    reservation = EntryId(entry_id.handle, entry.reservation)
    return reservation if state.reservations.get(reservation, 0) >= count else None


def _priorities(state: State, entry: Write) -> np.ndarray | float:
    if entry.priorities is None:
        return state.records.default_priority()
    absent = np.isnan(entry.priorities)
    return (
        np.where(absent, state.records.default_priority(), entry.priorities)
        if absent.any()
        else entry.priorities
    )


def _store(state: State, entry_id: EntryId, entry: Write, priorities: np.ndarray | float) -> Outcome:
    records, first, size = state.records, state.next_id, total_bytes(entry.sizes, entry.count)
    state.next_id += entry.count
    state.totals.written += entry.count
    rows = records.add(np.arange(first, state.next_id), entry.sizes, size)
    state.history.write_times.add(first, state.time, records.table)
    records.priority[rows] = priorities
    if entry.versions is not None:
        records.version[rows] = np.where(entry.versions < 0, NO_VERSION, entry.versions)
    if entry.chunks:
        _add_chunks(state, entry_id, entry, rows, size)
    if isinstance(entry, ExtendedWrite) and entry.notes:
        records.note(rows, entry.notes)
    state.observer.admitted(entry_id, rows)
    if entry.episodes is not None and entry.episode_ends is not None:
        breaks = entry.episode_breaks if isinstance(entry, ExtendedWrite) else None
        records.episodes.link(entry_id.handle, rows, entry.episodes, entry.episode_ends, breaks)
    keys, late = entry.groups, None
    if keys and (late := attempts.late_members(state, entry)) is not None:
        # They get ids like any record, so that the writer need not treat them differently.
        with records.dropping("late"):
            records.remove(listed(rows)[late])
        keys = [None if is_late else key for key, is_late in zip(keys, late.tolist(), strict=True)]
    group_ids = join_groups(state, listed(rows), keys, entry.group_sizes) if keys else []
    if entry.set_aside is not None:
        _set_aside(state, rows, entry.set_aside, late, "lacking_fields")
    if isinstance(entry, ExtendedWrite) and entry.discarded is not None:
        _set_aside(state, rows, entry.discarded, late, "discarded")
    if group_ids:
        _share_fate(state, group_ids, entry_id.handle)
    if entry.key is not None:
        state.recent_keys.add(entry.key, (first, entry.count), state.format)
    return first, entry.count


def _set_aside(
    state: State, rows: slice, mask: np.ndarray, late: np.ndarray | None, reason: AsideReason
) -> None:
    chosen = listed(rows)[mask if late is None else mask & ~late]
    state.records.set_aside(chosen, reason)
    state.settle(chosen)


def _add_chunks(state: State, entry_id: EntryId, entry: Write, rows: slice, size: int) -> None:
    first_id, sizes = state.next_id - entry.count, entry.sizes
    if isinstance(entry, ExtendedWrite) and entry.heavy:
        keys = iter(chunk_keys(*entry_id, entry.chunk_count())[len(entry.chunks) :])
        for field in entry.heavy:
            state.chunks.add_field(field, keys, listed(rows))
            sizes, size = sizes - field.sizes, size - total_bytes(field.sizes, entry.count)
    if len(entry.chunks) == 1:
        state.chunks.add_runs((*entry_id, 0), [first_id], entry.chunks, [size])
        return
    starts = np.cumsum([0, *entry.chunks[:-1]])
    chunk_sizes = np.add.reduceat(np.broadcast_to(sizes, entry.count), starts).tolist()
    state.chunks.add_runs(
        (*entry_id, np.arange(len(starts))), (starts + first_id).tolist(), entry.chunks, chunk_sizes
    )


def join_groups(
    state: State, rows: np.ndarray, keys: list[int | str | None], sizes: list[int] | None
) -> list[int]:
    """Put rows into groups, and start the timeout of each new group that is incomplete."""
    groups = state.records.groups
    first_new = groups.next_id
    group_ids = groups.join(rows, keys, sizes)
    for group_id in group_ids:
        if group_id >= first_new and groups.is_open(group_id):
            state.observer.timer_started("group", group_id)
    return group_ids


def _share_fate(state: State, group_ids: list[int], writer: int) -> None:
    """Members that come after their group was evicted, set aside or found stale go the same way."""
    records = state.records
    room.evict_late_members(state, group_ids, writer)
    for group in filter(None, map(records.groups.by_id.get, group_ids)):
        if state.settings.required_fields:  # or the other members would take up room and never be read
            members = records.table.find(group.ids)
            if records.with_status(members, ASIDE).any():
                records.set_aside(members, "lacking_fields")
                state.settle(members)
        for subscription in map(records.subscriptions.__getitem__, state.settings.wait_for):
            members = records.table.find(group.ids)
            if subscription.has(members, ASIDE).any():
                state.settle(records.set_aside_for(subscription, members, (READY, WAITING), "lacking_fields"))
        for subscription in filter(None, map(records.subscriptions.get, group.stale_for)):
            members = records.table.find(group.ids)
            earlier = subscription.having(members, DONE)
            late = records.skip(subscription, members, "stale")
            if (marks := subscription.marks) is not None:
                # They count as skipped when their group was, so no rewind brings back half a group.
                marks.done_after[late] = marks.done_after[earlier].max(initial=0)
            state.totals.stale += len(late)
            state.settle(late)
