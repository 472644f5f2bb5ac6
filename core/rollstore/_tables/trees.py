"""Trees over the rows of a table, wide and shallow so that each level is a few NumPy calls."""

import numpy as np

from rollstore._base.allocation import in_one_block
from rollstore._kernels import kernels
from rollstore._kernels.twins import BITS, WIDTH, maxima, sums

_MAX_TOP = 4096
_LANES = np.arange(WIDTH)


class Tree:
    """Leaves, and levels above them in which each node sums up 8 children. The top level is flat."""

    empty: float
    summing: bool  # or else a node is the largest of its children

    def __init__(self, size: int) -> None:
        depth = 0
        while size > _MAX_TOP << BITS * depth:
            depth += 1
        top = -(-size >> BITS * depth)
        self.levels = in_one_block([((top << BITS * level,), float) for level in range(depth, -1, -1)])
        for level in self.levels:
            level.fill(self.empty)
        self.leaves = self.levels[0]
        self.nbytes = sum(level.nbytes for level in self.levels)

    def rebuild(self) -> None:
        for below, level in zip(self.levels, self.levels[1:], strict=False):
            level[:] = sums(below) if self.summing else maxima(below)

    def update(self, rows: np.ndarray, values: np.ndarray) -> None:
        kernels.set_leaves(self.levels, rows, values, self.summing)


class SumTree(Tree):
    empty, summing = 0.0, True
    _running: np.ndarray | None = None

    def rebuild(self) -> None:
        super().rebuild()
        self._running = None

    def update(self, rows: np.ndarray, values: np.ndarray) -> None:
        super().update(rows, values)
        self._running = None

    def leaves_were_set(self) -> None:
        """Compiled code has changed the levels."""
        self._running = None

    def _running_top(self) -> np.ndarray:
        if self._running is None:
            self._running = np.zeros(len(self.levels[-1]) + 1)
            np.add.accumulate(self.levels[-1], out=self._running[1:])
        return self._running

    @property
    def total(self) -> float:
        return self._running_top().item(-1)  # type: ignore[no-any-return]

    def locate(self, masses: np.ndarray) -> np.ndarray:
        """The leaf at each point of the total mass. Never an empty leaf, even at the very top."""
        return kernels.locate(self.levels, self._running_top(), masses)


class MaxTree(Tree):
    empty, summing = -np.inf, False

    @property
    def largest(self) -> float:
        return float(self.levels[-1].max())

    def best(self, count: int, newest_first: bool = False) -> np.ndarray:
        """Up to `count` filled leaves, largest first; among equals the first rows, or the last."""
        step = -1 if newest_first else 1
        nodes = np.arange(len(self.levels[-1]))[::step]
        for level in self.levels[::-1]:
            if level is not self.levels[-1]:
                nodes = ((nodes << BITS)[:, None] + _LANES[::step]).reshape(-1)
            nodes = nodes[_leading(level[nodes], count)]
        return nodes[np.argsort(-self.leaves[nodes], kind="stable")]

    def above(self, threshold: float) -> np.ndarray:
        nodes = np.flatnonzero(self.levels[-1] > threshold)
        for level in self.levels[-2::-1]:
            nodes = ((nodes << BITS)[:, None] + _LANES).reshape(-1)
            nodes = nodes[level[nodes] > threshold]
        return nodes


def _leading(values: np.ndarray, count: int) -> np.ndarray:
    """A mask of the `count` largest filled values; among equals, the first."""
    bar = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    mask: np.ndarray = values > bar
    if bar > -np.inf:
        mask[np.flatnonzero(values == bar)[: count - np.count_nonzero(mask)]] = True
    return mask
