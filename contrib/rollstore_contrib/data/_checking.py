"""The two passes over a source: the first reads and checks it, and the second gives the finished blocks."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rollstore_contrib.data._blocks import Block
from rollstore_contrib.data._episodes import Episodes
from rollstore_contrib.data._format import DataError, Options
from rollstore_contrib.data._mapping import Mapper
from rollstore_contrib.data._names import METADATA
from rollstore_contrib.data._sources import blocks_of
from rollstore_contrib.data._spool import Spool, spool
from rollstore_contrib.data._storing import Groups
from rollstore_contrib.data._values import Values


class Checked:
    def __init__(self, options: Options, blocks: Spool, observations: Spool) -> None:
        self._options, self._blocks = options, blocks
        self._values, self._episodes, self._groups = (
            Values(options),
            Episodes(options, observations),
            Groups(),
        )
        self.digest = ""

    def read(self, blocks: Iterator[Block], progress: Callable[[int], None], enough: int | None) -> None:
        options, report = self._options, self._options.report
        mapper, digest, rows = Mapper(options, self._values), hashlib.sha256(), 0
        for block in blocks:
            if options.format in options.layouts and options.format not in (block.layout, "rllib"):
                raise DataError(f"{block.source} lacks the marks of {options.format}. Nothing was imported.")
            mapper.map(block)
            self._episodes.follow(block)
            self._groups.count(block)
            self._blocks.add(block)
            digest.update(ascii((block.source, block.length, list(block.columns))).encode())
            rows += block.length
            report.records = rows - self._episodes.final_rows
            progress(report.records)
            if enough is not None and report.records > enough:
                break
        self._episodes.conclude(mapper.flagged, mapper.exported)
        self.digest = digest.hexdigest()

    def check_shapes(self, declared: Mapping[str, str]) -> None:
        self._values.check_shapes(declared)

    def blocks(self) -> Iterator[Block]:
        start = 0
        for block in self._blocks:
            steps = self._episodes.mark(block, start)
            start += block.length
            self._groups.mark(steps)
            self._values.settle_types(steps, steps.columns)
            if steps.length:
                yield steps

    def first_records(self, count: int) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Each with its metadata."""
        records = (record for block in self.blocks() for record in block.part(0, count).records())
        first = list(itertools.islice(records, count))
        metadata = [{name: each.pop(column, None) for name, column in METADATA.items()} for each in first]
        return list(zip(first, metadata, strict=True))


@contextlib.contextmanager
def checked_source(
    source: Any, options: Options, progress: Callable[[int], None], enough: int | None = None
) -> Iterator[Checked]:
    """With `enough`, it reads only until it has more records than that."""
    with spool() as blocks, spool() as observations:
        checked = Checked(options, blocks, observations)
        with contextlib.closing(blocks_of(source, options)) as read:
            checked.read(read, progress, enough)
        yield checked
