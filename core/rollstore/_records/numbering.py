"""Ids across several sources, such as shards or mixed readers: the own id times their number, plus the
source.
"""

import numpy as np

from rollstore._records.column_set import ColumnSet


def whole_ids(ids: np.ndarray, source: int, sources: int) -> np.ndarray:
    return np.asarray(ids * sources + source)


def renumbered(batch: ColumnSet, source: int, sources: int) -> ColumnSet:
    meta = batch.meta
    if batch.length:
        meta.ids = whole_ids(batch.metadata("ids"), source, sources)
    for name in ("episodes", "steps", "previous_steps", "step_ids"):
        if (ids := getattr(meta, name)) is not None:
            setattr(meta, name, np.where(ids < 0, ids, whole_ids(ids, source, sources)))
    return batch
