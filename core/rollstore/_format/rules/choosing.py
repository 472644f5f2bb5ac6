"""The rule for leases that go by indexed fields: those with a budget, and those for varied groups."""

import numpy as np

from rollstore._format.entries_2 import ExtendedClaim
from rollstore._format.rules import deliveries
from rollstore._format.state import budgets, variety
from rollstore._format.state.selections import SELECTIONS, GroupSelection, for_lease
from rollstore._format.state.state import EntryId, Outcome, Refusal, State
from rollstore._format.state.subscriptions import Subscription


def claim(state: State, entry_id: EntryId, entry: ExtendedClaim) -> Outcome:
    """As a plain claim, after it has dropped the uniform groups: all, or those among its candidates.

    With a budget it leases the first free units that fit, and fewer than `least` if they use the budget up.
    Void unless its fields are indexed.
    """
    records, fields = state.records, {*entry.budget, entry.varied} - {None}
    subscription = records.subscriptions.get(entry.subscription)
    if subscription is None or state.undescribed or not fields <= set(state.settings.indexed):
        return Refusal.VOID
    deliveries.prepare_claim(state, subscription, entry)
    if entry.varied is not None:
        _drop_uniform(state, subscription, entry.varied, entry.candidates)
    selection = SELECTIONS[entry.unit](records, for_lease(records, subscription))
    if not entry.budget:
        anchors, used_up = deliveries.first_free(selection, entry), False
    elif entry.candidates is None:
        anchors, used_up = budgets.oldest_within(selection, entry.budget, entry.most)
    else:
        anchors = deliveries.first_free(selection, entry)
        count, used_up = budgets.fitting(budgets.unit_lengths(selection, anchors, entry.budget), entry.budget)
        anchors = anchors[:count]
    if len(anchors) < max(entry.least, 1) and not used_up:
        return Refusal.VOID
    if used_up and entry.candidates is None and (marks := subscription.marks) is not None:
        last = selection.members(anchors[-1:])[0][-1:]
        marks.filled_budget[last[marks.turn[last] <= 0]] = 1
    return deliveries.hand_over(state, entry_id, subscription, selection, anchors)


def _drop_uniform(
    state: State, subscription: Subscription, field: str, candidates: np.ndarray | None
) -> None:
    records = state.records
    selection = GroupSelection(records, variety.for_judging(records, subscription, field))
    anchors = variety.uniform_groups(selection, field)
    if candidates is not None:
        anchors = anchors[np.isin(records.table.ids[anchors], candidates)]
    if len(anchors):
        rows = records.skip(subscription, selection.members(anchors)[0], "filtered")
        state.filtered += len(rows)
        state.settle(rows)
