"""Reads all that a buffer has stored, without changing it, and says what is damaged."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rollstore._base.errors import CorruptionError
from rollstore._engine.compaction import state_in
from rollstore._engine.log_reading import PAGE, checkpoints_in, was_the_end
from rollstore._format import envelope
from rollstore._format.chunk_bytes import values_in
from rollstore._format.entries import Checkpoint, chunk_keys
from rollstore._format.headers import Header, decode_header
from rollstore._format.rules import replay
from rollstore._format.state.state import EntryId, State
from rollstore._payloads.chunking import locate
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Caller
from rollstore._storage.chunk import Chunk, content_of

_CHUNKS_PER_LOAD = 32
_MOST_UNREADABLE = 4096  # positions in a row, after which the rest of the log counts as lost
_READINGS = 5
_KEY = re.compile(r"([0-9a-f]{16})-(\d{1,18})-(\d{1,9})")


class Inspector:
    """Goes on past damage, where an engine must stop."""

    def __init__(self, backend: Backend, caller: Caller) -> None:
        self.backend, self.caller = backend, caller

    def headers(self) -> Iterator[tuple[int, bytes | str]]:
        """Each position with its header, or with why the storage could not give it."""
        start, limit, unreadable = 1, PAGE, 0
        previous: Sequence[tuple[int, bytes]] = ()
        while unreadable < _MOST_UNREADABLE:
            try:
                page = self.caller.call(self.backend.headers, start, limit)
            except CorruptionError as error:
                if limit == 1:
                    if not unreadable:
                        yield start, f"log entry {start} cannot be read: {self.reason(error)}"
                    start, unreadable = start + 1, unreadable + 1
                limit = max(limit // 8, 1)
                continue
            yield from page
            with contextlib.suppress(CorruptionError):
                if not page or was_the_end(self.backend, self.caller, previous):
                    return
            previous = page if limit == PAGE else ()
            start, limit, unreadable = max(page[-1][0], start) + 1, min(2 * limit, PAGE), 0

    def chunks(self, keys: Sequence[str]) -> Iterator[Chunk | str | None]:
        """For each key its chunk, why it cannot be read, or None if there is none."""
        for start in range(0, len(keys), _CHUNKS_PER_LOAD):
            some = keys[start : start + _CHUNKS_PER_LOAD]
            try:
                yield from map(self._unpacked, self.caller.call(self.backend.load, some))
            except CorruptionError as error:
                if len(some) == 1:
                    yield self.reason(error)
                else:
                    yield from (chunk for key in some for chunk in self.chunks([key]))

    def _unpacked(self, chunk: Chunk | None) -> Chunk | str | None:
        try:
            content = content_of(chunk)
        except CorruptionError as error:
            return self.reason(error)
        return None if content is None else Chunk(content)

    def other_chunks(self, known: Container[str]) -> Iterator[tuple[EntryId, int, Chunk]]:
        """The intact chunks under other keys, each with its entry and index, in the order of each handle."""
        names = {}
        with contextlib.suppress(CorruptionError):
            for key in self.caller.call(self.backend.chunk_keys):
                if key not in known and (match := _KEY.fullmatch(str(key))):
                    names[key] = (EntryId(int(match[1], 16), int(match[2])), int(match[3]))
        keys = sorted(names, key=names.__getitem__)
        for key, chunk in zip(keys, self.chunks(keys), strict=True):
            if isinstance(chunk, Chunk):
                yield *names[key], chunk

    def reason(self, error: CorruptionError) -> str:
        return str(error).removeprefix(f"{self.caller.label}: ")


class History:
    """One reading of the log. `state` is exact up to its position, and damage hides what came of `later`."""

    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self.problems: list[str] = []
        self.log: dict[int, tuple[Header, bytes]] = {}
        self.first = self.last = 0
        self._read()
        self.state = self._start()
        self._replay()
        self.later = [header for position, (header, _) in self.log.items() if position > self.state.position]

    @property
    def whole(self) -> bool:
        return self.state.position >= self.last

    def _read(self) -> None:
        for position, data in self._inspector.headers():
            if self.last and position != self.last + 1:
                self.problems.append(f"log entry {self.last} is followed by entry {position}")
            self.first, self.last = self.first or position, max(self.last, position)
            if isinstance(data, str):
                self.problems.append(data)
                continue
            try:
                self.log[position] = decode_header(data, position), data
            except CorruptionError as error:
                self.problems.append(str(error))

    def _start(self) -> State:
        """The state in the newest checkpoint, or else the one before the first entry."""
        if not (found := checkpoints_in(self.log)):
            if self.first <= 1:
                return State()
            self.problems.append(f"the log starts at entry {self.first}, and names no checkpoint")
            return max(self._unnamed_checkpoints(), key=lambda state: state.position, default=State())
        entry, header = max(found, key=lambda each: each[0].covers)
        what = f"the checkpoint of entries up to {entry.covers}"
        try:
            keys = chunk_keys(header.handle, header.sequence, entry.pieces)
            pieces = self._inspector.caller.call(self._inspector.backend.load, keys)
        except CorruptionError as error:
            self.problems.append(f"{what}: {self._inspector.reason(error)}")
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
        pieces = (each for each in self._inspector.other_chunks(()) if isinstance(content_of(each[2]), bytes))
        for _, own in itertools.groupby(pieces, key=lambda each: each[0]):
            with contextlib.suppress(CorruptionError):
                yield state_in([chunk for _, _, chunk in own], "a checkpoint") or State()

    def _replay(self) -> None:
        while logged := self.log.get(self.state.position + 1):
            header, data = logged
            if isinstance(header.entry, Checkpoint) and header.entry.restores and not self.state.revision:
                return  # its checkpoint could not be loaded
            replay.apply(self.state, header, envelope.version_of(data))


class Damaged(NamedTuple):
    """A chunk that fails these records: as a whole, or in one field."""

    key: str
    why: str | None  # None if it is missing
    ids: np.ndarray
    field: str | None


def damaged_chunks(inspector: Inspector, state: State) -> Iterator[Damaged]:
    table = state.records.table
    rows = table.living()
    for field in (None, *state.chunks.layers):
        found = locate(state, rows, field)
        for located, chunk in zip(found, inspector.chunks([each.key for each in found]), strict=True):
            ids = table.ids[rows[located.among]]
            if not isinstance(chunk, Chunk):
                yield Damaged(located.key, chunk, ids, field)
            elif (content := values_in(content_of(chunk))) is None or len(content) <= located.inside.max():
                yield Damaged(located.key, f"chunk {located.key} lacks records", ids, field)


@dataclasses.dataclass
class Findings:
    history: History
    problems: list[str]
    damaged_records: int


def verify(inspector: Inspector) -> Findings:
    """What seems to be missing may just have been freed by a handle that is open, so it looks twice."""
    history = _steady_history(inspector)
    damaged = list(damaged_chunks(inspector, history.state))
    now = _steady_history(inspector).state if any(each.why is None for each in damaged) else history.state
    problems, lost, still_needed = list(history.problems), set[int](), now.chunks.bytes_by_key()
    for key, why, ids, _ in damaged:
        # Past damage in the log, a chunk may be missing because its records were acknowledged.
        if why is not None or (history.whole and key in still_needed):
            held = f"record {ids[0]}" if len(ids) == 1 else f"{len(ids)} records, {ids[0]} to {ids[-1]}"
            problems.append(f"{why or f'chunk {key} is missing'} ({held})")
            lost.update(ids.tolist())
    return Findings(history, problems, len(lost))


def _steady_history(inspector: Inspector) -> History:
    """A compaction in the middle of a reading looks like damage, but not like the same damage twice."""
    history = History(inspector)
    for _ in range(_READINGS):
        problems = history.problems
        if not problems or (history := History(inspector)).problems == problems:
            break
    return history
