"""The index of prioritized sampling."""

import numpy as np

from rollstore._tables.trees import SumTree

_BLOCK_BITS = 8
_BLOCK = 1 << _BLOCK_BITS


class MassTree(SumTree):
    """Also knows its lightest leaf, which it looks for again only after that leaf has changed."""

    NEGLIGIBLE = 1e-290
    """Leaves of this mass or less do not count as the lightest."""

    def rebuild(self) -> None:
        super().rebuild()
        blocks = -(-len(self.leaves) // _BLOCK)
        self._block_least = np.zeros(blocks)
        self._changed = np.ones(blocks, bool)
        self._least, self._least_row = np.nan, np.intp(0)

    def update(self, rows: np.ndarray, values: np.ndarray) -> None:
        super().update(rows, values)
        self._changed[rows >> _BLOCK_BITS] = True
        if len(rows):
            index = values.argmin()
            if values[index] <= self.NEGLIGIBLE:
                values = self._counted(values)
                index = values.argmin()
            if values[index] <= self._least:
                self._least, self._least_row = values[index], rows[index]

    def _counted(self, masses: np.ndarray) -> np.ndarray:
        return np.where(masses > self.NEGLIGIBLE, masses, np.inf)

    def _blocks(self, blocks: np.ndarray) -> np.ndarray:
        return self._counted(self.leaves.take(blocks[:, None] * _BLOCK + np.arange(_BLOCK), mode="clip"))

    @property
    def least(self) -> float:
        if self.leaves[self._least_row] != self._least:
            changed = np.flatnonzero(self._changed)
            for start in range(0, len(changed), _BLOCK):
                some = changed[start : start + _BLOCK]
                self._block_least[some] = self._blocks(some).min(axis=1)
            self._changed[changed] = False
            # The newest among equals, as it is the last to be evicted.
            block = len(self._block_least) - 1 - self._block_least[::-1].argmin()
            self._least = self._block_least[block]
            self._least_row = block * _BLOCK + self._blocks(np.array([block])).argmin()
        return float(self._least)
