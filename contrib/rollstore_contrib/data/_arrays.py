"""A tree of named arrays that is read a few megabytes at a time."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from rollstore_contrib.data._blocks import column_of, items_of, rows_per_block, weight
from rollstore_contrib.data._format import Source
from rollstore_contrib.data._names import usual_field
from rollstore_contrib.data._trajectories import INFOS, with_next_columns


class Arrays:
    """Named arrays, such as an HDF5 group. `arrays[name]` is an array, or `Arrays` for a nested group.

    An array is a list, or has `shape` and `dtype` and gives slices of its rows. A tuple of members stands
    for a Tuple space: each row becomes a list of its parts.
    """

    def __init__(
        self, members: Mapping[str, Any], source: Source, attributes: Mapping[str, Any] | None = None
    ) -> None:
        self.source = source
        self.attributes = {} if attributes is None else attributes
        self._members = members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> Any:
        member = self._members[name]
        return Arrays(member, self.source) if isinstance(member, Mapping) else member

    def columns(self, start: int = 0, stop: int | None = None) -> Iterator[dict[str, Any]]:
        """The rows, in pieces. An array with a row more, as observations have, also gives `next_NAME`."""
        arrays = dict(leaves_of(self))
        lengths = {path: shape[0] for path, array in arrays.items() if (shape := _shape(array))}
        if not lengths:
            return
        steps, named = _count_of_steps(lengths)
        extra = {path: length - steps for path, length in lengths.items() if length - steps in (0, named)}
        if skipped := [path for path in arrays if path not in extra]:
            sizes = {path: _row_bytes(arrays[path]) * length for path, length in lengths.items()}
            share = sum(sizes.get(path, 0) for path in skipped) / max(sum(sizes.values()), 1)
            names = ", ".join("/".join(path) for path in skipped)
            self.source.leave_out(names, "not having a row for each record", share)
        row_bytes = sum(_row_bytes(arrays[path]) for path in extra)
        self.source.options.limits.check("decompressed_bytes", row_bytes, "a row")
        size, stop = rows_per_block(row_bytes), steps if stop is None else min(stop, steps)
        # In Minari's infos, for one, only some arrays may have an entry for the reset.
        uneven = {path[0] for path, more in extra.items() if not more}
        for first in range(start, stop, size):
            last = min(first + size, stop)
            columns: dict[str, Any] = {}
            for (*parents, name), more in extra.items():
                level = columns
                for parent in parents:
                    level = level.setdefault(parent, {})
                rows = _rows(arrays[*parents, name], slice(first, last + more))
                if more and parents and parents[0] in uneven and not usual_field(parents[0]):
                    rows = rows[1:] if parents[0] in INFOS else rows[:-1]
                level[name] = rows
            yield with_next_columns(columns, last - first)


def leaves_of(member: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(member, Arrays | Mapping):
        for name in member:
            yield from leaves_of(member[name], (*path, name))
    else:
        yield path, member


def bytes_of(member: Any) -> int:
    return sum(_row_bytes(array) * shape[0] for _, array in leaves_of(member) if (shape := _shape(array)))


def _count_of_steps(lengths: dict[tuple[str, ...], int]) -> tuple[int, bool]:
    """And whether it comes from arrays with usual names."""
    named = {path: length for path, length in lengths.items() if usual_field(path[0])}
    steps = min(named.values()) if named else max(lengths.values(), key=list(lengths.values()).count)
    for path, length in named.items():
        if length != steps and (usual_field(path[0]), length) != ("obs", steps + 1):
            shortest = "/".join(min(named, key=named.__getitem__))
            raise ValueError(f"{'/'.join(path)} has {length:,} rows, but {shortest} has {steps:,}")
    return steps, bool(named)


def _shape(array: Any) -> tuple[int, ...]:
    if isinstance(array, tuple):
        return _shape(next(leaves_of(array[0]))[1])[:1]
    return (len(array),) if isinstance(array, list) else tuple(getattr(array, "shape", None) or ())


def _row_bytes(array: Any) -> int:
    if isinstance(array, tuple):
        return sum(_row_bytes(leaf) for part in array for _, leaf in leaves_of(part))
    if isinstance(array, list):
        return weight(array) // max(len(array), 1)
    return int(math.prod(array.shape[1:]) * array.dtype.itemsize)


def _rows(member: Any, rows: slice) -> Any:
    if isinstance(member, Arrays | Mapping):
        return {name: _rows(member[name], rows) for name in member}
    if isinstance(member, tuple):
        return [list(row) for row in zip(*(items_of(_rows(part, rows)) for part in member), strict=True)]
    return member[rows] if isinstance(member, list) else column_of(member[rows])
