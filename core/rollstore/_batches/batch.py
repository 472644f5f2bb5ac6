"""The columnar form of records that every read returns."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, get_args

import numpy as np

from rollstore._base.arguments import whole_number
from rollstore._base.errors import ConfigError, MissingFieldError, RecordError
from rollstore._base.names import unknown
from rollstore._batches import blocks, convert, dividing, ragged
from rollstore._format import codec
from rollstore._records.column_set import ColumnSet, Metadata
from rollstore._records.columns import (
    OBJECT,
    Columns,
    columns_of_mapping,
    columns_of_records,
    holds_columns,
    listed_records,
    records_of,
    stacked,
)
from rollstore._records.dtypes import common_dtype
from rollstore._records.values import MISSING, Limits, Path

Side = Literal["left", "right"]
PaddedBy = Literal["record", "unit"]

_ANY_SIZE = Limits(record_bytes=2**62)  # the buffer that it is written to has the say


class Batch:
    """Records as columns, with their metadata.

    >>> batch = Batch.from_records([{"reward": 1.0}, {"reward": 0.5}])
    >>> batch["reward"]
    array([1. , 0.5])
    """

    __slots__ = ("_cursor", "_empties", "_set")
    _cursor: object  # set by a scan, and turned into text only on demand
    _empties: ragged.Empties  # set in a part, so that the same code can pack every part, whatever it lacks

    def __init__(self, columns: Mapping[str, Any]) -> None:
        """Wrap arrays, sequences or nested mappings of one length, or a TensorDict. Arrays are not copied."""
        if type(columns) is not dict and not holds_columns(columns):
            raise RecordError("Batch takes a mapping of columns; for records use Batch.from_records")
        found = columns_of_mapping(columns, _ANY_SIZE)
        self._set = ColumnSet(found, _common_length(found))

    @classmethod
    def from_records(cls, records: Iterable[Any]) -> "Batch":
        """Build a batch from mappings or dataclasses, which may differ in their fields."""
        listed = listed_records(records, "from_records takes a sequence of records")
        return batch_of(ColumnSet(columns_of_records(listed, _ANY_SIZE), len(listed)), cls)

    @classmethod
    def from_block(cls, columns: Mapping[str, Any], episode: Any = None) -> "Batch":
        """Steps of a vector environment from arrays of the shape [time, environment, ...], in order of time.

        `episode` has the key of each environment, which is its index by default. `write` keeps them.
        """
        if not holds_columns(columns):
            raise RecordError("from_block takes a mapping of arrays of the shape [time, environment, ...]")
        return batch_of(blocks.steps_of(columns_of_mapping(columns, _ANY_SIZE), episode), cls)

    def __len__(self) -> int:
        return self._set.length

    def keys(self) -> list[str]:
        """The top-level fields that at least one record has."""
        return list(dict.fromkeys(path[0] for path in self._set.columns))

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, name: str) -> bool:
        return self._set.path_of(name) is not None

    def __repr__(self) -> str:
        return f"<Batch of {self._set.length}: {', '.join(self.keys())}>"

    def records(self) -> list[dict[str, Any]]:
        """The records as they were written."""
        return records_of(self._set.columns, self._set.length)

    def __getitem__(self, name: str) -> Any:
        """A stacked array, a dict of columns for a nested mapping, or else a list by record."""
        column = self._set.columns.get((name,))
        if column is not None and column.kind != OBJECT and not self._set.ragged:
            return column.values
        return self._column(self._known_path(name), MISSING)

    def get(self, name: str, fill: Any = None) -> Any:
        """Like `batch[name]`, with `fill` for the records that lack the field."""
        return self._column(self._set.path_of(name) or (name,), fill)

    def present(self, name: str) -> np.ndarray:
        """A mask of the records that have the field."""
        return self._set.present(name)

    def lengths(self, name: str) -> np.ndarray:
        """The length of an array field in each record; 0 where a record lacks it."""
        return np.array([len(array) for array in self._arrays(name)], np.int64)

    def padded(
        self, name: str, fill: Any = 0, side: Side = "right", *, by: PaddedBy = "record"
    ) -> np.ndarray:
        """An array field of any lengths as one array, padded on `side` to the longest.

        With `by="unit"`, a field of the episodes or groups as [units, longest, ...].
        """
        _check_padding(side, by)
        arrays = self._arrays(name) if by == "record" else self._arrays_by_unit(name, fill, side)
        examples = self._examples(name, arrays) if by == "record" else arrays
        dtype, shape = ragged.layout_of(name, examples, "padded")
        if dtype.kind in "biu" and not _holds(dtype, fill):
            dtype = np.result_type(dtype, np.asarray(fill))
        width = max(map(len, arrays), default=0)
        result = np.full((len(arrays), width, *shape), fill, dtype)
        for row, array in zip(result, arrays, strict=True):
            if len(array):
                row[slice(len(array)) if side == "right" else slice(-len(array), None)] = array
        return result

    def mask(self, name: str | None = None, side: Side = "right", *, by: PaddedBy = "record") -> np.ndarray:
        """Which steps of each window are real and not padding: those of `step_ids`, or those of one field.

        For other batches, which places of `padded` with the same arguments are real.
        """
        _check_padding(side, by)
        if name is not None and not self._all_lack(name):
            self._known_path(name)
        if by == "record" and self._set.meta.step_ids is not None:
            return self._step_ids_of(name) >= 0
        if by == "record" and name is None:
            return np.ones(len(self), bool)
        lengths = np.diff(self.offsets) if name is None or by == "unit" else self.lengths(name)
        mask = np.arange(lengths.max(initial=0)) < lengths[:, None]
        return mask if side == "right" else mask[:, ::-1].copy()

    def packed(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """An array field end to end, and int32 offsets: record `i` is `values[offsets[i]:offsets[i + 1]]`.

        A record that lacks the field adds nothing.
        """
        arrays = self._arrays(name)
        return ragged.packed(arrays, *ragged.layout_of(name, self._examples(name, arrays), "packed"))

    @property
    def ids(self) -> np.ndarray:
        """The records' ids, which are never reused; -1 before they are written."""
        return self._set.metadata("ids")

    @property
    def step_ids(self) -> np.ndarray:
        """The id of each step of each window, as [n, steps] with -1 for padding; for other batches, `ids`.

        `update` and `update_priorities` take them in this shape. Where the fields of a `Window` have
        different offsets, the steps are those of all offsets, in ascending order.
        """
        return self.ids if self._set.meta.step_ids is None else self._set.meta.step_ids

    @property
    def priorities(self) -> np.ndarray:
        """The records' priorities at the time of the read."""
        return self._set.metadata("priorities")

    @property
    def versions(self) -> np.ndarray:
        """The records' versions; -1 where there is none."""
        return self._set.metadata("versions")

    @property
    def groups(self) -> np.ndarray:
        """The records' group keys; None where there is none."""
        return self._set.metadata("groups")

    @property
    def group_sizes(self) -> np.ndarray:
        """How many members each record's group has when complete; 0 without a group or a `group_size`."""
        return self._set.metadata("group_sizes")

    @property
    def episodes(self) -> np.ndarray:
        """A number for each episode, unique across the buffer; -1 where there is none."""
        return self._set.metadata("episodes" if self._set.meta.episode_keys is None else "episode_keys")

    @property
    def uses(self) -> np.ndarray:
        """How often each record was leased or sampled, this read included."""
        return self._set.metadata("uses").astype(np.int64, copy=False)

    @property
    def probabilities(self) -> np.ndarray:
        """The chance of each pick in one random draw; NaN if the strategy is not random."""
        return self._set.metadata("probabilities")

    @property
    def weights(self) -> np.ndarray:
        """Importance weights over the largest possible one; 1 unless the strategy is prioritized."""
        return self._set.metadata("weights")

    @property
    def sources(self) -> np.ndarray:
        """For a batch from `mix`, the place of each record's reader in the list."""
        return self._set.metadata("sources")

    @property
    def reasons(self) -> np.ndarray:
        """For a batch from `set_aside`, why each record is set aside; None in other batches."""
        return self._set.metadata("reasons")

    @property
    def offsets(self) -> np.ndarray:
        """Unit `i` is the records from `offsets[i]` up to `offsets[i + 1]`."""
        return self._set.unit_offsets()

    @property
    def cursor(self) -> str | None:
        """For a batch from a buffer's `scan`, text with which `scan(after=)` goes on after it."""
        return str(self._cursor) if hasattr(self, "_cursor") else None

    def select(self, mask_or_indices: Any) -> "Batch":
        """A part of the batch with its metadata, chosen by a boolean mask, indices or a slice."""
        empty = isinstance(mask_or_indices, list | tuple) and not mask_or_indices
        chosen = list(mask_or_indices) if isinstance(mask_or_indices, tuple) else mask_or_indices
        rows = np.atleast_1d(np.arange(self._set.length)[slice(0) if empty else chosen])
        part = self._set.take(rows)
        if self._set.offsets is not None:
            units = np.searchsorted(self._set.offsets, rows, side="right")
            part.offsets = np.append(np.flatnonzero(np.diff(units, prepend=-1)), len(rows))
        if self._set.meta.group_sizes is not None:
            part.meta.group_sizes = self._sizes_of_groups_in(rows)
        return _with_empties(part, self._empties_for_parts())

    def units(self) -> "list[Batch]":
        """One batch for each unit of the read, such as a group or an episode."""
        units, empties = [], self._empties_for_parts()
        for start, stop in itertools.pairwise(self.offsets.tolist()):
            unit = self._set.take(np.arange(start, stop))
            unit.offsets = None if self._set.offsets is None else np.array([0, stop - start])
            units.append(_with_empties(unit, empties))
        return units

    def split(self, parts: int, balance: str | None = "tokens", *, whole_units: bool = True) -> "list[Batch]":
        """Exactly `parts` batches with nearly equal total length of the field `balance`; units stay whole.

        With None they have nearly equally many records. A part is empty only if there are too few units.
        `whole_units=False` deals out single records, which is more even where there are few units.
        """
        parts, sizes = (
            whole_number("parts", parts),
            np.diff(self.offsets if whole_units else range(len(self) + 1)),
        )
        lengths = np.ones(len(self)) if balance is None else self._lengths_to_count(balance)
        totals = np.bincount(np.repeat(np.arange(len(sizes)), sizes), lengths, len(sizes))
        owners = np.repeat(dividing.balanced(totals, parts), sizes)
        return [self.select(owners == part) for part in range(parts)]

    def microbatches(self, budget: Mapping[str, float]) -> "list[Batch]":
        """The records in order, in batches whose total lengths fit a budget such as `{"tokens": 8192}`.

        A unit is cut only if it does not fit by itself, and a record that does not fit comes alone.
        """
        limits = dividing.parse_budget(budget)
        lengths = np.stack([self._lengths_to_count(name) for name in limits], axis=1)
        cuts = dividing.cuts(lengths, np.array(list(limits.values())), self.offsets)
        return [self.select(slice(*bounds)) for bounds in itertools.pairwise(cuts)]

    def with_columns(self, /, **columns: Any) -> "Batch":
        """A batch with these fields added or replaced, and the same metadata."""
        added = columns_of_mapping(columns, _ANY_SIZE)
        if added and _common_length(added) != self._set.length:
            raise RecordError(
                f"the batch has {self._set.length} records, but {list(columns)} have another length"
            )
        kept = {path: column for path, column in self._set.columns.items() if path[0] not in columns}
        empties = {name: empty for name, empty in self._inherited.items() if name not in columns}
        return _with_empties(self._set.with_columns(kept | added), empties)

    def to_torch(self, device: Any = None, float_dtype: Any = None) -> dict[str, Any]:
        """The fields as tensors where they are numeric, and as lists by record where they do not stack.

        They are on the CPU by default, or on the device of the buffer that they were read from.
        """
        return convert.to_torch(
            self._for_torch(), self._set.device if device is None else device, float_dtype
        )

    def to_jax(self, device: Any = None) -> dict[str, Any]:
        """Like `to_torch`, with JAX arrays. `device` may also be a sharding."""
        return convert.to_jax(self._for_jax(), device)

    def to(self, device: Any, *, non_blocking: bool = False) -> "Batch":
        """The same batch with a copy of its fields on a device, which `to_torch()` then gives as it is.

        For a device or sharding of JAX, `to_jax()` does. `non_blocking` is as in PyTorch.
        """
        records = self._set.with_columns(self._set.columns)
        if convert.is_for_jax(device):
            return _Placed(records, self._inherited, None, self.to_jax(device))
        records.device = device
        tensors = convert.to_torch(self._for_torch(), device, None, non_blocking)
        return _Placed(records, self._inherited, tensors, None)

    def to_tensordict(self, device: Any = None, float_dtype: Any = None) -> Any:
        """The fields as a `TensorDict` with one row for each record, and jagged tensors for ragged arrays."""
        device = self._set.device if device is None else device
        return convert.to_tensordict(self._for_torch(), len(self), device, float_dtype)

    def to_arrow(self) -> Any:
        """The fields as a `pyarrow.Table`, with nulls for gaps."""
        return convert.to_arrow({name: self.get(name) for name in self.keys()})

    def __reduce__(self) -> tuple[Any, ...]:
        own = self._set
        arguments = (
            codec.encode(own.columns, own.length),
            own.length,
            own.meta.given(),
            own.offsets,
            own.ragged,
        )
        slots = {"_cursor": self.cursor, "_empties": self._inherited}
        slots = {name: value for name, value in slots.items() if value}
        return _unpickle, arguments, (None, slots) if slots else None

    def _sizes_of_groups_in(self, rows: np.ndarray) -> np.ndarray:
        """A group that was here whole shrinks with the selection, or a buffer would wait for the rest."""
        keys, sizes = self.groups.tolist(), self.group_sizes.tolist()
        numbers, seen = [], Counter[Any]()
        for key, size in zip(keys, sizes, strict=True):
            numbers.append((key, seen[key] // max(size, 1)))  # a key is free again once its group is full
            seen[key] += 1
        before, after = Counter(numbers), Counter(numbers[row] for row in rows)
        whole = [before[number] == size for number, size in zip(numbers, sizes, strict=True)]
        return np.array([after[numbers[row]] if whole[row] else sizes[row] for row in rows], np.int64)

    def _known_path(self, name: str) -> Path:
        if not isinstance(name, str):
            raise TypeError(
                f"a batch is indexed by field name; for records use select({name!r}) or records()"
            )
        path = self._set.path_of(name)
        if path is None and self._set.length:
            raise MissingFieldError(unknown("field", name, map(".".join, self._set.columns)))
        return path or (name,)

    def _for_torch(self) -> dict[str, Any]:
        """Like `get` for each field, but what is on a device stays there."""
        found, ragged = {}, self._set.ragged
        for path, column in self._set.columns.items():
            if len(path) == 1 and column.kind != OBJECT and path not in ragged:
                found[path[0]] = column.values if column.tensor is None else column.tensor
            elif path[0] not in found:
                found[path[0]] = self._column(path[:1], None, or_tensor=True)
        return found

    def _for_jax(self) -> dict[str, Any]:
        return {name: self._column((name,), None) for name in self.keys()}

    def _column(self, path: Path, fill: Any, or_tensor: bool = False) -> Any:
        own = self._set.columns.get(path)
        if own is not None and own.kind != OBJECT and path not in self._set.ragged:
            # Every record has it, so none has anything below it.
            return own.tensor if or_tensor and own.tensor is not None else own.values
        below = self._set.below(path)
        if below and path not in below:
            children = dict.fromkeys(other[len(path)] for other in below)
            return {child: self._column((*path, child), fill, or_tensor) for child in children}
        trimmed = {other[len(path) - 1 :]: column for other, column in below.items()}
        items = [record.get(path[-1], MISSING) for record in records_of(trimmed, self._set.length)]
        gaps = [index for index, item in enumerate(items) if item is MISSING]
        if gaps and fill is MISSING:
            raise MissingFieldError(
                f"{len(gaps)} of {self._set.length} records lack the field {'.'.join(path)!r}, "
                f"first record {gaps[0]}: use get(name, fill) or present(name)"
            )
        if path not in self._set.ragged and (array := _stacked_with_fill(items, fill)) is not None:
            return array
        return [fill if item is MISSING else item for item in items]

    def _all_lack(self, name: str) -> bool:
        """Whether no record has a field that is declared, or that the whole had. Others could be typos."""
        known = itertools.chain(self._inherited, map(".".join, self._set.ragged))
        return isinstance(name, str) and name not in self and name in known

    def _with_gaps(self, name: str) -> Any:
        """A column with None for the records that lack it."""
        return [None] * len(self) if self._all_lack(name) else self._column(self._known_path(name), None)

    def _examples(self, name: str, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """The arrays that give the field's dtype and shape."""
        if not arrays and isinstance(column := self._with_gaps(name), np.ndarray) and column.ndim > 1:
            return [column.reshape(0, *column.shape[2:])]
        return [self._inherited[name]] if name in self._inherited and not any(map(len, arrays)) else arrays

    def _arrays(self, name: str) -> list[np.ndarray]:
        return ragged.arrays_of(name, self._with_gaps(name))

    def _arrays_by_unit(self, name: str, fill: Any, side: Side) -> list[np.ndarray]:
        column = self._with_gaps(name)
        if isinstance(column, dict):
            example = f"{name}.{next(iter(column))}"
            raise RecordError(f"field {name!r} is a mapping: pad each of its fields, such as {example!r}")
        values = column if isinstance(column, np.ndarray) else self.padded(name, fill, side)
        return [values[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]

    def _step_ids_of(self, name: str | None) -> np.ndarray:
        places = self._set.meta.places
        if name is None or places is None:
            return self.step_ids
        related = (own for own in places if f"{name}.".startswith(f"{own}.") or own.startswith(f"{name}."))
        found = {places[own] for own in related}
        if len(found) != 1:
            raise RecordError(f"field {name!r} has no one list of offsets: ask for one of {list(places)}")
        return self.step_ids[:, list(found.pop())]

    def _lengths_to_count(self, name: str) -> np.ndarray:
        return ragged.lengths_of(name, self._with_gaps(name))

    @property
    def _inherited(self) -> ragged.Empties:
        return getattr(self, "_empties", {})

    def _empties_for_parts(self) -> ragged.Empties:
        return ragged.empties_of(self._set.columns) | self._inherited


class _Placed(Batch):
    """What `Batch.to` gives."""

    __slots__ = ("arrays", "tensors")

    def __init__(
        self,
        records: ColumnSet,
        empties: ragged.Empties,
        tensors: dict[str, Any] | None,
        arrays: dict[str, Any] | None,
    ) -> None:
        self._set, self._empties, self.tensors, self.arrays = records, empties, tensors, arrays

    def _for_torch(self) -> dict[str, Any]:
        return self.tensors or super()._for_torch()

    def _for_jax(self) -> dict[str, Any]:
        return self.arrays or super()._for_jax()

    def to_torch(self, device: Any = None, float_dtype: Any = None) -> dict[str, Any]:
        if self.tensors and device is None and float_dtype is None:
            return dict(self.tensors)
        return super().to_torch(device, float_dtype)

    def to_jax(self, device: Any = None) -> dict[str, Any]:
        return dict(self.arrays) if self.arrays and device is None else super().to_jax(device)


def _check_padding(side: Side, by: PaddedBy) -> None:
    for name, given, choices in (("side", side, get_args(Side)), ("by", by, get_args(PaddedBy))):
        if given not in choices:
            raise ConfigError(unknown(name, given, choices))


def _common_length(columns: Columns) -> int:
    lengths = {column.shape[0] for column in columns.values()}
    if len(lengths) > 1:
        listed = ", ".join(f"{'.'.join(path)!r} has {c.shape[0]}" for path, c in columns.items())
        raise RecordError(f"columns differ in length: {listed}")
    return lengths.pop() if lengths else 0


def _holds(dtype: np.dtype[Any], value: Any) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.all(np.asarray(value).astype(dtype) == value))


def _stacked_with_fill(items: list[Any], fill: Any) -> np.ndarray | None:
    present = [item is not MISSING for item in items]
    if not any(present):
        return stacked([fill] * len(items))
    array = stacked([item for item in items if item is not MISSING])
    if array is None or all(present):
        return array
    filler = stacked([fill])
    if filler is None or filler.shape[1:] not in ((), array.shape[1:]):
        return None
    exact = array.dtype.kind not in "biu" or _holds(array.dtype, fill)
    dtype = array.dtype if exact else common_dtype({array.dtype, filler.dtype})
    result = np.full((len(items), *array.shape[1:]), fill, dtype)
    result[present] = array
    return result


def batch_of(records: ColumnSet, kind: type[Batch] = Batch) -> Batch:
    batch = kind.__new__(kind)
    batch._set = records  # noqa: SLF001 (this and `columns_of` are the way in and out for the core)
    return batch


def _with_empties(records: ColumnSet, empties: ragged.Empties) -> Batch:
    batch = batch_of(records)
    batch._empties = empties  # noqa: SLF001
    return batch


def with_cursor(batch: Batch, cursor: object) -> Batch:
    batch._cursor = cursor  # noqa: SLF001
    return batch


def columns_of(batch: Batch) -> ColumnSet:
    return batch._set  # noqa: SLF001


def _unpickle(
    data: bytes, length: int, meta: dict[str, Any], offsets: np.ndarray | None, ragged: frozenset[Path]
) -> Batch:
    if "episodes" in meta and meta["episodes"].dtype == object:  # 0.1.0 kept a write's keys under this name
        meta["episode_keys"] = meta.pop("episodes")
    return batch_of(ColumnSet(codec.decode(data)[0], length, Metadata(**meta), offsets, ragged).copy())
