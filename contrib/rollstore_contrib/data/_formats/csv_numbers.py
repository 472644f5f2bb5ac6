"""Reads a large, regular table of numbers with Arrow, which is many times faster than going cell by cell."""

import contextlib
import importlib.util
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollstore_contrib.data._blocks import Block
from rollstore_contrib.data._format import Source
from rollstore_contrib.data._formats.csv_rows import Rows
from rollstore_contrib.data._formats.csv_types import is_total_label
from rollstore_contrib.data._spool import Spool

_SAMPLE_ROWS = 200
_BLOCK_BYTES = 4 << 20
_KINDS = {
    "whole": re.compile(r"0|-?[1-9][0-9]{0,17}"),
    "float": re.compile(r"-?((0|[1-9][0-9]{0,17})(\.[0-9]+)?(e[+-]?[0-9]+)?|inf)|nan", re.IGNORECASE),
    "flag": re.compile(r"true|True|TRUE|false|False|FALSE"),
    "text": re.compile(r"(?!(true|false|nan|inf|infinity|na|n/a|null|none)$)[a-z].*", re.IGNORECASE),
}
_CLEAR_POINT = re.compile(r"-?(0\.[0-9]+|[0-9]+\.([0-9]{1,2}|[0-9]{4,}))")  # "1.500" may group thousands


def read_numbers(table: Rows, source: Source, blocks: Spool) -> bool:
    """False if it is no such table. Then `blocks` is to be thrown away."""
    if len(table.delimiter) > 1 or source.options.decimal == "," or not all(table.names[1:]):
        return False
    if source.encoding.lower() not in ("utf-8", "utf-8-sig"):
        return False
    with contextlib.closing(table.rows()) as rows:
        sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    if len(sample) < _SAMPLE_ROWS or importlib.util.find_spec("pyarrow") is None:
        return False
    kinds = [
        next((k for k, form in _KINDS.items() if all(map(form.fullmatch, cells))), "")
        for cells in zip(*sample, strict=True)
    ]
    if not all(kinds) or set(kinds) == {"text"}:
        return False
    if table.delimiter == ";" and not any(map(_CLEAR_POINT.fullmatch, itertools.chain(*sample))):
        return False
    import pyarrow

    try:
        for block in _blocks(table, kinds, source):
            blocks.add(block)
    except (pyarrow.ArrowException, ValueError):
        return False
    return True


def _blocks(table: Rows, kinds: list[str], source: Source) -> Iterator[Block]:
    import pyarrow.csv

    types = {
        "whole": pyarrow.string(),
        "float": pyarrow.float64(),
        "flag": pyarrow.bool_(),
        "text": pyarrow.string(),
    }
    parsing = pyarrow.csv.ParseOptions(delimiter=table.delimiter)
    converting = pyarrow.csv.ConvertOptions(
        column_types={name: types[kind] for name, kind in zip(table.names, kinds, strict=True)},
        null_values=[],
        true_values=["true", "True", "TRUE"],
        false_values=["false", "False", "FALSE"],
    )
    reading = pyarrow.csv.ReadOptions(
        use_threads=False, block_size=2 * _BLOCK_BYTES, skip_rows=table.header_line, column_names=table.names
    )
    count, first = 0, None
    source.file.seek(0)
    # Arrow's own streaming reader would go on reading the file in a thread after an error.
    while data := source.file.read(_BLOCK_BYTES):
        data += (rest := source.file.readline(_BLOCK_BYTES))
        if len(rest) == _BLOCK_BYTES:
            raise ValueError("a line does not end")
        batch = pyarrow.csv.read_csv(pyarrow.BufferReader(data), reading, parsing, converting)
        columns = {name: _column(batch[name], kind) for name, kind in zip(table.names, kinds, strict=True)}
        if "" in columns and batch.num_rows:  # the row numbers that pandas and R write
            first = columns[""][0] if first is None else first
            if first not in (0, 1) or not np.array_equal(
                columns.pop(""), first + count + np.arange(len(batch))
            ):
                raise ValueError("the unnamed column holds data")
        count, reading.skip_rows = count + batch.num_rows, 0
        yield Block(columns, batch.num_rows, from_text=True)


def _column(array: Any, kind: str) -> Any:
    if kind == "text":
        texts = array.to_pylist()
        if not all(_KINDS["text"].fullmatch(text) and not is_total_label(text) for text in set(texts)):
            raise ValueError("a cell may be a number, or the label of a row of totals")
        return texts
    if kind != "whole":
        return array.to_numpy()
    import pyarrow.compute

    with contextlib.suppress(pyarrow.ArrowInvalid):
        numbers = array.cast(pyarrow.int64())
        if (
            numbers.cast(pyarrow.string()).equals(array)
            and np.abs(numbers.to_numpy()).max(initial=0) < 10**18
        ):
            return numbers.to_numpy()
    # Rewards, for one, may be 0 for long before the first fraction.
    if not pyarrow.compute.all(
        pyarrow.compute.match_substring_regex(array, f"^({_KINDS['float'].pattern})$")
    ).as_py():
        raise ValueError("a cell is no plain number")
    return array.cast(pyarrow.float64()).to_numpy()
