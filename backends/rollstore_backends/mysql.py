"""Buffers in a MySQL or MariaDB database, shared over the network."""

import contextlib
import hashlib
import itertools
from collections.abc import Mapping
from typing import Any, ClassVar

import pymysql
import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.dialects.mysql.pymysql import MySQLDialect_pymysql

from rollstore import Chunk, ConfigError
from rollstore.plugins import redact
from rollstore_backends import _sql
from rollstore_backends._guard import LogChanged, Ranges
from rollstore_backends._options import warn_once
from rollstore_backends._server_urls import logging_in, reading_url
from rollstore_backends._sql_server import SqlServerBackend, counted_buffers

__all__ = ["MySQLBackend"]

_PART_BYTES = 1 << 20  # sent as hex, this still fits the smallest default of max_allowed_packet, 4 MB

_chunks = _sql.table(
    "chunks",
    _sql.key_column("buffer"),
    sa.Column("chunk", mysql.VARCHAR(64, charset="ascii", collation="ascii_bin"), primary_key=True),
    _sql.key_column("part"),
    _sql.value_column("data"),
)
_RANGES = "SELECT {}, CONCAT({}) FROM rollstore_chunks WHERE buffer = %s AND chunk = %s AND part = %s"
_RUNS_PER_STATEMENT = 32
# LAST_INSERT_ID(x) hands the new position to the next statement and to the client.
_APPEND = """
INSERT INTO rollstore_buffers (buffer, name, newest) VALUES (%(buffer)s, %(name)s, LAST_INSERT_ID(1))
    ON DUPLICATE KEY UPDATE newest = LAST_INSERT_ID(newest + 1);
INSERT INTO rollstore_log (buffer, position, header) VALUES (%(buffer)s, LAST_INSERT_ID(), %(header)s);
COMMIT
"""
_BEGIN_AND_LOOK = f"""
BEGIN;
SELECT position, header FROM rollstore_log WHERE buffer = %(buffer)s AND position >= %(known)s
ORDER BY position LIMIT {_sql.HEADERS_PER_LOOK}
"""
# This looks again, in case the buffer was destroyed while the chunks were sent. The look is a statement of
# its own, since a subquery of the UPDATE may see the log as it was before the wait for the lock.
# A NULL position is an error, which stops before the COMMIT.
# The known header goes as a digest, since two large ones might not fit into one packet.
_GUARDED_APPEND = """
UPDATE rollstore_buffers SET newest = LAST_INSERT_ID(newest + 1)
WHERE buffer = %(buffer)s AND newest >= %(known)s;
SELECT ROW_COUNT() = 1 AND NOT EXISTS (
    SELECT 1 FROM rollstore_log
    WHERE buffer = %(buffer)s AND position = %(known)s AND SHA2(header, 256) != %(digest)s
) INTO @rollstore_may_append;
INSERT INTO rollstore_log (buffer, position, header)
VALUES (%(buffer)s, IF(@rollstore_may_append, LAST_INSERT_ID(), NULL), %(header)s);
COMMIT
"""


class MySQLBackend(SqlServerBackend):
    """Options: `timeout`, the seconds that the server may stay silent, and `connect_args` for PyMySQL."""

    _dialect = MySQLDialect_pymysql(paramstyle="format")
    _tables = (_sql.schema, counted_buffers, _sql.log, _chunks)
    _own_statements: ClassVar = {
        "add_chunk": _chunks.insert().prefix_with("IGNORE"),
        "load": sa.select(_sql.chunks.c.chunk, _sql.chunks.c.data).order_by(sa.text("chunk, part")),
    }
    _current_schema = "DATABASE()"
    _example = "mysql://user@host:3306/database"

    def _address_in(self, url: str) -> dict[str, Any]:
        with reading_url(url, sa.exc.ArgumentError, ValueError, TypeError):
            parts = sa.make_url(url)
            address = dict(self._dialect.create_connect_args(parts)[1])
        if not parts.database:
            raise ConfigError(f"the URL must name a database, as in {self._example}")
        return address

    def _connect(self) -> Any:
        timeouts = dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), self._timeout)
        arguments: dict[str, Any] = {**timeouts, **self._address, **self._connect_args, "autocommit": True}
        arguments["client_flag"] = arguments.get("client_flag", 0) | pymysql.constants.CLIENT.MULTI_STATEMENTS
        init_command = arguments.pop("init_command", None)
        password = arguments.get("password")
        if isinstance(password, str) and max(password, default="") > "\xff":  # PyMySQL knows only Latin-1
            arguments["password"] = password.encode(errors="surrogateescape")
        with reading_url(self.path, ValueError, TypeError, AttributeError):
            connection = pymysql.connect(**arguments | {"defer_connect": True})
        with logging_in(user=arguments.get("user"), database=arguments.get("database")):
            connection.connect()
        try:
            _prepare_session(connection, init_command)
        except BaseException:
            with contextlib.suppress(pymysql.Error):
                connection.close()
            raise
        return connection

    def _warn_of_risks(self) -> None:
        with self._cursor() as cursor:
            cursor.execute("SELECT @@log_bin AND @@sql_log_bin, @@binlog_row_image")
            is_logged, row_image = cursor.fetchone()
        if is_logged:
            copies = "two copies" if row_image.startswith("FULL") else "a copy"
            warn_once(
                f"MySQL at {redact(self.path)} keeps {copies} of every record in its binary log, even after "
                "the record is consumed, so the disk can fill: start the server with skip-log-bin, or set a "
                "short binlog_expire_logs_seconds"
            )

    def _set_up(self) -> None:
        # There is no transaction around CREATE TABLE, so the version comes last and marks the set as whole.
        with self._cursor() as cursor:
            self._create_tables(cursor)
            cursor.execute(f"INSERT IGNORE INTO rollstore_schema VALUES ({_sql.SCHEMA_VERSION})")

    def _rows(self, chunks: Mapping[str, Chunk]) -> list[_sql.Row]:
        return [
            {**row, "part": part, "data": row["data"][start : start + _PART_BYTES]}
            for row in super()._rows(chunks)
            for part, start in enumerate(range(0, len(row["data"]), _PART_BYTES))
        ]

    def load_ranges(self, ranges: Ranges) -> dict[str, bytes]:
        pieces = [
            (key, *piece)
            for key, wanted in ranges.items()
            for own in map(_in_parts, *wanted)
            for piece in own
        ]
        runs = [(place, list(own)) for place, own in itertools.groupby(pieces, key=lambda piece: piece[:2])]
        found: dict[str, list[bytes]] = {}
        for start in range(0, len(runs) if self._has_tables() else 0, _RUNS_PER_STATEMENT):
            some = runs[start : start + _RUNS_PER_STATEMENT]
            selects = [
                _RANGES.format(
                    number, ", ".join(f"SUBSTRING(data, {at:d} + 1, {size:d})" for *_, at, size in own)
                )
                for number, (_, own) in enumerate(some)
            ]
            values = [value for place, _ in some for value in (self._buffer, *place)]
            with self._cursor() as cursor:
                cursor.execute(" UNION ALL ".join(selects), values)
                for number, data in sorted(cursor.fetchall()):
                    found.setdefault(some[number][0][0], []).append(data or b"")  # NULL if it is too long
        return {key: b"".join(parts) for key, parts in found.items()}

    def append(self, header: bytes, chunks: Mapping[str, Chunk]) -> int:
        rows, guard = self._rows(chunks), self._guard
        values = {"buffer": self._buffer, "name": self.name.encode(), "header": header}
        with self._cursor() as cursor:
            if guard:
                values |= {"known": guard.position, "digest": hashlib.sha256(guard.header).hexdigest()}
                _run_all(cursor, _BEGIN_AND_LOOK, values)
                guard.page = cursor.fetchall()
            else:
                cursor.execute("BEGIN")
            if not guard or guard.allows(guard.page):
                self._add_chunks(cursor, rows)
                try:
                    return _run_all(cursor, _GUARDED_APPEND if guard else _APPEND, values)
                except pymysql.IntegrityError as error:
                    if error.args[0] != pymysql.constants.ER.BAD_NULL_ERROR:
                        raise
            cursor.execute("ROLLBACK")
        raise LogChanged

    def destroy(self) -> None:
        # It holds the buffer's row and waits for a writer's new chunks, while the writer waits for that row.
        # The server then undoes one of the two. Writers are retried by the engine.
        while True:
            try:
                return super().destroy()
            except pymysql.OperationalError as error:
                if error.args[0] != pymysql.constants.ER.LOCK_DEADLOCK:
                    raise


def _run_all(cursor: Any, statements: str, values: _sql.Row | None = None) -> int:
    """Returns the LAST_INSERT_ID of the first statement, and leaves the cursor at the rows of the last."""
    cursor.execute(statements, values)
    first_id: int = cursor.lastrowid
    while cursor.nextset():  # each later statement raises its own error
        pass
    return first_id


def _prepare_session(connection: Any, init_command: str | None) -> None:
    cursor = connection.cursor()
    cursor.execute("SELECT @@log_bin AND @@binlog_row_image = 'FULL'")
    if cursor.fetchone()[0]:  # deleting a chunk would copy it into the binary log a second time
        try:
            cursor.execute("SET SESSION binlog_row_image = 'NOBLOB'")
        except pymysql.OperationalError as error:
            if error.args[0] != pymysql.constants.ER.SPECIFIC_ACCESS_DENIED_ERROR:
                raise
    if init_command:
        _run_all(cursor, init_command)
    # The default level also locks the gaps between rows, which makes appends and drops deadlock.
    _run_all(cursor, "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; SET autocommit = 1")


def _in_parts(start: int, stop: int) -> list[tuple[int, ...]]:
    """The part, the offset in it and the size of each piece of a range."""
    cuts = range((start // _PART_BYTES + 1) * _PART_BYTES, stop, _PART_BYTES)
    return [(*divmod(a, _PART_BYTES), b - a) for a, b in itertools.pairwise([start, *cuts, stop])]
