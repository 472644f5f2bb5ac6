"""Tells the groups whose members differ in an indexed field from the uniform ones."""

import msgspec
import numpy as np

from rollstore._format.notes import LENGTH, OTHER
from rollstore._format.state.groups import NO_GROUP
from rollstore._format.state.records import Records
from rollstore._format.state.selections import Filter, GroupSelection, for_lease
from rollstore._format.state.subscriptions import DONE, READY, WAITING, Subscription
from rollstore._tables.indexes import PRESENCE, STATUS, VALUES
from rollstore._tables.trees import MaxTree


def are_uniform(selection: GroupSelection, anchors: np.ndarray, field: str) -> np.ndarray:
    """A mask of these eligible groups. A missing value or NaN equals nothing, and a record without a group
    has nothing to equal. Nor does an array, since only its length is known.
    """
    if not len(anchors):
        return np.zeros(0, bool)
    noted, (rows, sizes) = selection.records.noted[field], selection.members(anchors)
    starts = sizes.cumsum() - sizes
    firsts = rows[np.repeat(starts, sizes)]
    same = (noted.number[rows] == noted.number[firsts]) & (noted.digest[rows] == noted.digest[firsts])
    comparable = (noted.kind[rows] > OTHER) & (noted.kind[rows] != LENGTH)
    in_a_group: np.ndarray = selection.records.groups.id_of[anchors] != NO_GROUP
    return in_a_group & np.logical_and.reduceat(same & comparable, starts)  # type: ignore[no-any-return]


def for_judging(records: Records, subscription: Subscription, field: str) -> Filter:
    """The records by which a lease judges their groups.

    If the subscription waits for the field, a value is final once it is there, and so the group need not
    have its other fields. Those may never come, if whoever supplies them drops uniform groups too.
    """
    if field not in subscription.waits_for:
        return for_lease(records, subscription)

    def wanted(rows: np.ndarray) -> np.ndarray:
        return records.table.alive[rows] & subscription.has(rows, READY, WAITING)  # type: ignore[no-any-return]

    def vetoes(rows: np.ndarray) -> np.ndarray:
        return ~subscription.has(rows, READY, WAITING, DONE)

    return Filter(("judge", subscription.name), PRESENCE | STATUS, wanted, vetoes)


def uniform_groups(selection: GroupSelection, field: str) -> np.ndarray:
    """The anchors of all that are eligible."""

    def score(anchors: np.ndarray) -> np.ndarray:
        return are_uniform(selection, anchors, field).astype(float)

    return selection.tree(MaxTree, ("uniform", field), VALUES, score).above(0)


class VariedGroups(GroupSelection):
    """Complete groups that are not uniform."""

    def __init__(self, records: Records, filter: Filter, field: str) -> None:
        super().__init__(records, msgspec.structs.replace(filter, depends_on=filter.depends_on | VALUES))
        self.shape, self._field = ("varied groups", field), field

    def eligible(self, rows: np.ndarray) -> np.ndarray:
        mask = super().eligible(rows)
        mask[mask] = ~are_uniform(self, rows[mask], self._field)
        return mask
