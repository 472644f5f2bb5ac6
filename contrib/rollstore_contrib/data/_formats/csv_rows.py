"""The header and the rows of a CSV file, which may have a title above them."""

import contextlib
import csv
import itertools
import math
from collections import Counter
from collections.abc import Generator

from rollstore_contrib.data import _cells
from rollstore_contrib.data._format import Source
from rollstore_contrib.data._names import is_usual

_DELIMITERS = (",", ";", "\t", "|")
_SAMPLE_ROWS = 50
_SAMPLE_CHARACTERS = 20_000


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


class Rows:
    """Finds the delimiter and the header, which may lie below a title."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.delimiter = self._delimiter()
        self.header_line, self._header = self._find_header(self.delimiter)
        if not self._header:
            next(_rows(source, ","), None)  # raises, unless the file is empty
        elif len(self._header) > 1 and all(cell.startswith(" ") for cell in self._header[1:]):
            self.delimiter += " "
            self.header_line, self._header = self._find_header(self.delimiter)
        self.last_line = math.inf
        # np.savetxt puts "# " before the header.
        self.names = [cell.strip().removeprefix("# ") for cell in self._header]
        if self.delimiter == " " and self.names[0] == "#":
            del self.names[0]
        source.line = self.header_line
        if any("\0" in name for name in self.names):
            raise ValueError("it is not text in a known format: name its format with --format")
        if self.names and all(not name or _cells.looks_numeric(name) for name in self.names):
            raise ValueError("the first row holds numbers: add a header row that names the columns")
        if repeated := [name for name, count in Counter(self.names).items() if name and count > 1]:
            raise ValueError(f"two columns are named {repeated[0]!r}")

    def _delimiter(self) -> str:
        """The one that gives a header of usual names, or else the one that CleverCSV finds."""
        headers = {delimiter: self._find_header(delimiter) for delimiter in (*_DELIMITERS, " ")}
        usual = {
            delimiter: sum(is_usual(cell.strip()) for cell in row) for delimiter, (_, row) in headers.items()
        }
        if usual[best := max(usual, key=usual.__getitem__)] >= 2:
            return best
        possible = [delimiter for delimiter in _DELIMITERS if len(headers[delimiter][1]) > 1]
        if len(possible) == 1:
            return possible[0]
        if not possible:  # one column, whose cells may hold anything
            return max(_DELIMITERS, key=lambda each: sum(len(row) == 1 for _, row in self._sample(each)))
        import clevercsv

        with contextlib.closing(self._source.lines()) as lines:
            text = "".join(itertools.islice(lines, _SAMPLE_ROWS))[:_SAMPLE_CHARACTERS]
        dialect = clevercsv.Detector().detect(text, delimiters=possible)
        return dialect.delimiter if dialect and dialect.delimiter else possible[0]

    def _sample(self, delimiter: str) -> list[tuple[int, list[str]]]:
        sample: list[tuple[int, list[str]]] = []
        with contextlib.suppress(ValueError), contextlib.closing(_rows(self._source, delimiter)) as rows:
            sample.extend((self._source.line, row) for row in itertools.islice(rows, _SAMPLE_ROWS))
        return sample

    def _find_header(self, delimiter: str) -> tuple[int, list[str]]:
        """Its line and its cells, if this is the delimiter."""
        sample = self._sample(delimiter)
        if not sample:
            return 0, []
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
            return 0, []  # it is prose, not what np.savetxt writes
        fitting = sum(len(row) == len(header) for _, row in sample[place:])
        is_table = usual[place] >= 2 or place == 0 or (fitting > 1 and fitting > 0.7 * len(sample[place:]))
        return (line, header) if is_table else sample[0]

    def rows(self) -> Generator[list[str]]:
        source, width = self._source, len(self.names)
        named = _width(self.names) if any(self.names) else 0
        for row in _rows(source, self.delimiter):
            if source.line < self.header_line:
                source.note(f"The header is on line {self.header_line}; the lines above it were skipped.")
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
