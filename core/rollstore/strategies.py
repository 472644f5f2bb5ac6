"""Strategies choose which records a read gives. Each works with every unit and on every backend."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol, runtime_checkable

import numpy as np

from rollstore._base.arguments import real_number
from rollstore._base.errors import ConfigError, RecordError
from rollstore._base.names import unknown
from rollstore._selection.picking import BuiltInStrategy, Picks, Source, random_ranks
from rollstore._tables.indexes import PRIORITY, USES
from rollstore._tables.trees import MassTree, MaxTree

__all__ = ["Candidates", "Fifo", "HighestPriority", "LeastUsed", "Lifo", "Prioritized", "Strategy", "Uniform"]


@dataclass(frozen=True)
class Candidates:
    """Read-only metadata of the units that may be picked, oldest first."""

    ids: np.ndarray
    priorities: np.ndarray
    versions: np.ndarray
    uses: np.ndarray


@runtime_checkable
class Strategy(Protocol):
    """A strategy of your own.

    >>> class Freshest:
    ...     def pick(self, candidates, n, rng):
    ...         return np.argsort(-candidates.versions, kind="stable")[:n]
    """

    def pick(self, candidates: Candidates, n: int, rng: np.random.Generator) -> np.ndarray:
        """Up to `n` indices into the candidates; with fewer the read waits. A lease allows no repeats."""


@dataclass(frozen=True)
class Fifo(BuiltInStrategy):
    """The oldest first."""

    def _pick(self, source: Source, n: int) -> Picks:
        return Picks(source.selection.oldest(n))


@dataclass(frozen=True)
class Lifo(BuiltInStrategy):
    """The newest first."""

    def _pick(self, source: Source, n: int) -> Picks:
        return Picks(source.selection.nth(source.available - 1 - np.arange(n)))


@dataclass(frozen=True)
class Uniform(BuiltInStrategy):
    """At random. `sample` draws with replacement; a lease never repeats a record."""

    _random: ClassVar[bool] = True

    def _pick(self, source: Source, n: int) -> Picks:
        count = source.available
        if source.allowance is not None:
            return Picks(source.draw(source.selection.ranks(), n), 1 / count)
        if source.distinct:
            ranks = source.rng.choice(count, n, replace=False)
        else:
            ranks = random_ranks(source.rng, n, count)
        return Picks(source.selection.nth(ranks), 1 / count)


@dataclass(frozen=True)
class Prioritized(BuiltInStrategy):
    """At random, in proportion to `(priority + eps) ** alpha`.

    `batch.weights` are `(N * probability) ** -beta` over the largest such weight in the buffer. A new
    `beta` costs nothing, so make a new strategy at each step to anneal it.
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6
    _random: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name in ("alpha", "beta", "eps"):
            object.__setattr__(self, name, real_number(name, getattr(self, name)))

    def _mass(self, priorities: np.ndarray) -> np.ndarray:
        if len(priorities) and (lowest := priorities[priorities.argmin()]) < 0:
            raise RecordError(f"Prioritized needs priorities of at least 0, but the buffer holds {lowest:g}")
        # Bounded, so that the total is finite and a lease can still drain records of no mass.
        masses = np.minimum(priorities + self.eps, 1e290 ** (1 / max(self.alpha, 1))) ** self.alpha
        return np.maximum(masses, MassTree.NEGLIGIBLE)  # type: ignore[no-any-return]

    def _index(self, source: Source) -> MassTree:
        def score(anchors: np.ndarray) -> np.ndarray:
            return self._mass(source.priorities(anchors))

        return source.selection.tree(MassTree, ("mass", self.alpha, self.eps), PRIORITY, score)

    def _pick(self, source: Source, n: int) -> Picks:
        tree = self._index(source)
        anchors = source.draw(tree, n)
        masses = tree.leaves.take(anchors)
        return Picks(anchors, masses / tree.total, (np.minimum(tree.least, masses) / masses) ** self.beta)


@dataclass(frozen=True)
class HighestPriority(BuiltInStrategy):
    """The largest `priority - decay * uses` first, and the oldest among equals."""

    decay: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "decay", real_number("decay", self.decay))

    def _pick(self, source: Source, n: int) -> Picks:
        def score(anchors: np.ndarray) -> np.ndarray:
            priorities = source.priorities(anchors)
            return priorities - self.decay * source.uses(anchors) if self.decay else priorities

        name = ("highest", self.decay, source.owner if self.decay else None)
        return Picks(
            source.selection.tree(MaxTree, name, PRIORITY | (USES * bool(self.decay)), score).best(n)
        )


@dataclass(frozen=True)
class LeastUsed(BuiltInStrategy):
    """The fewest uses first."""

    ties: Literal["oldest", "newest"] = "oldest"

    def __post_init__(self) -> None:
        if self.ties not in ("oldest", "newest"):
            raise ConfigError(unknown("ties", self.ties, ["oldest", "newest"]))

    def _pick(self, source: Source, n: int) -> Picks:
        tree = source.selection.tree(MaxTree, ("least used", source.owner), USES, lambda a: -source.uses(a))
        return Picks(tree.best(n, newest_first=self.ties == "newest"))
