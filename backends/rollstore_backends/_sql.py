"""What the SQL backends share: three tables, and the statements on them.

SQLAlchemy builds the engine, the schema and each dialect's SQL. The statements then run on the driver's
own cursor, since going through `Connection.execute` would double the cost of an append.
"""

import contextlib
import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.schema import CreateTable

from rollstore import Backend, Chunk

_KEYS_PER_SELECT = 32
_BYTES = sa.LargeBinary(2**32 - 1)  # the length makes MySQL choose LONGBLOB; others ignore it

metadata = sa.MetaData()
# Rows name their buffer by a hash, so that any name is safe under every collation.
buffers = sa.Table(
    "rollstore_buffers",
    metadata,
    sa.Column("buffer", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("name", _BYTES, nullable=False),
)
log = sa.Table(
    "rollstore_log",
    metadata,
    sa.Column("buffer", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("position", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("header", _BYTES, nullable=False),
    sqlite_with_rowid=False,
)
chunks = sa.Table(
    "rollstore_chunks",
    metadata,
    sa.Column("buffer", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("chunk", sa.String(64), primary_key=True),
    sa.Column("data", _BYTES, nullable=False),
)


def _mine(table: sa.Table) -> sa.ColumnElement[bool]:
    return table.c.buffer == sa.bindparam("buffer")


_STATEMENTS: dict[str, Any] = {
    "names": sa.select(buffers.c.name),
    "find_buffer": sa.select(buffers.c.name).where(_mine(buffers)),
    "lock_buffer": sa.select(buffers.c.name).where(_mine(buffers)).with_for_update(),
    "add_buffer": buffers.insert(),
    "newest": sa.select(sa.func.max(log.c.position)).where(_mine(log)),
    "add_header": log.insert(),
    "headers": sa.select(log.c.position, log.c.header)
    .where(_mine(log), log.c.position >= sa.bindparam("start"))
    .order_by(log.c.position)
    .limit(sa.bindparam("most")),
    "trim": log.delete().where(_mine(log), log.c.position < sa.bindparam("before")),
    # A retry brings the same chunks again.
    "add_chunk": chunks.insert()
    .prefix_with("OR IGNORE", dialect="sqlite")
    .prefix_with("IGNORE", dialect="mysql"),
    "load_one": sa.select(chunks.c.chunk, chunks.c.data).where(
        _mine(chunks), chunks.c.chunk == sa.bindparam("k0")
    ),
    "load_many": sa.select(chunks.c.chunk, chunks.c.data).where(
        _mine(chunks), chunks.c.chunk.in_([sa.bindparam(f"k{index}") for index in range(_KEYS_PER_SELECT)])
    ),
    "drop": chunks.delete().where(_mine(chunks), chunks.c.chunk == sa.bindparam("key")),
    **{f"clear_{table.name}": table.delete().where(_mine(table)) for table in metadata.sorted_tables},
}


class _Statement:
    def __init__(self, statement: Any, dialect: sa.Dialect, buffer: int) -> None:
        compiled = statement.compile(dialect=dialect)
        self.sql = str(compiled)
        self._order = compiled.positiontup
        self._fixed = {name: bind.value for bind, name in compiled.bind_names.items()} | {"buffer": buffer}

    def parameters(self, values: Mapping[str, Any]) -> Any:
        merged = {**self._fixed, **values}
        return merged if self._order is None else [merged[name] for name in self._order]


class SqlBackend(Backend):
    """A subclass says how to connect and how to make a transaction the only one that appends."""

    durable = True

    def __init__(self, path: str, name: str, engine: sa.Engine) -> None:
        super().__init__(path, name)
        self._engine = engine
        self._buffer = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big", signed=True)
        self._statements: dict[str, _Statement] = {}
        self._connection: Any = None
        self._has_tables = False

    @abstractmethod
    def _writing(self) -> contextlib.AbstractContextManager[Any]:
        """A cursor in a transaction that commits on success. No other may append to this buffer meanwhile."""

    @contextlib.contextmanager
    def _cursor(self) -> Iterator[Any]:
        """A cursor in autocommit mode. After a failure the next call gets a new connection."""
        if self._connection is None:
            self._connection = self._engine.raw_connection()
        try:
            yield self._connection.driver_connection.cursor()
        except BaseException:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.invalidate()

    def _statement(self, name: str) -> _Statement:
        if name not in self._statements:
            self._statements[name] = _Statement(_STATEMENTS[name], self._engine.dialect, self._buffer)
        return self._statements[name]

    def _run(self, cursor: Any, statement_name: str, /, **values: Any) -> Any:
        statement = self._statement(statement_name)
        cursor.execute(statement.sql, statement.parameters(values))
        return cursor

    def _run_many(self, cursor: Any, statement_name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            statement = self._statement(statement_name)
            cursor.executemany(statement.sql, [statement.parameters(row) for row in rows])

    def _create_tables(self, cursor: Any) -> None:
        for table in metadata.sorted_tables:
            cursor.execute(str(CreateTable(table, if_not_exists=True).compile(dialect=self._engine.dialect)))

    def _register(self, cursor: Any) -> None:
        if not self._run(cursor, "find_buffer").fetchall():
            self._run(cursor, "add_buffer", name=self.name.encode())

    def _append(self, cursor: Any, header: bytes, rows: Sequence[Mapping[str, Any]]) -> int:
        position = int(self._run(cursor, "newest").fetchall()[0][0] or 0) + 1
        if position == 1:
            self._register(cursor)
        self._run_many(cursor, "add_chunk", rows)
        self._run(cursor, "add_header", position=position, header=header)
        return position

    def append(self, header: bytes, chunks: Mapping[str, Chunk]) -> int:
        rows = [{"chunk": key, "data": chunk.to_bytes(key)} for key, chunk in chunks.items()]
        with self._writing() as cursor:
            return self._append(cursor, header, rows)

    def headers(self, start: int, limit: int) -> Sequence[tuple[int, bytes]]:
        if not self._has_tables:
            return []
        with self._cursor() as cursor:
            return self._run(cursor, "headers", start=start, most=limit).fetchall()  # type: ignore[no-any-return]

    def load(self, keys: Sequence[str]) -> list[Chunk | None]:
        found: dict[str, bytes] = {}
        with self._cursor() as cursor:
            for start in range(0, len(keys), _KEYS_PER_SELECT):
                some = keys[start : start + _KEYS_PER_SELECT]
                values = {f"k{index}": key for index, key in enumerate(some)}
                found.update(
                    self._run(cursor, "load_one" if len(some) == 1 else "load_many", **values).fetchall()
                )
        return [Chunk.from_bytes(key, found[key]) if key in found else None for key in keys]

    def trim(self, position: int) -> None:
        with self._writing() as cursor:
            newest = self._run(cursor, "newest").fetchall()[0][0] or 0
            self._run(cursor, "trim", before=min(position, newest))

    def drop(self, keys: Sequence[str]) -> None:
        with self._writing() as cursor:
            self._run_many(cursor, "drop", [{"key": key} for key in keys])

    def names(self) -> list[str]:
        if not self._has_tables:
            return []
        with self._cursor() as cursor:
            return [bytes(name).decode() for (name,) in self._run(cursor, "names").fetchall()]

    def destroy(self) -> None:
        if self._has_tables:
            with self._writing() as cursor:
                for table in metadata.sorted_tables:
                    self._run(cursor, f"clear_{table.name}")

    def close(self) -> None:
        self._disconnect()
        self._engine.dispose()
