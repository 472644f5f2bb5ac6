"""Turns whatever a reader yields into blocks that know their place, and asks the layouts about them."""

import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

from rollstore import Batch, RollstoreError
from rollstore.plugins import redact
from rollstore_contrib.data import _exact
from rollstore_contrib.data._arrays import Arrays
from rollstore_contrib.data._axes import STEP, axes_of, unfolded
from rollstore_contrib.data._blocks import ABSENT, BLOCK_BYTES, BLOCK_ROWS, Block, column_of, weight
from rollstore_contrib.data._cells import shown
from rollstore_contrib.data._format import DataError, Source
from rollstore_contrib.data._groups import guessed_blocks
from rollstore_contrib.data._layout import Steps
from rollstore_contrib.data._names import METADATA
from rollstore_contrib.data._table import Table

_ORIGINS = itertools.count()


@contextlib.contextmanager
def blamed(source: Source) -> Iterator[None]:
    """Whatever goes wrong in a reader, or in the library under it, becomes a DataError with the place."""
    try:
        yield
    except RollstoreError:
        raise
    except Exception as error:
        place = f"{source.name}, {source.unit} {source.line}" if source.line else source.name
        cause = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise DataError(f"{place}: {redact(cause).rstrip('. ')}. Nothing was imported.") from error


def gathered(items: Iterable[Any], source: Source) -> Iterator[Block]:
    origin = next(_ORIGINS)
    with blamed(source):
        for block in _recognised(plain_blocks(_with_arrays_read(items, source), source), source):
            block.origin = origin
            if block.episode is not None:
                block.columns[METADATA["episode"]] = [(origin, block.episode)] * block.length
            yield block


def claimed(method: str, data: Any) -> Iterator[Block] | None:
    """The blocks of the first layout that finds its marks in a Folder, Arrays or a Table."""
    source = data.source
    for name, layout in source.options.layouts.items():
        if (items := getattr(layout, method)(data)) is not None:
            return _named(plain_blocks(items, source), name)
    return None


def _named(blocks: Iterator[Block], layout: str) -> Iterator[Block]:
    for block in blocks:
        block.layout = layout
        yield block


def _with_arrays_read(items: Iterable[Any], source: Source) -> Iterator[Any]:
    for item in items:
        if isinstance(item, Arrays):
            yield from claimed("read_arrays", item) or guessed_blocks(item)
        else:
            yield item


def _recognised(blocks: Iterator[Block], source: Source, flat: bool = False) -> Iterator[Block]:
    """`flat` says that a row is known to be one step."""
    if (first := next(blocks, None)) is None:
        return
    blocks = itertools.chain([first], blocks)
    if first.layout or METADATA["priority"] in first.columns:  # the second is an export, or another buffer
        yield from blocks
    elif (found := claimed("read_table", Table(_peeked(first, blocks), source))) is not None:
        yield from found
    elif flat or (axes := axes_of(first, source)) == STEP:
        yield from blocks
    else:
        yield from _recognised(plain_blocks(unfolded(blocks, axes, source), source), source, flat=True)


def _peeked(first: Block, blocks: Iterator[Block]) -> Iterator[Block]:
    """The same blocks, of which the first can be looked at without using it up."""
    yield first
    yield from itertools.islice(blocks, 1, None)


def plain_blocks(items: Iterable[Any], source: Source) -> Generator[Block]:
    rows = 0
    for block in _blocks(items, source):
        block.source = source.name
        if not block.places:
            block.places = range(rows + 1, rows + 1 + block.length)
        rows += block.length
        if block.length:
            yield block


def _blocks(items: Iterable[Any], source: Source) -> Iterator[Block]:
    records: list[Mapping[str, Any]] = []
    lines: list[int] = []
    size = 0

    def placed(block: Block, places: Any) -> Block:
        if block.places or not any(places[:1]):
            return block
        return dataclasses.replace(block, unit=source.unit, places=places)

    for item in itertools.chain(map(_converted, items), [Block({}, 0)]):
        if not isinstance(item, Block):
            records.append(item)
            lines.append(source.line)
            size += weight(item)
        if records and (isinstance(item, Block) or len(records) >= BLOCK_ROWS or size >= BLOCK_BYTES):
            yield placed(Block.of_records(records), lines)
            records, lines, size = [], [], 0
        if isinstance(item, Block):
            same_rows = len(source.lines_of_piece) == item.length
            yield placed(item, source.lines_of_piece if same_rows else [source.line] * item.length)


def _converted(item: Any) -> Mapping[str, Any] | Block:
    if isinstance(item, Steps):
        columns = {name: _as_column(column) for name, column in item.columns.items()}
        return dataclasses.replace(Block.of_columns(columns), fields=item.fields, episode=item.episode)
    if isinstance(item, Block):
        return item
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if isinstance(item, Batch):
        return Block({name: _column(item, name) for name in item} | _exact.metadata_of(item), len(item))
    if not isinstance(item, Mapping):
        raise ValueError(f"a record must be an object with named fields, got {shown(item)}")
    if hasattr(item, "batch_size"):  # a TensorDict
        return {name: column_of(value) for name, value in item.items()}
    return _exact.restored_record(item) if _exact.TYPES in item else item


def _as_column(column: Any) -> Any:
    if isinstance(column, Mapping):
        return {name: _as_column(part) for name, part in column.items()}
    return column if isinstance(column, list) else column_of(column)


def _column(batch: Batch, name: str) -> Any:
    column = batch.get(name, ABSENT)
    return [record.get(name, ABSENT) for record in batch.records()] if isinstance(column, dict) else column
