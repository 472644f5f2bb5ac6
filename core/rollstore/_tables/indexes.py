"""Keeps a score for each row in a tree, so that no read has to pass over all records.

A change only notes its rows. The next read that needs the tree scores them again.
"""

import random
from collections.abc import Callable, Container, Hashable
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from rollstore._tables.table import Rows, Table, count_of, listed
from rollstore._tables.trees import Tree

# What changed about a row.
PRESENCE, STATUS, PRIORITY, USES, VALUES = 1, 2, 4, 8, 16

_MOST_BYTES = 512 << 20
_LEAST_KEPT = 8  # whatever their size, since one read can need several
_REBUILD_BLOCK = 1 << 16
_chance = random.Random(0)
T = TypeVar("T", bound=Tree)


class Scoring(msgspec.Struct):
    key: Hashable
    depends_on: int
    score: Callable[[np.ndarray], np.ndarray]
    affected: Callable[[np.ndarray, int], np.ndarray] = lambda rows, change: rows
    """The rows whose score may follow from a change to these."""


class Index(Generic[T]):
    def __init__(self, table: Table, tree: T, scoring: Scoring) -> None:
        self.tree = tree
        self.generation = table.generation
        self.depends_on = scoring.depends_on
        self.touched: list[Rows] = []
        self.changes = 0
        self.touches_left = table.count + 1024  # with more touched rows than this, a rebuild is cheaper
        for start in range(table.first, table.end, _REBUILD_BLOCK):
            stop = min(start + _REBUILD_BLOCK, table.end)
            tree.leaves[start:stop] = scoring.score(np.arange(start, stop))
        tree.rebuild()

    def refresh(self, table: Table, scoring: Scoring) -> None:
        touched = [listed(rows) for rows in self.touched]
        rows = scoring.affected(touched[0] if len(touched) == 1 else np.concatenate(touched), self.changes)
        self.tree.update(rows, scoring.score(rows))
        self.touched, self.changes, self.touches_left = [], 0, table.count + 1024


class Indexes:
    """The indexes that were used lately. They are a cache: results never depend on what is in it."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._by_key: dict[Hashable, Index[Tree]] = {}
        self.version_floors: dict[Hashable, int] = {}
        self.since_last_change: dict[Hashable, Any] = {}  # results that hold until any row changes

    def tree(self, kind: type[T], scoring: Scoring) -> T:
        index = self._by_key.pop(scoring.key, None)  # stays out if scoring raises
        if index is None or index.generation != self._table.generation:
            self._make_room()
            index = Index(self._table, kind(len(self._table.alive)), scoring)
        elif index.touched:
            index.refresh(self._table, scoring)
        self._by_key[scoring.key] = index
        return index.tree  # type: ignore[return-value]

    def _make_room(self) -> None:
        """Forget at random. Readers take turns, so the least recently used is the one needed next."""
        while (
            len(self._by_key) > _LEAST_KEPT
            and sum(i.tree.nbytes for i in self._by_key.values()) > _MOST_BYTES
        ):
            self.forget(_chance.choice(list(self._by_key)[: 1 - _LEAST_KEPT]))

    def dependencies(self, besides: Container[Tree]) -> int:
        """The changes that some other index depends on."""
        changes = 0
        for index in self._by_key.values():
            if index.tree not in besides:
                changes |= index.depends_on
        return changes

    def touch(self, rows: Rows, change: int, besides: Container[Tree] = ()) -> None:
        """`besides` are trees that have followed the change already."""
        self.since_last_change.clear()
        for key, index in list(self._by_key.items()) if self._by_key else ():
            if index.depends_on & change and index.tree not in besides:
                self.touch_one(key, rows, change)

    def touch_one(self, key: Hashable, rows: Rows, change: int) -> None:
        if index := self._by_key.get(key):
            index.touched.append(rows)
            index.changes |= change
            index.touches_left -= count_of(rows) + 8
            if index.touches_left < 0:
                self.forget(key)

    def forget(self, key: Hashable) -> None:
        self._by_key.pop(key, None)
        self.version_floors.pop(key, None)

    def clear(self) -> None:
        self._by_key.clear()
        self.since_last_change.clear()
        self.version_floors.clear()
