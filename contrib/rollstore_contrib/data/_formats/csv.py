"""CSV and TSV, as programs and spreadsheets write them."""

import csv
from collections.abc import Iterator
from typing import Any

from rollstore_contrib.data._format import Format, Source
from rollstore_contrib.data._formats.csv_numbers import read_numbers
from rollstore_contrib.data._formats.csv_rows import Rows
from rollstore_contrib.data._formats.csv_types import Types
from rollstore_contrib.data._spool import spool


class Csv(Format):
    suffixes = (".csv", ".tsv", ".tab")

    def read(self, source: Source) -> Iterator[Any]:
        csv.field_size_limit(max(csv.field_size_limit(), min(source.options.limits.line_bytes, 2**31 - 1)))
        table = Rows(source)
        with spool() as blocks:
            if read_numbers(table, source, blocks):
                source.line = 0
                yield from blocks
                return
        # Any other file is read twice: for the type of each column and the decimal mark, and for the values.
        types = Types(table, source)
        readers = [types.reader(index) for index in range(len(table.names))]
        kept = [index for index, name in enumerate(table.names) if name or types.is_unnamed_data(index)]
        columns = [(table.names[index] or f"column_{index + 1}", index, readers[index]) for index in kept]
        for row in table.rows():
            yield {name: read(row[index]) for name, index, read in columns}
