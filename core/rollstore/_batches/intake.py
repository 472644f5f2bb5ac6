"""Turns the arguments of `write` into one checked batch that carries its metadata."""

from collections.abc import Iterable
from enum import Enum
from typing import Any

import msgspec
import numpy as np

from rollstore._base.errors import RecordError
from rollstore._batches.batch import Batch, columns_of
from rollstore._batches.per_record import array_of, episode_keys_of, keys_of, one_or_each
from rollstore._batches.per_record import plain_key as plain_key
from rollstore._records import foreign
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import bad_field, columns_of_mapping, columns_of_records, listed_records
from rollstore._records.values import Limits, as_mapping


class WriteOptions(msgspec.Struct, gc=False):
    """The keywords of one `write`, not yet checked. None means that one was not given."""

    version: Any = None
    episode: Any = None
    priority: Any = None
    group: Any = None
    group_size: Any = None
    key: Any = None
    timeout: Any = None
    attempt: Any = None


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
        meta.groups = keys_of("group", given.groups, count)
    meta.attempts = given.attempts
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


def to_columns(data: Any, limits: Limits, stacks_large: bool = True) -> ColumnSet:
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
    return ColumnSet(columns_of_records(records, limits, stacks_large), len(records))


def attach_metadata(batch: ColumnSet, options: WriteOptions) -> None:
    meta, count = batch.meta, batch.length
    if options.priority is not None:
        meta.priorities = finite_priorities(options.priority, count)
    if options.version is not None:
        meta.versions = _whole_numbers("version", options.version, count, absent=-1)
    if options.group is not None:
        meta.groups, meta.group_sizes = keys_of("group", options.group, count), None
    if options.group_size is not None:
        if meta.groups is None:
            raise RecordError("group_size needs a group. Nothing was written.")
        meta.group_sizes = _whole_numbers("group_size", options.group_size, count, absent=0)
    if options.attempt is not None:
        if meta.groups is None:
            raise RecordError("attempt needs a group. Nothing was written.")
        meta.attempts = _whole_numbers("attempt", options.attempt, count, absent=-1).clip(0)
    if options.episode is not None:
        keys = episode_keys_of(options.episode, count)
        # Keys that join several episodes that were read are an order to link them.
        if meta.steps is not None and len(set(keys)) != len(set(batch.metadata("episode_keys"))):
            meta.steps = meta.previous_steps = None
        meta.episode_keys = keys


def finite_priorities(value: Any, count: int) -> np.ndarray:
    priorities = one_or_each("priority", value, count, np.float64)
    finite = np.isfinite(priorities)
    if np.count_nonzero(finite) < count:
        index = finite.argmin()
        raise RecordError(
            f"record {index}: the priority {priorities[index]} is not finite. Nothing was changed."
        )
    return priorities


def _whole_numbers(name: str, value: Any, count: int, absent: int) -> np.ndarray:
    items = one_or_each(name, value, count, object).tolist()
    for index, item in enumerate(items):
        if item is None:
            items[index] = absent
        elif isinstance(item, bool) or not isinstance(item, int | np.integer) or not 0 <= int(item) < 2**53:
            if not (
                name == "version" and np.isscalar(item) and item == absent
            ):  # as `batch.versions` shows none
                raise bad_field(
                    index, (), f"{name} must be a whole number from {absent + 1} to 2**53 - 1, got {item!r}"
                )
        elif item == absent:
            raise bad_field(index, (), f"{name} must be at least {absent + 1}")
    return np.array(items, np.int64)


def record_ids(ids: Any) -> np.ndarray:
    if type(ids) is np.ndarray and ids.dtype == np.int64 and ids.ndim == 1:
        return ids
    return shaped_ids(ids).reshape(-1)


def ids_with_priorities(ids: Any, priorities: Any) -> tuple[np.ndarray, np.ndarray]:
    """Ids of the shape [n, steps] take a priority for each step or for each row. Padding is left out."""
    checked = shaped_ids(ids)
    if checked.ndim != 2:
        if not np.count_nonzero(checked < 0):
            return checked.reshape(-1), finite_priorities(priorities, checked.size)
        checked = checked.reshape(-1, 1)
    values = array_of("priority", priorities, np.float64)
    if values.shape in (checked.shape, (*checked.shape, 1), (checked.size,), (checked.size, 1)):
        values = values.reshape(checked.shape)
    elif values.shape in ((), (len(checked),), (len(checked), 1)):
        values = np.broadcast_to(values.reshape(-1, 1), checked.shape)
    else:
        raise RecordError(
            f"ids of the shape {checked.shape} take a priority for each or for each row, got shape "
            f"{values.shape}. Nothing was changed."
        )
    real = checked >= 0
    return checked[real], finite_priorities(np.where(real, values, 0).ravel(), real.size)[real.ravel()]


def shaped_ids(ids: Any) -> np.ndarray:
    if type(ids) is np.ndarray and ids.dtype == np.int64:
        return ids
    # NumPy would take a set or a generator for one value.
    is_collection = isinstance(ids, Iterable) and not isinstance(ids, Enum) and not foreign.is_wrapped(ids)
    if is_collection and not any(hasattr(type(ids), name) for name in ("__array__", "__dlpack__")):
        ids = listed_records(ids, "ids must be whole numbers")
    array = array_of("ids", ids, None)
    if array.size and array.dtype.kind not in "iu":
        raise RecordError(f"ids must be whole numbers, got dtype {array.dtype}. Nothing was changed.")
    return array.astype(np.int64)
