"""Buffers in a MySQL or MariaDB database, shared over the network."""

from collections.abc import Mapping
from typing import Any, ClassVar

import pymysql
import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.dialects.mysql.pymysql import MySQLDialect_pymysql

from rollstore import Chunk, ConfigError
from rollstore_backends import _sql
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
# LAST_INSERT_ID(x) hands the new position to the next statement and to the client.
_APPEND = """
INSERT INTO rollstore_buffers (buffer, name, newest) VALUES (%(buffer)s, %(name)s, LAST_INSERT_ID(1))
    ON DUPLICATE KEY UPDATE newest = LAST_INSERT_ID(newest + 1);
INSERT INTO rollstore_log (buffer, position, header) VALUES (%(buffer)s, LAST_INSERT_ID(), %(header)s);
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
        parts = sa.make_url(url)
        if not parts.database:
            raise ConfigError(f"the URL must name a database, as in {self._example}")
        return dict(self._dialect.create_connect_args(parts)[1])

    def _connect(self) -> Any:
        timeouts = dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), self._timeout)
        arguments: dict[str, Any] = {**timeouts, **self._address, **self._connect_args, "autocommit": True}
        arguments["client_flag"] = arguments.get("client_flag", 0) | pymysql.constants.CLIENT.MULTI_STATEMENTS
        # The default level also locks the gaps between rows, which makes appends and drops deadlock.
        level = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED"
        return pymysql.connect(init_command=level, **arguments)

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

    def append(self, header: bytes, chunks: Mapping[str, Chunk]) -> int:
        rows = self._rows(chunks)
        with self._cursor() as cursor:
            cursor.execute("BEGIN")
            self._add_chunks(cursor, rows)
            cursor.execute(_APPEND, {"buffer": self._buffer, "name": self.name.encode(), "header": header})
            position: int = cursor.lastrowid
            while cursor.nextset():  # each later statement raises its own error
                pass
        return position
