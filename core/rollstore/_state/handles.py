"""The rules for handles: their places as writers, and what happens when they leave or fall silent."""

from collections.abc import Container
from typing import Literal

from rollstore._state import deliveries, entries, writes
from rollstore._state.state import Handle, Outcome, Refusal, State, Ticket

_MAX_HANDLES = 4096


def holds_something(state: State, number: int) -> bool:
    handle = state.handles[number]
    return bool(handle.writers or handle.leases) or any(ticket.handle == number for ticket in state.parked)


def register(state: State, number: int) -> Handle:
    if len(state.handles) >= _MAX_HANDLES:  # those that died without leaving must not pile up
        idle = next((other for other in state.handles if not holds_something(state, other)), None)
        if idle is not None:
            del state.handles[idle]
            state.records.episodes.open.pop(idle, None)
    handle = state.handles[number] = Handle()
    return handle


def set_writers(state: State, ticket: Ticket, entry: entries.SetWriters) -> Outcome:
    if entry.count and state.stream.status == "ended":
        state.stream.acquisitions = 0  # a new stream waits for min_writers again
    state.stream.acquisitions += max(entry.count - state.handles[ticket.handle].writers, 0)
    _set_places(state, ticket, entry.count, "ended")
    return state.stream.writers


def _set_places(state: State, ticket: Ticket, count: int, ending: Literal["open", "ended", "lost"]) -> None:
    stream, handle = state.stream, state.handles[ticket.handle]
    change, handle.writers = count - handle.writers, count
    stream.writers += change
    if change > 0:
        stream.status = "open"
    elif change < 0 and not stream.writers and stream.acquisitions >= state.settings.min_writers:
        stream.status = ending
        if ending == "ended":
            incomplete = entries.TimeOutGroups(sorted(state.records.groups.open.values()))
            deliveries.time_out_groups(state, ticket, incomplete)


def _let_go(
    state: State,
    ticket: Ticket,
    reason: Literal["requeued", "failed", "unseen"],
    kept_leases: Container[int] = (),
    kept_writes: Container[int] = (),
) -> None:
    for lease in [number for number in state.handles[ticket.handle].leases if number not in kept_leases]:
        deliveries.give_back(state, ticket, entries.GiveBack(lease, reason))
    for parked in list(state.parked):
        if parked.handle == ticket.handle and parked.number not in kept_writes:
            writes.refuse_parked(state, parked, Refusal.WITHDRAWN)


def heartbeat(state: State, ticket: Ticket, entry: entries.Heartbeat) -> Outcome:
    _let_go(state, ticket, "unseen", set(entry.leases), entry.writes)
    _set_places(state, ticket, entry.writers, "open")  # it only corrects the count, and ends nothing
    return 0


def expire(state: State, ticket: Ticket, entry: entries.Expire) -> Outcome:
    silent = state.handles.get(entry.handle)
    if silent is None or silent.number != entry.number:
        return Refusal.VOID
    theirs = Ticket(entry.handle, entry.number)
    _let_go(state, theirs, "failed")
    _set_places(state, theirs, 0, "lost")
    return 0


def leave(state: State, ticket: Ticket, entry: entries.Leave) -> Outcome:
    _let_go(state, ticket, "requeued")
    _set_places(state, ticket, 0, "ended")
    state.records.episodes.open.pop(ticket.handle, None)
    del state.handles[ticket.handle]
    return 0
