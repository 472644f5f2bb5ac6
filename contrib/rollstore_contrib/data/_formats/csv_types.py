"""What the cells of each CSV column hold, and which decimal mark the file has."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

from rollstore_contrib.data import _cells
from rollstore_contrib.data._format import Source
from rollstore_contrib.data._formats.csv_rows import Rows
from rollstore_contrib.data._names import is_usual

_GROUPING = "'\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_SEPARATORS = dict.fromkeys(map(ord, f"{_GROUPING}.,"))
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
_FRACTION = {mark: re.compile(rf"[{mark}eE]") for mark in ".,"}
_SIMPLE = re.compile(r"-?[0-9]+\.[0-9]+(e[+-]?[0-9]+)?")
_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt"}
_SPECIAL = {"nan", "inf", "-inf", "+inf", "infinity", "-infinity"}


def is_total_label(cell: str) -> bool:
    return cell.strip().lower().rstrip(":") in _TOTALS


def _is_total(row: list[str]) -> bool:
    label, *rest = (cell.strip() for cell in row if cell.strip())
    numbers = (any(pattern.fullmatch(_tidy(cell)) for pattern in _NUMBER.values()) for cell in rest)
    return is_total_label(label) and all(numbers)


def _tidy(cell: str) -> str:
    return cell.strip().replace("\N{MINUS SIGN}", "-")


class Types:
    """A column is text if at least half of its cells are, or if it holds ids such as 007."""

    def __init__(self, table: Rows, source: Source) -> None:
        self._source, self._limits = source, source.options.limits
        self._names = table.names
        self._kinds: list[dict[str, tuple[int, str]]] = [{} for _ in table.names]  # with the first example
        self._counts_rows = True
        self._texts = [0] * len(table.names)
        self._values = [0] * len(table.names)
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
        self._warn_of_stray_text()
        self._mark = source.options.decimal or self._decimal_mark(table.delimiter)

    def _learn(self, row: list[str], line: int) -> None:
        for index, (cell, kinds) in enumerate(zip(row, self._kinds, strict=True)):
            kind = "."
            if "." not in kinds or not _SIMPLE.fullmatch(cell):
                kind = self._kind(_tidy(cell), self._texts[index] > 100 and self._is_text(index))
                kinds.setdefault(kind, (line, cell))
            self._texts[index] += kind == "text"
            self._values[index] += kind != "none"

    def _is_text(self, index: int) -> bool:
        return "identifier" in self._kinds[index] or 2 * self._texts[index] >= self._values[index]

    def _warn_of_stray_text(self) -> None:
        for index, (name, kinds) in enumerate(zip(self._names, self._kinds, strict=True)):
            if "text" in kinds and not self._is_text(index) and kinds.keys() - {"text", "none", "structure"}:
                line, cell = kinds["text"]
                self._source.warn(
                    f"{name!r} has text among other values: line {line} has {_cells.shown(cell)}."
                )

    def _kind(self, text: str, is_text: bool) -> str:
        if _WHOLE.fullmatch(text):
            return "whole"
        if _IDENTIFIER.fullmatch(text):
            return "identifier"
        marks = "".join(mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text))
        if _EITHER.fullmatch(text):
            return f"either {text[-4]}"
        if marks and not _FRACTION[marks[0]].search(text):  # its thousands are grouped
            return f"whole {marks}" if len(marks) == 1 else "whole"
        if marks:
            return marks if len(marks) == 1 else "float"
        word = text.lower()
        if word in _cells.NO_VALUE or word in _SPECIAL or word in ("true", "false"):
            return "none" if word in _cells.NO_VALUE else "float" if word in _SPECIAL else "flag"
        if not is_text and (text[0] in "[{" or (text[-1] == ")" and _cells.looks_numeric(text))):
            with contextlib.suppress(ValueError):
                _cells.structure(text, self._limits)
                return "structure"
        return "text"

    def _decimal_mark(self, delimiter: str) -> str:
        """Other numbers tell what "1,234" means, or else the delimiter does."""
        examples: dict[str, tuple[int, str]] = {}
        for index, (name, kinds) in enumerate(zip(self._names, self._kinds, strict=True)):
            if not self._is_text(index) or is_usual(name):
                examples = {kind.removeprefix("whole "): each for kind, each in kinds.items()} | examples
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
        kinds, other = self._kinds[index].keys() - {"none"}, "," if self._mark == "." else "."
        wholes = {"whole", f"whole {self._mark}", f"either {other}"}
        fractions = {"float", self._mark, f"either {self._mark}"}
        converters: dict[str, Callable[[str], Any]] = {
            **dict.fromkeys(wholes | fractions, self._float if kinds & fractions else self._whole),
            "flag": _cells.flag,
            "structure": lambda text: _cells.structure(text, self._limits),
            "none": lambda _: None,
        }
        if kinds & fractions and self._kinds[index].keys() <= wholes | fractions and self._mark == ".":
            return self._quick_float
        if (
            kinds
            and not self._is_text(index)
            and len(alike := {converters.get(kind) for kind in kinds}) == 1
            and (convert := alike.pop())
        ):
            return lambda cell: None if (text := _tidy(cell)).lower() in _cells.NO_VALUE else convert(text)
        if is_usual(self._names[index]):  # an error is to point at the odd cell, and not at "0,5"
            return self._number_or_text if kinds & (fractions | wholes - {"whole"}) else str
        if self._is_text(index):
            return str

        def by_own_kind(cell: str) -> Any:
            convert = converters.get(self._kind(text := _tidy(cell), False))
            return cell if convert is None else convert(text)

        return by_own_kind

    def _whole(self, text: str) -> int:
        return int(text.translate(_SEPARATORS))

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
