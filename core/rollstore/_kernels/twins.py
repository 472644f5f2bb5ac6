"""The kernels in NumPy. They say what the compiled ones must do.

`levels` is a tree: its leaves, and then the levels above them, in which each node stands for 8 children.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

BITS = 3
WIDTH = 1 << BITS
BLOCK_BITS = 8
"""A search for the lightest leaf looks again only at those blocks of leaves that have changed."""

NEGLIGIBLE = 1e-290
"""Leaves of this mass or less do not count as the lightest."""

_BLOCK = 1 << BLOCK_BITS


def sums(children: np.ndarray) -> np.ndarray:
    """Of each 8 in a flat array, added in pairs."""
    for _ in range(BITS):
        children = children[::2] + children[1::2]
    return children


def maxima(children: np.ndarray) -> np.ndarray:
    """Of each 8 in a flat array."""
    for _ in range(BITS):
        children = np.maximum(children[::2], children[1::2])
    return children


def set_leaves(levels: list[np.ndarray], rows: np.ndarray, values: np.ndarray, summing: bool) -> None:
    """The nodes above are computed afresh, never adjusted, so rounding errors cannot pile up."""
    levels[0][rows] = values
    for below, level in pairwise(levels):
        rows = rows >> BITS
        level[rows] = (sums if summing else maxima)(below.reshape(-1, WIDTH).take(rows, axis=0).reshape(-1))


def locate(levels: list[np.ndarray], running: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """The leaf at each point of the total mass. Never an empty leaf, even at the very top.

    `running` is the mass before each node of the top level, and then the total.
    """
    nodes = running[1:-1].searchsorted(masses, side="right")
    masses = masses - running.take(nodes)
    before, each = np.zeros((WIDTH + 1, len(nodes))), np.arange(len(nodes))
    for level in levels[-2::-1]:
        np.add.accumulate(level.reshape(-1, WIDTH).take(nodes, axis=0).T, out=before[1:])
        lanes = np.add.reduce((before[1:-1] <= masses).view(np.uint8), axis=0, dtype=np.uint8)
        masses -= before[lanes, each]
        nodes = (nodes << BITS) + lanes
    empty = levels[0].take(nodes) == 0
    if np.count_nonzero(empty):  # rounding carried a point past a node's last filled leaf
        filled = np.flatnonzero(levels[0])
        nodes[empty] = filled[np.maximum(filled.searchsorted(nodes[empty]) - 1, 0)]
    return nodes


def find_lightest(leaves: np.ndarray, changed: np.ndarray, block_least: np.ndarray) -> tuple[float, int]:
    """The least mass and a leaf that has it. It brings `block_least` up to date, and clears `changed`."""

    def counted(blocks: np.ndarray) -> np.ndarray:
        masses = leaves.take(blocks[:, None] * _BLOCK + np.arange(_BLOCK), mode="clip")
        return np.where(masses > NEGLIGIBLE, masses, np.inf)

    stale = np.flatnonzero(changed)
    for start in range(0, len(stale), _BLOCK):
        some = stale[start : start + _BLOCK]
        block_least[some] = counted(some).min(axis=1)
    changed[stale] = False
    # In the newest block among equals, as that is the last to be evicted.
    block = len(block_least) - 1 - int(block_least[::-1].argmin())
    return float(block_least[block]), block * _BLOCK + int(counted(np.array([block])).argmin())


def gather(arrays: Sequence[np.ndarray], slots: np.ndarray) -> list[np.ndarray]:
    """These items along the first axis of each array."""
    slots = slots.astype(np.intp, copy=False)
    return [array.take(slots, 0) for array in arrays]


def random_ranks(rng: np.random.Generator, n: int, count: int, first: int = 0) -> np.ndarray:
    """Uniform draws from the `count` numbers that start at `first`."""
    fractions = rng.random(n)  # twice as fast as rng.integers
    fractions *= count
    ranks = fractions.astype(np.int64)
    if first:
        ranks += first
    return ranks


def count_uses(uses: np.ndarray, rows: np.ndarray) -> None:
    """Add 1 to an int32 array for each time that a row is named."""
    np.add.at(uses, rows, np.int32(1))  # with the array's own dtype, it takes its fast path


class RecordWriter:
    """Copies records that are laid out just like the example into columns, which are nested as it is."""

    def __init__(self, example: Any, columns: Any) -> None:
        self._kind, self._column = type(example), columns
        self._layout = (example.shape, example.dtype) if self._kind is np.ndarray else None
        self._fields = None
        if self._kind is dict:
            self._fields = [(name, RecordWriter(value, columns[name])) for name, value in example.items()]

    def put(self, value: Any, index: int) -> bool:
        """False if it is laid out otherwise. Some of its fields may then have been copied."""
        if type(value) is not self._kind or (self._layout and (value.shape, value.dtype) != self._layout):
            return False
        if self._fields is not None:
            for name, field in self._fields:
                if not field.put(value.get(name), index):
                    return False
            return len(value) == len(self._fields)
        try:
            self._column[index] = value
        except OverflowError:
            return False
        return True
