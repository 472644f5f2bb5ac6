"""Every start of `rollstore` imports this module, so the work is imported late."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from rollstore import Batch, Buffer, ConfigError
from rollstore.plugins import hookimpl, open_argument, require, takes_buffer

_BufferArgument = Annotated[str, typer.Argument(metavar="BUFFER", help="A URL, a path or a config file.")]
_NameOption = Annotated[str | None, typer.Option(help="The buffer's name in that storage.")]
_BATCH_BYTES, _BATCH_RECORDS = 8 << 20, 8192


@hookimpl
def rollstore_commands(app: typer.Typer) -> None:
    app.command()(takes_buffer(query))
    app.command()(takes_buffer(report))


def query(
    buffer: _BufferArgument,
    sql: Annotated[str, typer.Argument(metavar="SQL", help="DuckDB's SQL, over the table `records`.")],
    name: _NameOption = None,
    rows: Annotated[int, typer.Option(min=1, help="The most rows in the table. JSON has them all.")] = 40,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
) -> None:
    """Run SQL on a copy of the stored records."""
    for module in ("duckdb", "pyarrow"):
        require(module, "rollstore query")
    from rollstore_contrib.inspection import _query

    with open_argument(buffer, name, create=False) as opened, _query.answer(_scan(opened), sql) as result:
        if as_json:
            _query.print_json(result)
        else:
            _query.print_table(result, rows)


def report(
    buffer: _BufferArgument,
    name: _NameOption = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("report.html"),
    sample: Annotated[int, typer.Option(min=0, help="How many records to show.")] = 200,
) -> None:
    """Write one HTML page with plots and a sample of the records."""
    from rollstore_contrib.inspection._page import page
    from rollstore_contrib.inspection._summary import Summary

    if output.suffix.lower() not in (".html", ".htm"):  # or a slip could overwrite the buffer itself
        raise ConfigError(f"--output must end in .html, got {str(output)!r}")
    with open_argument(buffer, name, create=False) as opened:
        stats = opened.stats()
        summary = Summary(stats["size"], sample)
        for batch in _scan(opened):
            summary.add(batch)
    try:
        output.write_text(page(stats, summary), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise ConfigError(f"cannot write {str(output)!r}: {error.strerror}") from error
    print(output)


def _scan(buffer: Buffer) -> Iterator[Batch]:
    """All records, in batches of a few megabytes, with progress on a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    stats = buffer.stats()
    size = min(max(_BATCH_BYTES * stats["size"] // max(stats["bytes"], 1), 1), _BATCH_RECORDS)
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("Reading", total=stats["size"])
        for batch in buffer.scan(size):
            yield batch
            progress.advance(task, len(batch))
