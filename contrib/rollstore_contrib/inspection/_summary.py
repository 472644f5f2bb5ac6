"""One pass over a buffer that keeps only what the report shows."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollstore import Batch
from rollstore_contrib.inspection._distribution import Distribution

MAX_FIELDS = 100
_TREND_POINTS = 100
_MAX_CHARACTERS = 4000


@dataclasses.dataclass
class Field:
    records: int = 0
    lengths: Distribution = dataclasses.field(default_factory=Distribution)
    _shapes: dict[tuple[str, int], list[Any]] = dataclasses.field(default_factory=dict)

    def add(self, column: Any) -> None:
        stacked = isinstance(column, np.ndarray)
        items = [column[0]] if stacked else [item for item in column if item is not None]
        copies = len(column) if stacked else 1
        self.records += len(items) * copies
        sized = (item for item in items if isinstance(item, str | bytes | list) or np.ndim(item))
        self.lengths.add(np.fromiter(map(len, sized), np.int64).repeat(copies))
        for item in items:
            is_array = isinstance(item, np.ndarray)
            name, shape = (item.dtype.name, item.shape) if is_array else (type(item).__name__, ())
            seen = self._shapes.get((name, len(shape)), shape)
            self._shapes[name, len(shape)] = [a if a == b else "*" for a, b in zip(seen, shape, strict=True)]

    def types(self) -> str:
        """As the `fields` setting writes them, with `*` for an axis that varies."""
        return ", ".join(
            f"{name}[{', '.join(map(str, shape))}]" if shape else name
            for (name, _), shape in self._shapes.items()
        )


@dataclasses.dataclass
class Shown:
    """A record of the sample, already as text of bounded length."""

    metadata: dict[str, str]
    fields: list[tuple[str, str]]


class Summary:
    def __init__(self, expected: int, sample: int) -> None:
        self.count = 0
        self.rewards, self.versions, self.priorities = Distribution(), Distribution(), Distribution()
        self.episode_returns, self.episode_lengths = Distribution(), Distribution()
        self.fields: dict[str, Field] = {}
        self.sample: list[Shown] = []
        self._expected = max(expected, 1)
        self._sampled = np.linspace(0, expected - 1, min(sample, expected)).round()
        self._trend = np.zeros((3, _TREND_POINTS))  # for each stretch: records, and sums of ids and rewards
        self._steps, self._returns = Counter[int](), dict[int, float]()  # of the episodes still open

    @np.errstate(over="ignore", invalid="ignore")  # the plots count what is not finite
    def add(self, batch: Batch) -> None:
        places = self.count + np.arange(len(batch))
        self.count += len(batch)
        rewards, has_reward = _numbers(batch, "reward")
        self.rewards.add(rewards[has_reward])
        self.versions.add(batch.versions[batch.versions >= 0])
        self.priorities.add(batch.priorities)
        self._add_trend(places, batch.ids, rewards, has_reward & np.isfinite(rewards))
        self._add_episodes(batch, rewards)
        for name, column in _leaves({name: batch.get(name) for name in batch}):
            if name in self.fields or len(self.fields) < MAX_FIELDS:
                self.fields.setdefault(name, Field()).add(column)
        self.sample += _shown(batch.select(np.isin(places, self._sampled)))

    def trend(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean id and the mean reward in each stretch of the buffer."""
        counts, ids, rewards = self._trend[:, self._trend[0] > 0]
        return ids / counts, rewards / counts

    def _add_trend(
        self, places: np.ndarray, ids: np.ndarray, rewards: np.ndarray, usable: np.ndarray
    ) -> None:
        stretches = np.minimum(places[usable] * _TREND_POINTS // self._expected, _TREND_POINTS - 1)
        for sums, weights in zip(self._trend, (None, ids[usable], rewards[usable]), strict=True):
            sums += np.bincount(stretches, weights, _TREND_POINTS)

    def _add_episodes(self, batch: Batch, rewards: np.ndarray) -> None:
        ends = (_numbers(batch, "terminated")[0] != 0) | (_numbers(batch, "truncated")[0] != 0)
        steps = batch.episodes >= 0
        finished = []
        for episode, reward, end in zip(
            *(x[steps].tolist() for x in (batch.episodes, rewards, ends)), strict=True
        ):
            self._steps[episode] += 1
            self._returns[episode] = self._returns.get(episode, 0) + reward
            if end:
                finished.append((self._steps.pop(episode), self._returns.pop(episode)))
        lengths, returns = np.array(finished).reshape(-1, 2).T
        self.episode_lengths.add(lengths)
        self.episode_returns.add(returns)


def _numbers(batch: Batch, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A number for each record, which for an array is its sum, and a mask of the records that have one."""
    column = batch.get(name)
    if _is_real(column):
        return column.reshape(len(batch), -1).astype(float).sum(axis=1), np.ones(len(batch), bool)
    items = column if isinstance(column, list) else [None] * len(batch)
    usable = [
        isinstance(item, int | float | np.ndarray | np.generic) and _is_real(np.asarray(item))
        for item in items
    ]
    sums = [np.asarray(item, float).sum() if use else 0 for item, use in zip(items, usable, strict=True)]
    return np.array(sums, float), np.array(usable, bool)


def _is_real(value: Any) -> bool:
    return isinstance(value, np.ndarray) and bool(np.can_cast(value.dtype, np.longdouble))


def _leaves(mapping: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _shown(batch: Batch) -> Iterator[Shown]:
    for row, record in enumerate(batch.records()):
        version, episode = batch.versions[row], batch.episodes[row]
        metadata = {
            "id": batch.ids[row],
            "reward": record.get("reward"),
            "priority": f"{batch.priorities[row]:.4g}",
            "version": version if version >= 0 else None,
            "group": batch.groups[row],
            "episode": episode if episode >= 0 else None,
        }
        yield Shown(
            {name: _text(value, 40) for name, value in metadata.items() if value is not None},
            [(name, _text(value)) for name, value in itertools.islice(_leaves(record), MAX_FIELDS)],
        )


def _text(value: Any, most: int = _MAX_CHARACTERS) -> str:
    with np.printoptions(precision=5, threshold=100, linewidth=110, legacy="1.21"):
        text = str(value)
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"
