"""The fields that a read asks for."""

import functools

from rollstore._records.column_set import ColumnSet

Fields = tuple[str, ...] | None
"""Their names, with dots for nested ones. None means all."""


@functools.lru_cache(maxsize=256)
def top_level(fields: Fields) -> frozenset[str] | None:
    """The top-level fields that may hold them. A dot may also be part of a key."""
    if fields is None:
        return None
    return frozenset(
        ".".join(name.split(".")[: end + 1]) for name in fields for end in range(name.count(".") + 1)
    )


def projected(batch: ColumnSet, fields: Fields) -> ColumnSet:
    if fields is not None:
        batch.columns = {
            path: column
            for path, column in batch.columns.items()
            if any(".".join(path[:end]) in fields for end in range(1, len(path) + 1))
        }
    return batch
