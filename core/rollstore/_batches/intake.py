"""Turns the arguments of `write` into one checked batch that carries its metadata."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rollstore._base.errors import RecordError
from rollstore._batches.batch import Batch
from rollstore._records.columns import OBJECT, bad_field, columns_of_records
from rollstore._records.values import MISSING, Limits, as_array, as_mapping, size_of

END_FLAGS = ("terminated", "truncated")
_KEPT_METADATA = ("priorities", "versions", "groups", "group_sizes", "episodes")


def ready_to_write(data: Batch) -> Batch:
    """A new batch with the metadata that a write keeps. It is checked, since callers can edit the arrays."""
    batch, count = Batch._of(data._columns, data._length), data._length
    meta = batch._meta = {name: data._metadata(name).copy() for name in _KEPT_METADATA if name in data._meta}
    if "priorities" in meta:
        finite_priorities(np.where(np.isnan(meta["priorities"]), 0, meta["priorities"]), count)
    if "versions" in meta:
        _whole_numbers("version", meta["versions"], count, absent=-1)
    if "groups" in meta:
        meta["groups"] = _keys("group", meta["groups"], count)
    if "group_sizes" in meta:
        meta["group_sizes"] = np.maximum(meta["group_sizes"], 0)
    if "episodes" in meta and meta["episodes"].dtype != object:
        meta["episodes"] = _episode_keys(data)
    return batch


def _episode_keys(read: Batch) -> np.ndarray:
    """As bytes, the episodes of a batch that was read cannot meet the caller's own int and str keys."""
    order = np.argsort(read.episodes, kind="stable")
    episodes, ids = read.episodes[order], read.ids[order]
    shuffled = ((np.diff(episodes) == 0) & (np.diff(ids) <= 0) & (episodes[1:] >= 0)).any()
    if read._offsets is None and (shuffled or not np.isnan(read.probabilities).all()):
        return np.full(len(read), None)  # linking these would invent an order of steps
    pairs = zip(read._metadata("origins").tolist(), read.episodes.tolist(), strict=True)
    return np.array([None if number < 0 else b"%x-%d" % (origin, number) for origin, number in pairs], object)


def to_batch(data: Any, limits: Limits) -> Batch:
    if isinstance(data, Batch):
        return ready_to_write(data)
    if as_mapping(data) is not None:
        records = [data]
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes):
        records = list(data)
    else:
        raise RecordError(
            f"write takes a record, a sequence of records or a Batch, got {type(data).__name__}"
        )
    return Batch._of(columns_of_records(records, limits), len(records))


def attach_metadata(batch: Batch, priority: Any, version: Any, group: Any, size: Any, episode: Any) -> None:
    meta, count = batch._meta, len(batch)
    if priority is not None:
        meta["priorities"] = finite_priorities(priority, count)
    if version is not None:
        meta["versions"] = _whole_numbers("version", version, count, absent=-1)
    if group is not None:
        meta["groups"] = _keys("group", group, count)
        meta.pop("group_sizes", None)
    if size is not None:
        if "groups" not in meta:
            raise RecordError("group_size needs a group. Nothing was written.")
        meta["group_sizes"] = _whole_numbers("group_size", size, count, absent=0)
    if episode is not None:
        meta["episodes"] = _keys("episode", episode, count)


def _one_or_each(name: str, value: Any, count: int, dtype: Any = None) -> np.ndarray:
    tensor = as_array(value)
    try:
        array = np.array(value if tensor is None else tensor, dtype)
    except (TypeError, ValueError, OverflowError):
        raise RecordError(f"{name} cannot be {value!r}. Nothing was changed.") from None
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
            if not (name == "version" and item == absent):  # as `batch.versions` shows none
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
    raise RecordError(f"{name} must be a str or a 64-bit int, got {key!r}. Nothing was written.")


def _keys(name: str, value: Any, count: int) -> np.ndarray:
    if isinstance(value, int | str):
        return np.full(count, np.array(plain_key(name, value), object), object)
    keys = _one_or_each(name, value, count, object).tolist()
    return np.array([None if key is None else plain_key(name, key) for key in keys], object)


def record_ids(ids: Any) -> np.ndarray:
    if type(ids) is np.ndarray and ids.dtype == np.int64 and ids.ndim == 1:
        return ids
    tensor = as_array(ids)
    array = np.asarray(list(ids) if isinstance(ids, Iterable) else ids) if tensor is None else tensor
    if array.size and array.dtype.kind not in "iu":
        raise RecordError(f"ids must be whole numbers, got dtype {array.dtype}. Nothing was changed.")
    return array.astype(np.int64).reshape(-1)


def measure(batch: Batch, limits: Limits) -> np.ndarray:
    """Payload bytes of each record, or one number for all. Refuses records past the limits."""
    fixed, varying = 0, []
    for column in batch._columns.values():
        if column.kind == OBJECT:
            varying.append(list(map(size_of, column.values)))
        else:
            fixed += column.values.nbytes // batch._length
    sizes = np.sum(varying, axis=0) + fixed if varying else np.array([fixed])
    if (sizes.max() if varying else fixed) > limits.record_bytes:
        reason = f"{sizes.max():,} bytes is more than limits.record_bytes = {limits.record_bytes:,}"
        raise bad_field(int(sizes.argmax()), (), reason)
    if len(batch._columns) > limits.fields:
        counts = sum(column.present().astype(int) for column in batch._columns.values())
        if np.max(counts) > limits.fields:
            raise bad_field(int(np.argmax(counts)), (), f"more than limits.fields = {limits.fields} fields")
    return sizes


def flag(batch: Batch, name: str) -> np.ndarray:
    """An end flag of each record; false where it is missing."""
    column = batch._columns.get((name,))
    if column is None:
        return np.zeros(len(batch), bool)
    if column.kind != OBJECT and column.values.size == len(batch) and column.values.dtype.kind in "biuf":
        return column.values.reshape(-1).astype(bool)
    items = [np.asarray(False if item is MISSING or item is None else item) for item in column.items()]
    for index, item in enumerate(items):
        if item.size != 1 or item.dtype.kind not in "biuf":
            raise bad_field(index, (name,), f"a step of an episode needs one flag, got {item!r}")
    return np.array([bool(item) for item in items], bool)


def lacking(batch: Batch, names: Iterable[str]) -> np.ndarray:
    """A mask of the records in which one of the fields is missing or None."""
    mask = np.zeros(len(batch), bool)
    for name in names:
        mask |= ~batch.present(name)
        column = batch._columns.get(batch._path(name) or ())
        if column is not None and column.kind == OBJECT:
            mask |= np.array([item is None for item in column.values], bool)
    return mask
