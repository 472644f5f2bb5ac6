"""CSV and TSV, as programs and spreadsheets write them.

The file is read twice: once to learn the type of each column and the decimal mark, and once for the values.
"""

import contextlib
import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from typing import Any

from rollstore_contrib.data import _cells
from rollstore_contrib.data._format import Format, Source
from rollstore_contrib.data._names import is_usual

_DELIMITERS = (",", ";", "\t", "|", " ")
_SAMPLE_ROWS = 50
_GROUPING = "'\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_WHOLE = re.compile(r"[+-]?(0|[1-9][0-9]{0,17})")
_IDENTIFIER = re.compile(r"0[0-9]+|[0-9]{19,}")  # as a number it would lose digits
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(([0-9]+|[1-9][0-9]{{0,2}}([{other}{_GROUPING}][0-9]{{3}})+)([{mark}][0-9]*)?|[{mark}][0-9]+)"
        r"(e[+-]?[0-9]+)?",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}
_SIMPLE = re.compile(r"-?[0-9]+\.[0-9]+(e[+-]?[0-9]+)?")
_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt"}
_SPECIAL = {"nan", "inf", "-inf", "+inf", "infinity", "-infinity"}
_NO_VALUE = {"", "na", "n/a", "#n/a", "null", "none", "\\n"}


class Csv(Format):
    suffixes = (".csv", ".tsv", ".tab")

    def read(self, source: Source) -> Iterator[dict[str, Any]]:
        csv.field_size_limit(max(csv.field_size_limit(), min(source.options.limits.line_bytes, 2**31 - 1)))
        table = _Table(source)
        types = _Types(table, source)
        readers = [types.reader(index) for index in range(len(table.names))]
        kept = [index for index, name in enumerate(table.names) if name or types.is_unnamed_data(index)]
        columns = [(table.names[index] or f"column_{index + 1}", index, readers[index]) for index in kept]
        for row in table.rows():
            yield {name: read(row[index]) for name, index, read in columns}


def _rows(source: Source, delimiter: str) -> Generator[list[str]]:
    """The rows that are not blank. `source.line` is where each starts."""
    lines = (line.lstrip("\ufeff") if "\x1a" not in line[:1] else "" for line in source.lines())
    spaced = delimiter.endswith(" ")
    reader = csv.reader(lines, delimiter=delimiter[0], strict=True, skipinitialspace=spaced)
    while True:
        start = reader.line_num + 1
        try:
            row = next(reader, None)
        except csv.Error as error:
            source.line = start
            raise ValueError(f"a quoted cell is not closed properly ({error})") from None
        if row is None:
            return
        source.line = start
        if any(map(str.strip, row)):
            yield row


def _width(row: list[str]) -> int:
    return max(index + 1 for index, cell in enumerate(row) if cell.strip())


class _Table:
    """Finds the delimiter and the header, which may lie below a title."""

    def __init__(self, source: Source) -> None:
        self._source = source
        found = max((self._layout(delimiter) for delimiter in _DELIMITERS), key=lambda layout: layout[0])
        _, self.delimiter, self._header_line, self._header = found
        if not self._header:
            next(_rows(source, ","), None)  # raises, unless the file is empty
        elif len(self._header) > 1 and all(cell.startswith(" ") for cell in self._header[1:]):
            _, self.delimiter, self._header_line, self._header = self._layout(f"{self.delimiter} ")
        self.last_line = math.inf
        # np.savetxt puts "# " before the header.
        self.names = [cell.strip().removeprefix("# ") for cell in self._header]
        if self.delimiter == " " and self.names[0] == "#":
            del self.names[0]
        source.line = self._header_line
        if any("\0" in name for name in self.names):
            raise ValueError("it is not text in a known format: name its format with --format")
        if self.names and all(not name or _cells.looks_numeric(name) for name in self.names):
            raise ValueError("the first row holds numbers: add a header row that names the columns")
        if repeated := [name for name, count in Counter(self.names).items() if name and count > 1]:
            raise ValueError(f"two columns are named {repeated[0]!r}")

    def _layout(self, delimiter: str) -> tuple[tuple[float, ...], str, int, list[str]]:
        """How well the delimiter fits, and the header that it gives."""
        sample: list[tuple[int, list[str]]] = []
        with contextlib.suppress(ValueError), contextlib.closing(_rows(self._source, delimiter)) as rows:
            sample.extend((self._source.line, row) for row in itertools.islice(rows, _SAMPLE_ROWS))
        if not sample:
            return (-1,), delimiter, 0, []
        usual = [sum(is_usual(cell.strip()) for cell in row) for _, row in sample]
        first_data = next((i for i, (_, row) in enumerate(sample) if _is_data(row)), len(sample))
        if max(usual[: first_data + 1]) >= 2:
            place = usual.index(max(usual[: first_data + 1]))
        else:
            counts = Counter(len(row) for _, row in sample)
            width = max(counts, key=lambda each: (each > 1 and 2 * counts[each] >= counts[1], counts[each]))
            # A spreadsheet pads its title to the full width.
            filled = (i for i, (_, row) in enumerate(sample) if len(row) >= width - 1 and _width(row) > 1)
            place = next(filled, 0) if width > 1 else 0
        line, header = sample[place]
        if delimiter == " " and (usual[place] < 3 or not _is_data(sample[-1][1])):
            return (-1,), delimiter, 0, []  # it is prose, not what np.savetxt writes
        fitting = sum(len(row) == len(header) for _, row in sample[place:])
        share = fitting / len(sample[place:])
        convincing = len(header) > 1 and (place == 0 or (fitting > 1 and share > 0.7))
        score = (usual[place] if usual[place] >= 2 else 0, convincing, fitting, share, -place, len(header))
        return score, delimiter, line, header

    def rows(self) -> Iterator[list[str]]:
        source, width = self._source, len(self.names)
        named = _width(self.names) if any(self.names) else 0
        for row in _rows(source, self.delimiter):
            if source.line < self._header_line:
                source.note(f"The header is on line {self._header_line}; the lines above it were skipped.")
            elif source.line > self.last_line:
                return
            elif row == self._header:  # the first, or that of a file that was appended
                continue
            elif len(row) == width:
                yield row
            elif len(row) >= named and _width(row) <= width:
                yield (row + [""] * width)[:width]
            elif len(row) == 1 and row[0].startswith("#"):
                source.note("Lines that start with '#' were skipped.")
            else:
                advice = f"; quote cells that hold {self.delimiter!r}" if len(row) > width else ""
                raise ValueError(f"the row has {len(row)} cells, but the header has {width}{advice}")


def _is_data(row: list[str]) -> bool:
    return 2 * sum(map(_cells.looks_numeric, row)) > len(row)


def _is_total(row: list[str]) -> bool:
    label, *rest = (cell.strip() for cell in row if cell.strip())
    numbers = (any(pattern.fullmatch(_tidy(cell)) for pattern in _NUMBER.values()) for cell in rest)
    return label.lower().rstrip(":") in _TOTALS and all(numbers)


def _tidy(cell: str) -> str:
    return cell.strip().replace("\N{MINUS SIGN}", "-")


class _Types:
    """A column is numbers, flags or structures only if all of its cells are. Otherwise it is text."""

    def __init__(self, table: _Table, source: Source) -> None:
        self._source, self._limits = source, source.options.limits
        self._names = table.names
        self._kinds: list[dict[str, tuple[int, str]]] = [{} for _ in table.names]  # with the first example
        self._counts_rows = True
        self._texts = [0] * len(table.names)
        count, held = 0, None
        for count, row in enumerate(table.rows(), 1):
            self._counts_rows &= row[0].strip() in (str(count - 1), str(count))
            if held is not None:
                self._learn(*held)
            held = (row, source.line)
        if held is not None and count > 2 and _is_total(held[0]):
            source.warn(f"line {held[1]} was skipped, as a row of totals.")
            table.last_line = held[1] - 1
        elif held is not None:
            self._learn(*held)
        self._warn_of_stray_text(count)
        self._mark = source.options.decimal or self._decimal_mark(table.delimiter)

    def _learn(self, row: list[str], line: int) -> None:
        for index, (cell, kinds) in enumerate(zip(row, self._kinds, strict=True)):
            if "." not in kinds or not _SIMPLE.fullmatch(cell):
                kind = self._kind(_tidy(cell), "text" in kinds)
                kinds.setdefault(kind, (line, cell))
                self._texts[index] += kind == "text"

    def _warn_of_stray_text(self, rows: int) -> None:
        for name, kinds, texts in zip(self._names, self._kinds, self._texts, strict=True):
            if 0 < 2 * texts < rows and kinds.keys() - {"text", "none", "structure"}:
                line, cell = kinds["text"]
                self._source.warn(f"{name!r} is read as text, because line {line} has {_cells.shown(cell)}.")

    def _kind(self, text: str, is_text: bool) -> str:
        if _WHOLE.fullmatch(text):
            return "whole"
        if _IDENTIFIER.fullmatch(text):
            return "text"
        marks = "".join(mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text))
        if marks:
            return f"either {text[-4]}" if _EITHER.fullmatch(text) else marks if len(marks) == 1 else "float"
        word = text.lower()
        if word in _NO_VALUE or word in _SPECIAL or word in ("true", "false"):
            return "none" if word in _NO_VALUE else "float" if word in _SPECIAL else "flag"
        if not is_text and (text[0] in "[{" or (text[-1] == ")" and _cells.looks_numeric(text))):
            with contextlib.suppress(ValueError):
                _cells.structure(text, self._limits)
                return "structure"
        return "text"

    def _decimal_mark(self, delimiter: str) -> str:
        """Other numbers tell what "1,234" means, or else the delimiter does."""
        examples: dict[str, tuple[int, str]] = {}
        for name, kinds in zip(self._names, self._kinds, strict=True):
            if "text" not in kinds or is_usual(name):
                examples = kinds | examples
        if "." in examples and "," in examples:
            (_, earlier), (self._source.line, later) = sorted([examples["."], examples[","]])
            raise ValueError(f"{earlier!r} and {later!r} differ in their decimal mark: choose with --decimal")
        if "," in examples:
            self._source.note("Numbers have a decimal comma.")
            return ","
        doubtful = examples.get("either ,") or (examples.get("either .") if delimiter == ";" else None)
        if doubtful and "." not in examples:
            self._source.line, cell = doubtful
            raise ValueError(f"{cell!r} may have a decimal mark or group thousands: say which with --decimal")
        return "."

    def is_unnamed_data(self, index: int) -> bool:
        """Not an empty column, nor the row numbers that pandas and R write."""
        return bool(self._kinds[index].keys() - {"none"}) and not (index == 0 and self._counts_rows)

    def reader(self, index: int) -> Callable[[str], Any]:
        kinds = self._kinds[index].keys() - {"none"}
        numbers = {"whole", "float", self._mark, "either .", "either ,"}
        convert: Callable[[str], Any]
        if kinds == {"whole"}:
            convert = int
        elif kinds and kinds <= numbers:
            if self._mark == "." and "none" not in self._kinds[index]:
                return self._quick_float
            convert = self._float
        elif kinds == {"flag"}:
            convert = _cells.flag
        elif kinds == {"structure"}:
            convert = lambda text: _cells.structure(text, self._limits)  # noqa: E731
        elif is_usual(self._names[index]) and kinds & (numbers - {"whole"}):
            return self._number_or_text  # so that an error points at the odd cell, and not at "0,5"
        else:
            return str
        return lambda cell: None if (text := _tidy(cell)).lower() in _NO_VALUE else convert(text)

    def _quick_float(self, cell: str) -> float:
        try:
            return float(cell)
        except ValueError:
            return self._float(_tidy(cell))

    def _float(self, text: str) -> float:
        grouping = _GROUPING + ("," if self._mark == "." else ".")
        return float(text.translate(dict.fromkeys(map(ord, grouping))).replace(",", "."))

    def _number_or_text(self, cell: str) -> Any:
        return self._float(_tidy(cell)) if _NUMBER[self._mark].fullmatch(_tidy(cell)) else cell
