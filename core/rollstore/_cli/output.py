"""Prints what users stored without letting it steer the terminal."""

import base64
import json
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]


def printable(text: str) -> str:
    """Spell out control characters, and so escape sequences, as Python would."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def console() -> "Console":
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)


def show(content: "RenderableType", style: str | None = None) -> None:
    terminal = console()
    if not terminal.is_terminal:
        terminal.width = 10_000  # a line for each row, for grep
    with terminal.capture() as drawn:
        terminal.print(content, style=style)
    print(*(line.rstrip() for line in drawn.get().splitlines()), sep="\n", flush=True)


def table(rows: Iterable[Sequence[object]], headers: Sequence[str] = ()) -> "Table":
    from rich.table import Column, Table

    listed = [[printable(f"{cell:,}" if type(cell) is int else str(cell)) for cell in row] for row in rows]
    titles = headers or [""] * len(listed[0])
    columns = [Column(printable(title), overflow="fold") for title in titles]
    result = Table(*columns, box=None, pad_edge=False, show_header=bool(headers))
    for row in listed:
        result.add_row(*row)
    return result


def print_json(value: Any) -> None:
    print(json.dumps(plain(value), allow_nan=False), flush=True)


def print_result(as_json: bool, result: dict[str, Any], sentence: str) -> None:
    if as_json:
        print_json(result)
    else:
        print(printable(sentence))


def plain(value: Any) -> Any:
    """The value in JSON's types. Bytes become base64, and what JSON has no number for becomes text."""
    if isinstance(value, np.longdouble | np.clongdouble):  # which no Python number holds
        return str(value)
    if isinstance(value, np.ndarray | np.generic):
        return plain((value.astype(str) if value.dtype.kind in "Mm" else value).tolist())
    if isinstance(value, dict):
        return {key if isinstance(key, str) else str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)
