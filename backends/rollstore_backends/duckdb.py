"""Buffers in one DuckDB file, shared by the handles of one process and open to SQL afterwards."""

import contextlib
import ctypes
import json
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import duckdb
import numpy as np
import sqlalchemy as sa
from duckdb_sqlalchemy import Dialect

from rollstore import Chunk, ConfigError, CorruptionError
from rollstore_backends import _sql
from rollstore_backends._options import database_file, is_writable
from rollstore_backends._sql import table, value_column

__all__ = ["DuckDBBackend"]

_ONE_PROCESS = (
    "DuckDB allows one process at a time, and {file} is open in another: "
    "share the buffer with `rollstore serve` or wrap_in_ray=True, or use sqlite"
)
# Otherwise DuckDB would download extensions, for instance on meeting a SQLite file.
_CONFIG = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
# DuckDB frees deleted rows only by whole row groups, and only in tables without keys.
_ROW_GROUP_SIZE = 2048
_DAMAGE = ("corrupt", "could not read enough bytes")
_chunks = table(
    "chunks",
    value_column("buffer", sa.BigInteger),
    value_column("chunk", sa.String),
    value_column("data"),
    value_column("scalars", sa.String),
)
_RECORDS_VIEW = """
CREATE VIEW rollstore_records AS
SELECT decode(name) AS name, unnest(scalars::JSON::JSON[]) AS record
FROM rollstore_chunks JOIN rollstore_buffers USING (buffer)
"""


class _File:
    """The one connection that this process has to a file. Its handles take turns, under `lock`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.process = os.getpid()
        self.lock = threading.RLock()
        self.users: weakref.WeakSet[DuckDBBackend] = weakref.WeakSet()
        self.connection: Any = None
        self._is_writable = False

    def connect(self, writable: bool) -> Any:
        """Read-only at first, so that a look or a refusal leaves the file as it was."""
        if self.connection is None or (writable and not self._is_writable):
            self.disconnect()
            self._is_writable = writable or not os.path.exists(self.path)
            self.connection = self._attach()
        return self.connection

    def _attach(self) -> Any:
        connection = duckdb.connect(config=dict(_CONFIG))
        connection.execute("SET enable_progress_bar = false")  # it would go to the user's stdout
        quoted = self.path.replace("'", "''")
        mode = f"ROW_GROUP_SIZE {_ROW_GROUP_SIZE}" if self._is_writable else "READ_ONLY"
        try:
            connection.execute(f"ATTACH '{quoted}' AS buffers (TYPE duckdb, {mode}); USE buffers")
        except duckdb.Error as error:
            connection.close()
            if "Could not set lock" in str(error):
                raise ConfigError(_ONE_PROCESS.format(file=self.path)) from error
            if "not a valid DuckDB database" in str(error):
                raise ConfigError(f"{self.path} is not a Rollstore database") from error
            raise
        return connection

    def disconnect(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.close()


_files: "weakref.WeakValueDictionary[str, _File]" = weakref.WeakValueDictionary()
_files_lock = threading.Lock()


class DuckDBBackend(_sql.SqlBackend):
    """It has no options. The view `rollstore_records` shows each record's scalar fields."""

    sharing = "process"
    shows = "scalars"  # in its view of the records

    _dialect = Dialect(paramstyle="qmark")
    _tables = (
        table("schema", value_column("version", sa.BigInteger)),
        table("buffers", value_column("buffer", sa.BigInteger), value_column("name")),
        table(
            "log",
            value_column("buffer", sa.BigInteger),
            value_column("position", sa.BigInteger),
            value_column("header"),
        ),
        _chunks,
    )
    _own_statements: ClassVar = {"add_chunk": _chunks.insert()}

    def __init__(self, path: str, name: str, *, create: bool = True) -> None:
        file = database_file(path, "duckdb:///replay.duckdb", create)
        if "?" in file:  # it would look for its write-ahead log in another place
            raise ConfigError(f"DuckDB cannot keep a database at {file}, because of the '?'")
        with _files_lock:
            self._file = _files.setdefault(file, _File(file))
        if self._file.process != os.getpid():
            raise ConfigError(_ONE_PROCESS.format(file=file))
        with self._file.lock:
            self._file.users.add(self)
            super().__init__(f"duckdb:///{file}", name, create=create)
            if create and is_writable(file):
                self._claim()

    def _claim(self) -> None:
        """So that a second process is refused when it opens the file, and not this one at its first write."""
        try:
            self._file.connect(writable=True)
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def _cursor(self, writable: bool = False) -> Iterator[Any]:
        with self._file.lock:
            try:
                yield self._file.connect(writable)
            except BaseException as error:
                self._file.disconnect()  # ends the transaction, and a fatal error disables the connection
                if isinstance(error, duckdb.Error) and any(sign in str(error).lower() for sign in _DAMAGE):
                    raise CorruptionError(f"{self._file.path} is damaged: {error}") from error
                raise

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Any]:
        with self._cursor(writable=True) as cursor:
            cursor.execute("BEGIN")
            yield cursor
            cursor.execute("COMMIT")

    def _stored_version(self, cursor: Any) -> int | None:
        return self._version_in_table(
            cursor, [row[2] for row in cursor.execute("SHOW ALL TABLES").fetchall()]
        )

    def _set_up(self) -> None:
        with self._writing() as cursor:
            self._create_tables(cursor)
            cursor.execute(_RECORDS_VIEW)
            cursor.execute(f"INSERT INTO rollstore_schema VALUES ({_sql.SCHEMA_VERSION})")

    def _rows(self, chunks: Mapping[str, Chunk]) -> list[_sql.Row]:
        return [{**row, "scalars": _scalars_json(chunks[row["chunk"]])} for row in super()._rows(chunks)]

    def _add_chunks(self, cursor: Any, rows: Sequence[_sql.Row]) -> None:
        # Without a key on the table, this is what keeps a retry from storing its chunks twice.
        list(self._run_on_keys(cursor, "drop", [row["chunk"] for row in rows]))
        super()._add_chunks(cursor, rows)

    def close(self) -> None:
        with self._file.lock:
            self._file.users.discard(self)
            if not self._file.users:
                self._file.disconnect()


def _scalars_json(chunk: Chunk) -> str:
    text = json.dumps([_scalars(record) for record in chunk.records()], ensure_ascii=False)
    return text.encode(errors="replace").decode()  # DuckDB refuses lone surrogates


def _scalars(record: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
            value = value.item()
        if isinstance(value, Mapping):
            found[name] = _scalars(value)
        elif value is None or isinstance(value, int | float | str):
            found[name] = value
    return found


def _disown_after_fork() -> None:
    global _files_lock
    _files_lock = threading.Lock()
    for path, file in list(_files.items()):
        if file.connection is None:
            del _files[path]
        else:  # never freed, not even at exit: closing it would rewrite the file under the parent
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(file))


os.register_at_fork(after_in_child=_disown_after_fork)
