"""Runs a user's SQL in a DuckDB of its own, and prints the answer."""

import contextlib
import io
import json
import math
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import duckdb
import msgspec

from rollstore import Batch, ConfigError
from rollstore_contrib.inspection._table import view_of

Result = duckdb.DuckDBPyRelation | None  # a statement such as COPY gives no rows
_CONTROL = re.compile(r"[\0-\t\v-\x1f\x7f-\x9f]")
_ENCODER = msgspec.json.Encoder(decimal_format="number")


@contextlib.contextmanager
def answer(batches: Iterable[Batch], sql: str) -> Iterator[Result]:
    with tempfile.TemporaryDirectory(prefix="rollstore-query-") as folder:
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": f"{folder}/spill",
        }
        try:
            with duckdb.connect(config=config) as database:
                if not database.extract_statements(sql):  # before the copy, so that a typo costs no time
                    raise ConfigError('the SQL is empty: try "SELECT * FROM records"')
                database.execute("SET enable_progress_bar = false")  # it would go to stdout
                database.execute(f"CREATE VIEW records AS {view_of(batches, Path(folder))}")
                yield database.sql(sql)
        except duckdb.Error as error:
            raise ConfigError(f"the query over the table `records` failed. {_inert(str(error))}") from None


def print_table(result: Result, rows: int) -> None:
    if result is not None:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000
        with contextlib.redirect_stdout(io.StringIO()) as drawn:
            result.show(max_rows=rows, max_width=width)
        print(_inert(drawn.getvalue()).rstrip())


def print_json(result: Result) -> None:
    """One array, printed as the rows come."""
    opening = "["
    if result is not None:
        result = result.project("*")  # which numbers repeated column names
        names = result.columns
        while rows := result.fetchmany(1000):
            for row in rows:
                encoded = _ENCODER.encode(_spelt(dict(zip(names, row, strict=True)))).decode()
                print(opening + _inert(encoded), end="")
                opening = ",\n"
    print("[]" if opening == "[" else "]")


def _spelt(value: Any) -> Any:
    """With text for the numbers that JSON lacks, as in `rollstore head`."""
    match value:
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case dict():
            return {str(key): _spelt(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_spelt, value))
    return value


def _inert(text: str) -> str:
    """Stored text must not steer the terminal. This spelling is valid inside JSON too."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
