"""The rules for handles: their places as writers, and what happens when they leave or fall silent."""

from collections.abc import Container
from typing import Literal

from rollstore._format import entries
from rollstore._format.rules import deliveries, writes
from rollstore._format.state.state import EntryId, Handle, Outcome, Refusal, State

_MAX_HANDLES = 4096


def holds_something(state: State, number: int) -> bool:
    handle = state.handles[number]
    return bool(handle.writers or handle.leases) or any(
        entry_id.handle == number for entry_id in state.parked
    )


def register(state: State, number: int) -> Handle:
    if len(state.handles) >= _MAX_HANDLES:  # those that died without leaving must not pile up
        idle = next((other for other in state.handles if not holds_something(state, other)), None)
        if idle is not None:
            del state.handles[idle]
            state.records.episodes.open.pop(idle, None)
    handle = state.handles[number] = Handle()
    return handle


def set_writers(state: State, entry_id: EntryId, entry: entries.SetWriters) -> Outcome:
    if entry.count and state.stream.status == "ended":
        state.stream.acquisitions = 0  # a new stream waits for min_writers again
    state.stream.acquisitions += max(entry.count - state.handles[entry_id.handle].writers, 0)
    _set_places(state, entry_id, entry.count, "ended")
    return state.stream.writers


def _set_places(
    state: State, entry_id: EntryId, count: int, ending: Literal["open", "ended", "lost"]
) -> None:
    stream, handle = state.stream, state.handles[entry_id.handle]
    change, handle.writers = count - handle.writers, count
    stream.writers += change
    if change > 0:
        stream.status = "open"
    elif change < 0 and not stream.writers and stream.acquisitions >= state.settings.min_writers:
        stream.status = ending
        if ending == "ended":
            incomplete = entries.TimeOutGroups(sorted(state.records.groups.open.values()))
            deliveries.time_out_groups(state, entry_id, incomplete)


def _let_go(
    state: State,
    entry_id: EntryId,
    reason: Literal["requeued", "failed", "unseen"],
    kept_leases: Container[int] = (),
    kept_writes: Container[int] = (),
) -> None:
    for lease in [number for number in state.handles[entry_id.handle].leases if number not in kept_leases]:
        deliveries.give_back(state, entry_id, entries.GiveBack(lease, reason))
    for parked in list(state.parked):
        if parked.handle == entry_id.handle and parked.number not in kept_writes:
            writes.refuse_parked(state, parked, Refusal.WITHDRAWN)


def heartbeat(state: State, entry_id: EntryId, entry: entries.Heartbeat) -> Outcome:
    _let_go(state, entry_id, "unseen", set(entry.leases), entry.writes)
    _set_places(state, entry_id, entry.writers, "open")  # it only corrects the count, and ends nothing
    return 0


def expire(state: State, entry_id: EntryId, entry: entries.Expire) -> Outcome:
    silent = state.handles.get(entry.handle)
    if silent is None or silent.number != entry.number:
        return Refusal.VOID
    theirs = EntryId(entry.handle, entry.number)
    _let_go(state, theirs, "failed")
    _set_places(state, theirs, 0, "lost")
    return 0


def leave(state: State, entry_id: EntryId, entry: entries.Leave) -> Outcome:
    _let_go(state, entry_id, "requeued")
    _set_places(state, entry_id, 0, "ended")
    state.records.episodes.open.pop(entry_id.handle, None)
    del state.handles[entry_id.handle]
    return 0
