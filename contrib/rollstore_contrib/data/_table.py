"""The rows of a source, as a layout sees them."""

import itertools
from collections.abc import Iterator
from typing import Any

from rollstore_contrib.data._blocks import Block
from rollstore_contrib.data._format import Source
from rollstore_contrib.data._names import plain_name


class Table:
    """Rows from any container. `first` is the first as a record; all of them can be read once."""

    def __init__(self, blocks: Iterator[Block], source: Source) -> None:
        head = list(itertools.islice(blocks, 1))
        self.source = source
        self.first: dict[str, Any] = head[0].part(0, 1).records()[0] if head else {}
        self._blocks = itertools.chain(head, blocks)

    def find(self, name: str) -> str | None:
        """The column of this name, in any letter case and with any separators."""
        return next((each for each in self.first if plain_name(each) == plain_name(name)), None)

    def columns(self) -> Iterator[dict[str, Any]]:
        """The rows in pieces of a few megabytes."""
        for block in self._blocks:
            self.source.lines_of_piece = block.places
            yield block.columns
        self.source.lines_of_piece = ()

    def records(self) -> Iterator[dict[str, Any]]:
        """The rows one at a time. Keeps `source.line` up to date."""
        for block in self._blocks:
            line, self.source.unit = self.source.line, block.unit
            for self.source.line, record in zip(block.places, block.records(), strict=True):
                yield record
            self.source.line = line
