"""Trees over the rows of a table, wide and shallow so that each level is a few NumPy calls."""

import numpy as np

_BITS = 3
_WIDTH = 1 << _BITS
_MAX_TOP = 4096
_LANES = np.arange(_WIDTH)
_ONES = np.ones(_WIDTH)
_LANES_BEFORE = np.tri(_WIDTH, k=-1)


class Tree:
    """Leaves, and levels above them in which each node sums up 8 children. The top level is flat."""

    empty: float

    def __init__(self, size: int) -> None:
        depth = 0
        while size > _MAX_TOP << _BITS * depth:
            depth += 1
        top = -(-size >> _BITS * depth)
        self.levels = [np.full(top << _BITS * level, self.empty) for level in range(depth, -1, -1)]
        self.leaves = self.levels[0]
        self.nbytes = sum(level.nbytes for level in self.levels)

    def _reduce(self, children: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def rebuild(self) -> None:
        for below, level in zip(self.levels, self.levels[1:], strict=False):
            level[:] = self._reduce(below.reshape(-1, _WIDTH))

    def update(self, rows: np.ndarray, values: np.ndarray) -> None:
        # Parents are computed afresh, never adjusted, so rounding errors cannot pile up.
        self.leaves[rows] = values
        for below, level in zip(self.levels, self.levels[1:], strict=False):
            rows = rows >> _BITS
            level[rows] = self._reduce(below.reshape(-1, _WIDTH).take(rows, axis=0))


class SumTree(Tree):
    empty = 0.0
    _running: np.ndarray | None = None

    def _reduce(self, children: np.ndarray) -> np.ndarray:
        return children.dot(_ONES)  # type: ignore[no-any-return]

    def rebuild(self) -> None:
        super().rebuild()
        self._running = None

    def update(self, rows: np.ndarray, values: np.ndarray) -> None:
        super().update(rows, values)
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
        running = self._running_top()
        order = masses.argsort()  # in order, the search and the descent more than repay the sorting
        masses = masses.take(order)
        nodes = running[1:-1].searchsorted(masses, side="right")
        masses -= running.take(nodes)
        for level in self.levels[-2::-1]:
            # As a matrix product, the running sums take half the time of `cumsum`.
            before = _LANES_BEFORE.dot(level.reshape(-1, _WIDTH).take(nodes, axis=0).T)
            lanes = np.add.reduce((before[1:] <= masses).view(np.uint8), axis=0, dtype=np.uint8)
            if level is not self.leaves:
                masses -= before[lanes, np.arange(len(nodes))]
            nodes = (nodes << _BITS) + lanes
        found = self.leaves.take(nodes)
        if np.count_nonzero(found) < len(found):  # rounding carried a point past a node's last filled leaf
            filled, empty = np.flatnonzero(self.leaves), found == 0
            nodes[empty] = filled[np.maximum(filled.searchsorted(nodes[empty]) - 1, 0)]
        nodes[order] = nodes.copy()
        return nodes


class MaxTree(Tree):
    empty = -np.inf

    def _reduce(self, children: np.ndarray) -> np.ndarray:
        # Reducing a short last axis is slow in NumPy, so turn it into the first.
        return np.ascontiguousarray(children.T).max(axis=0)  # type: ignore[no-any-return]

    @property
    def largest(self) -> float:
        return float(self.levels[-1].max())

    def best(self, count: int, newest_first: bool = False) -> np.ndarray:
        """Up to `count` filled leaves, largest first; among equals the first rows, or the last."""
        step = -1 if newest_first else 1
        nodes = np.arange(len(self.levels[-1]))[::step]
        for level in self.levels[::-1]:
            if level is not self.levels[-1]:
                nodes = ((nodes << _BITS)[:, None] + _LANES[::step]).reshape(-1)
            nodes = nodes[_leading(level[nodes], count)]
        return nodes[np.argsort(-self.leaves[nodes], kind="stable")]

    def above(self, threshold: float) -> np.ndarray:
        nodes = np.flatnonzero(self.levels[-1] > threshold)
        for level in self.levels[-2::-1]:
            nodes = ((nodes << _BITS)[:, None] + _LANES).reshape(-1)
            nodes = nodes[level[nodes] > threshold]
        return nodes


def _leading(values: np.ndarray, count: int) -> np.ndarray:
    """A mask of the `count` largest filled values; among equals, the first."""
    bar = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    mask: np.ndarray = values > bar
    if bar > -np.inf:
        mask[np.flatnonzero(values == bar)[: count - np.count_nonzero(mask)]] = True
    return mask
