"""The rules for reads: leases, acknowledgements, shared samples and records that are set aside."""

import numpy as np

from rollstore._format import entries, entries_2
from rollstore._format.rules import writes
from rollstore._format.state.groups import NO_GROUP
from rollstore._format.state.records import Records
from rollstore._format.state.selections import SELECTIONS, Selection, for_lease, older_than
from rollstore._format.state.state import EntryId, Holding, Outcome, Refusal, State
from rollstore._format.state.subscriptions import ASIDE, DELAYED, DONE, LEASED, READY, WAITING, Subscription
from rollstore._tables.indexes import PRESENCE, STATUS, USES
from rollstore._tables.table import GONE, as_run, count_of, listed


def claim(state: State, entry_id: EntryId, entry: entries.Claim) -> Outcome:
    """Skip the stale records, then lease the first free units to the handle. Gives how many units it got.

    If fewer than `least` are free, it leases none.
    """
    records = state.records
    subscription = records.subscriptions.get(entry.subscription)
    if subscription is None:
        return Refusal.VOID
    prepare_claim(state, subscription, entry)
    selection = SELECTIONS[entry.unit](records, for_lease(records, subscription))
    anchors = first_free(selection, entry)
    if len(anchors) < max(entry.least, 1):
        return Refusal.VOID
    return hand_over(state, entry_id, subscription, selection, anchors)


def prepare_claim(state: State, subscription: Subscription, entry: entries.Claim) -> None:
    """Skip the stale records, whether or not the claim then succeeds."""
    records = state.records
    if entry.min_version is not None:
        _drop_stale(state, subscription, stale_rows(records, subscription, entry.min_version))
    if len(subscription.rewound):  # only to keep the list short
        subscription.rewound = records.table.ids[subscription.rewound_rows()]


def first_free(selection: Selection, entry: entries.Claim) -> np.ndarray:
    """Up to `most` anchors: the first candidates that are still free, or without any the oldest."""
    if entry.candidates is None:
        return selection.oldest(entry.most)
    anchors = selection.records.table.find_living(entry.candidates)
    return anchors[selection.eligible(anchors)][: entry.most]  # type: ignore[no-any-return]


def hand_over(
    state: State, entry_id: EntryId, subscription: Subscription, selection: Selection, anchors: np.ndarray
) -> int:
    """Lease these units to the entry's handle, and return how many they are."""
    records = state.records
    rows, unit_sizes = selection.members(anchors)
    held = Holding(subscription.name, records.table.ids_of(rows), unit_sizes, 0.0, state.time)
    state.handles[entry_id.handle].leases[entry_id.sequence] = held
    if state.settings.max_lease_seconds:
        state.observer.lease_started(entry_id)
    run = as_run(rows)
    records.set_status(subscription, run, READY, LEASED)
    records.use(run)
    if subscription.marks is not None:
        subscription.marks.give_turns(rows)
    state.totals.leased += len(rows)
    state.leases_single_records |= selection.shape == "records"
    return len(anchors)


def stale_rows(records: Records, subscription: Subscription, min_version: int) -> np.ndarray:
    """The ready and waiting rows whose version is below `min_version`."""

    def among(rows: np.ndarray) -> np.ndarray:
        return records.table.alive[rows] & subscription.has(rows, READY, WAITING)  # type: ignore[no-any-return]

    return older_than(records, min_version, ("stale", subscription.name), PRESENCE | STATUS, among)


def skip(state: State, entry_id: EntryId, entry: entries_2.Skip) -> Outcome:
    """As a claim does with all stale records, but for just those that a reader with a filter has named."""
    if (subscription := state.records.subscriptions.get(entry.subscription)) is None:
        return Refusal.VOID
    _drop_stale(
        state, subscription, subscription.having(state.records.table.find_living(entry.ids), READY, WAITING)
    )
    return 0


def _drop_stale(state: State, subscription: Subscription, rows: np.ndarray) -> None:
    """One stale member makes its whole group stale, also the members that are yet to come."""
    records = state.records
    if not len(rows):
        return
    for group_id in records.groups.ids_in(rows):
        group = records.groups.by_id[group_id]
        if group.missing and subscription.name not in group.stale_for:
            group.stale_for.append(subscription.name)
    rows = records.skip(subscription, records.groups.with_mates(rows), "stale")
    state.totals.stale += len(rows)
    state.settle(rows)


def ack(state: State, entry_id: EntryId, entry: entries.Ack) -> Outcome:
    """The records of these leases are done for their subscription. If one lease is lost, none is
    acknowledged.

    Repeating the last Ack succeeds, so that a handle can retry after a lost reply.
    """
    records, handle = state.records, state.handles[entry_id.handle]
    if not holds(state, entry_id.handle, entry):
        return 0 if entry.leases == handle.acknowledged else Refusal.VOID
    handle.acknowledged = entry.leases
    for lease in entry.leases:
        held = handle.leases.pop(lease)
        found = records.table.find_run(held.ids)
        state.totals.acknowledged += count_of(found)
        subscription = records.subscriptions[held.subscription]
        if (
            len(records.subscriptions) == 1
            and not state.settings.keep_consumed
            and subscription.marks is None
        ):
            records.remove(found, all_leased=True)
            continue
        rows = listed(found)
        records.set_status(subscription, rows, LEASED, DONE)
        state.settle(rows)
        if state.settings.max_uses and state.settings.keep_consumed:
            _remove_spent(state, rows[~records.with_status(rows, READY, DELAYED, WAITING, ASIDE)])
    return 0


def holds(state: State, handle: int, entry: entries.Ack | entries.GiveBack) -> bool:
    """Whether the handle has all the leases that the entry would settle."""
    leases = entry.leases if isinstance(entry, entries.Ack) else [entry.lease]
    return all(lease in state.handles[handle].leases for lease in leases)


def give_back(state: State, entry_id: EntryId, entry: entries.GiveBack) -> Outcome:
    """The records of a lease are ready again, at once or after a delay.

    If the reader never saw them, the lease does not count as a use. If it failed, that counts towards
    `max_deliveries`. It also ends a reservation.
    """
    records = state.records
    if state.reservations.pop(EntryId(entry_id.handle, entry.lease), None) is not None:
        return 0
    held = state.handles[entry_id.handle].leases.pop(entry.lease, None)
    if held is None:
        return Refusal.VOID
    subscription = records.subscriptions[held.subscription]
    rows = records.table.find_living(held.ids)
    if entry.reason == "unseen":
        records.use(rows, -1)
        state.totals.leased -= len(rows)
    elif entry.reason == "failed":
        rows = _fail(state, subscription, rows)
    records.set_status(subscription, rows, LEASED, DELAYED if entry.delay else READY)
    if entry.delay:
        state.delays[state.position] = Holding(held.subscription, records.table.ids[rows], None, entry.delay)
        state.observer.timer_started("delay", state.position)
    return 0


def revoke(state: State, entry_id: EntryId, entry: entries_2.Revoke) -> Outcome:
    """Take one lease from its holder, which keeps all else. Void if the lease has ended."""
    holder = state.handles.get(entry.handle)
    if holder is None or entry.lease not in holder.leases or not state.settings.max_lease_seconds:
        return Refusal.VOID
    return give_back(state, EntryId(entry.handle, entry.lease), entries.GiveBack(entry.lease, "failed"))


def _fail(state: State, subscription: Subscription, rows: np.ndarray) -> np.ndarray:
    """Count a failed delivery, and return the rows that may be tried again."""
    subscription.failures.array()[rows] += 1
    state.totals.failed += len(rows)
    hopeless = subscription.failures[rows] >= (state.settings.max_deliveries or np.inf)
    state.settle(state.records.set_aside_for(subscription, rows[hopeless], (LEASED,), "failed"))
    return rows[~hopeless]


def end_delay(state: State, entry_id: EntryId, entry: entries.EndDelay) -> Outcome:
    """Records that were given back with a delay are ready again."""
    held = state.delays.pop(entry.delay, None)
    if held is None:
        return Refusal.VOID
    subscription = state.records.subscriptions[held.subscription]
    rows = subscription.having(state.records.table.find_living(held.ids), DELAYED)
    state.records.set_status(subscription, rows, DELAYED, READY)
    return 0


def use(state: State, entry_id: EntryId, entry: entries.Use) -> Outcome:
    """Count a sample, and remove the records that it has used up. Void if one has left or is used up
    already.
    """
    records, max_uses = state.records, state.settings.max_uses
    rows, times = np.unique(records.table.find(entry.ids), return_counts=True)
    if not records.present(rows).all() or not state.ratio_allows_sample():
        return Refusal.VOID
    if max_uses and (records.uses[rows] + times > max_uses).any():
        return Refusal.VOID
    records.uses.array()[rows] += times.astype(np.int32)
    records.indexes.touch(rows, USES)
    state.totals.sampled += entry.units
    if max_uses:
        _remove_spent(state, rows)
    return 0


def _remove_spent(state: State, rows: np.ndarray) -> None:
    """A record that has reached `max_uses` leaves, unless it is leased."""
    records = state.records
    spent = records.uses[rows] >= (state.settings.max_uses or np.inf)
    with records.dropping("used_up"):
        records.retire(rows[spent & ~records.with_status(rows, LEASED)])


def prioritize(state: State, entry_id: EntryId, entry: entries.Prioritize) -> Outcome:
    """Set the priorities of those records that are still stored."""
    rows, priorities = state.records.table.find(entry.ids), entry.priorities
    stored = rows != GONE
    if np.count_nonzero(stored) < len(rows):
        rows, priorities = rows[stored], priorities[stored]
    state.records.prioritize(rows, priorities)
    return 0


def delete(state: State, entry_id: EntryId, entry: entries.Delete) -> Outcome:
    """Remove records, leased or not. Gives how many there were."""
    rows = np.unique(state.records.table.find_living(entry.ids))
    count = int(np.count_nonzero(state.records.present(rows)))
    with state.records.dropping("deleted"):
        state.records.remove(rows)
    return count


def time_out_groups(state: State, entry_id: EntryId, entry: entries.TimeOutGroups) -> Outcome:
    """Close those of the groups that are still incomplete.

    One that has `min_group_size` members, none of them set aside, counts as complete.
    """
    records, least = state.records, state.settings.min_group_size
    for group_id in filter(records.groups.is_open, entry.groups):
        rows = records.find_present(records.groups.by_id[group_id].ids)
        if least and len(rows) >= least and not records.with_status(rows, ASIDE).any():
            records.groups.complete_early(group_id)
        else:
            give_up_on_groups(state, [group_id])
    return 0


def give_up_on_groups(state: State, group_ids: list[int]) -> None:
    """Close those that are still incomplete, and set their members aside."""
    records = state.records
    for group_id in filter(records.groups.is_open, group_ids):
        rows = records.table.find(records.groups.by_id[group_id].ids)
        records.groups.close(group_id)
        records.set_aside(rows, "incomplete")
        state.settle(rows)


def requeue(state: State, entry_id: EntryId, entry: entries.Requeue) -> Outcome:
    """Records that were set aside are ready again, with no failures counted. Gives how many there were."""
    records = state.records
    rows = np.unique(records.table.find_living(entry.ids))
    rows = rows[records.with_status(rows, ASIDE)]
    for subscription in records.subscriptions.values():
        back = subscription.having(rows, ASIDE)
        subscription.failures[back] = 0
        records.set_status(subscription, back, ASIDE, READY)
    state.settle(rows)
    _reopen_groups(state, rows)
    return len(rows)


def _reopen_groups(state: State, rows: np.ndarray) -> None:
    """Members of groups that timed out wait for the rest again, together with any that came late."""
    groups = state.records.groups
    for group_id in groups.ids_in(rows):
        group = groups.by_id[group_id]
        if not group.missing or groups.is_open(group_id):
            continue
        members = rows[groups.id_of[rows] == group_id]
        groups.count(members, -1)
        groups.leave(members)
        groups.id_of[members] = NO_GROUP
        writes.join_groups(state, members, [group.key] * len(members), [group.size] * len(members))
        state.records.indexes.touch(members, PRESENCE)
