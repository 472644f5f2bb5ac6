"""A table or query of any database that SQLAlchemy knows, Trinity-RFT's included."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import sqlalchemy as sa

from rollstore import ConfigError
from rollstore_contrib.data._blocks import storable
from rollstore_contrib.data._format import Source
from rollstore_contrib.data._formats.trinity import BLOB_COLUMNS, experiences
from rollstore_contrib.data._handles import Named, buffer_records

_DRIVERS = {
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
    "mysql": "mysql+pymysql",
    "mariadb": "mariadb+pymysql",
}
_PLAIN = {int, float, str, bytes, bool, type(None)}
_OWN_TABLES = "rollstore_"


def read_database(database: Any, source: Source) -> Iterator[Any]:
    """`database` is a URL, an Engine or a Connection. Nothing is ever committed."""
    options = source.options
    source.unit = "row"
    with contextlib.ExitStack() as stack:
        try:
            connection = _connect(database, stack)
            statement: Any = sa.text(options.query.replace(":", "\\:")) if options.query else None
            if statement is None:
                inspector = sa.inspect(connection)
                tables = inspector.get_table_names()
                own = any(name.startswith(_OWN_TABLES) for name in tables)
                if own and not _find(inspector, tables, options.table):
                    url = _url(database) if isinstance(database, str | sa.URL) else connection.engine.url
                    stack.close()
                    buffer = Named(url.render_as_string(hide_password=False), options.table)
                    yield from buffer_records(buffer, source.warn)
                    return
                statement = _select(inspector, tables, source)
            rows = connection.execute(statement, execution_options={"yield_per": 256})
            names = list(stack.enter_context(rows).keys())
            if repeated := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"two columns are named {repeated[0]!r}: rename one with AS")
            blob = next((name for name in BLOB_COLUMNS if name in names), None)
            for source.line, row in enumerate(rows, 1):
                record = {n: v if type(v) in _PLAIN else storable(v) for n, v in zip(names, row, strict=True)}
                if blob is None:
                    yield record
                else:
                    source.note("The rows are Trinity-RFT experiences.")
                    yield from experiences(record[blob], options.limits)
        except sa.exc.DBAPIError as error:
            raise ValueError(str(error.orig).strip()) from None


def _url(database: str | sa.URL) -> sa.URL:
    if isinstance(database, str) and "://" not in database:
        return sa.URL.create("duckdb", database=database)
    return sa.make_url(database)


def _connect(database: Any, stack: contextlib.ExitStack) -> sa.Connection:
    if isinstance(database, sa.Connection):
        return database
    if not isinstance(database, sa.Engine):
        url = _url(database)
        url, arguments = url.set(drivername=_DRIVERS.get(url.drivername, url.drivername)), {}
        if url.get_backend_name() in ("sqlite", "duckdb") and "uri" not in url.query:
            if not os.path.isfile(url.database or ""):
                raise ValueError("no such file")
            if url.get_backend_name() == "duckdb":  # a view in the file could read other files
                arguments = {"read_only": True, "config": {"enable_external_access": False}}
            else:
                url = url.set(
                    database=f"file:{quote(str(url.database))}", query={"mode": "ro", "uri": "true"}
                )
        database = sa.create_engine(url, connect_args=arguments)
        stack.callback(database.dispose)
    return stack.enter_context(database.connect())  # type: ignore[no-any-return]


def _find(inspector: sa.Inspector, tables: list[str], wanted: str | None) -> tuple[str | None, str] | None:
    """The schema and name of a table or view, if there is one."""
    schema, _, name = ("", "", wanted) if wanted in tables else (wanted or "").rpartition(".")
    return (schema or None, name) if name and inspector.has_table(name, schema or None) else None


def _select(inspector: sa.Inspector, tables: list[str], source: Source) -> Any:
    wanted = source.options.table
    own_rows = [name for name in tables if not (name.endswith("_blob") and name[:-5] in tables)]
    if wanted is None and len(own_rows) == 1:
        wanted = own_rows[0]
        source.note(f"The rows come from the only table, {wanted!r}.")
    if not (found := _find(inspector, tables, wanted)):
        problem = f"has no table {wanted!r}" if wanted else "needs --table or --query"
        raise ConfigError(f"{source.name} {problem}. Its tables are: {', '.join(own_rows) or 'none'}.")
    schema, name = found
    blobs = f"{name}_blob"  # where Trinity-RFT 0.6 keeps the experiences
    if blobs in tables and any(column["name"] in BLOB_COLUMNS for column in inspector.get_columns(blobs)):
        name = blobs
    key = inspector.get_pk_constraint(name, schema)["constrained_columns"]
    if inspector.dialect.name == "sqlite" and not key and name in tables:
        key = ["_rowid_"]
    table = sa.table(name, schema=schema)
    return sa.select(sa.text("*")).select_from(table).order_by(*map(sa.column, key))
