"""One handle's connection to a SQLite file: its locks, its read-only forms, and what a fork does to it."""

import contextlib
import fcntl
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from urllib.parse import quote

from rollstore import BackendError, ConfigError, CorruptionError
from rollstore_backends import _sqlite_locks
from rollstore_backends._locks import lock_file
from rollstore_backends._options import is_writable, may_change

PAGE_BYTES = 8192  # half the system calls of the default for large chunks, at little cost to small ones
_CHECKPOINT_BYTES = 16 << 20  # a checkpoint waits for the disk twice, and all writers wait with it
# The statements are fixed, so a plain error means a damaged schema; code 0 is text that is not UTF-8.
_DAMAGE = (0, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_BLOBS_PER_CONNECTION = 1 << 17  # Python remembers each that it has opened, until the connection closes
FileStates = list[tuple[int, int, int] | None]


class Connection:
    """`with connection as cursor` serves one thread at a time. It connects anew after a failure.

    As a generator, that would cost a third of a sample's catching up.
    """

    def __init__(self, file: str, mode: str, synchronous: str, lock_timeout: float) -> None:
        self.in_use = threading.RLock()
        self._file, self._mode, self._synchronous, self._lock_timeout = file, mode, synchronous, lock_timeout
        self._driver: sqlite3.Connection | None = None
        self._cursors: list[sqlite3.Cursor] = []
        self._lock_file: int | None = None
        self._is_recognized = False
        self._mapped_size: int | None = None  # of the file, once the connection maps it into memory
        self._blobs_opened = 0
        self._read_unlocked_at: FileStates | None = None
        with _registry_lock:
            _connections.add(self)

    @property
    def has_written(self) -> bool:
        return self._lock_file is not None

    def recognize(self) -> None:
        """Call it once the file has been read and is known to be Rollstore's."""
        self._is_recognized = True
        if self._read_unlocked_at is None:
            _sqlite_locks.hold(self._file)

    def reopen_as(self, mode: str) -> None:
        with self.in_use:
            if self._mode == "ro":
                self._disconnect()
            self._mode = mode

    def __enter__(self) -> sqlite3.Cursor:
        self.in_use.acquire()
        try:
            if self._has_changed_unseen() or (self._mapped_size is not None and self._map_is_spent()):
                self._disconnect()
            self._driver = self._driver or self._connect()
            cursor = self._driver.cursor()
            self._cursors.append(cursor)
            return cursor
        except BaseException as error:
            try:
                self._failed(error)
            finally:
                self.in_use.release()
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            cursor = self._cursors.pop()
            if error is not None:
                # Or the traceback would keep it, and with it the connection and its transaction.
                with contextlib.suppress(sqlite3.Error):
                    cursor.close()
            if self._has_changed_unseen() and (error is None or isinstance(error, Exception)):
                self._disconnect()
                raise BackendError("the file changed while it was being read")
            if error is not None:
                self._failed(error)
        finally:
            self.in_use.release()

    def map_file(self, cursor: sqlite3.Cursor, most_bytes: int, blobs: int) -> None:
        """Before this many blobs are read in part. Unmapped, each range would cost a copy of a whole page."""
        self._blobs_opened += blobs
        if self._mapped_size is None:
            self._mapped_size = self._file_size()
            cursor.execute(f"PRAGMA mmap_size = {most_bytes:d}").fetchall()

    def _file_size(self) -> int:
        try:
            return os.stat(self._file).st_size
        except FileNotFoundError:  # it was deleted or renamed, which leaves the map whole
            return self._mapped_size or 0

    def _map_is_spent(self) -> bool:
        """Reading a mapped page past the end of a file that was cut short would kill the process."""
        if self._cursors:
            return False
        before, self._mapped_size = self._mapped_size or 0, self._file_size()
        return self._mapped_size < before or self._blobs_opened > _BLOBS_PER_CONNECTION

    @contextlib.contextmanager
    def turn_to_write(self) -> Iterator[None]:
        """Held around every write and WAL checkpoint.

        Before SQLite 3.51.3 a write that races a checkpoint can lose commits. This lock also passes from
        process to process much faster than SQLite's own, whose waiters sleep for up to 100 ms.
        """
        with self.in_use:
            if self._lock_file is None:
                if self._is_read_only():
                    raise ConfigError(
                        f"{self._file} or its folder is read-only, and this call changes the buffer"
                    )
                self._lock_file = os.open(f"{self._file}-lock", os.O_RDONLY | os.O_CREAT, 0o666)
            try:
                lock_file(self._lock_file, self._lock_timeout, "the file")
                yield
            finally:
                fcntl.flock(self._lock_file, fcntl.LOCK_UN)

    def close(self) -> None:
        # Closing the last connection checkpoints under SQLite's exclusive lock, so it needs no other.
        with self.in_use:
            self._disconnect()
            descriptor, self._lock_file = self._lock_file, None
            if descriptor is not None:
                os.close(descriptor)

    def __del__(self) -> None:
        self.close()

    def _is_read_only(self) -> bool:
        has_side_files = all(os.path.exists(self._file + suffix) for suffix in ("-shm", "-lock"))
        return not (may_change(self._file) if has_side_files else is_writable(self._file))

    def _file_states(self) -> FileStates:
        states: FileStates = []
        for suffix in ("", "-wal", "-shm"):
            try:
                found = os.stat(self._file + suffix)
                states.append((found.st_ino, found.st_size, found.st_mtime_ns))
            except FileNotFoundError:
                states.append(None)
        return states

    def _has_changed_unseen(self) -> bool:
        """Someone with more rights may write to a file that this connection reads without locks."""
        return self._read_unlocked_at is not None and self._read_unlocked_at != self._file_states()

    def _uri_query(self) -> str:
        if not self._is_read_only():
            return f"mode={self._mode}"
        _, log, index = states = self._file_states()
        if log and index:
            return "mode=ro"
        # SQLite takes its locks in the -shm file, which is missing and must not be made.
        self._read_unlocked_at = states
        return "mode=ro&vfs=unix-none" if log else "mode=ro&immutable=1"

    def _connect(self) -> sqlite3.Connection:
        uri = f"file:{quote(os.fsencode(self._file))}?{self._uri_query()}"
        _sqlite_locks.connecting(self._file)
        driver = None
        try:
            driver = sqlite3.connect(
                uri, timeout=self._lock_timeout, isolation_level=None, check_same_thread=False, uri=True
            )
            if self._read_unlocked_at is not None:
                driver.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps the index of the log in memory
            driver.execute(f"PRAGMA synchronous = {self._synchronous}")
            driver.execute("PRAGMA secure_delete = OFF")  # some builds overwrite every freed page
            driver.execute(f"PRAGMA journal_size_limit = {2 * _CHECKPOINT_BYTES}")
            driver.execute(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_BYTES // PAGE_BYTES}")
            if self._is_recognized:
                driver.execute("PRAGMA user_version").fetchall()
                self.recognize()
        except BaseException:
            with _sqlite_locks.disconnecting(self._file):
                if driver is not None:
                    driver.close()
            raise
        return driver

    def _disconnect(self) -> None:
        driver, self._driver, self._read_unlocked_at = self._driver, None, None
        self._mapped_size, self._blobs_opened = None, 0
        if driver is not None:
            with _sqlite_locks.disconnecting(self._file), contextlib.suppress(sqlite3.Error):
                driver.close()

    def _failed(self, error: BaseException) -> None:
        self._disconnect()
        if isinstance(error, sqlite3.DatabaseError | UnicodeDecodeError):
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_NOTADB and not self._is_recognized:
                raise ConfigError(f"{self._file} is not a Rollstore database") from error
            if code in _DAMAGE:
                raise CorruptionError(f"{self._file} is damaged: {error}") from error


# A connection must not cross a fork: the child would believe that it holds the parent's file locks, and
# the parent could then delete the write-ahead log under it. So close them all, to reconnect on demand.
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()
_registry_lock = threading.Lock()
_held_for_fork: list[Connection] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    for connection in _connections:
        connection.in_use.acquire()
        _held_for_fork.append(connection)
        connection.close()


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().in_use.release()
    _registry_lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
