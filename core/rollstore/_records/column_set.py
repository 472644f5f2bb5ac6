"""Records as columns with their metadata: the form in which the core passes them around."""

import functools
from collections.abc import Callable, Container, Sequence
from types import NoneType
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import astuple

from rollstore._records.columns import OBJECT, Columns, join_columns
from rollstore._records.values import MISSING, Path


class Metadata(msgspec.Struct, eq=False, gc=False):
    """An array has a value for each record. A number holds for all, and None means that none has one."""

    ids: np.ndarray | None = None
    priorities: np.ndarray | float | None = None
    versions: np.ndarray | None = None
    groups: np.ndarray | None = None
    group_sizes: np.ndarray | None = None
    # On the way in, a step names its episode by the writer's key.
    episode_keys: np.ndarray | None = None
    episode_breaks: np.ndarray | None = None
    # On the way out, by the episode's id. The origin tells apart the ids of different buffers.
    episodes: np.ndarray | None = None
    origins: np.ndarray | int | None = None
    # A serial for each step, and that of the step before it or -1. They reveal steps that were left out.
    steps: np.ndarray | None = None
    previous_steps: np.ndarray | None = None
    uses: np.ndarray | int | None = None
    probabilities: np.ndarray | float | None = None
    weights: np.ndarray | float | None = None
    sources: np.ndarray | int | None = None
    # Of windows: the ids as [n, steps] with -1 for padding, and which of those steps each field has.
    step_ids: np.ndarray | None = None
    places: dict[str, tuple[int, ...]] | None = None
    # Only on the way in: the attempt at each record's group, and the reservation whose room they take.
    attempts: np.ndarray | None = None
    reservation: int | None = None
    reasons: np.ndarray | None = None  # why each is set aside

    def is_empty(self) -> bool:
        return set(map(type, astuple(self))) == {NoneType}

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}


MetadataName = Literal[
    "ids", "priorities", "versions", "groups", "group_sizes", "episode_keys", "episode_breaks", "episodes",
    "origins", "steps", "previous_steps", "uses", "probabilities", "weights", "sources",
    "attempts", "step_ids", "reasons",
]  # fmt: skip

# What stands for a record that has no value. Its type gives the dtype.
_ABSENT: dict[str, Any] = {
    **dict.fromkeys(["ids", "versions", "episodes", "steps", "previous_steps", "step_ids"], -1),
    **dict.fromkeys(
        ["group_sizes", "episode_breaks", "origins", "uses", "sources", "attempts", "reservation"], 0
    ),
    **dict.fromkeys(["groups", "episode_keys", "reasons"]),
    "priorities": np.nan,
    "probabilities": np.nan,
    "weights": 1.0,
}


class ColumnSet(msgspec.Struct, eq=False, gc=False):
    """Users see one through a `Batch`."""

    columns: Columns
    length: int
    meta: Metadata = msgspec.field(default_factory=Metadata)
    offsets: np.ndarray | None = None  # where each unit starts, unless all are single records
    ragged: frozenset[Path] = frozenset()  # fields declared with "*", which are never stacked
    device: Any = None  # where `Batch.to_torch` puts them by default; None is the CPU

    def __len__(self) -> int:
        return self.length

    @classmethod
    def join(cls, parts: Sequence["ColumnSet"]) -> "ColumnSet":
        filled = [part for part in parts if part.length]
        lengths = [part.length for part in filled]
        joined = cls(join_columns([part.columns for part in filled], lengths), sum(lengths))
        names: set[Any] = {name for part in filled for name in part.meta.given()}
        if "places" in names:
            joined.meta.places = filled[0].meta.places
        for name in names - {"places"}:
            setattr(joined.meta, name, np.concatenate([part.metadata(name) for part in filled]))
        if any(part.offsets is not None for part in filled):
            unit_sizes = (np.diff(part.unit_offsets()) for part in filled)
            joined.offsets = np.cumsum(np.concatenate([[0], *unit_sizes]))
        joined.ragged = frozenset().union(*(part.ragged for part in parts))
        joined.device = next((part.device for part in parts if part.device is not None), None)
        return joined

    @classmethod
    def in_order(cls, parts: list["ColumnSet"], indices: list[np.ndarray]) -> "ColumnSet":
        """Join parts, where `indices` gives the index in the result of each of their records."""
        joined, order = (
            (parts[0], indices[0]) if len(parts) == 1 else (cls.join(parts), np.concatenate(indices))
        )
        return joined.take(np.argsort(order)) if np.count_nonzero(order[1:] < order[:-1]) else joined

    def metadata(self, name: MetadataName) -> np.ndarray:
        """One kind of metadata, with a value for each record."""
        values, absent = getattr(self.meta, name), _ABSENT[name]
        if isinstance(values, np.ndarray):
            return values
        return np.full(self.length, absent if values is None else values, np.array(absent).dtype)

    def unit_offsets(self) -> np.ndarray:
        return np.arange(self.length + 1) if self.offsets is None else self.offsets

    def with_columns(self, columns: Columns) -> "ColumnSet":
        meta = msgspec.structs.replace(self.meta)
        return ColumnSet(columns, self.length, meta, self.offsets, self.ragged, self.device)

    def only(self, fields: Container[str] | None) -> "ColumnSet":
        """With just these top-level fields. None keeps all."""
        if fields is None:
            return self
        return self.with_columns({path: column for path, column in self.columns.items() if path[0] in fields})

    def top_level_names(self) -> list[str]:
        return list(dict.fromkeys(path[0] for path in self.columns))

    def with_field(self, name: str, values: "ColumnSet", mask: np.ndarray | None = None) -> "ColumnSet":
        """With a top-level field replaced by `values`: in all records, or in those of the mask."""
        if mask is not None and not mask.all():
            others = np.flatnonzero(~mask)
            values = self.in_order([self.only({name}).take(others), values], [others, np.flatnonzero(mask)])
        columns: Columns = {}
        for path, column in self.columns.items():
            columns |= values.columns if path[0] == name else {path: column}
        return self.with_columns(columns | values.columns)

    def copy(self) -> "ColumnSet":
        columns = {path: column.copy() for path, column in self.columns.items()}
        meta: list[Any] = [v.copy() if type(v) is np.ndarray else v for v in astuple(self.meta)]
        return ColumnSet(columns, self.length, Metadata(*meta), self.offsets, self.ragged, self.device)

    def take(self, indices: np.ndarray | slice) -> "ColumnSet":
        """Some records with their metadata, and without the fields that none of them has."""
        columns = {}
        for path, column in self.columns.items():
            part = column.part(indices)
            if column.kind != OBJECT or any(item is not MISSING for item in part.values):
                columns[path] = part
        length = len(range(self.length)[indices] if isinstance(indices, slice) else indices)
        meta: list[Any] = [v[indices] if type(v) is np.ndarray else v for v in astuple(self.meta)]
        return ColumnSet(columns, length, Metadata(*meta), None, self.ragged, self.device)

    @property
    def unit_count(self) -> int:
        return self.length if self.offsets is None else len(self.offsets) - 1

    def take_units(self, units: np.ndarray | slice) -> "ColumnSet":
        """Like `take`, with indices that count units."""
        if self.offsets is None:
            return self.take(units)
        starts, lengths = self.offsets[:-1][units], np.diff(self.offsets)[units]
        offsets = np.concatenate([[0], lengths.cumsum()])
        part = self.take(np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1]))
        part.offsets = offsets
        return part

    def path_of(self, name: str) -> Path | None:
        """The field that a name means. Dots may lead into nested mappings, or be part of a key."""
        return _path_of(tuple(self.columns), name) if isinstance(name, str) else None

    def below(self, path: Path) -> Columns:
        return {other: column for other, column in self.columns.items() if other[: len(path)] == path}

    def present(self, name: str) -> np.ndarray:
        """A mask of the records that have the field."""
        mask = np.zeros(self.length, bool)
        for column in self.below(self.path_of(name) or (name,)).values():
            mask |= column.present()
        return mask

    def lacking(self, name: str) -> np.ndarray:
        """A mask of the records in which the field is missing or None."""
        mask, column = ~self.present(name), self.columns.get(self.path_of(name) or ())
        if column is not None and column.kind == OBJECT:
            mask |= np.array([item is None for item in column.values], bool)
        return mask


@functools.lru_cache(maxsize=256)
def _path_of(paths: tuple[Path, ...], name: str) -> Path | None:
    prefixes = {path[:end] for path in paths for end in range(1, len(path) + 1)}
    return min((path for path in prefixes if ".".join(path) == name), key=len, default=None)


def no_records() -> ColumnSet:
    return ColumnSet({}, 0)


class Matching(Container[str]):
    """The top-level fields whose names pass a test."""

    def __init__(self, test: Callable[[str], bool]) -> None:
        self._test = test

    def __contains__(self, name: object) -> bool:
        return self._test(str(name))
