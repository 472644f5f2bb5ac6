"""The units that a read or an eviction may pick. Each unit is known by its first row, its anchor."""

from collections.abc import Callable, Hashable

import msgspec
import numpy as np

from rollstore._format.state.records import (
    ACTIVE,
    CONSUMED,
    DONE,
    LEASED,
    NO_VERSION,
    READY,
    Records,
    Subscription,
)
from rollstore._tables.indexes import PRESENCE, STATUS, USES, Scoring, T
from rollstore._tables.table import NO_ROWS, TableColumn
from rollstore._tables.trees import MaxTree, SumTree

Mask = Callable[[np.ndarray], np.ndarray]


class Filter(msgspec.Struct):
    """A group or episode is eligible if some member is wanted and none vetoes it."""

    key: Hashable
    depends_on: int
    wanted: Mask
    vetoes: Mask
    subscription: Subscription | None = None
    min_version: int | None = None
    passes_all: bool = False


def for_lease(records: Records, subscription: Subscription) -> Filter:
    def wanted(rows: np.ndarray) -> np.ndarray:
        return records.table.alive[rows] & (subscription.status[rows] == READY)  # type: ignore[no-any-return]

    def vetoes(rows: np.ndarray) -> np.ndarray:
        status = subscription.status[rows]
        return (status != READY) & (status != DONE)  # type: ignore[no-any-return]

    passes_all = subscription.counts[READY] == records.table.count
    return Filter(
        ("lease", subscription.name), PRESENCE | STATUS, wanted, vetoes, subscription, None, passes_all
    )


def for_sample(records: Records, min_version: int | None, max_uses: int | None) -> Filter:
    def wanted(rows: np.ndarray) -> np.ndarray:
        mask = records.visible(rows)
        if min_version is not None:
            mask = mask & (records.version[rows] >= min_version)
        return mask if max_uses is None else mask & (records.uses[rows] < max_uses)

    key = ("sample", min_version is None, max_uses)
    passes_all = min_version is None and max_uses is None and records.count == records.table.count
    depends_on = PRESENCE | (USES if max_uses else 0)
    return Filter(key, depends_on, wanted, lambda rows: ~wanted(rows), None, min_version, passes_all)


def for_eviction(records: Records, consumed: bool) -> Filter:
    def wanted(rows: np.ndarray) -> np.ndarray:
        mask: np.ndarray = records.table.alive[rows]
        return mask & (records.place[rows] == (CONSUMED if consumed else ACTIVE))  # type: ignore[no-any-return]

    def vetoes(rows: np.ndarray) -> np.ndarray:
        return records.place[rows] == ACTIVE if consumed else records.with_status(rows, LEASED)

    return Filter(("evict", consumed), PRESENCE | STATUS, wanted, vetoes)


class Selection:
    """Single records. The subclasses make larger units of them."""

    shape: Hashable = "records"

    def __init__(self, records: Records, filter: Filter) -> None:
        self.records, self.filter = records, filter

    def eligible(self, rows: np.ndarray) -> np.ndarray:
        return self.filter.wanted(rows)

    def affected(self, rows: np.ndarray, change: int) -> np.ndarray:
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
        if self.shape == "records" and self.filter.subscription:
            return self.filter.subscription.oldest_ready(most)
        return self.nth(np.arange(min(most, self.count())))

    def ranks(self) -> SumTree:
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
        if self.filter.min_version is not None:
            self._move_version_floor(key, self.filter.min_version)
        scoring = Scoring(key, depends_on | self.filter.depends_on, score_rows, self.affected)
        return self.records.indexes.tree(kind, scoring)

    def _move_version_floor(self, key: Hashable, floor: int) -> None:
        """Trainers raise min_version at every step, so touch only the rows that it newly shuts out."""
        indexes, passing = self.records.indexes, ("passing", key)
        old = indexes.version_floors.get(key, NO_VERSION)
        if floor < old:
            indexes.forget(key)
            indexes.forget(passing)
        elif floor > old:
            alive, versions = self.records.table.alive, self.records.version
            rows = older_than(
                self.records, floor, passing, PRESENCE, lambda r: alive[r] & (versions[r] >= old)
            )
            indexes.touch_one(key, rows, PRESENCE)
            indexes.touch_one(passing, rows, PRESENCE)
        indexes.version_floors[key] = floor


def older_than(records: Records, version: int, key: Hashable, depends_on: int, among: Mask) -> np.ndarray:
    if records.version.values is None:
        return NO_ROWS

    def score(rows: np.ndarray) -> np.ndarray:
        return np.where(among(rows), -records.version[rows], -np.inf)

    return records.indexes.tree(MaxTree, Scoring(key, depends_on, score)).above(-version)


class _SetSelection(Selection):
    def _member_ids(self, rows: np.ndarray) -> list[np.ndarray]:
        raise NotImplementedError

    def _vetoes(self, rows: np.ndarray) -> np.ndarray:
        return self.filter.vetoes(rows)

    def all_members(self, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows of all members, and for each the place of its anchor."""
        members = self._member_ids(anchors)
        owners = np.repeat(np.arange(len(members)), [len(ids) for ids in members] or 0)
        return self.records.table.find(np.concatenate([NO_ROWS, *members])), owners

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
    def __init__(self, records: Records, filter: Filter, incomplete_too: bool = False) -> None:
        super().__init__(records, filter)
        self.shape = ("groups", incomplete_too)
        self._incomplete_too = incomplete_too

    def _member_ids(self, rows: np.ndarray) -> list[np.ndarray]:
        return self.records.groups.member_ids(rows, self._incomplete_too)

    def all_members(self, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.records.groups.in_use:
            return anchors, np.arange(len(anchors))
        return super().all_members(anchors)

    def affected(self, rows: np.ndarray, change: int) -> np.ndarray:
        return np.union1d(rows, self.records.groups.leaders(rows)) if self.records.groups.in_use else rows


class EpisodeSelection(_SetSelection):
    shape = "episodes"

    def _member_ids(self, rows: np.ndarray) -> list[np.ndarray]:
        return self.records.episodes.member_ids(rows)

    def _vetoes(self, rows: np.ndarray) -> np.ndarray:
        return ~self.filter.wanted(rows)

    def affected(self, rows: np.ndarray, change: int) -> np.ndarray:
        return np.union1d(rows, self.records.episodes.leaders(rows))


class WindowSelection(Selection):
    """Runs of steps that overlap. The metadata of a run is that of its first step."""

    def __init__(self, records: Records, filter: Filter, length: int, may_shorten: bool) -> None:
        super().__init__(records, filter)
        self.shape = ("windows", length, may_shorten)
        self._length, self._may_shorten = length, may_shorten

    def steps(self, anchors: np.ndarray) -> np.ndarray:
        return self.records.episodes.windows(anchors, self._length)

    def eligible(self, rows: np.ndarray) -> np.ndarray:
        steps = self.steps(rows)
        usable = for_sample(self.records, self.filter.min_version, None).wanted(steps.reshape(-1))
        mask: np.ndarray = self.filter.wanted(rows) & usable.reshape(steps.shape).all(axis=0)
        return mask if self._may_shorten or self._length == 1 else mask & (steps[-1] != steps[-2])

    def affected(self, rows: np.ndarray, change: int) -> np.ndarray:
        return self.records.episodes.with_earlier(rows, self._length - 1) if change & PRESENCE else rows


SELECTIONS: dict[str, Callable[[Records, Filter], Selection]] = {
    "records": Selection,
    "groups": GroupSelection,
    "episodes": EpisodeSelection,
}
