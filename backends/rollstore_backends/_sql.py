"""What the SQL backends share: the tables, and the statements on them.

SQLAlchemy writes the schema and the SQL for each dialect. The statements then run on the driver's own
cursor, since going through `Connection.execute` would double the cost of an append.
"""

import contextlib
import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import sqlalchemy as sa
from sqlalchemy.schema import CreateTable

from rollstore import Chunk, ConfigError
from rollstore_backends._guard import GuardedBackend, LogChanged, Page

SCHEMA_VERSION = 1
_BYTES = sa.LargeBinary(2**32 - 1)  # the length makes MySQL choose LONGBLOB; others ignore it
_KEYS_PER_STATEMENT = 32
HEADERS_PER_LOOK = 64  # few, since other writers may wait while these are read
Row = Mapping[str, Any]


def table(name: str, *columns: sa.Column[Any]) -> sa.Table:
    return sa.Table(f"rollstore_{name}", sa.MetaData(), *columns, mysql_engine="InnoDB")


def key_column(name: str) -> sa.Column[Any]:
    return sa.Column(name, sa.BigInteger, primary_key=True, autoincrement=False)


def value_column(name: str, kind: Any = _BYTES) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


schema = table("schema", key_column("version"))
# Rows name their buffer by a hash, so that any name is safe under every collation.
buffers = table("buffers", key_column("buffer"), value_column("name"))
log = table("log", key_column("buffer"), key_column("position"), value_column("header"))
log.dialect_options["sqlite"]["with_rowid"] = False
chunks = table(
    "chunks", key_column("buffer"), sa.Column("chunk", sa.String(64), primary_key=True), value_column("data")
)


def _mine(rows: sa.Table) -> sa.ColumnElement[bool]:
    return rows.c.buffer == sa.bindparam("buffer")


def _among_keys(count: int) -> sa.ColumnElement[bool]:
    return _mine(chunks) & chunks.c.chunk.in_([sa.bindparam(f"k{index}") for index in range(count)])


_STATEMENTS: dict[str, Any] = {
    "version": sa.select(sa.func.max(schema.c.version)),
    "names": sa.select(buffers.c.name),
    "chunk_keys": sa.select(chunks.c.chunk).where(_mine(chunks)).distinct(),
    "add_buffer": buffers.insert(),
    "newest": sa.select(sa.func.max(log.c.position)).where(_mine(log)),
    "add_header": log.insert(),
    "headers": sa.select(log.c.position, log.c.header)
    .where(_mine(log), log.c.position >= sa.bindparam("start"))
    .order_by(log.c.position)
    .limit(sa.bindparam("most")),
    "trim": log.delete().where(_mine(log), log.c.position < sa.bindparam("before")),
    **{f"clear_{each.name}": each.delete().where(_mine(each)) for each in (buffers, log, chunks)},
}
_STATEMENTS_ON_KEYS: dict[str, Any] = {
    "load": sa.select(chunks.c.chunk, chunks.c.data),
    "drop": chunks.delete(),
}


class _Statement:
    def __init__(self, statement: Any, dialect: sa.Dialect) -> None:
        compiled = statement.compile(dialect=dialect)
        self.sql = str(compiled)
        self._order = compiled.positiontup
        self._defaults = {name: bind.value for bind, name in compiled.bind_names.items()}

    def parameters(self, values: Row) -> Any:
        merged = {**self._defaults, **values}
        return merged if self._order is None else [merged[name] for name in self._order]


_compiled: dict[tuple[type, str, int], _Statement] = {}


class SqlBackend(GuardedBackend):
    """A subclass says how to connect, and how to make a transaction the only one that appends."""

    durable = True
    shows: Literal["records", "scalars", "nothing"] = "nothing"

    _dialect: ClassVar[sa.Dialect]
    _tables: ClassVar[Sequence[sa.Table]]
    _own_statements: ClassVar[Mapping[str, Any]]
    """They add to the shared ones or replace them. "add_chunk" must pass over a key that is there."""

    def __init__(self, path: str, name: str, *, create: bool) -> None:
        super().__init__(path, name)
        self._buffer = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big", signed=True)
        self._found_tables = False
        try:
            if not self._has_tables() and create:
                self._set_up()
                self._has_tables()
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _stored_version(self, cursor: Any) -> int | None:
        """None before `_set_up`. Changes nothing, and raises a ConfigError for another program's data."""

    @abstractmethod
    def _set_up(self) -> None:
        """Create the tables, while other handles may be doing the same."""

    @abstractmethod
    def _cursor(self) -> contextlib.AbstractContextManager[Any]:
        """In autocommit mode. After a failure the next call gets a new connection, with no transaction."""

    def _writing(self) -> contextlib.AbstractContextManager[Any]:
        """A cursor for changes. The `append` below needs it to be in a transaction that excludes others."""
        return self._cursor()

    def _has_tables(self) -> bool:
        if not self._found_tables:
            with self._cursor() as cursor:
                version = self._stored_version(cursor)
            if version is not None and version > SCHEMA_VERSION:
                raise ConfigError(f"the database has schema version {version}: upgrade Rollstore to open it")
            self._found_tables = version is not None
        return self._found_tables

    def _version_in_table(self, cursor: Any, table_names: Sequence[str]) -> int | None:
        if schema.name in table_names:
            version: int | None = self._run(cursor, "version").fetchall()[0][0]
            return version
        if table_names:
            raise ConfigError(f"the database has the table {min(table_names)}, which is not Rollstore's")
        return None

    def _create_tables(self, cursor: Any) -> None:
        for each in self._tables:
            cursor.execute(str(CreateTable(each, if_not_exists=True).compile(dialect=self._dialect)))

    def _statement(self, name: str, key_count: int = 0) -> _Statement:
        found = _compiled.get((type(self), name, key_count))
        if found is None:
            statement = {**_STATEMENTS, **_STATEMENTS_ON_KEYS, **self._own_statements}[name]
            if key_count:
                statement = statement.where(_among_keys(key_count))
            found = _compiled[type(self), name, key_count] = _Statement(statement, self._dialect)
        return found

    def _run(self, cursor: Any, statement_name: str, key_count: int = 0, /, **values: Any) -> Any:
        statement = self._statement(statement_name, key_count)
        values["buffer"] = self._buffer
        cursor.execute(statement.sql, statement.parameters(values))
        return cursor

    def _run_on_keys(self, cursor: Any, statement_name: str, keys: Sequence[str]) -> Iterator[Any]:
        """Yields the cursor after each run."""
        for start in range(0, len(keys), _KEYS_PER_STATEMENT):
            some = {f"k{index}": key for index, key in enumerate(keys[start : start + _KEYS_PER_STATEMENT])}
            yield self._run(cursor, statement_name, len(some), **some)

    def _rows(self, chunks: Mapping[str, Chunk]) -> list[Row]:
        return [
            {"buffer": self._buffer, "chunk": key, "data": chunk.to_bytes(key)}
            for key, chunk in chunks.items()
        ]

    def _add_chunks(self, cursor: Any, rows: Sequence[Row]) -> None:
        if rows:
            statement = self._statement("add_chunk")
            cursor.executemany(statement.sql, [statement.parameters(row) for row in rows])

    def _newest(self, cursor: Any) -> int:
        return int(self._run(cursor, "newest").fetchall()[0][0] or 0)

    def _next_position(self, cursor: Any) -> int | None:
        """None if the log fails the guard."""
        if guard := self._guard:
            guard.page = self._headers(cursor, guard.position, HEADERS_PER_LOOK)
            if not guard.allows(guard.page):
                return None
            if len(guard.page) < HEADERS_PER_LOOK:
                return guard.page[-1][0] + 1
        return self._newest(cursor) + 1

    def append(self, header: bytes, chunks: Mapping[str, Chunk]) -> int:
        rows = self._rows(chunks)
        with self._writing() as cursor:
            if position := self._next_position(cursor):
                if position == 1:
                    self._run(cursor, "add_buffer", name=self.name.encode())
                self._add_chunks(cursor, rows)
                self._run(cursor, "add_header", position=position, header=header)
                return position
        raise LogChanged

    def append_and_read(self, header: bytes, chunks: Mapping[str, Chunk], start: int, limit: int) -> Page:
        position = self.append(header, chunks)
        if self._guard and self._guard.page_ends_before(position):
            return [*self._guard.page, (position, header)][:limit]
        return self.headers(start, limit)

    def append_many(
        self, known: tuple[int, bytes], entries: Sequence[tuple[bytes, Mapping[str, Chunk]]], limit: int
    ) -> Page | None:
        appends = (self.append, self.append_and_read, self.append_after)
        if not all(method.__module__.startswith("rollstore_backends.") for method in appends):
            return super().append_many(known, entries, limit)  # every write passes through a subclass's own
        rows = [row for _, chunks in entries for row in self._rows(chunks)]
        try:
            with self._appending(rows, len(entries)) as (cursor, first):
                if self._headers(cursor, known[0], 1) != [known]:
                    raise LogChanged
                added = [(position, header) for position, (header, _) in enumerate(entries, first)]
                values = [{"buffer": self._buffer, "position": at, "header": header} for at, header in added]
                statement = self._statement("add_header")
                cursor.executemany(statement.sql, list(map(statement.parameters, values)))
        except LogChanged:
            return None
        return [known, *added][:limit] if first == known[0] + 1 else self.headers(known[0], limit)

    @contextlib.contextmanager
    def _appending(self, rows: Sequence[Row], count: int) -> Iterator[tuple[Any, int]]:
        """A transaction that has stored these chunks and excludes other appends, and its first position."""
        with self._writing() as cursor:
            self._add_chunks(cursor, rows)
            yield cursor, self._newest(cursor) + 1

    def headers(self, start: int, limit: int) -> Sequence[tuple[int, bytes]]:
        if not self._has_tables():
            return []
        with self._cursor() as cursor:
            return self._headers(cursor, start, limit)

    def _headers(self, cursor: Any, start: int, limit: int) -> list[tuple[int, bytes]]:
        return list(self._run(cursor, "headers", start=start, most=limit).fetchall())

    def load(self, keys: Sequence[str]) -> list[Chunk | None]:
        parts: dict[str, list[bytes]] = {}  # MySQL keeps a large chunk in several rows
        if self._has_tables():
            with self._cursor() as cursor:
                for result in self._run_on_keys(cursor, "load", list(dict.fromkeys(keys))):
                    for key, data in result.fetchall():
                        parts.setdefault(key, []).append(data)
        return [Chunk.from_bytes(key, b"".join(parts[key])) if key in parts else None for key in keys]

    def trim(self, position: int) -> None:
        with self._writing() as cursor:
            self._run(cursor, "trim", before=min(position, self._newest(cursor)))

    def drop(self, keys: Sequence[str]) -> None:
        with self._writing() as cursor:
            list(self._run_on_keys(cursor, "drop", keys))

    def _column(self, statement_name: str) -> list[Any]:
        if not self._has_tables():
            return []
        with self._cursor() as cursor:
            return [value for (value,) in self._run(cursor, statement_name).fetchall()]

    def names(self) -> list[str]:
        return [name.decode() for name in self._column("names")]

    def chunk_keys(self) -> list[str]:
        return self._column("chunk_keys")

    def _clear(self, cursor: Any) -> None:
        for each in (buffers, log, chunks):
            self._run(cursor, f"clear_{each.name}")

    def destroy(self) -> None:
        if self._has_tables():
            with self._writing() as cursor:
                self._clear(cursor)
