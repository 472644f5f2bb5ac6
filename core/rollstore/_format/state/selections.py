"""The units that a lease or an eviction may pick. Each unit is known by its first row, its anchor."""

from collections.abc import Callable, Hashable

import msgspec
import numpy as np

from rollstore._format.state.records import ACTIVE, CONSUMED, Records
from rollstore._format.state.subscriptions import DONE, LEASED, READY, UNREAD, Subscription
from rollstore._tables.indexes import PRESENCE, STATUS, Scoring, T
from rollstore._tables.table import NO_ROWS, TableColumn
from rollstore._tables.trees import MaxTree, SumTree

Mask = Callable[[np.ndarray], np.ndarray]


class Filter(msgspec.Struct):
    """Which records may be picked. A group or episode may if some member is wanted and none vetoes it."""

    key: Hashable
    depends_on: int
    wanted: Mask
    vetoes: Mask
    subscription: Subscription | None = None  # if exactly its ready records are wanted
    passes_all: bool = False
    before_indexing: Callable[[Hashable], None] | None = None  # told the key of each index that is used
    first: np.ndarray | None = None  # rows that count as older than all others, in their order
    budget_ends: np.ndarray | None = None  # those of them with which a lease once used up its budget


def for_lease(records: Records, subscription: Subscription) -> Filter:
    """Ready records. A member that is leased, delayed, waiting or set aside holds back its whole unit."""

    def wanted(rows: np.ndarray) -> np.ndarray:
        return records.table.alive[rows] & (subscription.status[rows] == READY)  # type: ignore[no-any-return]

    def vetoes(rows: np.ndarray) -> np.ndarray:
        status = subscription.status[rows]
        return (status != READY) & (status != DONE)  # type: ignore[no-any-return]

    passes_all = subscription.counts[READY] == records.table.count
    first = subscription.rewound_rows() if len(subscription.rewound) else None
    found = Filter(
        ("lease", subscription.name), PRESENCE | STATUS, wanted, vetoes, subscription, passes_all, first=first
    )
    if first is not None and subscription.marks is not None:
        found.budget_ends = first[subscription.marks.filled_budget[first] > 0]
    return found


def for_eviction(records: Records, consumed: bool) -> Filter:
    """Either the groups that are wholly consumed, or the others in which no member is leased, or unread
    after a rewind.
    """

    def wanted(rows: np.ndarray) -> np.ndarray:
        mask: np.ndarray = records.table.alive[rows]
        return mask & (records.retention[rows] == (CONSUMED if consumed else ACTIVE))  # type: ignore[no-any-return]

    def vetoes(rows: np.ndarray) -> np.ndarray:
        if consumed:
            return records.retention[rows] == ACTIVE  # type: ignore[no-any-return]
        mask = records.with_status(rows, LEASED)
        for each in records.subscriptions.values():
            if len(each.rewound):
                mask |= np.isin(records.table.ids[rows], each.rewound) & each.has(rows, *UNREAD)
        return mask

    return Filter(("evict", consumed), PRESENCE | STATUS, wanted, vetoes)


class Selection:
    """Single records. The subclasses make larger units of them."""

    shape: Hashable = "records"

    def __init__(self, records: Records, filter: Filter) -> None:
        self.records, self.filter = records, filter

    def eligible(self, rows: np.ndarray) -> np.ndarray:
        """A mask of the rows that are anchors of units which may be picked."""
        return self.filter.wanted(rows)

    def affected(self, rows: np.ndarray, change: int) -> np.ndarray:
        """The anchors whose eligibility or score may follow from a change to these rows."""
        return rows

    def anchors_of(self, rows: np.ndarray) -> np.ndarray:
        """The anchors of these rows' units, each once, in the order in which the rows come."""
        return rows

    def members(self, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The rows that a read of these units uses, and how many each has unless all have one."""
        return anchors, None

    def combine(self, column: TableColumn, anchors: np.ndarray, how: np.ufunc) -> np.ndarray:
        """A column's value for each unit."""
        return column[anchors]

    def _all_rows_in_a_run(self) -> bool:
        return self.shape == "records" and self.filter.passes_all and self.records.table.gapless

    def count(self) -> int:
        """How many units may be picked."""
        if self.shape == "records" and self.filter.subscription:
            return self.filter.subscription.counts[READY]
        if self.shape == "records" and self.filter.passes_all:
            return self.records.count
        return int(self.ranks().total)

    def nth(self, ranks: np.ndarray) -> np.ndarray:
        """Anchors by their rank in age. A rank means the same on every handle, whatever the rows are."""
        if self._all_rows_in_a_run():
            return ranks + self.records.table.first  # type: ignore[no-any-return]
        return self.ranks().locate(ranks.astype(float))

    def oldest(self, most: int) -> np.ndarray:
        """The first eligible anchors, up to `most`."""
        if (first := self.filter.first) is None:
            return self._lowest_ids(most)
        first = self.anchors_of(first)
        anchors = first[self.eligible(first)][:most]
        others = self._lowest_ids(most + len(anchors)) if len(anchors) < most else NO_ROWS
        return np.concatenate([anchors, others[~np.isin(others, anchors)]])[:most]

    def _lowest_ids(self, most: int) -> np.ndarray:
        if self.shape == "records" and self.filter.subscription:
            return self.filter.subscription.oldest_ready(most)
        return self.nth(np.arange(min(most, self.count())))

    def ranks(self) -> SumTree:
        """An index with 1 for each eligible anchor."""
        return self.tree(SumTree, "ranks", 0, lambda anchors: np.ones(len(anchors)))

    def tree(self, kind: type[T], name: Hashable, depends_on: int, score: Mask) -> T:
        """An index that holds `score` for the eligible anchors."""

        def score_rows(rows: np.ndarray) -> np.ndarray:
            eligible = self.eligible(rows)
            if np.count_nonzero(eligible) == len(rows):  # twice as fast as `all`
                return score(rows)
            scores = np.full(len(rows), kind.empty)
            scores[eligible] = score(rows[eligible])
            return scores

        key = (name, self.shape, self.filter.key)
        if self.filter.before_indexing is not None:
            self.filter.before_indexing(key)
        scoring = Scoring(key, depends_on | self.filter.depends_on, score_rows, self.affected)
        return self.records.indexes.tree(kind, scoring)


def older_than(records: Records, version: int, key: Hashable, depends_on: int, among: Mask) -> np.ndarray:
    """The rows, of those that `among` passes, whose version is below `version`."""
    if records.version.values is None:
        return NO_ROWS

    def score(rows: np.ndarray) -> np.ndarray:
        return np.where(among(rows), -records.version[rows], -np.inf)

    return records.indexes.tree(MaxTree, Scoring(key, depends_on, score)).above(-version)


class _SetSelection(Selection):
    def _member_ids(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        """By the index of the row, for those that may be anchors."""
        raise NotImplementedError

    def _vetoes(self, rows: np.ndarray) -> np.ndarray:
        return self.filter.vetoes(rows)

    def all_members(self, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows of all members, and for each the index of its anchor."""
        members = self._member_ids(anchors)
        owners = np.array(list(members), np.int64).repeat(list(map(len, members.values())) or 0)
        return self.records.table.find(np.concatenate([NO_ROWS, *members.values()])), owners

    def eligible(self, rows: np.ndarray) -> np.ndarray:
        living = np.flatnonzero(self.records.table.alive[rows])
        members, owners = self.all_members(rows[living])
        mask = np.zeros(len(rows), bool)
        mask[living[owners[self.filter.wanted(members)]]] = True
        mask[living[owners[self._vetoes(members)]]] = False
        return mask

    def members(self, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        members, owners = self.all_members(anchors)
        wanted = self.filter.wanted(members)
        return members[wanted], np.bincount(owners[wanted], minlength=len(anchors))

    def combine(self, column: TableColumn, anchors: np.ndarray, how: np.ufunc) -> np.ndarray:
        if column.values is None or not len(anchors):
            return column[anchors]
        members, counts = self.members(anchors)
        return how.reduceat(column[members], counts.cumsum() - counts)


class GroupSelection(_SetSelection):
    """Complete groups. A record without a group is a group of one."""

    def __init__(self, records: Records, filter: Filter, incomplete_too: bool = False) -> None:
        super().__init__(records, filter)
        self.shape = ("groups", incomplete_too)
        self._incomplete_too = incomplete_too
        self._found = NO_ROWS, NO_ROWS, NO_ROWS  # by `first_ready`

    def _member_ids(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        return self.records.groups.led_by(rows, self._incomplete_too)

    def _lowest_ids(self, most: int) -> np.ndarray:
        subscription, is_plain = self.filter.subscription, self.shape == ("groups", False)
        anchors = self.first_ready(subscription, most) if subscription and is_plain else None
        return super()._lowest_ids(most) if anchors is None else anchors

    def first_ready(self, subscription: Subscription, most: int) -> np.ndarray | None:
        """In a plain queue, the oldest groups are those of the first ready records, which needs no index."""
        if not self.records.groups.in_use:
            return subscription.oldest_ready(most)
        known, key = self.records.indexes.since_last_change, ("first groups", subscription.name, most)
        if key not in known:  # a reader asks, and then the rule for its claim
            known[key] = self._first_groups(subscription, most)
        self._found = known[key] or self._found
        return self._found[0] if known[key] else None

    def _first_groups(self, subscription: Subscription, most: int) -> tuple[np.ndarray, ...] | None:
        """Their anchors, their members and their sizes."""
        table, groups = self.records.table, self.records.groups
        if subscription.status.item(table.first) == DONE:
            return None
        ready = subscription.oldest_ready((most + len(groups.open)) * groups.newest_size)
        found = list(map(groups.by_id.get, dict.fromkeys(groups.id_of[ready].tolist())))
        complete = [group.ids for group in found if group and not group.missing][:most]
        if not all(found) or not 0 < len(complete) == most:
            return None
        # A group that is partly done counts from its first member, wherever the rest are.
        earlier = slice(table.first, int(ready[-1]))
        if np.count_nonzero(table.alive[earlier] & (subscription.status[earlier] == DONE)):
            return None
        members = table.find(np.concatenate(complete))
        if subscription.status.count(members, READY) < len(members):
            return None
        sizes = np.array(list(map(len, complete)))
        return members.take(sizes.cumsum() - sizes), members, sizes

    def members(self, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._found[1:] if anchors is self._found[0] else super().members(anchors)

    def all_members(self, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.records.groups.in_use:
            return anchors, np.arange(len(anchors))
        return super().all_members(anchors)

    def anchors_of(self, rows: np.ndarray) -> np.ndarray:
        ids = zip(self.records.table.ids[rows].tolist(), self.records.groups.of(rows), strict=True)
        firsts = dict.fromkeys(own if group is None else group.ids.item(0) for own, group in ids)
        return self.records.table.find(np.array(list(firsts), np.int64))

    def affected(self, rows: np.ndarray, change: int) -> np.ndarray:
        return np.union1d(rows, self.records.groups.leaders(rows)) if self.records.groups.in_use else rows


class EpisodeSelection(_SetSelection):
    """Episodes that have ended and lost no step. Every step must be wanted."""

    shape = "episodes"

    def _member_ids(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        return {index: ids for index, ids in enumerate(self.records.episodes.member_ids(rows)) if len(ids)}

    def _vetoes(self, rows: np.ndarray) -> np.ndarray:
        return ~self.filter.wanted(rows)

    def anchors_of(self, rows: np.ndarray) -> np.ndarray:
        episodes = dict.fromkeys(self.records.episodes.id_of[rows].tolist())
        return self.records.table.find_living(np.array(list(episodes), np.int64))

    def affected(self, rows: np.ndarray, change: int) -> np.ndarray:
        return np.union1d(rows, self.records.episodes.leaders(rows))


SELECTIONS: dict[str, Callable[[Records, Filter], Selection]] = {
    "records": Selection,
    "groups": GroupSelection,
    "episodes": EpisodeSelection,
}
