"""The rules for going back to a checkpoint: marks and rewinding."""

import itertools

import numpy as np

from rollstore._format import entries_2
from rollstore._format.rules import deliveries
from rollstore._format.state.records import KEPT, NO_VERSION
from rollstore._format.state.state import EntryId, Holding, Outcome, Refusal, State
from rollstore._format.state.subscriptions import (
    DELAYED,
    DONE,
    LEASED,
    READY,
    SKIP_REASONS,
    WAITING,
    Marks,
    Subscription,
)
from rollstore._tables.table import NO_ROWS


def mark(state: State, entry_id: EntryId, entry: entries_2.Mark) -> Outcome:
    """From now on, keep what the subscription finishes with. A mark that has this name already is moved.

    Leases that are open now are not yet acknowledged, so they get the first turns.
    """
    records = state.records
    if (subscription := records.subscriptions.get(entry.subscription)) is None:
        return Refusal.VOID
    marks = subscription.marks = subscription.marks or Marks(records.table, subscription.name)
    marks.last_serial += 1
    marks.serials[entry.name] = marks.last_serial
    by_handle = [
        records.table.find_living(_ids_held(handle.leases, subscription)) for handle in state.handles.values()
    ]
    for rows in sorted((rows for rows in by_handle if len(rows)), key=np.min):
        marks.give_turns(rows)
    _let_go_of_unpinned(state)
    return 0


def _ids_held(holdings: dict[int, Holding], subscription: Subscription) -> np.ndarray:
    return np.concatenate(
        [NO_ROWS, *(held.ids for held in holdings.values() if held.subscription == subscription.name)]
    )


def unmark(state: State, entry_id: EntryId, entry: entries_2.Unmark) -> Outcome:
    """Forget the mark in every subscription, and remove the records that only it kept. Gives how many had
    it.
    """
    found = 0
    for subscription in state.records.subscriptions.values():
        if subscription.marks is not None and subscription.marks.serials.pop(entry.name, 0):
            found += 1
            if not subscription.marks.serials:
                subscription.marks.drop_columns()
                subscription.marks = None
    _let_go_of_unpinned(state)
    return found


def _let_go_of_unpinned(state: State) -> None:
    rows = state.records.table.living()
    state.settle(rows[state.records.retention[rows] == KEPT])


def rewind(state: State, entry_id: EntryId, entry: entries_2.Rewind) -> Outcome:
    """Void the subscription's leases, and make what it has finished since the mark unread. Gives how many
    records came back, however full that makes the buffer. Void if there is no such mark."""
    records = state.records
    subscription = records.subscriptions.get(entry.subscription)
    marks = None if subscription is None else subscription.marks
    if subscription is None or (
        entry.name is not None and (marks is None or entry.name not in marks.serials)
    ):
        return Refusal.VOID
    back = leased = _take_back(
        state, subscription, [handle.leases for handle in state.handles.values()], LEASED
    )
    if marks is not None and entry.name is not None:
        done = _undo_since(state, subscription, marks, marks.serials[entry.name])
        back = np.concatenate([leased, done, _take_back(state, subscription, [state.delays], DELAYED)])
        leased = np.concatenate([leased, done[marks.turn[done] > 0]])
    records.use(leased[records.uses[leased] > 0], -1)
    state.settle(back)
    if entry.max_version is not None:
        _discard_newer(state, subscription, entry.max_version)
    back = subscription.having(back, READY, WAITING)
    if marks is not None and entry.name is not None:
        subscription.rewound = records.table.ids[_first_order(state, subscription, marks, back)]
        records.indexes.clear()  # eviction now spares these
    return len(back)


def _take_back(
    state: State, subscription: Subscription, holders: list[dict[int, Holding]], status: int
) -> np.ndarray:
    rows = np.unique(np.concatenate([NO_ROWS, *(_ids_held(holdings, subscription) for holdings in holders)]))
    for holdings in holders:
        for name in [name for name, held in holdings.items() if held.subscription == subscription.name]:
            del holdings[name]
    return state.records.change_status(subscription, state.records.table.find_living(rows), (status,), READY)


def _undo_since(state: State, subscription: Subscription, marks: Marks, serial: int) -> np.ndarray:
    """The later marks go too, since they remember a future that is now undone."""
    records, rows = state.records, state.records.table.living()
    rows = rows[marks.since(serial, rows)]
    marks.done_after[rows] = 0
    for number, reason in enumerate(SKIP_REASONS, 1):  # or skipping them again would count them twice
        if count := marks.skipped_as.count(rows, number):
            subscription.dropped[reason] = subscription.dropped.get(reason, 0) - count
    marks.serials = {name: other for name, other in marks.serials.items() if other <= serial}
    records.set_status(subscription, rows, DONE, READY)
    for group in map(records.groups.by_id.__getitem__, records.groups.ids_in(rows)):
        if subscription.name in group.stale_for:
            group.stale_for.remove(subscription.name)
    return rows  # type: ignore[no-any-return]


def _discard_newer(state: State, subscription: Subscription, max_version: int) -> None:
    """Set aside what discarded weights made, with its group, also in writes that still wait for room.

    An incomplete group is closed. The writes' keys and the groups' attempts are forgotten, so that the work
    can be redone.
    """
    records, unread = state.records, (READY, WAITING, DELAYED)
    rows = subscription.having(records.table.living(), *unread)
    rows = rows[(records.version[rows] > max_version) & (records.version[rows] != NO_VERSION)]
    _forget_keys(state, records.table.ids[rows])
    group_ids = records.groups.ids_in(rows)
    group_keys = {records.groups.by_id[group_id].key for group_id in group_ids}
    state.settle(records.set_aside_for(subscription, records.groups.with_mates(rows), unread, "discarded"))
    deliveries.give_up_on_groups(state, group_ids)
    for key in group_keys - records.groups.open.keys():
        state.attempts.pop(key, None)
    for parked, write in list(state.parked.items()):
        if (
            write.versions is not None
            and (newer := np.broadcast_to(write.versions > max_version, write.count)).any()
        ):
            write = entries_2.extended(write)
            write.discarded = newer.copy() if write.discarded is None else newer | write.discarded
            write.key, state.parked[parked] = None, write


def _forget_keys(state: State, ids: np.ndarray) -> None:
    """Forget the key of each write that stored any of these records. `ids` must be sorted."""
    firsts, counts = np.array(list(state.recent_keys.values()), np.int64).reshape(-1, 2).T
    stored_any = ids.searchsorted(firsts + counts) > ids.searchsorted(firsts)
    for key in list(itertools.compress(state.recent_keys, stored_any)):
        del state.recent_keys[key]


def _first_order(state: State, subscription: Subscription, marks: Marks, back: np.ndarray) -> np.ndarray:
    """The records that were leased, in the order of their first leases. That is not the order of their ids
    where groups were completed, or fields supplied, out of order.

    A record that was only skipped stands before the first of them with a higher id, but after all that were
    leased before it was skipped. All then get new turns in this order, so a second rewind repeats it.
    """
    rows = subscription.having(state.records.table.living(), READY, WAITING)
    leased = rows[marks.turn[rows] > 0]
    leased = leased[np.argsort(marks.turn[leased])]
    skipped = np.setdiff1d(back, leased)
    not_before = marks.turn[leased].searchsorted(-marks.turn[skipped], side="right")
    indices = np.maximum(np.maximum.accumulate(leased).searchsorted(skipped), not_before)
    rows = np.insert(leased, indices, skipped)
    marks.turn[rows] = 0
    marks.give_turns(rows)
    return rows
