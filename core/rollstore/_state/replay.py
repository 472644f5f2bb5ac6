"""Applies one entry of the log to the state."""

from collections.abc import Callable
from typing import Any

from rollstore._state import deliveries, entries, handles, room, writes
from rollstore._state.entries import Header, chunk_keys
from rollstore._state.state import Outcome, Refusal, State, Ticket


def apply(state: State, header: Header) -> Outcome:
    state.position += 1
    ticket, entry = Ticket(header.handle, header.number), header.entry
    handle = state.handles.get(ticket.handle) or handles.register(state, ticket.handle)
    if ticket.number <= handle.number:
        _discard_repeat(state, ticket, entry)
        return handle.outcome if ticket.number == handle.number else Refusal.VOID
    handle.number = ticket.number
    state.handles.move_to_end(ticket.handle)
    if handle.parked_outcomes:
        handle.parked_outcomes = {n: o for n, o in handle.parked_outcomes.items() if n >= header.oldest_open}
    handle.outcome = _RULES[type(entry)](state, ticket, entry)
    if state.parked:
        writes.admit_parked(state)
    return handle.outcome


def _discard_repeat(state: State, ticket: Ticket, entry: entries.Entry) -> None:
    """A retry stores its chunks again, perhaps after they were dropped."""
    if isinstance(entry, entries.Write) and ticket not in state.parked and not state.chunks.holds(*ticket):
        state.chunks.freed += chunk_keys(*ticket, len(entry.chunks))


def _configure(state: State, ticket: Ticket, entry: entries.Configure) -> Outcome:
    if entry.revision != state.revision:
        return Refusal.VOID
    old, new, records = state.settings, entry.settings, state.records
    state.revision += 1
    state.settings, state.leases_single_records = new, False
    state.chunks.freed += state.uploads  # of a restore that did not finish
    state.uploads = []
    for holdings in (state.delays, *(handle.leases for handle in state.handles.values())):
        for number in [n for n, held in holdings.items() if held.subscription not in new.subscriptions]:
            del holdings[number]
    records.subscribe(new.subscriptions)
    state.settle(records.table.living())
    if new.samples_per_insert != old.samples_per_insert:
        paid = min(records.count, new.min_size or 0)
        state.ratio_start = (state.totals.written - paid, state.totals.sampled)
    room.make_room(state, room.Load(0, 0, 0), ticket.handle)
    return 0


def _checkpoint(state: State, ticket: Ticket, entry: entries.Checkpoint) -> Outcome:
    keys = chunk_keys(*ticket, entry.pieces)
    if entry.covers <= state.checkpoint_covers or (entry.restores and entry.covers + 1 != state.position):
        state.chunks.freed += keys
        return Refusal.VOID
    state.chunks.freed += state.checkpoint_keys
    state.checkpoint_covers, state.checkpoint_keys, state.checkpoint_size = entry.covers, keys, entry.size
    return 0


def _upload(state: State, ticket: Ticket, entry: entries.Upload) -> Outcome:
    (state.chunks.freed if state.revision else state.uploads).extend(chunk_keys(*ticket, entry.pieces))
    return Refusal.VOID if state.revision else 0


_RULES: dict[type, Callable[[State, Ticket, Any], Outcome]] = {
    entries.Write: writes.write,
    entries.Withdraw: writes.withdraw,
    entries.Claim: deliveries.claim,
    entries.Ack: deliveries.ack,
    entries.GiveBack: deliveries.give_back,
    entries.EndDelay: deliveries.end_delay,
    entries.Use: deliveries.use,
    entries.Prioritize: deliveries.prioritize,
    entries.Delete: deliveries.delete,
    entries.Requeue: deliveries.requeue,
    entries.TimeOutGroups: deliveries.time_out_groups,
    entries.SetWriters: handles.set_writers,
    entries.Heartbeat: handles.heartbeat,
    entries.Expire: handles.expire,
    entries.Leave: handles.leave,
    entries.Configure: _configure,
    entries.Checkpoint: _checkpoint,
    entries.Upload: _upload,
}
