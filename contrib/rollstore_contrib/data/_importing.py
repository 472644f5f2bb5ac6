"""Import: read and check the whole source into a temporary file, then write it to the buffer."""

import codecs
import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from rollstore import Buffer, ConfigError
from rollstore_contrib.data._blocks import Block
from rollstore_contrib.data._episodes import Episodes
from rollstore_contrib.data._format import Options
from rollstore_contrib.data._handles import opened
from rollstore_contrib.data._limits import limits_of
from rollstore_contrib.data._mapping import Mapper
from rollstore_contrib.data._report import ImportReport, logger
from rollstore_contrib.data._sources import blocks_of
from rollstore_contrib.data._spool import spool
from rollstore_contrib.data._storing import Groups, Storer


def import_data(
    source: Any,
    buffer: Any,
    *,
    mapping: Mapping[str, str | Sequence[str]] | None = None,
    done_means: Literal["terminated", "truncated"] | None = None,
    table: str | None = None,
    query: str | None = None,
    format: str | None = None,
    encoding: str | None = None,
    decimal: Literal[".", ","] | None = None,
    limits: Mapping[str, int] | None = None,
    timeout: float | None = 30,
    progress: Callable[[int, int], None] | None = None,
) -> ImportReport:
    """Add the records of a source to a buffer: all of them, or none. docs/data.md has the details.

    `source` is a file, folder, glob or URL (or a list of them), a database, a data set or another buffer.
    `buffer` is a Buffer, or anything that `rollstore.open` takes. `mapping` names the column of a field,
    as in `{"obs": "state"}`. `timeout` bounds each wait for room. `progress` is called with the numbers
    of records read and written.
    """
    _check_arguments(mapping, done_means, table, query, encoding, decimal)
    report = ImportReport()
    options = Options(report, limits_of(limits), format, table, query, encoding, decimal)
    show = progress or (lambda read, written: None)
    mapper, episodes, groups = Mapper(mapping or {}, done_means, options), Episodes(report), Groups()
    with contextlib.ExitStack() as stack:
        target = None
        with contextlib.suppress(ConfigError):  # one that is missing is created once the source has passed
            target = stack.enter_context(opened(buffer, create=False))
        checked, digest = stack.enter_context(spool()), hashlib.sha256()
        for block in stack.enter_context(contextlib.closing(blocks_of(source, options))):
            mapper.map(block)
            episodes.follow(block, bool(mapper.transitions))
            groups.count(block)
            checked.add(block)
            digest.update(ascii((block.source, block.length, list(block.columns))).encode())
            report.records += block.length
            show(report.records, 0)
        target = target or stack.enter_context(opened(buffer))
        if target.sharing == "private" and target is not buffer:
            raise ConfigError("a buffer in memory would end with the import: use a file such as replay.db")
        mapper.check_shapes(target.stats()["settings"]["fields"] or {})
        episodes.conclude(mapper.flagged, mapper.exported)
        if not report.records:
            report.warnings.append("The source holds no records.")
        report.warnings += _lack_of_room(target, report.records)
        for warning in report.warnings:
            logger.warning("%s", warning)

        def finished() -> Iterator[Block]:
            start = 0
            for block in checked:
                episodes.mark(block, start, bool(mapper.transitions))
                groups.mark(block)
                mapper.settle_types(block)
                start += block.length
                yield block

        stored = Storer(target, timeout).store(
            finished, digest.hexdigest(), lambda written: show(report.records, written)
        )
    if stored != report.records:
        report.inferred.append(f"The source has {report.records:,} records, and hooks made them {stored:,}.")
        report.records = stored
    return report


def _check_arguments(
    mapping: Any, done_means: Any, table: Any, query: Any, encoding: Any, decimal: Any
) -> None:
    if not isinstance(mapping, Mapping | None):
        raise ConfigError(f"mapping must be a dict such as {{'obs': 'state'}}, got {mapping!r}")
    if done_means not in (None, "terminated", "truncated"):
        raise ConfigError(f"done_means must be 'terminated' or 'truncated', got {done_means!r}")
    if decimal not in (None, ".", ","):
        raise ConfigError(f"decimal must be '.' or ',', got {decimal!r}")
    if table is not None and query is not None:
        raise ConfigError("give a table or a query, not both")
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise ConfigError(f"there is no encoding {encoding!r}") from None


def _lack_of_room(buffer: Buffer, count: int) -> list[str]:
    stats = buffer.stats()
    capacity, on_full = stats["settings"]["capacity"], stats["settings"]["on_full"]
    if capacity is None or stats["size"] + count <= capacity or on_full == "error":
        return []
    outcome = "records will be evicted" if on_full == "evict" else "the import waits for readers to make room"
    return [f"{buffer.name!r} has room for {capacity - stats['size']:,} of {count:,} records, so {outcome}."]
