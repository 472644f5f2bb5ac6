"""What PostgreSQL and MySQL share.

An append counts up its buffer's row, and the lock on that row puts commits in the order of their positions.
Each backend takes the lock and commits in one request, so that a client that stalls cannot hold up the rest.
"""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import sqlalchemy as sa

from rollstore_backends._options import TIMEOUT, seconds
from rollstore_backends._server_urls import check_server_url
from rollstore_backends._sql import Row, SqlBackend, key_column, table, value_column

_DESTROY_SECONDS = 600.0

counted_buffers = table(
    "buffers", key_column("buffer"), value_column("name"), value_column("newest", sa.BigInteger)
)


class SqlServerBackend(SqlBackend):
    sharing = "network"

    _current_schema: ClassVar[str]
    _example: ClassVar[str]
    _begin: ClassVar[str] = "BEGIN"

    def __init__(
        self,
        path: str,
        name: str,
        *,
        create: bool = True,
        timeout: float = TIMEOUT,
        connect_args: Mapping[str, Any] | None = None,
    ) -> None:
        check_server_url(path, self._example)
        self._address = self._address_in(path)
        self._timeout = seconds("timeout", timeout)
        self._connect_args = dict(connect_args or {})
        self._connection: Any = None
        super().__init__(path, name, create=create)
        if create:
            self._warn_of_risks()

    def _warn_of_risks(self) -> None:
        """Of the server's settings that can harm a buffer."""

    @abstractmethod
    def _address_in(self, url: str) -> dict[str, Any]:
        """The URL as keywords for the driver."""

    @abstractmethod
    def _connect(self) -> Any:
        """A DB-API connection in autocommit mode."""

    @contextlib.contextmanager
    def _cursor(self) -> Iterator[Any]:
        if self._connection is None:
            self._connection = self._connect()
        try:
            yield self._connection.cursor()
        except BaseException:
            self._disconnect()
            raise

    @contextlib.contextmanager
    def _appending(self, rows: Sequence[Row], count: int) -> Iterator[tuple[Any, int]]:
        with self._cursor() as cursor:
            cursor.execute(self._begin)
            self._add_chunks(cursor, rows)  # before the buffer's row is locked
            values = (count, self._buffer)
            cursor.execute("UPDATE rollstore_buffers SET newest = newest + %s WHERE buffer = %s", values)
            yield cursor, self._newest(cursor) + 1
            cursor.execute("COMMIT")

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(Exception):  # it may be broken already
                connection.close()

    def close(self) -> None:
        self._disconnect()

    def _stored_version(self, cursor: Any) -> int | None:
        # The database may hold anything else, as long as these names are free or ours.
        wanted = ", ".join(f"'{each.name}'" for each in self._tables)
        cursor.execute(
            "SELECT table_name FROM information_schema.tables "
            f"WHERE table_schema = {self._current_schema} AND table_name IN ({wanted})"
        )
        return self._version_in_table(cursor, [name for (name,) in cursor.fetchall()])

    def destroy(self) -> None:
        if not self._has_tables():
            return
        # The server is silent for as long as it deletes, so this needs a connection with more patience.
        usual, self._timeout = self._timeout, max(self._timeout, _DESTROY_SECONDS)
        self._disconnect()
        try:
            with self._cursor() as cursor:
                cursor.execute(self._begin)
                self._clear(cursor)
                cursor.execute("COMMIT")
        finally:
            self._timeout = usual
            self._disconnect()
