"""Allocates arrays that are read at random."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

_CACHE_LINE = 64


def in_one_block(layouts: Sequence[tuple[tuple[int, ...], Any]]) -> list[np.ndarray]:
    """Empty arrays of these shapes and dtypes, each of which starts at a cache line.

    NumPy asks for huge pages only from 4 MB on, and in small pages a random read takes far longer.
    """
    sizes = [-(-math.prod(shape) * np.dtype(dtype).itemsize // _CACHE_LINE) for shape, dtype in layouts]
    block = np.empty((sum(sizes) + 1) * _CACHE_LINE, np.uint8)
    start, arrays = -block.ctypes.data % _CACHE_LINE, []
    for (shape, dtype), size in zip(layouts, sizes, strict=True):
        arrays.append(np.ndarray(shape, dtype, block, start))
        start += size * _CACHE_LINE
    return arrays
