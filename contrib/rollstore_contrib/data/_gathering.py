"""Turns whatever a reader yields into blocks that know their place."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rollstore import Batch, RollstoreError
from rollstore.plugins import redact
from rollstore_contrib.data import _exact
from rollstore_contrib.data._blocks import ABSENT, BLOCK_BYTES, BLOCK_ROWS, Block, weight
from rollstore_contrib.data._cells import shown
from rollstore_contrib.data._format import DataError, Source
from rollstore_contrib.data._trajectories import is_trajectory, steps_of


def gathered(items: Iterable[Any], source: Source) -> Iterator[Block]:
    """Whatever goes wrong in a reader, or in the library under it, becomes a DataError with the place."""
    rows = 0
    try:
        for block in _blocks(items, source):
            block.source = source.name
            if not block.places:
                block.places = range(rows + 1, rows + 1 + block.length)
            rows += block.length
            if block.length:
                yield block
    except RollstoreError:
        raise
    except Exception as error:
        place = f"{source.name}, {source.unit} {source.line}" if source.line else source.name
        cause = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise DataError(f"{place}: {redact(cause).rstrip('. ')}. Nothing was imported.") from error


def _blocks(items: Iterable[Any], source: Source) -> Iterator[Block]:
    records: list[Mapping[str, Any]] = []
    lines: list[int] = []
    size = 0

    def placed(block: Block, places: list[int]) -> Block:
        return dataclasses.replace(block, unit=source.unit, places=places) if any(places[:1]) else block

    for item in itertools.chain(_expanded(items, source), [Block({}, 0)]):
        if not isinstance(item, Block):
            records.append(item)
            lines.append(source.line)
            size += weight(item)
        if records and (isinstance(item, Block) or len(records) >= BLOCK_ROWS or size >= BLOCK_BYTES):
            yield placed(Block.of_records(records), lines)
            records, lines, size = [], [], 0
        if isinstance(item, Block):
            yield placed(item, [source.line] * item.length)


def _expanded(items: Iterable[Any], source: Source) -> Iterator[Mapping[str, Any] | Block]:
    for number, item in enumerate(items):
        if dataclasses.is_dataclass(item) and not isinstance(item, type | Block):
            item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        if isinstance(item, Block):
            yield item
        elif isinstance(item, Batch):
            yield Block({name: _column(item, name) for name in item} | _exact.metadata_of(item), len(item))
        elif not isinstance(item, Mapping):
            raise ValueError(f"a record must be an object with named fields, got {shown(item)}")
        elif _exact.TYPES in item:
            yield _exact.restored_record(item)
        elif is_trajectory(item):
            source.note("Each record holds many steps, which became one record each.")
            yield from steps_of(item, f"{source.name} {number}", source.options.limits)
        else:
            yield item


def _column(batch: Batch, name: str) -> Any:
    column = batch.get(name, ABSENT)
    return [record.get(name, ABSENT) for record in batch.records()] if isinstance(column, dict) else column
