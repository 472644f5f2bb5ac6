"""JSON: a record on each line, one array of records, or records printed over several lines."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from rollstore import Batch
from rollstore_contrib.data import _exact
from rollstore_contrib.data._blocks import Block
from rollstore_contrib.data._cells import json_value
from rollstore_contrib.data._format import Format, Source
from rollstore_contrib.data._names import METADATA
from rollstore_contrib.data._trajectories import is_trajectory, steps_of

_PIECE = 1 << 16
_BLANK = " \t\r\n\ufeff\x1a\x1e"  # with the marks that joined files, DOS and JSON sequences leave
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_WRAPPERS = ("data", "records", "rows", "items", "transitions", "steps", "episodes", "trajectories")


class Jsonl(Format):
    suffixes = (".jsonl", ".json", ".ndjson")

    def read(self, source: Source) -> Iterator[Any]:
        with contextlib.closing(source.lines(_PIECE)) as pieces:
            start = next((piece.strip(_BLANK) for piece in pieces if piece.strip(_BLANK)), "")
        by_line = start.startswith("{") and (start.endswith("}") or len(start) > _PIECE // 2)
        values = _line_values(source) if by_line else _Stream(source).values()
        try:
            first = [(value, source.line) for value in itertools.islice(values, 2)]
            if len(first) == 1 and isinstance(first[0][0], dict) and not start.startswith("["):
                yield from _whole_document(first[0][0], source)
                return
            for value, source.line in first:
                yield value
            yield from values
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not JSON: {error.msg} (column {error.colno})") from None

    def write(self, batches: Iterator[Batch], file: IO[bytes]) -> None:
        encoder = msgspec.json.Encoder()
        for batch in batches:
            lines = []
            for record, metadata in _exact.exported_records(batch):
                types = _exact.types_of(record)
                lines.append(_exact.plain(record) | metadata | ({_exact.TYPES: types} if types else {}))
            file.write(encoder.encode_lines(lines))


def _line_values(source: Source) -> Iterator[Any]:
    for line in source.lines():
        if text := line.strip(_BLANK):
            yield json_value(text.removesuffix(","), source.options.limits)


def _whole_document(document: dict[str, Any], source: Source) -> Iterator[Any]:
    """A file that is one object may be a table, in the shapes that pandas and `json.dump` give it."""
    values = list(document.values())
    wrapper = next((key for key in _WRAPPERS if isinstance(document.get(key), list) and document[key]), None)
    if METADATA["priority"] in document or re.search(r"\.(jsonl|ndjson)(\.\w+)?$", source.name, re.I):
        yield document
    elif {"columns", "data"} <= document.keys() <= {"columns", "data", "index"}:
        source.line = 0
        yield from (dict(zip(document["columns"], row, strict=True)) for row in document["data"])
    elif wrapper and all(isinstance(item, dict) for item in document[wrapper]):
        source.note(f"The records are those under {wrapper!r}.")
        if others := [key for key in document if key != wrapper]:
            source.note(f"Left out, for being no part of a record: {', '.join(others)}.")
        source.line = 0
        yield from document[wrapper]
    elif values and all(isinstance(v, dict) and v and all(map(str.isdigit, v)) for v in values):
        source.line = 0
        yield Block.of_columns({name: [rows[key] for key in values[0]] for name, rows in document.items()})
    elif is_trajectory(document, alone=True):
        yield from steps_of(document, source.name, source.options.limits)
    else:
        yield document


class _Stream:
    """Decodes one value at a time, so that an array need not fit in memory."""

    def __init__(self, source: Source) -> None:
        self._source, self._limits = source, source.options.limits
        self._pieces = source.lines(_PIECE)
        self._decoder = json.JSONDecoder()
        self._text, self._position, self._line = "", 0, 1

    def values(self) -> Iterator[Any]:
        while character := self._peek():
            if character != "[":
                yield self._value()
                continue
            self._advance(self._position + 1)
            while self._peek() != "]":
                yield self._value()
                if (character := self._peek()) == ",":
                    self._advance(self._position + 1)
                elif character != "]":
                    found = repr(character) if character else "the end of the file"
                    raise ValueError(f"it is not JSON: expected ',' or ']', found {found}")
            self._advance(self._position + 1)

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Double what is held, so that a long value is decoded only a few times."""
        parts = [self._text[self._position :]]
        wanted = max(len(parts[0]), _PIECE)
        self._limits.check("line_bytes", len(parts[0]), "the record")
        while wanted > 0 and (piece := next(self._pieces, "")):
            parts.append(piece)
            wanted -= len(piece)
        self._text, self._position = "".join(parts), 0
        return len(parts) > 1

    def _peek(self) -> str:
        while True:
            match = _NOT_BLANK.search(self._text, self._position)
            self._advance(match.start() if match else len(self._text))
            self._source.line = self._line
            if match or not self._read_more():
                return match[0] if match else ""

    def _value(self) -> Any:
        while True:
            start = self._position
            try:
                value, end = self._decoder.raw_decode(self._text, start)
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", start, error.pos)
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_short and self._read_more():
                    continue
                self._source.line = line
                raise
            except RecursionError:
                self._limits.check("depth", len(self._text), "the nesting")
                raise
            self._limits.check("line_bytes", end - start, "the record")
            self._limits.check_nesting(value)
            self._advance(end)
            return value
