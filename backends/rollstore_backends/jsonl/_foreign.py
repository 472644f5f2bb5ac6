"""Lines that other software wrote."""

import codecs
import json
import logging
import re
import zlib
from collections.abc import Iterable
from typing import Any

import msgspec

from rollstore import Chunk, RecordError
from rollstore_backends.jsonl._journal import Files
from rollstore_backends.jsonl._ledger import Lines, Span

_CHUNK_BYTES, _CHUNK_LINES = 256 << 10, 1024
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
_logger = logging.getLogger("rollstore")


def _content(line: bytes) -> bytes:
    # A byte order mark may start any line, as when files were joined.
    return line.strip().removeprefix(codecs.BOM_UTF8).lstrip()


def _record(content: bytes) -> dict[str, Any]:
    """Raises ValueError with the cause."""
    if content.startswith(b"["):
        raise ValueError("expected a JSON object, got an array (jq -c '.[]' turns one into lines)")
    try:
        try:
            value = msgspec.json.decode(content)
        except ValueError:
            value = json.loads(content.decode())  # slower, but it knows NaN and Infinity
    except UnicodeDecodeError:
        raise ValueError("the text is not UTF-8 (UTF-16, perhaps): save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not one JSON object ({error.msg}: column {error.pos + 1})") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, got {content[:40].decode(errors='replace')}")
    return value


def is_record(line: bytes) -> bool:
    try:
        _record(_content(line))
    except ValueError:
        return False
    return True


def _is_torn(line: bytes) -> bool:
    """Whether a last line without a line end stops short of closing its object."""
    bare = _STRING.sub(b"", _content(line))
    return bare.startswith(b"{") and bare.count(b"{") > bare.count(b"}")


def chunk_of(data: bytes) -> Chunk:
    return Chunk.from_records(_record(content) for line in data.splitlines() if (content := _content(line)))


def line_number(files: Files, file: str, offset: int) -> int:
    """Reads the file up to `offset`, so it is for messages only."""
    number, last = 1, b""
    for start in range(0, offset, _CHUNK_BYTES):
        block = files.read(file, start, min(start + _CHUNK_BYTES, offset))
        number += block.count(b"\n") + block.count(b"\r") - (last + block).count(b"\r\n")
        last = block[-1:]
    return number


class ForeignLines:
    def __init__(self, files: Files, file: str, max_line_bytes: int) -> None:
        self._files, self._file, self._max_line_bytes = files, file, max_line_bytes

    def first_chunk(self, spans: Iterable[Span]) -> tuple[Lines, Chunk] | None:
        """The first records in these parts of the file. Given their own span, it finds the same again."""
        for start, stop in spans:
            while lines := self._whole_lines(start, stop):
                data = b"".join(lines)
                if any(map(_content, lines)):
                    return Lines(start, start + len(data), zlib.crc32(data)), self._parse(lines, data, start)
                start += len(data)
        return None

    def _whole_lines(self, start: int, stop: int) -> list[bytes]:
        size = _CHUNK_BYTES
        while start < stop:
            data = self._files.read(self._file, start, min(start + size, stop))
            lines = data.splitlines(keepends=True)
            if lines and len(lines[0]) > self._max_line_bytes:
                raise self._error(start, f"longer than the option max_line_bytes = {self._max_line_bytes:,}")
            at_end = len(data) < size or start + size == stop
            if lines and not data.endswith((b"\n", b"\r")) and (not at_end or _is_torn(lines[-1])):
                lines.pop()
                if at_end and not lines:
                    _logger.warning("%s is unfinished, so it is left out", self._place(start))
            if lines or at_end:
                return lines[:_CHUNK_LINES]
            size = min(4 * size, self._max_line_bytes + 1)
        return []

    def _parse(self, lines: list[bytes], data: bytes, start: int) -> Chunk:
        try:
            return chunk_of(data)
        except ValueError:
            for line in lines:
                try:
                    chunk_of(line)
                except ValueError as error:
                    cause = str(error).removeprefix("record 0, ").removesuffix(". Nothing was written.")
                    raise self._error(start, cause) from None
                start += len(line)
            raise

    def _place(self, offset: int) -> str:
        return f"{self._file}, line {line_number(self._files, self._file, offset)}"

    def _error(self, offset: int, cause: str) -> RecordError:
        return RecordError(f"{self._place(offset)}: {cause}. The file is unchanged.")
