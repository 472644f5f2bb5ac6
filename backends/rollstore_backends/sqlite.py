"""Buffers in one SQLite file, shared by the processes of one machine."""

import contextlib
import fcntl
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar
from urllib.parse import quote

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from rollstore import Chunk, ConfigError, CorruptionError
from rollstore_backends import _sql, _sqlite_locks
from rollstore_backends._locks import lock_file
from rollstore_backends._options import database_file, seconds

__all__ = ["SQLiteBackend"]

_APPLICATION_ID = int.from_bytes(b"Roll", "big")
_PAGE_BYTES = 8192  # half the system calls of the default for large chunks, at little cost to small ones
_CHECKPOINT_BYTES = 16 << 20  # a checkpoint waits for the disk twice, and all writers wait with it
_HEADERS = "SELECT position, header FROM rollstore_log WHERE buffer = ? AND position >= ? ORDER BY 1 LIMIT ?"
# In an empty log the position is NULL, so nothing is added.
_ADD_NEXT = (
    "INSERT OR IGNORE INTO rollstore_log (buffer, position, header) "
    "VALUES (?1, (SELECT max(position) + 1 FROM rollstore_log WHERE buffer = ?1), ?2)"
)
# SQLite has no checksums, so one flipped bit can hide the end of the log. This table tells how far it went.
_marks = _sql.table("marks", _sql.key_column("buffer"), _sql.value_column("position", sa.BigInteger))
_marks.dialect_options["sqlite"]["with_rowid"] = False
_MARK = (
    "REPLACE INTO rollstore_marks SELECT buffer, max(position) FROM rollstore_log WHERE buffer = ? GROUP BY 1"
)
# The statements are fixed, so a plain error means a damaged schema; code 0 is text that is not UTF-8.
_DAMAGE = (0, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class SQLiteBackend(_sql.SqlBackend):
    """Options: `synchronous` ("normal" survives a killed process, "full" also a power cut) and
    `lock_timeout`, the seconds to wait for another process's transaction."""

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
    ) -> None:
        if str(synchronous).lower() not in ("normal", "full"):
            raise ConfigError(f"the option synchronous must be 'normal' or 'full', got {synchronous!r}")
        self._synchronous, self._lock_timeout = synchronous, seconds("lock_timeout", lock_timeout)
        self._file = database_file(path, "sqlite:///replay.db", create)
        self._lock_file: int | None = None
        self._connection = None
        self._mark: int | None = None
        self._in_use = threading.RLock()
        # Closing a writable connection would merge a log that another program has left into its file.
        has_log = os.path.exists(self._file) and os.path.exists(f"{self._file}-wal")
        self._mode = "ro" if has_log else "rwc" if create else "rw"
        with _registry_lock:
            _open_backends.add(self)
        super().__init__(f"sqlite:///{self._file}", name, create=create)
        self._reopen_as("rw")  # a file that is deleted later must not come back empty

    def _reopen_as(self, mode: str) -> None:
        with self._in_use:
            if self._mode == "ro":
                self._disconnect()
            self._mode = mode

    def _connect(self) -> sqlite3.Connection:
        uri = f"file:{quote(os.fsencode(self._file))}?mode={self._mode}"
        _sqlite_locks.connecting(self._file)
        connection = None
        try:
            connection = sqlite3.connect(
                uri, timeout=self._lock_timeout, isolation_level=None, check_same_thread=False, uri=True
            )
            connection.execute(f"PRAGMA synchronous = {self._synchronous}")
            connection.execute("PRAGMA secure_delete = OFF")  # some builds overwrite every freed page
            connection.execute(f"PRAGMA journal_size_limit = {2 * _CHECKPOINT_BYTES}")
            connection.execute(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_BYTES // _PAGE_BYTES}")
            if self._found_tables:
                connection.execute("PRAGMA user_version").fetchall()
                _sqlite_locks.hold(self._file)
        except BaseException:
            with _sqlite_locks.disconnecting(self._file):
                if connection is not None:
                    connection.close()
            raise
        return connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            with _sqlite_locks.disconnecting(self._file):
                super()._disconnect()

    def _has_tables(self) -> bool:
        if not self._found_tables:
            with self._in_use:
                if super()._has_tables():
                    _sqlite_locks.hold(self._file)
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
        self._reopen_as("rwc")
        with self._in_use, self._file_lock(), self._cursor() as cursor:
            if self._stored_version(cursor) is None:
                cursor.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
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
        return _InUse(self)

    def _failed(self, error: BaseException) -> None:
        self._disconnect()
        if isinstance(error, sqlite3.DatabaseError | UnicodeDecodeError):
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_NOTADB and not self._found_tables:
                raise ConfigError(f"{self._file} is not a Rollstore database") from error
            if code in _DAMAGE:
                raise CorruptionError(f"{self._file} is damaged: {error}") from error

    @contextlib.contextmanager
    def _file_lock(self) -> Iterator[None]:
        """Held around every write and WAL checkpoint.

        Before SQLite 3.51.3 a write that races a checkpoint can lose commits. This lock also passes from
        process to process much faster than SQLite's own, whose waiters sleep for up to 100 ms.
        """
        if self._lock_file is None:
            self._lock_file = os.open(f"{self._file}-lock", os.O_RDONLY | os.O_CREAT, 0o666)
        lock_file(self._lock_file, self._lock_timeout, "the file")
        try:
            yield
        finally:
            fcntl.flock(self._lock_file, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Any]:
        with self._in_use, self._file_lock(), self._cursor() as cursor:
            cursor.execute("BEGIN IMMEDIATE")
            yield cursor
            cursor.execute("COMMIT")

    def append_and_read(
        self, header: bytes, chunks: Mapping[str, Chunk], start: int, limit: int
    ) -> Sequence[tuple[int, bytes]]:
        """Most appends have no chunks. Those take one statement here, where `append` takes four."""
        if not chunks:
            with self._cursor() as cursor:
                with self._file_lock():
                    is_added = cursor.execute(_ADD_NEXT, (self._buffer, header)).rowcount
                if is_added:
                    return self._headers(cursor, start, limit)
        return super().append_and_read(header, chunks, start, limit)

    def headers(self, start: int, limit: int) -> Sequence[tuple[int, bytes]]:
        if self._mark is None and self._has_tables():
            with self._cursor() as cursor:
                query = "SELECT coalesce(max(position), 0) + 0 FROM rollstore_marks WHERE buffer = ?"
                [(self._mark,)] = cursor.execute(query, (self._buffer,))
        page = super().headers(start, limit)
        reached = page[-1][0] if page else max(start - 1, 0)
        if len(page) < limit and reached < (self._mark or 0):
            raise CorruptionError(f"{self._file} is damaged: log entry {reached + 1} is missing")
        return page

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

    def _clear(self, cursor: Any) -> None:
        super()._clear(cursor)
        cursor.execute("DELETE FROM rollstore_marks WHERE buffer = ?", (self._buffer,))
        self._mark = 0

    def shrink(self) -> None:
        with self._in_use, self._file_lock(), self._cursor() as cursor:
            cursor.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")

    def trim(self, position: int) -> None:
        super().trim(position)
        with self._in_use, self._file_lock(), self._cursor() as cursor:
            [(free, total)] = cursor.execute("SELECT * FROM pragma_freelist_count, pragma_page_count")
            if free > total // 2:  # fewer free pages will soon be used again
                cursor.executescript("PRAGMA incremental_vacuum")  # `execute` would free just one

    def close(self) -> None:
        if self._lock_file is not None:  # this handle has written
            with contextlib.suppress(Exception), self._writing() as cursor:  # a full disk must not stop it
                cursor.execute(_MARK, (self._buffer,))
        self._let_go()

    def _let_go(self) -> None:
        # Closing the last connection checkpoints under SQLite's exclusive lock, so it needs no other.
        with self._in_use:
            self._disconnect()
            if self._lock_file is not None:
                os.close(self._lock_file)
                self._lock_file = None

    def __del__(self) -> None:
        if hasattr(self, "_in_use"):
            self._let_go()


class _InUse:
    """A cursor, for one thread at a time. As a generator it would cost a third of a sample's catching up."""

    __slots__ = ("_backend", "_cursor")

    def __init__(self, backend: SQLiteBackend) -> None:
        self._backend = backend
        self._cursor: sqlite3.Cursor | None = None

    def __enter__(self) -> Any:
        backend = self._backend
        backend._in_use.acquire()
        try:
            if backend._connection is None:
                backend._connection = backend._connect()
            self._cursor = backend._connection.cursor()
            return self._cursor
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None:
                if self._cursor is not None:
                    # Or the traceback would keep it, and with it the connection and its transaction.
                    with contextlib.suppress(sqlite3.Error):
                        self._cursor.close()
                self._backend._failed(error)
        finally:
            self._backend._in_use.release()


# A connection must not cross a fork: the child would believe that it holds the parent's file locks, and
# the parent could then delete the write-ahead log under it. So close them all, to reconnect on demand.
_open_backends: "weakref.WeakSet[SQLiteBackend]" = weakref.WeakSet()
_registry_lock = threading.Lock()
_held_for_fork: list[SQLiteBackend] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    for backend in _open_backends:
        backend._in_use.acquire()
        _held_for_fork.append(backend)
        backend._let_go()


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop()._in_use.release()
    _registry_lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
