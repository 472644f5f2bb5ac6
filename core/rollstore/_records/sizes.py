"""How large records are, the same on every backend."""

import numpy as np

from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT, bad_field
from rollstore._records.values import Limits, size_of, too_large

NO_LIMITS = Limits(record_bytes=2**62, depth=200, fields=2**31)
"""Limits guard writes. What was stored under wider ones must still load."""


def measure(batch: ColumnSet, limits: Limits = NO_LIMITS) -> np.ndarray:
    """Payload bytes of each record, or one number for all. Refuses records past the limits."""
    fixed, varying = 0, []
    for column in batch.columns.values():
        if column.kind == OBJECT:
            varying.append(list(map(size_of, column.values)))
        else:
            fixed += column.nbytes // batch.length
    sizes = np.sum(varying, axis=0) + fixed if varying else np.array([fixed])
    if (sizes.max() if varying else fixed) > limits.record_bytes:
        raise bad_field(int(sizes.argmax()), (), too_large(sizes.max(), limits.record_bytes))
    if len(batch.columns) > limits.fields:
        counts = sum(column.present().astype(int) for column in batch.columns.values())
        if np.max(counts) > limits.fields:
            raise bad_field(int(np.argmax(counts)), (), f"more than limits.fields = {limits.fields} fields")
    return sizes


def total_bytes(sizes: np.ndarray, count: int) -> int:
    """Of `count` records, from what `measure` gives."""
    return int(sizes.item() * count if len(sizes) == 1 else sizes.sum())
