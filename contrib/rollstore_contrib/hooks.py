"""Ready-made filters for the `hooks` setting. `write` returns the ids of the records that they keep."""

import logging
import math
import numbers
import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollstore import Batch, ConfigError, RecordError
from rollstore.plugins import hookimpl

__all__ = ["DropEqualRewardGroups", "RewardThreshold"]

_logger = logging.getLogger("rollstore")


class RewardThreshold:
    """Keeps the records whose reward is at least `minimum`. A group shrinks to the members that pass.

    It refuses a part of a group, since the buffer would wait for ever for a member that was dropped, and
    steps of episodes, since those around a dropped one would become neighbours.
    """

    def __init__(self, minimum: float, field: str = "reward") -> None:
        self._minimum, self._field = _number("minimum", minimum), field

    @hookimpl
    def rollstore_before_write(self, batch: Batch) -> Batch:
        if batch.episodes.dtype == object and any(key is not None for key in batch.episodes):
            raise RecordError(
                "RewardThreshold cannot filter the steps of an episode: write them without episode=. "
                "Nothing was written."
            )
        for rows, whole in _groups(batch):
            if not whole:
                raise RecordError(
                    f"RewardThreshold cannot filter a part of group {batch.groups[rows[0]]!r}: write the "
                    "group in one call, or filter after a read with unit=Groups(). Nothing was written."
                )
        rewards = _rewards(self, batch, self._field, np.arange(len(batch)))
        # Compared in each reward's own precision, or float32(0.7) would fall short of 0.7.
        return batch.select([bool(reward >= _in_precision_of(reward, self._minimum)) for reward in rewards])


class DropEqualRewardGroups:
    """Drops the groups whose rewards differ by at most `tolerance`: GRPO learns nothing from them.

    It judges a group that is whole in one write. One that arrives in several writes is kept, with a warning,
    so put the hook on the buffer after the stage that reads with `unit=Groups()`. Ungrouped records are kept.
    """

    def __init__(self, field: str = "reward", tolerance: float = 0) -> None:
        self._field, self._tolerance = field, _number("tolerance", tolerance)
        if self._tolerance < 0:
            raise ConfigError(f"tolerance must be at least 0, got {tolerance!r}")
        self._warned = False

    @hookimpl
    def rollstore_before_write(self, name: str, batch: Batch) -> Batch:
        groups, keep = list(_groups(batch)), np.ones(len(batch), bool)
        judged = [rows for rows, whole in groups if whole]
        if len(judged) < len(groups) and not self._warned:
            self._warned = True
            _logger.warning("DropEqualRewardGroups keeps the groups that reach %r in several writes", name)
        if judged:
            members, rewards = np.concatenate(judged), np.zeros(len(batch))
            rewards[members] = _rewards(self, batch, self._field, members)
            for rows in judged:
                keep[rows] = rewards[rows].max() > rewards[rows].min() + self._tolerance
        return batch.select(keep)


def _groups(batch: Batch) -> Iterator[tuple[list[int], bool]]:
    """The rows of each group in a write, and whether they are all of it."""
    members: dict[tuple[Any, int], list[int]] = {}
    for row, (key, size) in enumerate(zip(batch.groups.tolist(), batch.group_sizes.tolist(), strict=True)):
        if key is not None:
            members.setdefault((key, size), []).append(row)
    for (_, size), rows in members.items():
        step = size or len(rows)
        if len(rows) % step:
            yield rows, False
        else:  # a key is free again once its group is full
            yield from ((rows[start : start + step], True) for start in range(0, len(rows), step))


def _rewards(hook: object, batch: Batch, field: str, rows: np.ndarray) -> list[Any]:
    column = batch.get(field)
    rewards = []
    for row in rows.tolist():
        reward = column if isinstance(column, dict) else column[row]
        if isinstance(reward, np.ndarray) and reward.size == 1:
            reward = reward.flat[0]
        if not (np.isscalar(reward) and np.can_cast(np.asarray(reward).dtype, float)) or reward != reward:
            raise RecordError(
                f"record {row}, field {field!r}: {type(hook).__name__} needs a number, "
                f"got {reprlib.repr(reward)}. Nothing was written."
            )
        rewards.append(reward)
    return rewards


def _number(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or math.isnan(value):
        raise ConfigError(f"{name} must be a number, got {value!r}")
    return float(value)


def _in_precision_of(reward: Any, minimum: float) -> Any:
    """NumPy 2 rounds like this on its own, and NumPy 1 does not."""
    return type(reward)(minimum) if isinstance(reward, np.floating) else minimum
