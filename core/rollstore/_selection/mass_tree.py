"""The index of prioritized sampling."""

import numpy as np

from rollstore._kernels import kernels
from rollstore._kernels.twins import BLOCK_BITS, NEGLIGIBLE
from rollstore._tables.trees import SumTree


class MassTree(SumTree):
    """Also knows its lightest leaf, which it looks for again only after that leaf has changed."""

    NEGLIGIBLE = NEGLIGIBLE

    def rebuild(self) -> None:
        super().rebuild()
        blocks = -(-len(self.leaves) >> BLOCK_BITS)
        self.block_least = np.zeros(blocks)
        self.changed_blocks = np.ones(blocks, bool)
        self.lightest = (np.nan, 0)  # its mass and its row, as last seen

    def update(self, rows: np.ndarray, values: np.ndarray) -> None:
        super().update(rows, values)
        self.changed_blocks[rows >> BLOCK_BITS] = True
        if len(rows):
            index = values.argmin()
            if values[index] <= NEGLIGIBLE:
                values = np.where(values > NEGLIGIBLE, values, np.inf)
                index = values.argmin()
            if values[index] <= self.lightest[0]:
                self.lightest = values.item(index), rows.item(index)

    @property
    def least(self) -> float:
        mass, row = self.lightest
        if self.leaves[row] != mass:
            self.lightest = kernels.find_lightest(self.leaves, self.changed_blocks, self.block_least)
        return self.lightest[0]
