"""d3rlpy's `ReplayBuffer.dump`, and the `MDPDataset.dump` of its version 1."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollstore_contrib.data import Arrays, Layout, Steps

_VERSION_1 = ("observations", "actions", "rewards", "terminals", "episode_terminals")


class D3rlpy(Layout):
    def read_arrays(self, arrays: Arrays) -> Iterator[Steps] | None:
        if all(name in arrays for name in ("columns", "num_episodes", "version")):
            return _episodes(arrays)
        if all(name in arrays for name in _VERSION_1):
            steps = Arrays({name: arrays[name] for name in _VERSION_1}, arrays.source)
            fields = {"terminated": "terminals", "done": "episode_terminals"}
            return (Steps(columns, fields) for columns in steps.columns())
        return None


def _episodes(arrays: Arrays) -> Iterator[Steps]:
    names = list(arrays["columns"][:])
    for episode in range(int(arrays["num_episodes"][()])):
        members = {name: _member(arrays, f"{name}_{episode}") for name in names}
        steps = members["rewards"].shape[0]
        terminated = bool(members["terminated"][()])
        last = np.arange(steps) == steps - 1
        members |= {"terminated": last & terminated, "truncated": last & (not terminated)}
        for columns in Arrays(members, arrays.source).columns():
            yield Steps(columns, {}, episode)


def _member(arrays: Arrays, name: str) -> Any:
    """The parts of a tuple have a second number."""
    if name in arrays or f"{name}_0" not in arrays:
        return arrays[name]
    names = itertools.takewhile(arrays.__contains__, (f"{name}_{part}" for part in itertools.count()))
    return tuple(arrays[each] for each in names)
