"""The state as bytes, for checkpoints in the log and for snapshots."""

from collections import OrderedDict
from collections.abc import Container
from typing import Any

import msgspec
import numpy as np

from rollstore._base.errors import CorruptionError
from rollstore._format import entries
from rollstore._format.entries_2 import ExtendedWrite
from rollstore._format.settings import Settings
from rollstore._format.state.chunks import CHUNK_BYTES, NO_PART, Part
from rollstore._format.state.episodes import DERIVED_COLUMNS
from rollstore._format.state.groups import Group
from rollstore._format.state.open_episodes import OpenEpisodes
from rollstore._format.state.recent_keys import RecentKeys
from rollstore._format.state.records import ASIDE_REASON_COLUMN
from rollstore._format.state.state import EntryId, HandleState, History, Holding, State, Stream, Totals
from rollstore._format.state.subscriptions import WAITING, Marks
from rollstore._format.state.validity import check_state
from rollstore._tables.table import NO_ROWS, Table, as_run


class _TableImage(msgspec.Struct, forbid_unknown_fields=True):
    ids: np.ndarray  # the start and length of each run of ids
    defaults: dict[str, int | float]
    columns: dict[str, np.ndarray]


class _Format2(msgspec.Struct, forbid_unknown_fields=True):
    parts: dict[int, Part]
    next_part: int
    layers: list[str]
    updates: int
    undescribed: bool
    marks: dict[
        str, tuple[dict[str, int], int, int]
    ]  # for each subscription: serials, last serial, last turn
    rewound: dict[str, np.ndarray]
    filtered: int = 0
    attempts: list[tuple[entries.Key, entries.Natural]] = []
    reservations: list[tuple[EntryId, entries.Natural]] = []


class _Image(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """An unknown field is refused. Dropping it would erase it for everyone at the next compaction."""

    position: int
    revision: int
    settings: Settings
    next_id: int
    stream: Stream
    totals: Totals
    handles: dict[int, HandleState]
    parked: list[tuple[EntryId, entries.Write | ExtendedWrite]]
    delays: dict[int, Holding]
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
    # Hints on which no rule depends. Release 0.1.0 ignores them, and leaves them out when it compacts.
    creator: int = 0
    waste: np.ndarray | None = None  # pairs of a chunk's first id and the bytes in it that no record needs
    dropped: dict[str, dict[str, int]] = {}  # for each subscription
    step_numbers: np.ndarray | None = None  # see `EpisodeLinks.number_hints`
    aside_reasons: np.ndarray | None = None  # one for each record that is set aside, in the order of the ids
    history: History = msgspec.field(default_factory=History)
    format_2: _Format2 | None = None


_COPIED = [
    "position",
    "creator",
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
    "history",
]
_NOT_AS_COLUMNS = (*DERIVED_COLUMNS, ASIDE_REASON_COLUMN)
_unpack = entries.decoder(_Image).decode


def dump(state: State) -> bytes:
    """The whole state, in the lowest format that can hold it."""
    records = state.records
    image = _Image(
        **{name: getattr(state, name) for name in _COPIED},
        handles=dict(state.handles.items()),
        parked=list(state.parked.items()),
        recent_keys=state.recent_keys.in_order(),
        records=_dump_table(records.table),
        chunks=_dump_table(state.chunks.runs.table),
        counts=(records.count, records.bytes, records.consumed),
        subscriptions={
            name: each.counts[: None if state.format > 1 else WAITING]
            for name, each in records.subscriptions.items()
        },
        groups=records.groups.by_id,
        open_groups=list(records.groups.open.values()),
        next_group=records.groups.next_id,
        open_episodes={handle: keys.items() for handle, keys in records.episodes.open.items()},
        intact_episodes=records.episodes.intact_ids(),
        step_numbers=hints if len(hints := records.episodes.number_hints()) else None,
        waste=_dump_waste(state),
        dropped={name: each.dropped for name, each in records.subscriptions.items() if each.dropped},
        aside_reasons=records.aside_reason[rows] if len(rows := records.set_aside_rows()) else None,
        format_2=_dump_format_2(state) if state.format > 1 else None,
    )
    return entries.pack(image)


def load(data: bytes | memoryview, what: str) -> State:
    """The reverse of `dump`. Raises CorruptionError, which names `what`, unless the state is sound."""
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
    state.recent_keys = RecentKeys(image.recent_keys)
    records, groups = state.records, state.records.groups
    entries.require(image.subscriptions.keys() == set(image.settings.subscriptions), "subscriptions")
    records.configure(image.settings)
    if image.format_2:
        _load_format_2(state, image.format_2, image.records.defaults)
    retention = image.records.columns.get("place")
    _load_table(records.table, image.records, image.counts[0] if retention is None else len(retention))
    _load_table(state.chunks.runs.table, image.chunks, len(image.chunks.columns.get("left", ())))
    records.count, records.bytes, records.consumed = image.counts
    for name, counts in image.subscriptions.items():
        records.subscriptions[name].counts = counts if image.format_2 else [*counts, 0]
    for name, dropped in image.dropped.items():
        records.subscriptions[name].dropped = dropped
    groups.by_id, groups.next_id = image.groups, image.next_group
    groups.open = {image.groups[group_id].key: group_id for group_id in image.open_groups}
    groups.timed_out = {n for n, group in image.groups.items() if group.missing and not groups.is_open(n)}
    groups.followers = sum(max(group.counted - 1, 0) for group in image.groups.values())
    if image.groups:
        groups.id_of.array()
    records.episodes.open = {handle: OpenEpisodes(keys) for handle, keys in image.open_episodes.items()}
    hints = NO_ROWS if image.step_numbers is None else image.step_numbers
    entries.require(entries.is_int64(hints) and entries.is_int64(image.intact_episodes), "episodes")
    records.episodes.restore(image.intact_episodes, hints)
    _load_waste(state, image.waste)
    if (reasons := image.aside_reasons) is not None:
        rows = records.set_aside_rows()
        entries.require(reasons.dtype == np.uint8 and len(reasons) == len(rows), "reasons")
        records.aside_reason.array()[rows] = reasons
    records.all_bytes = records.size.total(records.table.living())
    return state


def _dump_format_2(state: State) -> _Format2:
    chunks, subscriptions = state.chunks, state.records.subscriptions
    marks = {
        name: (m.serials, m.last_serial, m.last_turn)
        for name, each in subscriptions.items()
        if (m := each.marks)
    }
    rewound = {name: each.rewound for name, each in subscriptions.items()}
    return _Format2(
        chunks.parts,
        chunks.next_part,
        list(chunks.layers),
        state.updates,
        state.undescribed,
        marks,
        rewound,
        filtered=state.filtered,
        attempts=list(state.attempts.items()),
        reservations=list(state.reservations.items()),
    )


def _load_format_2(state: State, added: _Format2, columns: Container[str]) -> None:
    """It also makes the columns that format 1 lacks, so that they can be filled."""
    chunks, records = state.chunks, state.records
    state.format, state.updates, state.undescribed = 2, added.updates, added.undescribed
    state.filtered = added.filtered
    state.attempts, state.reservations = OrderedDict(added.attempts), dict(added.reservations)
    chunks.parts, chunks.next_part = added.parts, added.next_part
    if "part" in columns:
        chunks.moved_pointers()
    records.track_updates()
    for field in added.layers:
        chunks.layer(field)
    for name, saved in added.marks.items():
        marks = records.subscriptions[name].marks = Marks(records.table, name)
        marks.serials, marks.last_serial, marks.last_turn = saved
    for name, ids in added.rewound.items():
        records.subscriptions[name].rewound = ids


def _needed_bytes(state: State) -> np.ndarray:
    """For each row of the runs, the bytes of the records that still lie in that chunk."""
    chunks, table = state.chunks, state.records.table
    rows = table.living() if chunks.runs.table.count else NO_ROWS
    if chunks.moved is not None:
        rows = rows[chunks.moved.part[rows] == NO_PART]
    sums = np.bincount(
        chunks.runs.rows_of(table.ids[rows]),
        chunks.own_sizes(state.records.size[rows], rows),
        chunks.runs.table.end,
    )
    return sums.astype(np.int64)


def _dump_waste(state: State) -> np.ndarray:
    runs = state.chunks.runs
    rows = runs.table.living()
    waste = runs.stored_bytes[rows] - _needed_bytes(state)[rows]
    return np.stack([runs.table.ids[rows], waste], axis=1)[waste > 0].reshape(-1)  # type: ignore[no-any-return]


def _load_waste(state: State, pairs: np.ndarray | None) -> None:
    """Without the hint, each chunk that may have lost a record counts as full until a repack has looked."""
    runs, rows = state.chunks.runs, state.chunks.runs.table.living()
    stored = _needed_bytes(state)[rows]
    if pairs is None:
        room_for = np.diff(runs.table.ids[rows], append=state.next_id)
        stored = np.where(
            room_for > runs.table.columns["left"][rows], np.maximum(stored, CHUNK_BYTES), stored
        )
    else:
        entries.require(entries.is_int64(pairs), "hints")
        stored[runs.table.find(pairs[::2])] += pairs[1::2]
    runs.stored_bytes.array()[rows] = stored
    state.chunks.stored_bytes = int(stored.sum()) + sum(p.stored_bytes for p in state.chunks.parts.values())


def _dump_table(table: Table) -> _TableImage:
    rows = as_run(table.living())
    ids = table.ids[rows]
    starts = np.flatnonzero(np.diff(ids, prepend=-2) != 1)
    saved = {name: column for name, column in table.columns.items() if name not in _NOT_AS_COLUMNS}
    return _TableImage(
        np.stack([ids[starts], np.diff(starts, append=len(ids))], axis=1).reshape(-1),
        {name: column.default for name, column in saved.items()},
        {name: column.values[rows] for name, column in saved.items() if column.values is not None},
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
