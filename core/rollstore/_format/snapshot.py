"""The layout of a snapshot: the records a part at a time, then the state. docs/formats.md describes it."""

import contextlib
import json
import os
import struct
from collections.abc import Iterator
from typing import IO, Any

import msgspec
import numpy as np

from rollstore._base.errors import ConfigError, CorruptionError
from rollstore._base.secrets import redact
from rollstore._format import checkpoint, chunk_bytes, codec, entries, envelope
from rollstore._format.packed import Packed
from rollstore._records.column_set import ColumnSet
from rollstore._tables.table import as_run

MAGIC = b"Rollstore snapshot\n"
_NUMBER = struct.Struct("<Q")
_IS_PACKED = 1 << 63  # in the count of a section
_MALFORMED = (ValueError, TypeError, KeyError, OverflowError, RecursionError)


class Closing(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The last section of a snapshot."""

    state: bytes
    own_uses: np.ndarray
    rng: str  # JSON, since its integers have 128 bits
    late_at: int | None = None  # from this offset on, sections may repeat records, and the last copy counts


class _Division(msgspec.Struct):
    """Takes the place of `Closing` in the snapshot of a sharded buffer."""

    shard_ends: list[int] = []


_unpack_closing = entries.decoder(Closing).decode
_unpack_division = entries.decoder(_Division).decode


def _write_section(file: IO[bytes], parts: list[Any], version: int = 1) -> None:
    data = envelope.seal(parts, version=version)
    file.write(_NUMBER.pack(len(data)))
    file.write(data)


def write_records(file: IO[bytes], ids: np.ndarray, batch: ColumnSet | Packed) -> None:
    """Add a section with these records."""
    lead = [_NUMBER.pack(len(ids) | _IS_PACKED * isinstance(batch, Packed)), ids.astype("<i8").tobytes()]
    if isinstance(batch, Packed):
        _write_section(file, [*lead, *chunk_bytes.packed_body(batch, "")], version=2)
    else:
        _write_section(file, [*lead, *codec.encode_parts(batch.columns, batch.length)])


def write_closing(file: IO[bytes], closing: Closing | _Division, version: int) -> None:
    """End the file. A reader starts here, so this version decides which releases can read it."""
    offset = file.tell()
    _write_section(file, [entries.pack(closing)], version)
    file.write(_NUMBER.pack(offset))


def write_shard_ends(file: IO[bytes], ends: list[int]) -> None:
    """End a file in which the snapshots of shards follow the first line."""
    write_closing(file, _Division(ends), version=2)


class SnapshotFile:
    """Finds the last section of a snapshot, with shards or without."""

    def __init__(self, file: IO[bytes], path: str) -> None:
        self._file, self._what = file, f"snapshot {redact(path)}"
        if file.read(len(MAGIC)) != MAGIC:
            raise ConfigError(f"{redact(path)} is not a Rollstore snapshot")
        self._end = file.seek(-_NUMBER.size, os.SEEK_END)
        (self._closing_at,) = _NUMBER.unpack(file.read(_NUMBER.size))

    def shard_ends(self, shards: int) -> list[int]:
        """Where the snapshot of each shard ends. Raises ConfigError unless it was taken of so many."""
        with self._decoding(self._closing_at) as body:
            ends: list[int] = _unpack_division(body).shard_ends
            bounds = [len(MAGIC), *ends]
            entries.require(not ends or (bounds == sorted(bounds) and ends[-1] == self._closing_at), "shards")
        if (saved := len(ends) or 1) != shards:
            how = f"wrap_in_ray=True and shards={saved}" if ends else "no shards"
            raise ConfigError(
                f"{self._what} was taken with shards={saved}, and ids and groups depend on that: restore it "
                f"with {how}. To divide the records anew, copy them from there with scan and write"
            )
        return ends

    @contextlib.contextmanager
    def _decoding(self, offset: int) -> Iterator[memoryview]:
        body = self._section(offset)
        try:
            yield body
        except (msgspec.DecodeError, struct.error, *_MALFORMED) as error:
            raise CorruptionError(f"{self._what} at byte {offset} is malformed: {error}") from error

    def _section(self, offset: int) -> memoryview:
        what = f"{self._what} at byte {offset}"
        if 0 <= offset <= self._end - _NUMBER.size:
            self._file.seek(offset)
            (length,) = _NUMBER.unpack(self._file.read(_NUMBER.size))
            if offset + _NUMBER.size + length <= self._end:
                return envelope.unseal(self._file.read(length), what)
        raise CorruptionError(f"{self._what} is cut short or damaged: it has no whole part at byte {offset}")


class Snapshot(SnapshotFile):
    """Reads that of one buffer or shard. `state` is ready at once, and `parts` gives the records."""

    def __init__(self, file: IO[bytes], path: str) -> None:
        super().__init__(file, path)
        self.shard_ends(1)
        with self._decoding(self._closing_at) as body:
            self.closing: Closing = _unpack_closing(body)
            self.state = checkpoint.load(self.closing.state, self._what)
            uses = self.closing.own_uses
            entries.require(uses.dtype.kind == "i" and len(uses) == self.state.records.table.count, "uses")
            np.random.default_rng(0).bit_generator.state = json.loads(self.closing.rng)

    def _sections(self, offset: int, end: int) -> Iterator[tuple[np.ndarray, ColumnSet]]:
        """The ids and the records of each."""
        while offset < end:
            with self._decoding(offset) as body:
                is_packed, count = divmod(_NUMBER.unpack_from(body)[0], _IS_PACKED)
                ids = np.frombuffer(body, "<i8", count, _NUMBER.size)
                rest = body[_NUMBER.size + ids.nbytes :]
                batch = (
                    chunk_bytes.packed_in(rest).values(slice(None))
                    if is_packed
                    else ColumnSet(*codec.decode(rest))
                )
                entries.require(len(ids) == len(batch) and (np.diff(ids) > 0).all(), "ids")
                offset = self._file.tell()
            yield ids, batch

    def parts(self) -> Iterator[tuple[np.ndarray, ColumnSet]]:
        """Rows of the state with their records, each once. Those that left while it was saved are skipped."""
        table, late_at = self.state.records.table, self.closing.late_at or self._closing_at
        copies_left = np.zeros(len(table.alive), np.int32)
        for ids, _ in self._sections(late_at, self._closing_at):
            copies_left[table.find(ids)] += 1
        given = ~table.alive
        for late, (start, end) in enumerate([(len(MAGIC), late_at), (late_at, self._closing_at)]):
            for ids, batch in self._sections(start, end):
                rows = table.find(ids)
                copies_left[rows] -= late
                wanted = np.flatnonzero((copies_left[rows] == 0) & ~given[rows])
                given[rows[wanted]] = True
                if len(wanted):
                    yield rows[wanted], batch.take(as_run(wanted))
        if missing := np.count_nonzero(~given):
            raise CorruptionError(f"{self._what} holds {table.count - missing} of its {table.count} records")
