"""What strategies pick from, and the ways of drawing that they share."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import ClassVar

import msgspec
import numpy as np

from rollstore._format.state.selections import Selection
from rollstore._kernels import kernels
from rollstore._tables.table import TableColumn
from rollstore._tables.trees import SumTree

Allowance = Callable[[np.ndarray], np.ndarray]


random_ranks = kernels.random_ranks


class Picks(msgspec.Struct):
    anchors: np.ndarray
    probabilities: np.ndarray | float | None = None
    weights: np.ndarray | None = None

    def first(self, n: int) -> "Picks":
        odds = self.probabilities[:n] if isinstance(self.probabilities, np.ndarray) else self.probabilities
        return Picks(self.anchors[:n], odds, None if self.weights is None else self.weights[:n])


class Source(msgspec.Struct):
    selection: Selection
    available: int
    rng: np.random.Generator
    own_uses: TableColumn
    owner: Hashable
    distinct: bool
    allowance: Allowance | None = None
    """How often each anchor may still be drawn, where `max_uses` limits that."""
    indexed: tuple[str, ...] = ()

    def priorities(self, anchors: np.ndarray) -> np.ndarray:
        return self.selection.combine(self.selection.records.priority, anchors, np.maximum)

    def uses(self, anchors: np.ndarray) -> np.ndarray:
        shared = self.selection.combine(self.selection.records.uses, anchors, np.maximum)
        return shared.astype(np.int64) + self.selection.combine(self.own_uses, anchors, np.maximum)  # type: ignore[no-any-return]

    def last_uses(self, anchors: np.ndarray) -> np.ndarray:
        """For each of a series of draws, whether its unit could not be drawn again after it."""
        if self.distinct or self.allowance is None:
            return np.full(len(anchors), self.distinct)
        order = np.argsort(anchors, kind="stable")
        earlier = np.empty_like(order)
        earlier[order] = np.arange(len(order)) - anchors[order].searchsorted(anchors[order])
        return earlier + 1 >= self.allowance(anchors)

    def draw(self, tree: SumTree, n: int) -> np.ndarray:
        """Leaves in proportion to their mass; fewer than `n` only if they are used up."""
        if not self.distinct and self.allowance is None:
            return tree.locate(self.rng.random(n) * tree.total)
        picked: list[int] = []
        times = Counter[int]()
        spent: dict[int, float] = {}
        try:
            while len(picked) < n and tree.total > 0:
                rows = tree.locate(self.rng.random(n - len(picked)) * tree.total)
                allowed = (
                    [1] * len(rows)
                    if self.distinct or self.allowance is None
                    else self.allowance(rows).tolist()
                )
                for row, most in zip(rows.tolist(), allowed, strict=True):
                    if times[row] < most:
                        times[row] += 1
                        picked.append(row)
                    if times[row] >= most:
                        spent.setdefault(row, tree.leaves[row])
                tree.update(np.array(list(spent), np.int64), np.zeros(len(spent)))
        finally:
            tree.update(np.array(list(spent), np.int64), np.array(list(spent.values())))
        return np.array(picked, np.int64)


class Picker(msgspec.Struct, frozen=True):
    """What a strategy does. `rollstore.strategies` has the plain data that users give."""

    random: ClassVar[bool] = False
    oldest_first: ClassVar[bool] = False  # then a claim need not name its records
    sees_all: ClassVar[bool] = False  # a user's own: it is shown every candidate, and may pick too few

    def indexed_fields(self) -> tuple[str, ...]:
        """Those that it picks by."""
        return ()

    def pick(self, source: Source, n: int) -> Picks:
        """Unless it draws with replacement, `n` is at most `source.available`."""
        raise NotImplementedError

    def merge_keys(self, source: Source, picks: Picks, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Ranks and ties of the picks. Of all shards' picks, those with the lowest are what one buffer
        would pick.
        """
        return np.zeros(len(ids)), ids

    def masses(self, source: Source) -> tuple[float, float]:
        """For a random strategy, the mass of all units and of the lightest."""
        return float(source.available), 1.0

    def weight_exponent(self) -> float:
        """A unit's weight is the lightest mass over its own, to this power."""
        return 0.0
