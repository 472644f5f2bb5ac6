"""Registers the formats and the `import` and `export` commands."""

import contextlib
import dataclasses
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from rollstore import ConfigError
from rollstore.plugins import hookimpl, redact, takes_buffer
from rollstore_contrib.data import export_data, import_data
from rollstore_contrib.data._exact import plain
from rollstore_contrib.data._handles import Named
from rollstore_contrib.data._previewing import first_entries

_FORMATS = {
    "jsonl": "_formats.jsonl:Jsonl",
    "csv": "_formats.csv:Csv",
    "parquet": "_formats.parquet:Parquet",
    "arrow": "_formats.arrow:ArrowFile",
    "npz": "_formats.arrays:Npz",
    "hdf5": "_formats.arrays:Hdf5",
    "sqlite": "_formats.sqlite:Sqlite",
    "d3rlpy": "_layouts.d3rlpy:D3rlpy",
    "d4rl": "_layouts.d4rl:D4rl",
    "imitation": "_layouts.imitation:Imitation",
    "lerobot": "_layouts.lerobot:LeRobot",
    "minari": "_layouts.minari:Minari",
    "rlds": "_layouts.rlds:Rlds",
    "rllib": "_layouts.rllib:Rllib",
    "robomimic": "_layouts.robomimic:Robomimic",
    "stable-baselines": "_layouts.stable_baselines:StableBaselines",
    "tianshou": "_layouts.tianshou:Tianshou",
    "torchrl": "_layouts.torchrl:TorchRl",
}

_Buffer = Annotated[str, Argument(help="The buffer: a URL, a path or a config file.")]
_Name = Annotated[str | None, Option(help="The buffer's name in its storage.")]
_Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


@hookimpl
def rollstore_formats() -> dict[str, str]:
    return {name: f"rollstore_contrib.data.{place}" for name, place in _FORMATS.items()}


@hookimpl
def rollstore_preview(source: str, name: str | None, count: int) -> list[dict[str, Any]] | None:
    return first_entries(source, name, count)


@hookimpl
def rollstore_commands(app: Any) -> None:
    app.command("import")(takes_buffer(import_command))
    app.command("export")(takes_buffer(export_command))


def import_command(
    source: Annotated[str, Argument(help="A file, folder, glob or URL, a database or another buffer.")],
    buffer: Annotated[
        str | None, Argument(help="The buffer: a URL, a path or a config file. A dry run needs none.")
    ] = None,
    name: _Name = None,
    mapping: Annotated[
        list[str] | None, Option("--map", metavar="FIELD=COLUMN", help="Take a field from this column.")
    ] = None,
    table: Annotated[str | None, Option(help="The source's SQL table, HDF5 group or buffer name.")] = None,
    query: Annotated[str | None, Option(help="A SQL query that gives the rows.")] = None,
    done_means: Annotated[
        str | None, Option(metavar="terminated|truncated", help="What a lone end flag means.")
    ] = None,
    format: Annotated[str | None, Option(help="The format or layout, if the file does not tell it.")] = None,
    encoding: Annotated[str | None, Option(help="The encoding of text that is not UTF-8 or UTF-16.")] = None,
    decimal: Annotated[str | None, Option(metavar=".|,", help="The decimal mark in CSV.")] = None,
    limit: Annotated[list[str] | None, Option(metavar="NAME=N", help="Change a limit on the source.")] = None,
    timeout: Annotated[float, Option(help="Seconds to wait for room in a full buffer.")] = 30,
    axes: Annotated[
        str | None, Option(metavar="step|episode,step|step,env", help="What a row of the source holds.")
    ] = None,
    episodes_from: Annotated[
        str | None, Option(metavar="id|flags", help="What decides, where end flags lie inside an episode id.")
    ] = None,
    partial: Annotated[bool, Option("--partial", help="Go on even if most of a file is left out.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show what would be imported, and write nothing.")
    ] = False,
    as_json: _Json = False,
) -> None:
    """Add the records of a file, database or other buffer to a buffer."""
    if buffer is None and not dry_run:
        raise BadParameter("name the buffer, or give --dry-run", param_hint="BUFFER")
    options: dict[str, Any] = {
        "axes": axes,
        "episodes_from": episodes_from,
        "partial": partial,
        "dry_run": dry_run,
        "done_means": done_means,
        "decimal": decimal,
        "limits": _pairs("--limit", limit),
    }
    with _progress() as show:
        report = import_data(
            source,
            None if buffer is None else Named(buffer, name),
            mapping=_pairs("--map", mapping),
            table=table,
            query=query,
            format=format,
            encoding=encoding,
            timeout=timeout,
            progress=lambda read, done: show("Writing", done, read) if done else show("Reading", read, None),
            **options,
        )
    print(json.dumps(plain(dataclasses.asdict(report))) if as_json else _printable(str(report)))


def export_command(
    buffer: _Buffer,
    destination: Annotated[
        str, Argument(help="A path or URL. Without --format it ends in .jsonl or .parquet.")
    ],
    name: _Name = None,
    format: Annotated[str | None, Option(help="jsonl, parquet, minari, lerobot, robomimic or rllib.")] = None,
    setting: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="A setting of the format, such as fps=10."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
    as_json: _Json = False,
) -> None:
    """Write the records of a buffer to a file, and leave the buffer as it is."""
    with _progress() as show:
        count = export_data(
            Named(buffer, name),
            destination,
            format=format,
            overwrite=overwrite,
            settings=_pairs("--set", setting),
            progress=lambda done: show("Exporting", done, None),
        )
    print(
        json.dumps({"records": count}) if as_json else f"Exported {count:,} records to {redact(destination)}."
    )


def _printable(text: str) -> str:
    """A source's names and values must not steer the terminal, nor fail in its encoding."""
    spelt = "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)
    encoding = sys.stdout.encoding or "utf-8"
    return spelt.encode(encoding, "backslashreplace").decode(encoding)


def _pairs(option: str, given: list[str] | None) -> dict[str, str]:
    pairs = {}
    for text in given or []:
        key, _, value = text.partition("=")
        if not key or not value or key in pairs:
            raise ConfigError(f"{option} takes NAME=VALUE, once for each name, got {text!r}")
        pairs[key] = value
    return pairs


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """A bar on a terminal, and elsewhere a line every few seconds."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    console, last_line = Console(stderr=True), time.monotonic()
    bar = Progress("{task.description}", BarColumn(), console=console, transient=True)
    task = bar.add_task("Opening", total=None)

    def show(stage: str, done: int, total: int | None) -> None:
        nonlocal last_line
        text = f"{stage}: {done:,}{f' of {total:,}' if total else ''} records"
        bar.update(task, description=text, completed=done, total=total)
        if not console.is_terminal and time.monotonic() - last_line > 5:
            console.print(text)
            last_line = time.monotonic()

    with bar if console.is_terminal else contextlib.nullcontext():
        yield show
