"""JSON: a record on each line, one array of records, or records printed over several lines."""

import contextlib
import dataclasses
import itertools
import json
import re
import sys
from collections.abc import Iterator
from typing import IO, Any, cast

import msgspec
import rapidjson

from rollstore import Batch
from rollstore_contrib.data import _exact
from rollstore_contrib.data._axes import holds_columns
from rollstore_contrib.data._blocks import Block, weight
from rollstore_contrib.data._cells import json_value, shown
from rollstore_contrib.data._format import Format, Source
from rollstore_contrib.data._names import METADATA
from rollstore_contrib.data._spool import Spool, spool
from rollstore_contrib.data._trajectories import series_block

_PIECE = 1 << 16
_BLANK = " \t\r\n\ufeff\x1a\x1e"  # with the marks that joined files, DOS and JSON sequences leave
_BETWEEN_VALUES = re.compile(r"(?<=[}\]])(?=\s*[{\[])")
_TAKEN = object()  # in place of a record that is on disk
_WRAPPERS = ("data", "records", "rows", "items", "transitions", "steps", "episodes", "trajectories")


class Jsonl(Format):
    suffixes = (".jsonl", ".json", ".ndjson")

    def read(self, source: Source) -> Iterator[Any]:
        with contextlib.closing(source.lines(_PIECE)) as pieces:
            start = next((piece.strip(_BLANK) for piece in pieces if piece.strip(_BLANK)), "")
        by_line = start.startswith("{") and (start.endswith("}") or len(start) > _PIECE // 2)
        values = _line_values(source) if by_line else _printed_values(source)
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
            share = 1 - weight(document[wrapper]) / weight(document)
            source.leave_out(", ".join(others), "being no part of a record", share)
        source.line = 0
        yield from document[wrapper]
    elif values and all(isinstance(v, dict) and v and all(map(str.isdigit, v)) for v in values):
        source.line = 0
        yield Block.of_columns({name: [rows[key] for key in values[0]] for name, rows in document.items()})
    elif "type" not in document and holds_columns(document, source):  # RLlib's batches have a type
        source.line = 0
        yield dataclasses.replace(series_block(document), rectangular=True)
    else:
        yield document


def _printed_values(source: Source) -> Iterator[Any]:
    """Objects, alone or in arrays, over any number of lines. They wait on disk, so an array may be huge."""
    with spool() as records:
        text = _Text(source)
        decoder = _Decoder(text, source, records)
        while text.has_more():
            try:
                if not isinstance(root := decoder(cast(IO[str], text)), list):
                    decoder.end_array([root])
            except RecursionError:
                source.options.limits.check("depth", sys.getrecursionlimit(), "the nesting")
            except rapidjson.JSONDecodeError as error:
                if "followed by other values" not in str(error) or not text.begin_again():
                    cause = str(error).partition(": ")[2] if text.last else "it ends too early"
                    raise ValueError(f"it is not JSON: {cause}") from None
        for source.line, record in records:
            yield record


class _Text:
    """What the decoder reads. A value that follows another starts a new piece."""

    def __init__(self, source: Source) -> None:
        self._pieces = (piece for line in source.lines(_PIECE) for piece in _BETWEEN_VALUES.split(line))
        self._limits, self._held = source.options.limits, ""
        self.last, self.depth, self.record_size = "", 0, 0

    def has_more(self) -> bool:
        while not self._held and (piece := next(self._pieces, None)) is not None:
            self._held = piece if self.depth else piece.lstrip(_BLANK)
        return bool(self._held)

    def read(self, size: int) -> str:
        self.has_more()
        self.last, self._held = self._held, ""
        self.record_size += len(self.last)
        self._limits.check("line_bytes", self.record_size, "the record")
        return self.last

    def begin_again(self) -> bool:
        """Gives the last piece once more, if it is where the decoder met another value."""
        again, self._held = self.last[:1] in ("{", "[") and self.record_size == len(self.last), self.last
        return again


class _Decoder(rapidjson.Decoder):
    def __new__(cls, *_: Any) -> Any:
        return super().__new__(cls, parse_mode=rapidjson.PM_TRAILING_COMMAS)

    def __init__(self, text: _Text, source: Source, records: Spool) -> None:
        self._text, self._source, self._records, self._line = text, source, records, 0

    def start_object(self) -> dict[str, Any]:
        self._line = self._line if self._text.depth else self._source.line
        self._text.depth += 1
        return {}

    def end_object(self, value: dict[str, Any]) -> Any:
        self._text.depth -= 1
        if self._text.depth:
            return value
        self._source.options.limits.check_nesting(value)
        self._records.add((self._line, value))
        self._text.record_size = 0
        return _TAKEN

    def end_array(self, items: list[Any]) -> list[Any]:
        if not self._text.depth:
            self._text.record_size = 0
            for item in (item for item in items if item is not _TAKEN):
                what = "an array" if isinstance(item, list) else shown(item)
                raise ValueError(f"a record must be an object with named fields, got {what}")
        return items
