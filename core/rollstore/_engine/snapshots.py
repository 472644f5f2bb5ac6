"""Saves a buffer to one file, and starts a buffer on any storage from such a file.

The records are copied first, a batch at a time, and the state last. So the snapshot shows the moment at
which it ends, and writers are held up only for the last few records. docs/formats.md has the layout.
"""

import contextlib
import itertools
import json
import os
import secrets
import struct
from collections.abc import Iterator
from typing import IO, Any

import msgspec
import numpy as np

from rollstore._base.errors import BackendError, ConfigError, CorruptionError
from rollstore._base.secrets import redact
from rollstore._batches.batch import Batch
from rollstore._engine.compaction import checkpoint_of
from rollstore._engine.logged import LoggedReplica
from rollstore._engine.reading import Reading
from rollstore._engine.replica import RecordsRemoved
from rollstore._engine.session import Session
from rollstore._format import checkpoint, codec, entries, envelope
from rollstore._format.rules import handles
from rollstore._format.state.chunks import Chunks
from rollstore._format.state.state import EntryId, State
from rollstore._payloads.stored import chunk_lengths, split
from rollstore._storage.chunk import Chunk
from rollstore._tables.table import GONE, as_run

_MAGIC = b"Rollstore snapshot\n"
_NUMBER = struct.Struct("<Q")
_PART_BYTES = 4 << 20
_PART_RECORDS = 1 << 15
_CHASES = 8
_MALFORMED = (ValueError, TypeError, KeyError, OverflowError, RecursionError)


class _Closing(msgspec.Struct):
    state: bytes
    own_uses: np.ndarray
    rng: str  # JSON, since its integers have 128 bits


_unpack_closing = entries.decoder(_Closing).decode


@contextlib.contextmanager
def _opened(path: str, mode: str) -> Iterator[IO[bytes]]:
    """A file that is being written gets its name only once it is whole."""
    import fsspec

    try:
        system, name = fsspec.core.url_to_fs(path)
    except (ValueError, ImportError) as error:
        raise ConfigError(f"snapshot {redact(path)}: {redact(str(error))}") from None
    try:
        if system.isdir(name):
            raise ConfigError(f"snapshot {redact(path)} is a folder: name a file")
        if mode == "rb":
            with system.open(name, mode) as file:
                yield file
            return
        if system.exists(name):
            with system.open(name, "rb") as old:
                if not _MAGIC.startswith(old.read(len(_MAGIC))):
                    raise ConfigError(f"{redact(path)} exists and is not a snapshot: choose another name")
        draft = f"{name}.{secrets.token_hex(4)}.part"
        try:
            with system.open(draft, mode) as file:
                yield file
                if "file" in system.protocol:
                    file.flush()
                    os.fsync(file.fileno())
            system.mv(draft, name)
        except BaseException:
            with contextlib.suppress(OSError):
                system.rm(draft)
            raise
    except FileNotFoundError:
        raise ConfigError(f"snapshot {redact(path)}: no such file or folder") from None
    except OSError as error:
        raise BackendError(f"snapshot {redact(path)}: {redact(str(error))}") from None


def _write_frame(file: IO[bytes], parts: list[Any]) -> None:
    data = envelope.seal(parts)
    file.write(_NUMBER.pack(len(data)))
    file.write(data)


def save(session: Session, reading: Reading, path: str) -> None:
    replica = session.replica

    def rows_from(first_id: int) -> np.ndarray:
        """The next part's worth of living rows."""
        table, sizes = replica.state.records.table, replica.state.records.size
        start = int(table.ids[: table.end].searchsorted(first_id))
        if start < table.end:
            start += int(table.alive[start : table.end].argmax())
        rows = start + np.flatnonzero(table.alive[start : min(start + _PART_RECORDS, table.end)])
        return rows[: int(sizes[rows].cumsum().searchsorted(_PART_BYTES)) + 1]

    def copy_part(file: IO[bytes], first_id: int) -> int:
        with session:
            rows = rows_from(first_id)
            if not len(rows):
                return replica.state.next_id
            ids, batch = replica.state.records.table.ids[rows], replica.payloads(rows, cache=False)
        payload = codec.encode_parts(batch._columns, len(batch))
        _write_frame(file, [_NUMBER.pack(len(ids)), ids.astype("<i8").tobytes(), *payload])
        return int(ids[-1]) + 1

    with _opened(path, "wb") as file:
        file.write(_MAGIC)
        copied = 0
        for chase in itertools.count():
            with session:
                replica.sync()
                goal = replica.state.next_id
                last = chase >= _CHASES or (chase and goal - copied <= len(rows_from(copied)))
            with session if last else contextlib.nullcontext(), contextlib.suppress(RecordsRemoved):
                while copied < (replica.state.next_id if last else goal):
                    copied = copy_part(file, copied)
                if last:
                    own_uses = reading.own_uses[replica.state.records.table.living()]
                    rng = json.dumps(reading.rng.bit_generator.state)
                    closing = _Closing(checkpoint.dump(replica.state), own_uses, rng)
                    break
        offset = file.tell()
        _write_frame(file, [entries.pack(closing)])
        file.write(_NUMBER.pack(offset))


class _Snapshot:
    def __init__(self, file: IO[bytes], path: str) -> None:
        self._file, self._what = file, f"snapshot {redact(path)}"
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ConfigError(f"{redact(path)} is not a Rollstore snapshot")
        self._end = file.seek(-_NUMBER.size, os.SEEK_END)
        (self._closing_at,) = _NUMBER.unpack(file.read(_NUMBER.size))
        with self._decoding(self._closing_at) as body:
            self.closing: _Closing = _unpack_closing(body)
            self.state = checkpoint.load(self.closing.state, self._what)
            uses = self.closing.own_uses
            entries.require(uses.dtype.kind == "i" and len(uses) == self.state.records.table.count, "uses")
            np.random.default_rng(0).bit_generator.state = json.loads(self.closing.rng)

    @contextlib.contextmanager
    def _decoding(self, offset: int) -> Iterator[memoryview]:
        body = self._frame(offset)
        try:
            yield body
        except (msgspec.DecodeError, struct.error, *_MALFORMED) as error:
            raise CorruptionError(f"{self._what} at byte {offset} is malformed: {error}") from error

    def _frame(self, offset: int) -> memoryview:
        what = f"{self._what} at byte {offset}"
        if offset + _NUMBER.size <= self._end:
            self._file.seek(offset)
            (length,) = _NUMBER.unpack(self._file.read(_NUMBER.size))
            if offset + _NUMBER.size + length <= self._end:
                return envelope.unseal(self._file.read(length), what)
        raise CorruptionError(f"{self._what} is cut short or damaged: it has no whole part at byte {offset}")

    def parts(self) -> Iterator[tuple[np.ndarray, Batch]]:
        """Rows of the state with their records. Those that left while it was being saved are skipped."""
        offset, found, last_id = len(_MAGIC), 0, -1
        while offset < self._closing_at:
            with self._decoding(offset) as body:
                ids = np.frombuffer(body, "<i8", _NUMBER.unpack_from(body)[0], _NUMBER.size)
                batch = Batch._of(*codec.decode(body[_NUMBER.size + ids.nbytes :]))
                entries.require(len(ids) == len(batch) and (np.diff(ids, prepend=last_id) > 0).all(), "ids")
                offset, last_id = self._file.tell(), ids.max(initial=last_id)
            rows = self.state.records.table.find(ids)
            stored = np.flatnonzero(rows != GONE)
            found += len(stored)
            if len(stored):
                yield rows[stored], batch._take(as_run(stored))
        if found != self.state.records.table.count:
            raise CorruptionError(
                f"{self._what} holds {found} of its {self.state.records.table.count} records"
            )


def _detach(state: State) -> None:
    """Forget the handles and the storage that the state came from."""
    state.chunks = Chunks()
    stream = msgspec.structs.replace(state.stream, writers=0, acquisitions=0)
    state.stream.acquisitions = -1  # so that leaving writers do not end the stream
    for number in list(state.handles):
        handles.leave(state, EntryId(number, 0), entries.Leave())
    state.stream, state.chunks.freed = stream, []
    state.records.episodes.open.clear()
    state.checkpoint_covers, state.checkpoint_keys, state.checkpoint_size = 0, [], 0


def restore(session: Session, reading: Reading, path: str) -> None:
    replica = session.replica
    not_empty = ConfigError(
        f"{session.name!r} already exists there: destroy it, or restore under another name"
    )
    with _opened(path, "rb") as file, session:
        snapshot = _Snapshot(file, path)
        state = snapshot.state
        _detach(state)
        replica.sync()
        if replica.state.revision:
            raise not_empty
        if isinstance(replica, LoggedReplica):
            if not _upload(session, replica, snapshot):
                raise not_empty
        else:
            replica.adopt(state)
            for rows, batch in snapshot.parts():
                replica.pools.put(rows, batch, state.settings.capacity, state.settings.max_bytes)
        table = replica.state.records.table
        rows = table.find(state.records.table.ids[state.records.table.living()])
        reading.own_uses[rows[rows != GONE]] = snapshot.closing.own_uses[rows != GONE]
        reading.rng.bit_generator.state = json.loads(snapshot.closing.rng)


def _upload(session: Session, replica: LoggedReplica, snapshot: _Snapshot) -> bool:
    """The buffer comes into being with the last entry, so a restore that fails can be run again."""
    state = snapshot.state
    for rows, batch in snapshot.parts():
        ids, sizes = state.records.table.ids[rows], state.records.size[rows]
        runs = np.split(sizes, np.flatnonzero(np.diff(ids) != 1) + 1)  # a chunk holds consecutive ids
        lengths = [length for run in runs for length in chunk_lengths(len(run), run)]
        header = session.header(entries.Upload(len(lengths)))
        state.chunks.add(header.handle, header.number, ids[np.cumsum(lengths) - lengths].tolist(), lengths)
        if replica.append(header, [Chunk(part) for part in split(batch, lengths)]) != 0:
            return False
    # Delays are named by positions of the old log, which must not meet those of the new one.
    state.delays = {-place: held for place, held in enumerate(state.delays.values(), 1)}
    replica.append(session.header(entries.Upload(0)), [])
    while not replica.state.revision:  # the checkpoint is void if any entry comes between
        own = f"{session.handle:016x}-"
        leftovers = [key for key in replica.state.uploads if not key.startswith(own)]
        state.position = replica.state.position
        entry, pieces = checkpoint_of(state, restores=True)
        if replica.append(session.header(entry), pieces) == 0:
            replica.storage.call(replica.backend.drop, leftovers)  # of restores that failed or lost
            return True
    return False
