"""How many units fit a lease's budget. Replay decides by this, so it is part of the stored format."""

from collections.abc import Mapping

import numpy as np

from rollstore._format.state.selections import Selection
from rollstore._tables.table import NO_ROWS

Budget = Mapping[str, float]
"""For each indexed field, the most that its lengths may add up to."""

_FIRST_LOOK = 64


def unit_lengths(selection: Selection, anchors: np.ndarray, budget: Budget) -> np.ndarray:
    """[units, fields]. A value that is missing, negative or NaN counts as 0."""
    if not len(anchors):
        return np.zeros((0, len(budget)))
    rows, sizes = selection.members(anchors)
    lengths = np.stack([selection.records.noted[name].number[rows] for name in budget], axis=1)
    lengths = np.where(lengths > 0, lengths, 0)
    return lengths if sizes is None else np.add.reduceat(lengths, sizes.cumsum() - sizes)


def fitting(lengths: np.ndarray, budget: Budget) -> tuple[int, bool]:
    """How many of these units fit, and whether they use the budget up. The first fits even if it is over."""
    if not len(lengths):
        return 0, False
    totals, limits = lengths.cumsum(axis=0), np.array(list(budget.values()))
    return max(int(np.count_nonzero((totals <= limits).all(axis=1))), 1), bool((totals[-1] >= limits).any())


def oldest_within(selection: Selection, budget: Budget, most: int) -> tuple[np.ndarray, bool]:
    """The oldest units that fit, and whether they use the budget up. It looks at few more than those.

    After a rewind it stops where a lease stopped the first time, although the next unit may now be another.
    """
    ends = (
        NO_ROWS
        if selection.filter.budget_ends is None
        else selection.anchors_of(selection.filter.budget_ends)
    )
    looked_at = min(most, _FIRST_LOOK)
    while True:
        anchors = selection.oldest(looked_at)
        count, used_up = fitting(unit_lengths(selection, anchors, budget), budget)
        if len(ends) and (is_end := np.isin(anchors[:count], ends)).any():
            return anchors[: is_end.argmax() + 1], True
        if used_up or len(anchors) < looked_at or looked_at == most:
            return anchors[:count], used_up
        looked_at = min(4 * looked_at, most)
