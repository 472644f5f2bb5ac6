"""The rule for room that is held for records which are yet to be made.

A handle holds a reservation as it does a lease: `GiveBack` ends it, and so do its expiry and its leaving.
"""

from rollstore._format.entries_2 import Reserve
from rollstore._format.rules import room
from rollstore._format.state.state import EntryId, Outcome, Refusal, State


def refusal(state: State, count: int) -> Refusal | None:
    """Why there is certainly no room now. Writes that wait for room come first."""
    records, settings = state.records, state.settings
    if state.stream.status == "ended":
        return Refusal.ENDED
    if room.excess(settings, room.Usage(count, 0, 0)):
        return Refusal.TOO_LARGE
    staying = 0 if settings.on_full == "evict" else records.count - records.consumed
    if state.parked or room.excess(settings, room.Usage(staying + state.reserved + count, 0, 0)):
        return Refusal.FULL
    return None


def reserve(state: State, entry_id: EntryId, entry: Reserve) -> Outcome:
    """Make room as a write of that many records would, and hold it. It is never parked."""
    if (refused := refusal(state, entry.count)) is not None:
        return refused
    if not room.make_room(state, room.Usage(entry.count, 0, 0), entry_id.handle):
        return Refusal.FULL
    state.reservations[entry_id] = entry.count
    state.note_beginning(entry_id)
    return 0
