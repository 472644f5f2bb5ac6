"""The rules for handles: their registrations as writers, and what happens when they leave or fall silent."""

from collections.abc import Container
from typing import Literal

from rollstore._format import entries
from rollstore._format.rules import deliveries, writes
from rollstore._format.state.state import EntryId, HandleState, Outcome, Refusal, State

_MAX_HANDLES = 4096


def holds_something(state: State, handle_id: int) -> bool:
    """Whether others would wait for this handle if it died: it is a writer, or has a lease, a parked write
    or a reservation.
    """
    handle = state.handles[handle_id]
    return bool(handle.writers or handle.leases) or any(
        entry_id.handle == handle_id for entry_id in (*state.parked, *state.reservations)
    )


def register(state: State, handle_id: int) -> HandleState:
    """Note a handle at its first entry. If there are too many, forget the longest silent one that holds
    nothing.
    """
    if len(state.handles) >= _MAX_HANDLES:  # those that died without leaving must not pile up
        idle = next((other for other in state.handles if not holds_something(state, other)), None)
        if idle is not None:
            del state.handles[idle]
            state.records.episodes.open.pop(idle, None)
    handle = state.handles[handle_id] = HandleState()
    return handle


def set_writers(state: State, entry_id: EntryId, entry: entries.SetWriters) -> Outcome:
    """Change how many writers the handle counts as. Gives the number of all writers."""
    if entry.count and state.stream.status == "ended":
        state.stream.acquisitions = 0  # a new stream waits for min_writers again
    state.stream.acquisitions += max(entry.count - state.handles[entry_id.handle].writers, 0)
    _set_writers(state, entry_id, entry.count, "ended")
    return state.stream.writers


def _set_writers(
    state: State, entry_id: EntryId, count: int, ending: Literal["open", "ended", "lost"]
) -> None:
    """A new writer opens the stream. It ends when the last one goes, if `min_writers` have come by then."""
    stream, handle = state.stream, state.handles[entry_id.handle]
    change, handle.writers = count - handle.writers, count
    stream.writers += change
    if change > 0:
        stream.status = "open"
        if change == count:
            handle.writer_since = state.time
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
    """Give back the handle's leases and reserved room and withdraw its parked writes, but for those kept."""
    for held in [each for each in state.reservations if each.handle == entry_id.handle]:
        if held.sequence not in kept_leases:
            del state.reservations[held]
    for lease in [each for each in state.handles[entry_id.handle].leases if each not in kept_leases]:
        deliveries.give_back(state, entry_id, entries.GiveBack(lease, reason))
    for parked in list(state.parked):
        if parked.handle == entry_id.handle and parked.sequence not in kept_writes:
            writes.refuse_parked(state, parked, Refusal.WITHDRAWN)


def heartbeat(state: State, entry_id: EntryId, entry: entries.Heartbeat) -> Outcome:
    """Show that the handle lives, and let go of whatever it got from an append whose reply it lost."""
    _let_go(state, entry_id, "unseen", set(entry.leases), entry.writes)
    _set_writers(state, entry_id, entry.writers, "open")  # it only corrects the count, and ends nothing
    return 0


def expire(state: State, entry_id: EntryId, entry: entries.Expire) -> Outcome:
    """Declare a silent handle dead. Its leases count as failed, and it is no longer a writer.

    It keeps its identity, so a handle that was only paused goes on with its episodes intact.
    """
    silent = state.handles.get(entry.handle)
    if silent is None or silent.sequence != entry.sequence:
        return Refusal.VOID
    theirs = EntryId(entry.handle, entry.sequence)
    _let_go(state, theirs, "failed")
    _set_writers(state, theirs, 0, "lost")
    state.observer.expired(entry.handle)
    return 0


def leave(state: State, entry_id: EntryId, entry: entries.Leave) -> Outcome:
    """A handle closes. Its leases are ready again, it is no longer a writer, and it is forgotten."""
    _let_go(state, entry_id, "requeued")
    _set_writers(state, entry_id, 0, "ended")
    state.records.episodes.open.pop(entry_id.handle, None)
    del state.handles[entry_id.handle]
    return 0
