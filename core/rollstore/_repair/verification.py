"""Reads all that a buffer has stored, without changing it, and says what is damaged."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Container, Iterator, Sequence

import numpy as np

from rollstore._base.errors import CorruptionError
from rollstore._batches.batch import Batch
from rollstore._engine.compaction import state_in
from rollstore._format.entries import Checkpoint, Header, chunk_keys, decode_header
from rollstore._format.rules import replay
from rollstore._format.state.state import EntryId, State
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Storage
from rollstore._storage.chunk import Chunk

_PAGE = 1024
_CHUNKS_PER_LOAD = 32
_MOST_UNREADABLE = 4096  # positions in a row, after which the rest of the log counts as lost
_READINGS = 5
_KEY = re.compile(r"([0-9a-f]{16})-(\d{1,18})-(\d{1,9})")


class Reader:
    """Goes on past damage, where an engine must stop."""

    def __init__(self, backend: Backend, storage: Storage) -> None:
        self.backend, self.storage = backend, storage

    def headers(self) -> Iterator[tuple[int, bytes | str]]:
        """Each position with its header, or with why the storage could not give it."""
        start, limit, unreadable = 1, _PAGE, 0
        while unreadable < _MOST_UNREADABLE:
            try:
                page = self.storage.call(self.backend.headers, start, limit)
            except CorruptionError as error:
                if limit == 1:
                    if not unreadable:
                        yield start, f"log entry {start} cannot be read: {self.reason(error)}"
                    start, unreadable = start + 1, unreadable + 1
                limit = max(limit // 8, 1)
                continue
            yield from page
            if len(page) < limit:
                return
            start, limit, unreadable = max(page[-1][0], start) + 1, min(2 * limit, _PAGE), 0

    def chunks(self, keys: Sequence[str]) -> Iterator[Chunk | str | None]:
        """For each key its chunk, why it cannot be read, or None if there is none."""
        for start in range(0, len(keys), _CHUNKS_PER_LOAD):
            some = keys[start : start + _CHUNKS_PER_LOAD]
            try:
                yield from self.storage.call(self.backend.load, some)
            except CorruptionError as error:
                if len(some) == 1:
                    yield self.reason(error)
                else:
                    yield from (chunk for key in some for chunk in self.chunks([key]))

    def other_chunks(self, known: Container[str]) -> Iterator[tuple[EntryId, int, Chunk]]:
        """The intact chunks under other keys, each with its entry and index, in the order of each handle."""
        places = {}
        with contextlib.suppress(CorruptionError):
            for key in self.storage.call(self.backend.chunk_keys):
                if key not in known and (match := _KEY.fullmatch(str(key))):
                    places[key] = (EntryId(int(match[1], 16), int(match[2])), int(match[3]))
        keys = sorted(places, key=places.__getitem__)
        for key, chunk in zip(keys, self.chunks(keys), strict=True):
            if isinstance(chunk, Chunk):
                yield *places[key], chunk

    def reason(self, error: CorruptionError) -> str:
        return str(error).removeprefix(f"{self.storage.label}: ")


class History:
    """One reading of the log. `state` is exact up to its position, and damage hides what came of `later`."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.problems: list[str] = []
        self.headers: dict[int, Header] = {}
        self.first = self.last = 0
        self._read()
        self.state = self._start()
        self._replay()
        self.later = [header for position, header in self.headers.items() if position > self.state.position]

    @property
    def whole(self) -> bool:
        return self.state.position >= self.last

    def _read(self) -> None:
        for position, data in self._reader.headers():
            if self.last and position != self.last + 1:
                self.problems.append(f"log entry {self.last} is followed by entry {position}")
            self.first, self.last = self.first or position, max(self.last, position)
            if isinstance(data, str):
                self.problems.append(data)
                continue
            try:
                self.headers[position] = decode_header(data, position)
            except CorruptionError as error:
                self.problems.append(str(error))

    def _start(self) -> State:
        """The state in the newest checkpoint, or else the one before the first entry."""
        found = [(h.entry, h) for h in self.headers.values() if isinstance(h.entry, Checkpoint)]
        found = [(entry, header) for entry, header in found if not self._is_void_restore(entry)]
        if not found:
            if self.first <= 1:
                return State()
            self.problems.append(f"the log starts at entry {self.first}, and names no checkpoint")
            return max(self._unnamed_checkpoints(), key=lambda state: state.position, default=State())
        entry, header = max(found, key=lambda each: each[0].covers)
        what = f"the checkpoint of entries up to {entry.covers}"
        try:
            keys = chunk_keys(header.handle, header.number, entry.pieces)
            pieces = self._reader.storage.call(self._reader.backend.load, keys)
        except CorruptionError as error:
            self.problems.append(f"{what}: {self._reader.reason(error)}")
            return State()
        try:
            state = state_in(pieces, what)
        except CorruptionError as error:
            self.problems.append(str(error))
            return State()
        if state is None:
            self.problems.append(f"{what} is missing")
        elif self.first > state.position:
            self.problems.append(f"log entry {state.position} is missing: the log starts at {self.first}")
        return state or State()

    def _unnamed_checkpoints(self) -> Iterator[State]:
        pieces = (each for each in self._reader.other_chunks(()) if isinstance(each[2]._content, bytes))
        for _, own in itertools.groupby(pieces, key=lambda each: each[0]):
            with contextlib.suppress(CorruptionError):
                yield state_in([chunk for _, _, chunk in own], "a checkpoint") or State()

    def _is_void_restore(self, entry: Checkpoint) -> bool:
        following = self.headers.get(entry.covers + 1)
        return entry.restores and (following is None or following.entry is not entry)

    def _replay(self) -> None:
        while header := self.headers.get(self.state.position + 1):
            if isinstance(header.entry, Checkpoint) and header.entry.restores and not self.state.revision:
                return  # its checkpoint could not be loaded
            replay.apply(self.state, header)


def damaged_chunks(reader: Reader, state: State) -> Iterator[tuple[str, str | None, np.ndarray]]:
    """The key of each chunk that fails its records, why (None if it is missing), and their ids."""
    table = state.records.table
    ids = table.ids[table.living()]
    rows, starts = np.unique(state.chunks.rows_of(ids), return_index=True)
    keys, first_ids = state.chunks.keys(rows), state.chunks.table.ids[rows]
    members = np.split(ids, starts[1:]) if len(ids) else []
    for key, first_id, own, chunk in zip(keys, first_ids, members, reader.chunks(keys), strict=True):
        if not isinstance(chunk, Chunk):
            yield key, chunk, own
        elif not isinstance(chunk._content, Batch) or len(chunk._content) <= own[-1] - first_id:
            yield key, f"chunk {key} lacks records", own


@dataclasses.dataclass
class Findings:
    history: History
    problems: list[str]
    damaged_records: int


def verify(reader: Reader) -> Findings:
    """What seems to be missing may just have been freed by a handle that is open, so it looks twice."""
    history = _steady_history(reader)
    damaged = list(damaged_chunks(reader, history.state))
    now = _steady_history(reader).state if any(why is None for _, why, _ in damaged) else history.state
    problems, count = list(history.problems), 0
    for key, why, ids in damaged:
        # Past damage in the log, a chunk may be missing because its records were acknowledged.
        if why is not None or (history.whole and len(now.records.table.find_living(ids))):
            held = f"record {ids[0]}" if len(ids) == 1 else f"{len(ids)} records, {ids[0]} to {ids[-1]}"
            problems.append(f"{why or f'chunk {key} is missing'} ({held})")
            count += len(ids)
    return Findings(history, problems, count)


def _steady_history(reader: Reader) -> History:
    """A compaction in the middle of a reading looks like damage, but not like the same damage twice."""
    history = History(reader)
    for _ in range(_READINGS):
        problems = history.problems
        if not problems or (history := History(reader)).problems == problems:
            break
    return history
