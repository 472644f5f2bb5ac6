"""Applies one entry of the log to the state."""

from collections.abc import Callable
from typing import Any

from rollstore._format import entries
from rollstore._format.entries import Header, chunk_keys
from rollstore._format.rules import deliveries, handles, room, writes
from rollstore._format.state.state import EntryId, Outcome, Refusal, State


def apply(state: State, header: Header) -> Outcome:
    state.position += 1
    entry_id, entry = EntryId(header.handle, header.number), header.entry
    handle = state.handles.get(entry_id.handle) or handles.register(state, entry_id.handle)
    if entry_id.number <= handle.number:
        _discard_repeat(state, entry_id, entry)
        return handle.outcome if entry_id.number == handle.number else Refusal.VOID
    handle.number = entry_id.number
    state.handles.move_to_end(entry_id.handle)
    if handle.parked_outcomes:
        handle.parked_outcomes = {n: o for n, o in handle.parked_outcomes.items() if n >= header.oldest_open}
    handle.outcome = _RULES[type(entry)](state, entry_id, entry)
    if state.parked:
        writes.admit_parked(state)
    return handle.outcome


def _discard_repeat(state: State, entry_id: EntryId, entry: entries.Entry) -> None:
    """A retry stores its chunks again, perhaps after they were dropped."""
    if (
        isinstance(entry, entries.Write)
        and entry_id not in state.parked
        and not state.chunks.holds(*entry_id)
    ):
        state.chunks.freed += chunk_keys(*entry_id, len(entry.chunks))


def _configure(state: State, entry_id: EntryId, entry: entries.Configure) -> Outcome:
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
    room.make_room(state, room.Load(0, 0, 0), entry_id.handle)
    return 0


def _checkpoint(state: State, entry_id: EntryId, entry: entries.Checkpoint) -> Outcome:
    keys = chunk_keys(*entry_id, entry.pieces)
    if entry.covers <= state.checkpoint_covers or (entry.restores and entry.covers + 1 != state.position):
        state.chunks.freed += keys
        return Refusal.VOID
    state.chunks.freed += state.checkpoint_keys
    state.checkpoint_covers, state.checkpoint_keys, state.checkpoint_size = entry.covers, keys, entry.size
    return 0


def _upload(state: State, entry_id: EntryId, entry: entries.Upload) -> Outcome:
    (state.chunks.freed if state.revision else state.uploads).extend(chunk_keys(*entry_id, entry.pieces))
    return Refusal.VOID if state.revision else 0


_RULES: dict[type, Callable[[State, EntryId, Any], Outcome]] = {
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
