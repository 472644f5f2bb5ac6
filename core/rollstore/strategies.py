"""Strategies choose which records a read gives. Each works with every unit and on every backend."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal, Protocol, runtime_checkable

import numpy as np

from rollstore._base.arguments import field_name, real_number
from rollstore._base.errors import ConfigError
from rollstore._base.from_text import from_text
from rollstore._base.names import unknown
from rollstore._selection.pickers import Candidates

__all__ = [
    "Candidates",
    "Fifo",
    "HighestPriority",
    "LeastUsed",
    "Lifo",
    "Near",
    "Prioritized",
    "Sorted",
    "Strategy",
    "Uniform",
]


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
class Fifo:
    """The oldest first."""


@dataclass(frozen=True)
class Lifo:
    """The newest first."""


@dataclass(frozen=True)
class Uniform:
    """At random. `sample` draws with replacement unless `distinct`; a lease never repeats a record."""


@dataclass(frozen=True)
class Prioritized:
    """At random, in proportion to `(priority + eps) ** alpha`.

    `batch.weights` are `(N * probability) ** -beta` over the largest such weight in the buffer. A new
    `beta` costs nothing, so make a new strategy at each step to anneal it.
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6

    def __post_init__(self) -> None:
        for name in ("alpha", "beta", "eps"):
            object.__setattr__(self, name, real_number(name, getattr(self, name)))


@dataclass(frozen=True)
class HighestPriority:
    """The largest `priority - decay * uses` first, and the oldest among equals."""

    decay: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "decay", real_number("decay", self.decay))


@dataclass(frozen=True)
class LeastUsed:
    """The fewest uses first."""

    ties: Literal["oldest", "newest"] = "oldest"

    def __post_init__(self) -> None:
        object.__setattr__(self, "ties", from_text("ties", self.ties, Literal["oldest", "newest"]))
        if self.ties not in ("oldest", "newest"):
            raise ConfigError(unknown("ties", self.ties, ["oldest", "newest"]))


@dataclass(frozen=True)
class Sorted:
    """By an indexed field, lowest first, and the oldest among equals. Units without a value come last.

    An array counts as its length, and a group or an episode as the mean of its members.
    """

    field: str
    descending: bool = False

    def __post_init__(self) -> None:
        field_name("field", self.field)
        if not isinstance(self.descending, bool | np.bool_):
            raise ConfigError(f"descending must be True or False, got {self.descending!r}")


@dataclass(frozen=True)
class Near:
    """The units whose indexed field is nearest to `target` first, with values as for `Sorted`.

    With a `temperature` it draws at random, in proportion to `exp(-abs(value - target) / temperature)`.
    """

    field: str
    target: float
    temperature: float = 0.0

    def __post_init__(self) -> None:
        field_name("field", self.field)
        if not isinstance(self.target, Real) or not math.isfinite(self.target):
            raise ConfigError(f"target must be a finite number, got {self.target!r}")
        object.__setattr__(self, "target", float(self.target))
        object.__setattr__(self, "temperature", real_number("temperature", self.temperature))
