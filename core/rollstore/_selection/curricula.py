"""How the strategies over an indexed field pick. Units without a value come last."""

import numpy as np

from rollstore._selection.field_values import unit_values
from rollstore._selection.pickers import Keys, RandomPicker
from rollstore._selection.picking import Picker, Picks, Source
from rollstore._tables.indexes import PRIORITY, VALUES
from rollstore._tables.trees import MaxTree, SumTree

_LAST = 1e300
_LEAST_MASS = 1e-290


def _finite(ranks: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(ranks), 2 * _LAST, ranks.clip(-_LAST, _LAST))


def _all_anchors(source: Source) -> np.ndarray:
    """`Near` looks at all units and keeps no index of its own, since its target moves at every step."""
    return np.flatnonzero(source.selection.ranks().leaves)


def _distances(source: Source, field: str, target: float, anchors: np.ndarray) -> np.ndarray:
    return _finite(abs(unit_values(source.selection, field, anchors, "Near") - target))


def _lowest(ranks: np.ndarray, n: int) -> np.ndarray:
    """The indices of the `n` lowest, in order, and of the first among equals."""
    among = np.flatnonzero(ranks <= np.partition(ranks, n - 1)[n - 1])
    return among[np.argsort(ranks[among], kind="stable")[:n]]


class InOrder(Picker, frozen=True):
    field: str
    descending: bool

    def indexed_fields(self) -> tuple[str, ...]:
        return (self.field,)

    def _ranks(self, source: Source, anchors: np.ndarray) -> np.ndarray:
        values = unit_values(source.selection, self.field, anchors, "Sorted")
        return _finite(-values if self.descending else values)

    def pick(self, source: Source, n: int) -> Picks:
        name, depends_on = ("sorted", self.field, self.descending), VALUES | PRIORITY
        tree = source.selection.tree(MaxTree, name, depends_on, lambda a: -self._ranks(source, a))
        return Picks(tree.best(n))

    def merge_keys(self, source: Source, picks: Picks, ids: np.ndarray) -> Keys:
        return self._ranks(source, picks.anchors), ids


class NearestFirst(Picker, frozen=True):
    field: str
    target: float

    def indexed_fields(self) -> tuple[str, ...]:
        return (self.field,)

    def pick(self, source: Source, n: int) -> Picks:
        anchors = _all_anchors(source)
        return Picks(anchors[_lowest(_distances(source, self.field, self.target, anchors), n)])

    def merge_keys(self, source: Source, picks: Picks, ids: np.ndarray) -> Keys:
        return _distances(source, self.field, self.target, picks.anchors), ids


class ByNearness(RandomPicker, frozen=True):
    field: str
    target: float
    temperature: float

    def indexed_fields(self) -> tuple[str, ...]:
        return (self.field,)

    def _costs(self, source: Source, anchors: np.ndarray) -> np.ndarray:
        """Minus the logarithm of each unit's mass."""
        with np.errstate(over="ignore"):
            return np.minimum(_distances(source, self.field, self.target, anchors) / self.temperature, _LAST)  # type: ignore[no-any-return]

    def pick(self, source: Source, n: int) -> Picks:
        anchors = _all_anchors(source)
        costs = self._costs(source, anchors)
        masses = np.maximum(np.exp(costs.min() - costs), _LEAST_MASS)
        if source.distinct:  # in logarithms, which keep their order where masses are too small to tell apart
            picked = _lowest(costs - source.rng.gumbel(size=len(costs)), n)
        else:
            tree = SumTree(len(source.selection.records.table.alive))
            tree.leaves[anchors] = masses
            tree.rebuild()
            picked = anchors.searchsorted(source.draw(tree, n))
        return Picks(anchors[picked], masses[picked] / masses.sum(), np.ones(len(picked)))

    def masses(self, source: Source) -> tuple[float, float]:
        return max(float(np.exp(-self._costs(source, _all_anchors(source))).sum()), _LEAST_MASS), 1.0
