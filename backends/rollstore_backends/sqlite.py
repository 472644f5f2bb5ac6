"""Buffers in one SQLite file, shared by the processes of one machine."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from rollstore import Chunk, ConfigError, CorruptionError
from rollstore_backends import _sql
from rollstore_backends._guard import Ranges
from rollstore_backends._options import database_file, seconds
from rollstore_backends._sqlite_connection import PAGE_BYTES, Connection

__all__ = ["SQLiteBackend"]

_APPLICATION_ID = int.from_bytes(b"Roll", "big")
_HEADERS = "SELECT position, header FROM rollstore_log WHERE buffer = ? AND position >= ? ORDER BY 1 LIMIT ?"
_ROW_ID = "SELECT rowid FROM rollstore_chunks WHERE buffer = ? AND chunk = ?"
_MOST_ROW_IDS = 1 << 17
# Unless the log holds header ?4 at position ?3, the new position is NULL, so nothing is added.
_ADD_NEXT = """
INSERT OR IGNORE INTO rollstore_log (buffer, position, header) VALUES (?1, (
    SELECT (SELECT max(position) + 1 FROM rollstore_log WHERE buffer = ?1)
    FROM rollstore_log WHERE buffer = ?1 AND position = ?3 AND header = ?4
), ?2)
"""
# SQLite has no checksums, so one flipped bit can hide the end of the log. This table tells how far it went.
_marks = _sql.table("marks", _sql.key_column("buffer"), _sql.value_column("position", sa.BigInteger))
_marks.dialect_options["sqlite"]["with_rowid"] = False
_MARK = (
    "REPLACE INTO rollstore_marks SELECT buffer, max(position) FROM rollstore_log WHERE buffer = ? GROUP BY 1"
)


class SQLiteBackend(_sql.SqlBackend):
    """Options: `synchronous` ("normal" survives a killed process, "full" also a power cut), `lock_timeout`,
    the seconds to wait for another process's transaction, and `mmap_bytes`, how much of the file may be
    mapped into memory once samples read single records."""

    sharing = "host"

    _dialect = sqlite.dialect()
    _tables = (_sql.buffers, _sql.log, _sql.chunks, _marks)
    _own_statements: ClassVar = {"add_chunk": _sql.chunks.insert().prefix_with("OR IGNORE")}

    def __init__(
        self,
        path: str,
        name: str,
        *,
        create: bool = True,
        synchronous: str = "normal",
        lock_timeout: float = 30,
        mmap_bytes: int = 1 << 40,
    ) -> None:
        if str(synchronous).lower() not in ("normal", "full"):
            raise ConfigError(f"the option synchronous must be 'normal' or 'full', got {synchronous!r}")
        if type(mmap_bytes) is not int or not 0 <= mmap_bytes < 2**63:
            raise ConfigError(f"the option mmap_bytes must be a whole number, 0 or more, got {mmap_bytes!r}")
        self._mmap_bytes = mmap_bytes
        self._lock_timeout = seconds("lock_timeout", lock_timeout)
        self._file = database_file(path, "sqlite:///replay.db", create)
        self._mark: int | None = None
        self._row_ids: dict[str, int] = {}  # by key; the checksums reveal one that is out of date
        # Closing a writable connection would merge a log that another program has left into its file.
        has_log = os.path.exists(self._file) and os.path.exists(f"{self._file}-wal")
        mode = "ro" if has_log else "rwc" if create else "rw"
        self._connection = Connection(self._file, mode, synchronous, self._lock_timeout)
        super().__init__(f"sqlite:///{self._file}", name, create=create)
        self._connection.reopen_as("rw")  # a file that is deleted later must not come back empty

    def _has_tables(self) -> bool:
        if not self._found_tables:
            with self._connection.in_use:
                if super()._has_tables():
                    self._connection.recognize()
        return self._found_tables

    def _stored_version(self, cursor: Any) -> int | None:
        query = (
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        )
        application, version, tables = cursor.execute(query).fetchall()[0]
        if application != _APPLICATION_ID and (application or tables):
            raise ConfigError(f"{self._file} is another program's database, not Rollstore's")
        return int(version) if tables else None

    def _set_up(self) -> None:
        self._connection.reopen_as("rwc")
        with self._connection.turn_to_write(), self._cursor() as cursor:
            if self._stored_version(cursor) is None:
                cursor.execute(f"PRAGMA page_size = {PAGE_BYTES}")
                cursor.execute("PRAGMA auto_vacuum = INCREMENTAL")  # ignored once the file is in WAL mode
                self._switch_to_wal(cursor)
                cursor.execute("BEGIN IMMEDIATE")
                self._create_tables(cursor)
                cursor.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                cursor.execute(f"PRAGMA user_version = {_sql.SCHEMA_VERSION}")
                cursor.execute("COMMIT")

    def _switch_to_wal(self, cursor: Any) -> None:
        # The switch ignores the busy timeout, and another process may be looking at the new file.
        deadline = time.monotonic() + self._lock_timeout
        while True:
            try:
                cursor.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _cursor(self) -> contextlib.AbstractContextManager[Any]:
        return self._connection

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Any]:
        with self._connection.turn_to_write(), self._cursor() as cursor:
            cursor.execute("BEGIN IMMEDIATE")
            yield cursor
            cursor.execute("COMMIT")

    def append_and_read(
        self, header: bytes, chunks: Mapping[str, Chunk], start: int, limit: int
    ) -> Sequence[tuple[int, bytes]]:
        """Most appends have no chunks. Those take one statement here, where `append` takes four."""
        if not chunks and (guard := self._guard):
            values = (self._buffer, header, guard.position, guard.header)
            with self._connection as cursor:
                with self._connection.turn_to_write():
                    is_added = cursor.execute(_ADD_NEXT, values).rowcount
                if is_added:
                    return self._headers(cursor, start, limit)
        return super().append_and_read(header, chunks, start, limit)

    def headers(self, start: int, limit: int) -> Sequence[tuple[int, bytes]]:
        if self._mark is None and self._has_tables():
            self._read_mark()
        page = super().headers(start, limit)
        reached = page[-1][0] if page else max(start - 1, 0)
        if len(page) < limit and reached < (mark := self._mark or 0):
            if self._read_mark() == mark:
                raise CorruptionError(f"{self._file} is damaged: log entry {reached + 1} is missing")
            return self.headers(start, limit)  # that mark may have been a destroyed buffer's
        return page

    def _read_mark(self) -> int:
        with self._cursor() as cursor:
            query = "SELECT coalesce(max(position), 0) + 0 FROM rollstore_marks WHERE buffer = ?"
            mark: int = cursor.execute(query, (self._buffer,)).fetchall()[0][0]
        self._mark = mark
        return mark

    def _headers(self, cursor: Any, start: int, limit: int) -> list[tuple[int, bytes]]:
        page: list[tuple[int, bytes]] = cursor.execute(_HEADERS, (self._buffer, start, limit)).fetchall()
        for position, header in page:
            if type(position) is not int or type(header) is not bytes:
                raise CorruptionError(f"{self._file} is damaged: log entry {position!r} has the wrong type")
        return page

    def load(self, keys: Sequence[str]) -> list[Chunk | None]:
        try:
            return super().load(keys)
        except TypeError:
            raise CorruptionError(f"{self._file} is damaged: a chunk has the wrong type") from None

    def load_ranges(self, ranges: Ranges) -> dict[str, bytes]:
        found = {}
        if len(self._row_ids) > _MOST_ROW_IDS:
            self._row_ids.clear()
        if self._has_tables():
            with self._connection as cursor:
                self._connection.map_file(cursor, self._mmap_bytes, len(ranges))
                open_blob: Any = cursor.connection.blobopen
                row_ids = self._row_ids
                cursor.execute("BEGIN")
                for key, wanted in ranges.items():
                    try:
                        if key not in row_ids:
                            [(row_ids[key],)] = cursor.execute(_ROW_ID, (self._buffer, key))
                        with open_blob("rollstore_chunks", "data", row_ids[key], readonly=True) as blob:
                            found[key] = b"".join(map(blob.__getitem__, map(slice, *wanted)))
                    except (ValueError, sqlite3.OperationalError):  # there is no such row any more
                        row_ids.pop(key, None)
                cursor.execute("COMMIT")
        return found

    def _clear(self, cursor: Any) -> None:
        super()._clear(cursor)
        cursor.execute("DELETE FROM rollstore_marks WHERE buffer = ?", (self._buffer,))
        self._mark = 0

    def shrink(self) -> None:
        with self._connection.turn_to_write(), self._cursor() as cursor:
            cursor.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")

    def trim(self, position: int) -> None:
        super().trim(position)
        with self._connection.turn_to_write(), self._cursor() as cursor:
            [(free, total)] = cursor.execute("SELECT * FROM pragma_freelist_count, pragma_page_count")
            if free > total // 2:  # fewer free pages will soon be used again
                cursor.executescript("PRAGMA incremental_vacuum")  # `execute` would free just one

    def close(self) -> None:
        if self._connection.has_written:
            with contextlib.suppress(Exception), self._writing() as cursor:  # a full disk must not stop it
                cursor.execute(_MARK, (self._buffer,))
        self._connection.close()
