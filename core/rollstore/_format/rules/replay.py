"""Applies one entry of the log to the state."""

from collections.abc import Callable
from typing import Any

from rollstore._format import entries, entries_2
from rollstore._format.entries import chunk_keys
from rollstore._format.headers import Header
from rollstore._format.rules import (
    choosing,
    deliveries,
    handles,
    marks,
    reservations,
    updates,
    upkeep,
    writes,
)
from rollstore._format.state.state import EntryId, Outcome, Refusal, State


def apply(state: State, header: Header, version: int = 1) -> Outcome:
    """Run the rule for an entry whose envelope has this format version, and then admit parked writes.

    An entry that its handle has appended before does nothing, so a handle may always retry. Nor does an entry
    in an older format than the buffer's: an older release may have sent it, and must have no effect.
    """
    state.position += 1
    entry_id, entry = EntryId(header.handle, header.sequence), header.entry
    handle = state.handles.get(entry_id.handle)
    if handle is not None and entry_id.sequence <= handle.sequence:
        _free_unused_chunks(state, entry_id, entry)
        return handle.outcome if entry_id.sequence == handle.sequence else Refusal.VOID
    if version < state.format:
        _free_unused_chunks(state, entry_id, entry)
        return Refusal.OUTDATED
    handle = handle or handles.register(state, entry_id.handle)
    state.format, handle.sequence = version, entry_id.sequence
    state.time = handle.heard_at = header.time
    if header.label:
        handle.label = header.label
    state.handles.move_to_end(entry_id.handle)
    if handle.parked_outcomes:
        handle.parked_outcomes = {n: o for n, o in handle.parked_outcomes.items() if n >= header.oldest_open}
    handle.outcome = _RULES[type(entry)](state, entry_id, entry)
    if state.parked:
        writes.admit_parked(state)
    return handle.outcome


def _free_unused_chunks(state: State, entry_id: EntryId, entry: entries.Entry) -> None:
    """A retry stores its chunks again, perhaps after they were dropped."""
    if entry.chunk_count() and entry_id not in state.parked and not isinstance(entry, entries.Upload):
        used = {*state.chunks.bytes_by_key(), *state.checkpoint_keys}
        state.chunks.freed += [key for key in chunk_keys(*entry_id, entry.chunk_count()) if key not in used]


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
    entries.Configure: upkeep.configure,
    entries.Checkpoint: upkeep.checkpoint,
    entries.Upload: upkeep.upload,
    entries_2.ExtendedWrite: writes.write,
    entries_2.Repack: upkeep.repack,
    entries_2.Update: updates.update,
    entries_2.Describe: updates.describe,
    entries_2.GiveUpWaiting: updates.give_up_waiting,
    entries_2.Skip: deliveries.skip,
    entries_2.Mark: marks.mark,
    entries_2.Unmark: marks.unmark,
    entries_2.Rewind: marks.rewind,
    entries_2.ExtendedClaim: choosing.claim,
    entries_2.Reserve: reservations.reserve,
    entries_2.Revoke: deliveries.revoke,
}
