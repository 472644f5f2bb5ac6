"""Buffers in a PostgreSQL database, shared over the network."""

import contextlib
import json
import math
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from rollstore import Chunk
from rollstore_backends import _sql
from rollstore_backends._guard import LogChanged, Ranges
from rollstore_backends._server_urls import logging_in, reading_url
from rollstore_backends._sql_server import SqlServerBackend, counted_buffers

__all__ = ["PostgreSQLBackend"]

_SET_UP_LOCK = int.from_bytes(b"Roll", "big")
_REQUEST_BYTES = 16 << 20  # a request may have 1 GB at most, and the server is silent while it stores one
_SLOWEST_BYTES_PER_SECOND = 16 << 20

_ADD_CHUNKS = """
INSERT INTO rollstore_chunks (buffer, chunk, data)
SELECT %(buffer)s::bigint, * FROM unnest(%(keys)b::text[], %(data)b::bytea[]) {only_if}
ON CONFLICT DO NOTHING
"""
# The chunks are stored uncompressed, so the server fetches only the pages that a substring needs.
_RANGES = """
SELECT wanted.key, found.data FROM json_each(%s::json) AS wanted, LATERAL (
    SELECT (
        SELECT string_agg(substr(data, (own->>0)::int + 1, (own->>1)::int), '' ORDER BY number)
        FROM json_array_elements(wanted.value) WITH ORDINALITY AS ranges (own, number)
    ) AS data FROM rollstore_chunks WHERE buffer = %s AND chunk = wanted.key LIMIT 1
) AS found
"""
# Counting `stored` makes the server write the chunks before it locks the buffer's row.
_APPEND = f"""
WITH stored AS ({_ADD_CHUNKS.format(only_if="")} RETURNING 1), counted AS (
    INSERT INTO rollstore_buffers AS old (buffer, name, newest)
    SELECT %(buffer)s::bigint, %(name)b, 1 FROM (SELECT count(*) FROM stored) AS done
    ON CONFLICT (buffer) DO UPDATE SET newest = old.newest + 1 RETURNING buffer, newest
)
INSERT INTO rollstore_log (buffer, position, header) SELECT buffer, newest, %(header)b FROM counted
RETURNING position
"""
# If the buffer is destroyed during the statement, its row is gone even though a new buffer has the same key.
# The position is then NULL, and that error undoes the chunks.
_GUARDED_APPEND = f"""
WITH allowed AS (
    SELECT FROM (
        SELECT position, header FROM rollstore_log
        WHERE buffer = %(buffer)s::bigint AND position >= %(known)s::bigint ORDER BY position LIMIT 1
    ) AS first
    WHERE CASE WHEN position > %(known)s::bigint THEN %(may_be_trimmed)s ELSE header = %(known_header)b END
), stored AS ({_ADD_CHUNKS.format(only_if="WHERE EXISTS (TABLE allowed)")} RETURNING 1), counted AS (
    UPDATE rollstore_buffers SET newest = newest + 1
    WHERE buffer = %(buffer)s::bigint AND (SELECT count(*) FROM stored) >= 0 AND EXISTS (TABLE allowed)
    RETURNING newest
)
INSERT INTO rollstore_log (buffer, position, header)
SELECT %(buffer)s::bigint, (TABLE counted), %(header)b WHERE EXISTS (TABLE allowed) OR %(has_chunks_to_undo)s
RETURNING position
"""
# A transaction that notifies holds a lock of the whole server until its commit is on disk. So the notice
# follows the append, in a transaction that has nothing to wait for.
_HEADERS_WITH_NOTICE = """
WITH notice AS (SELECT pg_notify(%s, ''), set_config('synchronous_commit', 'off', true))
SELECT position, header FROM rollstore_log
WHERE EXISTS (TABLE notice) AND buffer = %s::bigint AND position >= %s::bigint ORDER BY position
"""


class _Connection(psycopg.Connection[Any]):
    """libpq has no read timeout, and would wait for ever for a server that has stopped answering."""

    patience = math.inf
    is_pooled = False
    is_read_committed = True

    def prepare_session(self) -> None:
        query = "SELECT pg_backend_pid(), current_setting('default_transaction_isolation')"
        [(process, isolation)] = self.execute(query, prepare=False)
        # A pooler greets with a process id of its own. It may give each transaction another session, so
        # nothing may be kept in one: no prepared statement, no setting and no LISTEN.
        self.is_pooled = process != self.info.backend_pid
        if self.is_pooled:
            self.prepare_threshold = None
            self.is_read_committed = isolation == "read committed"
        else:  # under a stricter default, appends that meet would fail instead of taking turns
            self.execute("SET default_transaction_isolation = 'read committed'")

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._watched(gen), *args, **kwargs)

    def _watched(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        try:
            wanted, heard = next(steps), time.monotonic()
            while True:
                if ready := (yield wanted):
                    heard = time.monotonic()
                elif time.monotonic() - heard > self.patience:
                    raise TimeoutError(f"the server has not answered for {self.patience:g} s")
                wanted = steps.send(ready)
        except StopIteration as done:
            return done.value


class PostgreSQLBackend(SqlServerBackend):
    """Options: `timeout`, the seconds that the server may stay silent, and `connect_args` for psycopg."""

    _dialect = PGDialect_psycopg()  # type: ignore[no-untyped-call]
    _tables = (_sql.schema, counted_buffers, _sql.log, _sql.chunks)
    _own_statements: ClassVar = {}
    _current_schema = "current_schema()"
    _example = "postgresql://user@host:5432/database"
    _begin = "BEGIN ISOLATION LEVEL READ COMMITTED"

    _listener: _Connection | None = None
    _is_pooled = False

    @property
    def _channel(self) -> str:
        return f"rollstore_{self._buffer % 2**64:x}"

    def _address_in(self, url: str) -> dict[str, Any]:
        with reading_url(url, psycopg.ProgrammingError, ValueError):
            return conninfo_to_dict(f"postgresql://{url.partition('://')[2]}")

    def _connect(self) -> _Connection:
        arguments: dict[str, Any] = {"connect_timeout": math.ceil(self._timeout), **self._address}
        # Without an encoding, a SQL_ASCII database would give its text as bytes.
        arguments |= {**self._connect_args, "autocommit": True, "client_encoding": "UTF8"}
        with logging_in(user=arguments.get("user"), database=arguments.get("dbname")):
            connection = _Connection.connect(**arguments)
        connection.patience = self._timeout
        try:
            connection.prepare_session()
            self._is_pooled = connection.is_pooled
        except BaseException:
            connection.close()
            raise
        return connection

    @contextlib.contextmanager
    def _cursor(self) -> Iterator[Any]:
        with super()._cursor() as cursor:
            cursor.format = psycopg.pq.Format.BINARY  # text would double the bytes
            yield cursor

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Any]:
        with self._cursor() as cursor:
            if cursor.connection.is_read_committed:
                yield cursor
            else:
                cursor.execute(self._begin)
                yield cursor
                cursor.execute("COMMIT")

    def _set_up(self) -> None:
        with self._cursor() as cursor:
            cursor.execute(self._begin)
            cursor.execute(f"SELECT pg_advisory_xact_lock({_SET_UP_LOCK})")  # IF NOT EXISTS alone races
            if self._stored_version(cursor) is None:
                self._create_tables(cursor)
                # Compressing would cost more time than all the rest of a write.
                cursor.execute("ALTER TABLE rollstore_chunks ALTER data SET STORAGE EXTERNAL")
                cursor.execute(f"INSERT INTO rollstore_schema VALUES ({_sql.SCHEMA_VERSION})")
            cursor.execute("COMMIT")

    def append(self, header: bytes, chunks: Mapping[str, Chunk]) -> int:
        requests, guard = _in_requests(self._rows(chunks)), self._guard
        statement = _GUARDED_APPEND if guard else _APPEND
        values = {"buffer": self._buffer, "name": self.name.encode(), "header": header}
        if guard:
            values |= {
                "known": guard.position,
                "known_header": guard.header,
                "may_be_trimmed": guard.may_be_trimmed,
                "has_chunks_to_undo": False,
            }
        with self._cursor() as cursor:
            try:
                if len(requests) == 1 and cursor.connection.is_read_committed:
                    added = self._send(cursor, statement, values, requests[0]).fetchone()
                else:
                    added = self._append_in_steps(cursor, statement, values, requests)
            except psycopg.errors.NotNullViolation:
                raise LogChanged from None
            if added and (not guard or guard.page_ends_before(added[0])):  # or else `_headers` comes next
                cursor.execute(f"NOTIFY {self._channel}")
        if not added:
            raise LogChanged
        return int(added[0])

    def _append_in_steps(
        self, cursor: Any, statement: str, values: _sql.Row, requests: Sequence[Sequence[_sql.Row]]
    ) -> Any:
        cursor.execute(self._begin)
        self._add_chunks(cursor, [row for rows in requests for row in rows])
        values = {**values, "keys": [], "data": [], "has_chunks_to_undo": any(requests)}
        # With its values written into the text, the statement that locks can share a request with COMMIT.
        with psycopg.ClientCursor(cursor.connection) as text:
            return text.execute(f"{statement}; COMMIT", values).fetchone()

    def _add_chunks(self, cursor: Any, rows: Sequence[_sql.Row]) -> None:
        for some in filter(None, _in_requests(rows)):
            self._send(cursor, _ADD_CHUNKS.format(only_if=""), {"buffer": self._buffer}, some)

    @contextlib.contextmanager
    def _appending(self, rows: Sequence[_sql.Row], count: int) -> Iterator[tuple[Any, int]]:
        with super()._appending(rows, count) as (cursor, first):
            yield cursor, first
        cursor.execute(f"NOTIFY {self._channel}")

    def _send(self, cursor: Any, statement: str, values: _sql.Row, rows: Sequence[_sql.Row]) -> Any:
        keys, data = [row["chunk"] for row in rows], [row["data"] for row in rows]
        # One record can be far larger than a usual request.
        extra_bytes = max(sum(map(len, data)) - _REQUEST_BYTES, 0)
        cursor.connection.patience = self._timeout + extra_bytes / _SLOWEST_BYTES_PER_SECOND
        cursor.execute(statement, {**values, "keys": keys, "data": data})
        cursor.connection.patience = self._timeout
        return cursor

    def _headers(self, cursor: Any, start: int, limit: int) -> list[tuple[int, bytes]]:
        if not self._guard:
            return super()._headers(cursor, start, limit)
        # With the limit in its text, the server plans the statement only once.
        cursor.execute(f"{_HEADERS_WITH_NOTICE} LIMIT {limit:d}", (self._channel, self._buffer, start))
        return list(cursor.fetchall())

    def load_ranges(self, ranges: Ranges) -> dict[str, bytes]:
        if not self._has_tables():
            return {}
        # As one JSON text, since the driver takes longer over arrays than the server over the query.
        wanted = json.dumps(
            {key: [(a, b - a) for a, b in zip(*own, strict=True)] for key, own in ranges.items()}
        )
        with self._cursor() as cursor:
            return dict(cursor.execute(_RANGES, (wanted, self._buffer)).fetchall())

    def wait(self, position: int, timeout: float) -> None:
        if self._is_pooled:
            super().wait(position, timeout)
            return
        listener = self._listener = self._listener or self._connect()
        try:
            listener.execute(f"LISTEN {self._channel}")
            is_behind = self._newest(listener.cursor()) > position
            pause = 0 if is_behind else min(timeout, self._timeout / 2)
            list(listener.notifies(timeout=pause, stop_after=1))
            # Notices that nobody collects would pile up in the server until it refused every append.
            listener.execute("UNLISTEN *")
        except BaseException:
            self._stop_listening()
            raise

    def _stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()

    def close(self) -> None:
        self._stop_listening()
        super().close()


def _in_requests(rows: Sequence[_sql.Row]) -> list[list[_sql.Row]]:
    """At least one request. A chunk that is too large for any goes alone."""
    requests: list[list[_sql.Row]] = [[]]
    filled = 0
    for row in rows:
        if filled and filled + len(row["data"]) > _REQUEST_BYTES:
            requests.append([])
            filled = 0
        requests[-1].append(row)
        filled += len(row["data"])
    return requests
