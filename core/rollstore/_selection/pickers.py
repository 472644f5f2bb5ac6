"""How each strategy picks. All but a user's own pick through an index."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from rollstore._base.errors import ConfigError, RecordError
from rollstore._format.state.records import shown_versions
from rollstore._selection.field_values import IndexedFields
from rollstore._selection.mass_tree import MassTree
from rollstore._selection.picking import Picker, Picks, Source, random_ranks
from rollstore._tables.indexes import PRIORITY, USES
from rollstore._tables.trees import MaxTree

Keys = tuple[np.ndarray, np.ndarray]


class OldestFirst(Picker, frozen=True):
    oldest_first: ClassVar[bool] = True

    def pick(self, source: Source, n: int) -> Picks:
        return Picks(source.selection.oldest(n))

    def merge_keys(self, source: Source, picks: Picks, ids: np.ndarray) -> Keys:
        """Records that a rewind brought back come before all others."""
        first = source.selection.filter.first
        return ~np.isin(picks.anchors, [] if first is None else source.selection.anchors_of(first)), ids


class NewestFirst(Picker, frozen=True):
    def pick(self, source: Source, n: int) -> Picks:
        return Picks(source.selection.nth(source.available - 1 - np.arange(n)))

    def merge_keys(self, source: Source, picks: Picks, ids: np.ndarray) -> Keys:
        return np.zeros(len(ids)), -ids


class RandomPicker(Picker, frozen=True):
    random: ClassVar[bool] = True

    def merge_keys(self, source: Source, picks: Picks, ids: np.ndarray) -> Keys:
        """Give every unit a random time, exponential with its mass as the rate. The units in order of time
        are then a draw without replacement, also across shards. The picks were drawn in that order, so each
        comes after the one before by a time whose rate is the mass that was still left. A unit that has uses
        left keeps its mass."""
        odds = np.broadcast_to(np.asarray(picks.probabilities), len(ids))
        spent = odds * source.last_uses(picks.anchors)
        left = self.masses(source)[0] * np.maximum(1 - spent.cumsum() + spent, np.maximum(odds, 1e-300))
        with np.errstate(over="ignore", divide="ignore"):
            return (source.rng.exponential(size=len(ids)) / left).cumsum(), ids


class EvenOdds(RandomPicker, frozen=True):
    def pick(self, source: Source, n: int) -> Picks:
        count = source.available
        if source.allowance is not None:
            return Picks(source.draw(source.selection.ranks(), n), 1 / count)
        if source.distinct:
            ranks = source.rng.choice(count, n, replace=False)
        else:
            ranks = random_ranks(source.rng, n, count)
        return Picks(source.selection.nth(ranks), 1 / count)


class ByMass(RandomPicker, frozen=True):
    alpha: float
    beta: float
    eps: float

    @property
    def largest_base(self) -> float:
        return math.pow(1e290, 1 / max(self.alpha, 1))

    def mass(self, priorities: np.ndarray) -> np.ndarray:
        if len(priorities) and (lowest := priorities[priorities.argmin()]) < 0:
            raise RecordError(f"Prioritized needs priorities of at least 0, but the buffer holds {lowest:g}")
        # Bounded, so that the total is finite and a lease can still drain records of no mass.
        masses = np.power(np.minimum(priorities + self.eps, self.largest_base), self.alpha)
        return np.maximum(masses, MassTree.NEGLIGIBLE)  # type: ignore[no-any-return]

    def tree(self, source: Source) -> MassTree:
        def score(anchors: np.ndarray) -> np.ndarray:
            return self.mass(source.priorities(anchors))

        return source.selection.tree(MassTree, ("mass", self.alpha, self.eps), PRIORITY, score)

    def pick(self, source: Source, n: int) -> Picks:
        tree = self.tree(source)
        anchors = source.draw(tree, n)
        masses = tree.leaves.take(anchors)
        return Picks(
            anchors, masses / tree.total, np.power(np.minimum(tree.least, masses) / masses, self.beta)
        )

    def masses(self, source: Source) -> tuple[float, float]:
        tree = self.tree(source)
        return tree.total, tree.least

    def weight_exponent(self) -> float:
        return self.beta


class HighestFirst(Picker, frozen=True):
    decay: float

    def _score(self, source: Source, anchors: np.ndarray) -> np.ndarray:
        priorities = source.priorities(anchors)
        return priorities - self.decay * source.uses(anchors) if self.decay else priorities

    def pick(self, source: Source, n: int) -> Picks:
        name = ("highest", self.decay, source.owner if self.decay else None)
        depends_on = PRIORITY | (USES * bool(self.decay))
        return Picks(
            source.selection.tree(MaxTree, name, depends_on, lambda a: self._score(source, a)).best(n)
        )

    def merge_keys(self, source: Source, picks: Picks, ids: np.ndarray) -> Keys:
        return -self._score(source, picks.anchors), ids


class LeastUsedFirst(Picker, frozen=True):
    newest_first: bool

    def pick(self, source: Source, n: int) -> Picks:
        tree = source.selection.tree(MaxTree, ("least used", source.owner), USES, lambda a: -source.uses(a))
        return Picks(tree.best(n, self.newest_first))

    def merge_keys(self, source: Source, picks: Picks, ids: np.ndarray) -> Keys:
        return source.uses(picks.anchors), -ids if self.newest_first else ids


@dataclass(frozen=True)
class Candidates:
    """Read-only metadata of the units that may be picked, oldest first."""

    ids: np.ndarray
    priorities: np.ndarray
    versions: np.ndarray
    uses: np.ndarray
    fields: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)
    """Each indexed field as `Sorted` sees it, with NaN where a unit has no value. Use it only in `pick`."""

    def matches(self, where: Mapping[str, Any]) -> np.ndarray:
        """A mask of the units that meet these conditions, as for `where=`. It also tests text."""
        if not isinstance(self.fields, IndexedFields):
            raise ConfigError("only the candidates that a buffer gives to a strategy can be matched")
        return self.fields.matches(where)


class UsersOwn(Picker, frozen=True):
    """Runs a user's strategy, and checks what it returns."""

    strategy: Any
    sees_all: ClassVar[bool] = True

    def pick(self, source: Source, n: int) -> Picks:
        selection, records = source.selection, source.selection.records
        anchors = records.table.living()
        anchors = anchors[selection.eligible(anchors)]
        versions = shown_versions(selection.combine(records.version, anchors, np.minimum))
        arrays = (records.table.ids[anchors], source.priorities(anchors), versions, source.uses(anchors))
        for array in arrays:
            array.flags.writeable = False
        ids, priorities, versions, uses = arrays
        candidates = Candidates(
            ids, priorities, versions, uses, IndexedFields(selection, anchors, source.indexed)
        )
        picks = np.asarray(self.strategy.pick(candidates, n, source.rng))
        name = type(self.strategy).__name__
        if not picks.size:
            return Picks(anchors[:0])
        valid = (
            picks.ndim == 1 and picks.dtype.kind in "iu" and 0 <= picks.min() <= picks.max() < len(anchors)
        )
        if not valid or len(picks) > n:
            raise ConfigError(
                f"{name}.pick must return up to {n} indices below {len(anchors)}, got {picks!r}"
            )
        rows, times = np.unique(anchors[picks], return_counts=True)
        if source.distinct and times.max() > 1:
            raise ConfigError(
                f"{name}.pick returned a candidate twice, which a lease or a distinct sample does not allow"
            )
        if source.allowance is not None and (times > source.allowance(rows)).any():
            raise ConfigError(f"{name}.pick returned a candidate more often than max_uses allows")
        return Picks(anchors[picks])
