"""Turns the arguments of `write` into one checked batch that carries its metadata."""

from collections.abc import Iterable
from enum import Enum
from typing import Any

import msgspec
import numpy as np

from rollstore._base.errors import RecordError
from rollstore._batches.batch import Batch, columns_of
from rollstore._records import foreign
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import bad_field, columns_of_mapping, columns_of_records, listed_records
from rollstore._records.values import Limits, Unsupported, as_array, as_mapping, plain_value

_PLAIN_ITEMS = frozenset({int, float, str, type(None), np.int64, np.float32, np.float64})


class WriteOptions(msgspec.Struct, gc=False):
    """The keywords of one `write`, not yet checked. None means that one was not given."""

    version: Any = None
    episode: Any = None
    priority: Any = None
    group: Any = None
    group_size: Any = None
    key: Any = None
    timeout: Any = None


def ready_to_write(data: ColumnSet) -> ColumnSet:
    """The same records with the metadata that a write keeps. It is checked, since callers can edit it."""
    batch, count, given = ColumnSet(data.columns, data.length), data.length, data.meta
    meta = batch.meta
    if given.priorities is not None:
        meta.priorities = priorities = data.metadata("priorities").copy()
        finite_priorities(np.where(np.isnan(priorities), 0, priorities), count)
    if given.versions is not None:
        meta.versions = _whole_numbers("version", given.versions, count, absent=-1)
    if given.groups is not None:
        meta.groups = _keys("group", given.groups, count)
    if given.group_sizes is not None:
        meta.group_sizes = np.maximum(given.group_sizes, 0)
    if given.episode_keys is not None or given.episodes is not None:
        meta.episode_keys = _episode_keys(data) if given.episode_keys is None else given.episode_keys.copy()
        meta.episodes, meta.steps, meta.previous_steps = given.episodes, given.steps, given.previous_steps
    return batch


def _episode_keys(read: ColumnSet) -> np.ndarray:
    """As bytes, the episodes of a batch that was read cannot meet the caller's own int and str keys."""
    order = np.argsort(read.metadata("episodes"), kind="stable")
    episodes, ids = read.metadata("episodes")[order], read.metadata("ids")[order]
    shuffled = ((np.diff(episodes) == 0) & (np.diff(ids) <= 0) & (episodes[1:] >= 0)).any()
    if read.offsets is None and (shuffled or not np.isnan(read.metadata("probabilities")).all()):
        return np.full(len(read), None)  # linking these would invent an order of steps
    pairs = zip(read.metadata("origins").tolist(), read.metadata("episodes").tolist(), strict=True)
    return np.array(
        [None if episode < 0 else b"%x-%d" % (origin, episode) for origin, episode in pairs], object
    )


def to_columns(data: Any, limits: Limits) -> ColumnSet:
    if isinstance(data, Batch):
        return ready_to_write(columns_of(data))
    if type(data) is dict:
        records = [data]
    elif type(data) is list:
        records = data
    elif foreign.is_tensordict(data):
        if data.batch_dims:
            return ColumnSet(columns_of_mapping(data, limits), len(data))
        records = [data]
    elif as_mapping(data) is not None:
        records = [data]
    else:
        records = listed_records(data, "write takes a record, a sequence of records or a Batch")
    return ColumnSet(columns_of_records(records, limits), len(records))


def attach_metadata(batch: ColumnSet, options: WriteOptions) -> None:
    meta, count = batch.meta, batch.length
    if options.priority is not None:
        meta.priorities = finite_priorities(options.priority, count)
    if options.version is not None:
        meta.versions = _whole_numbers("version", options.version, count, absent=-1)
    if options.group is not None:
        meta.groups, meta.group_sizes = _keys("group", options.group, count), None
    if options.group_size is not None:
        if meta.groups is None:
            raise RecordError("group_size needs a group. Nothing was written.")
        meta.group_sizes = _whole_numbers("group_size", options.group_size, count, absent=0)
    if options.episode is not None:
        keys = _keys("episode", options.episode, count)
        # Keys that join several episodes that were read are an order to link them.
        if meta.steps is not None and len(set(keys)) != len(set(batch.metadata("episode_keys"))):
            meta.steps = meta.previous_steps = None
        meta.episode_keys = keys


def _array_of(name: str, value: Any, dtype: Any) -> np.ndarray:
    """A new array from one value, a sequence or any library's array."""
    is_plain = type(value) in _PLAIN_ITEMS or (type(value) is np.ndarray and not value.dtype.hasobject)
    try:
        return np.array(value if is_plain else _for_numpy(value), dtype)
    except Unsupported as error:
        raise RecordError(f"{name}: {error}. Nothing was changed.") from None
    except (TypeError, ValueError, OverflowError, RecursionError):
        raise RecordError(f"{name} cannot be {value!r}. Nothing was changed.") from None


def _for_numpy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value if set(map(type, value)) <= _PLAIN_ITEMS else [_for_numpy(item) for item in value]
    if foreign.is_wrapped(value):
        return _for_numpy(value.tolist())
    array = as_array(value)
    if array is None:
        return plain_value(value)
    if array.dtype == object:
        return _for_numpy(array.tolist()) if array.ndim else plain_value(array.item())
    return array if array.ndim else array[()]


def _one_or_each(name: str, value: Any, count: int, dtype: Any = None) -> np.ndarray:
    array = _array_of(name, value, dtype)
    if array.ndim == 0:
        return np.full(count, array, array.dtype)
    if array.shape not in ((count,), (count, 1)):
        raise RecordError(
            f"{name} takes one value or one for each of the {count} records, got shape {array.shape}. "
            "Nothing was changed."
        )
    return array.reshape(count)


def finite_priorities(value: Any, count: int) -> np.ndarray:
    priorities = _one_or_each("priority", value, count, np.float64)
    finite = np.isfinite(priorities)
    if np.count_nonzero(finite) < count:
        index = finite.argmin()
        raise RecordError(
            f"record {index}: the priority {priorities[index]} is not finite. Nothing was changed."
        )
    return priorities


def _whole_numbers(name: str, value: Any, count: int, absent: int) -> np.ndarray:
    items = _one_or_each(name, value, count, object).tolist()
    for index, item in enumerate(items):
        if item is None:
            items[index] = absent
        elif isinstance(item, bool) or not isinstance(item, int | np.integer) or not 0 <= int(item) < 2**53:
            if not (
                name == "version" and np.isscalar(item) and item == absent
            ):  # as `batch.versions` shows none
                raise bad_field(
                    index, (), f"{name} must be a whole number of at least {absent + 1}, got {item!r}"
                )
        elif item == absent:
            raise bad_field(index, (), f"{name} must be at least {absent + 1}")
    return np.array(items, np.int64)


def plain_key(name: str, key: Any) -> int | str:
    if isinstance(key, int | np.integer) and not isinstance(key, bool) and -(2**63) <= int(key) < 2**63:
        return int(key)
    if isinstance(key, str) and key.encode(errors="replace").decode() == key:
        return str.__str__(key)
    if (value := plain_value(key)) is not key:
        return plain_key(name, value)
    raise RecordError(f"{name} must be a str or a 64-bit int, got {key!r}. Nothing was written.")


def _keys(name: str, value: Any, count: int) -> np.ndarray:
    if isinstance(value, int | str):
        return np.full(count, np.array(plain_key(name, value), object), object)
    keys = _one_or_each(name, value, count, object).tolist()
    return np.array([None if key is None else plain_key(name, key) for key in keys], object)


def record_ids(ids: Any) -> np.ndarray:
    if type(ids) is np.ndarray and ids.dtype == np.int64 and ids.ndim == 1:
        return ids
    # NumPy would take a set or a generator for one value.
    is_collection = isinstance(ids, Iterable) and not isinstance(ids, Enum) and not foreign.is_wrapped(ids)
    if is_collection and not any(hasattr(type(ids), name) for name in ("__array__", "__dlpack__")):
        ids = listed_records(ids, "ids must be whole numbers")
    array = _array_of("ids", ids, None)
    if array.size and array.dtype.kind not in "iu":
        raise RecordError(f"ids must be whole numbers, got dtype {array.dtype}. Nothing was changed.")
    return array.astype(np.int64).reshape(-1)
