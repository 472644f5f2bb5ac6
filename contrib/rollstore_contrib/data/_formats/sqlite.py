"""SQLite files. Every import loads every format, so SQLAlchemy is loaded only for such a file."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from rollstore_contrib.data._files import local_copy
from rollstore_contrib.data._format import Format, Source


class Sqlite(Format):
    suffixes = (".db", ".sqlite", ".sqlite3")

    def read(self, source: Source) -> Iterator[Any]:
        import sqlalchemy

        from rollstore_contrib.data._formats.sql import read_database

        with contextlib.ExitStack() as stack:
            path = getattr(source.file, "name", None)
            if not isinstance(path, str) or not os.path.isfile(path):
                path = stack.enter_context(local_copy(source.file)).name
            yield from read_database(sqlalchemy.URL.create("sqlite", database=path), source)
