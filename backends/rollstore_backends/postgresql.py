"""Buffers in a PostgreSQL database, shared over the network."""

import contextlib
import math
import time
from collections.abc import Generator, Iterator, Mapping
from typing import Any, ClassVar

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.dialects import postgresql
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from rollstore import Chunk, ConfigError
from rollstore_backends import _sql
from rollstore_backends._sql_server import SqlServerBackend, counted_buffers

__all__ = ["PostgreSQLBackend"]

_SET_UP_LOCK = int.from_bytes(b"Roll", "big")
_CHUNKS_PER_REQUEST = 64  # a request may have 1 GB at most

# Counting `stored` makes the server write the chunks before it locks the buffer's row.
_APPEND = """
WITH stored AS (
    INSERT INTO rollstore_chunks (buffer, chunk, data)
    SELECT %(buffer)s::bigint, * FROM unnest(%(keys)b::text[], %(data)b::bytea[])
    ON CONFLICT DO NOTHING RETURNING 1
), counted AS (
    INSERT INTO rollstore_buffers AS old (buffer, name, newest)
    SELECT %(buffer)s::bigint, %(name)b, 1 FROM (SELECT count(*) FROM stored) AS done
    ON CONFLICT (buffer) DO UPDATE SET newest = old.newest + 1 RETURNING buffer, newest
)
INSERT INTO rollstore_log (buffer, position, header) SELECT buffer, newest, %(header)b FROM counted
RETURNING position, pg_notify(%(channel)s, '') IS NULL
"""


class _Connection(psycopg.Connection[Any]):
    """libpq has no read timeout, and would wait for ever for a server that has stopped answering."""

    patience = math.inf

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
    _own_statements: ClassVar = {"add_chunk": postgresql.insert(_sql.chunks).on_conflict_do_nothing()}
    _current_schema = "current_schema()"
    _example = "postgresql://user@host:5432/database"

    _listener: _Connection | None = None

    @property
    def _channel(self) -> str:
        return f"rollstore_{self._buffer % 2**64:x}"

    def _address_in(self, url: str) -> dict[str, Any]:
        try:
            return conninfo_to_dict(f"postgresql://{url.partition('://')[2]}")
        except psycopg.ProgrammingError as error:
            raise ConfigError(str(error).strip()) from None

    def _connect(self) -> _Connection:
        arguments: dict[str, Any] = {"connect_timeout": math.ceil(self._timeout), **self._address}
        arguments |= {**self._connect_args, "autocommit": True}
        connection = _Connection.connect(**arguments)
        connection.patience = self._timeout
        try:
            # Under a stricter default, appends that meet would fail instead of taking turns.
            connection.execute("SET default_transaction_isolation = 'read committed'")
        except BaseException:
            connection.close()
            raise
        return connection

    @contextlib.contextmanager
    def _cursor(self) -> Iterator[Any]:
        with super()._cursor() as cursor:
            cursor.format = psycopg.pq.Format.BINARY  # text would double the bytes
            yield cursor

    def _set_up(self) -> None:
        with self._cursor() as cursor:
            cursor.execute("BEGIN")
            cursor.execute(f"SELECT pg_advisory_xact_lock({_SET_UP_LOCK})")  # IF NOT EXISTS alone races
            if self._stored_version(cursor) is None:
                self._create_tables(cursor)
                # Compressing would cost more time than all the rest of a write.
                cursor.execute("ALTER TABLE rollstore_chunks ALTER data SET STORAGE EXTERNAL")
                cursor.execute(f"INSERT INTO rollstore_schema VALUES ({_sql.SCHEMA_VERSION})")
            cursor.execute("COMMIT")

    def append(self, header: bytes, chunks: Mapping[str, Chunk]) -> int:
        rows = self._rows(chunks)
        earlier, last = rows[:-_CHUNKS_PER_REQUEST], rows[-_CHUNKS_PER_REQUEST:]
        values = {
            "buffer": self._buffer,
            "name": self.name.encode(),
            "keys": [row["chunk"] for row in last],
            "data": [row["data"] for row in last],
            "header": header,
            "channel": self._channel,
        }
        with self._cursor() as cursor:
            if earlier:
                cursor.execute("BEGIN")
                self._add_chunks(cursor, earlier)
            position: int = cursor.execute(_APPEND, values).fetchall()[0][0]
            if earlier:
                cursor.execute("COMMIT")
        return position

    def wait(self, position: int, timeout: float) -> None:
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
