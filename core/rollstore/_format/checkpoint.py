"""The state as bytes, for checkpoints in the log and for snapshots."""

from array import array
from collections import OrderedDict
from typing import Any

import msgspec
import numpy as np

from rollstore._base.errors import CorruptionError
from rollstore._format import entries
from rollstore._format.settings import Settings
from rollstore._format.state.groups import Group
from rollstore._format.state.state import EntryId, Handle, Held, State, Stream, Totals
from rollstore._format.state.validity import check_state
from rollstore._tables.table import Table, as_run


class _TableImage(msgspec.Struct):
    ids: np.ndarray  # the start and length of each run of ids
    defaults: dict[str, int | float]
    columns: dict[str, np.ndarray]


class _Image(msgspec.Struct):
    position: int
    revision: int
    settings: Settings
    next_id: int
    stream: Stream
    totals: Totals
    handles: dict[int, Handle]
    parked: list[tuple[EntryId, entries.Write]]
    delays: dict[int, Held]
    recent_keys: list[tuple[entries.Key, tuple[int, int]]]
    leases_single_records: bool
    ratio_start: tuple[int, int]
    checkpoint_covers: int
    checkpoint_keys: list[str]
    checkpoint_size: int
    records: _TableImage
    chunks: _TableImage
    counts: tuple[int, int, int]
    subscriptions: dict[str, list[int]]
    groups: dict[int, Group]
    open_groups: list[int]
    next_group: int
    open_episodes: dict[int, list[tuple[Any, tuple[int, int]]]]
    intact_episodes: np.ndarray


_COPIED = [
    "position",
    "revision",
    "settings",
    "next_id",
    "stream",
    "totals",
    "delays",
    "leases_single_records",
    "ratio_start",
    "checkpoint_covers",
    "checkpoint_keys",
    "checkpoint_size",
]
_unpack = entries.decoder(_Image).decode


def dump(state: State) -> bytes:
    records = state.records
    image = _Image(
        **{name: getattr(state, name) for name in _COPIED},
        handles=dict(state.handles.items()),
        parked=list(state.parked.items()),
        recent_keys=list(state.recent_keys.items()),
        records=_dump_table(records.table),
        chunks=_dump_table(state.chunks.table),
        counts=(records.count, records.bytes, records.consumed),
        subscriptions={name: each.counts for name, each in records.subscriptions.items()},
        groups=records.groups.by_number,
        open_groups=list(records.groups.open.values()),
        next_group=records.groups.next_number,
        open_episodes={handle: list(keys.items()) for handle, keys in records.episodes.open.items()},
        intact_episodes=np.array(list(records.episodes.intact), np.int64),
    )
    return entries.pack(image)


def load(data: bytes | memoryview, what: str) -> State:
    try:
        state = _state_of(_unpack(data))
        check_state(state)
    except (msgspec.DecodeError, ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise CorruptionError(f"{what} is malformed: {error}") from error
    return state


def _state_of(image: _Image) -> State:
    state = State()
    for name in _COPIED:
        setattr(state, name, getattr(image, name))
    state.handles = OrderedDict(image.handles)
    state.parked = dict(image.parked)
    state.recent_keys = OrderedDict(image.recent_keys)
    records, groups = state.records, state.records.groups
    records.subscribe(image.subscriptions)
    places = image.records.columns.get("place")
    _load_table(records.table, image.records, image.counts[0] if places is None else len(places))
    _load_table(state.chunks.table, image.chunks, len(image.chunks.columns.get("left", ())))
    records.count, records.bytes, records.consumed = image.counts
    for name, counts in image.subscriptions.items():
        records.subscriptions[name].counts = counts
    groups.by_number, groups.next_number = image.groups, image.next_group
    groups.open = {image.groups[number].key: number for number in image.open_groups}
    groups.followers = sum(max(group.counted - 1, 0) for group in image.groups.values())
    if image.groups:
        groups.number.array()
    records.episodes.open = {handle: dict(keys) for handle, keys in image.open_episodes.items()}
    _gather_steps(state, image.intact_episodes)
    return state


def _dump_table(table: Table) -> _TableImage:
    rows = as_run(table.living())
    ids = table.ids[rows]
    starts = np.flatnonzero(np.diff(ids, prepend=-2) != 1)
    # Columns with other than text for a name belong to this process alone.
    shared = {name: column for name, column in table.columns.items() if isinstance(name, str)}
    return _TableImage(
        np.stack([ids[starts], np.diff(starts, append=len(ids))], axis=1).reshape(-1),
        {name: column.default for name, column in shared.items()},
        {name: column.values[rows] for name, column in shared.items() if column.values is not None},
    )


def _load_table(table: Table, image: _TableImage, count: int) -> None:
    starts, lengths = image.ids.reshape(-1, 2).T
    entries.require(
        entries.is_int64(lengths) and sum(lengths.tolist()) == count and (lengths > 0).all(), "ids"
    )
    rows = table.append(np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum()))
    for name, default in image.defaults.items():
        column = table.columns[name]
        entries.require(
            column.dtype.type(default) == default and (name == "size" or default == column.default),
            "defaults",
        )
        column.default = default
    for name, values in image.columns.items():
        entries.require(values.dtype == table.columns[name].dtype and len(values) == count, "columns")
        table.columns[name].array()[rows] = values


def _gather_steps(state: State, numbers: np.ndarray) -> None:
    if len(numbers):
        table, episodes = state.records.table, state.records.episodes
        of_row = episodes.number[slice(0, table.end)]
        order = np.argsort(of_row, kind="stable")
        ids, of_row = table.ids[order], of_row[order]
        bounds = zip(of_row.searchsorted(numbers), of_row.searchsorted(numbers, side="right"), strict=True)
        for number, (start, stop) in zip(numbers.tolist(), bounds, strict=True):
            episodes.intact[number] = array("q", ids[start:stop].tobytes())
