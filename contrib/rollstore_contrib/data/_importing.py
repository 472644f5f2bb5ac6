"""Import: read and check the whole source into a temporary file, then write it to the buffer."""

import codecs
import collections
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from rollstore import Buffer, ConfigError
from rollstore_contrib.data._arrays import leaves_of
from rollstore_contrib.data._axes import AXES
from rollstore_contrib.data._checking import checked_source
from rollstore_contrib.data._files import known_layouts
from rollstore_contrib.data._format import Options
from rollstore_contrib.data._handles import opened
from rollstore_contrib.data._limits import limits_of
from rollstore_contrib.data._report import ImportReport, logger
from rollstore_contrib.data._storing import Storer

_PREVIEW_RECORDS = 3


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
    axes: Literal["step", "episode,step", "step,env"] | None = None,
    episodes_from: Literal["id", "flags"] | None = None,
    partial: bool = False,
    dry_run: bool = False,
) -> ImportReport:
    """Add the records of a source to a buffer: all of them, or none. docs/data.md has the details.

    `source` is a file, folder, glob or URL (or a list of them), a database, a data set or another buffer.
    `buffer` is a Buffer, or anything that `rollstore.open` takes. `mapping` names the column of a field,
    as in `{"obs": "state"}`. `timeout` bounds each wait for room. `progress` is called with the numbers
    of records read and written. A dry run checks all and writes nothing, and its `buffer` may be None.
    """
    _check_arguments(mapping, table, query, encoding)
    _check_choice("done_means", done_means, "terminated", "truncated")
    _check_choice("decimal", decimal, ".", ",")
    _check_choice("episodes_from", episodes_from, "id", "flags")
    _check_choice("axes", axes, *AXES)
    report = ImportReport()
    options = Options(
        report,
        limits_of(limits),
        *(format, table, query, encoding, decimal),
        mapping=mapping or {},
        done_means=done_means,
        episodes_from=episodes_from,
        axes=axes,
        partial=partial,
        layouts=known_layouts(format),
    )
    show = progress or (lambda read, written: None)
    with contextlib.ExitStack() as stack:
        target = None
        if buffer is not None or not dry_run:
            with contextlib.suppress(
                ConfigError
            ):  # one that is missing is created once the source has passed
                target = stack.enter_context(opened(buffer, create=False))
        checked = stack.enter_context(checked_source(source, options, lambda read: show(read, 0)))
        if not dry_run:
            target = target if target is not None else stack.enter_context(opened(buffer))
            if target.sharing == "private" and target is not buffer:
                raise ConfigError(
                    "a buffer in memory would end with the import: use a file such as replay.db"
                )
        checked.check_shapes(target.stats()["settings"]["fields"] or {} if target is not None else {})
        first = [record for record, _ in checked.first_records(_PREVIEW_RECORDS)]
        if not report.records:
            report.warnings.append("The source holds no records.")
        elif target is not None:
            report.warnings += _lack_of_room(target, report.records) + _other_fields(target, first[0])
        for warning in report.warnings:
            logger.warning("%s", warning)
        if dry_run or target is None:
            collections.deque(checked.blocks(), 0)  # which counts the episodes
            report.preview = first
            return report
        stored = Storer(target, timeout).store(
            checked.blocks, checked.digest, lambda written: show(report.records, written)
        )
    if stored != report.records:
        report.inferred.append(f"The source has {report.records:,} records, and hooks made them {stored:,}.")
        report.records = stored
    return report


def _check_choice(name: str, value: Any, *choices: str) -> None:
    if value is not None and value not in choices:
        raise ConfigError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")


def _check_arguments(mapping: Any, table: Any, query: Any, encoding: Any) -> None:
    if not isinstance(mapping, Mapping | None):
        raise ConfigError(f"mapping must be a dict such as {{'obs': 'state'}}, got {mapping!r}")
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


def _other_fields(buffer: Buffer, record: dict[str, Any]) -> list[str]:
    """Compares the first record with the buffer's oldest. A batch of both could not have uniform columns."""
    stored = next(iter(buffer.scan(1)), None)
    if stored is None:
        return []
    declared = buffer.stats()["settings"]["fields"] or {}
    old, new = (
        {".".join(map(str, path)): _form(value) for path, value in leaves_of(each)}
        for each in (stored.records()[0], record)
    )
    differences = [f"only the source has {name}" for name in new if name not in old]
    differences += [f"only the buffer has {name}" for name in old if name not in new]
    differences += [
        f"{name} is {form} in the source and {old[name]} in the buffer"
        for name, form in new.items()
        if form
        and old.get(name) not in (None, form)
        and declared.keys().isdisjoint([name, name.removeprefix("next_")])
    ]
    return [f"The fields differ from those in {buffer.name!r}: {'; '.join(differences[:10])}."] * bool(
        differences
    )


def _form(value: Any) -> str | None:
    if isinstance(value, np.ndarray) and value.ndim:  # one axis may hold tokens, of any length
        varies = value.ndim == 1 and value.dtype.kind != "f"
        return f"{value.dtype}[{'*' if varies else ', '.join(map(str, value.shape))}]"
    if isinstance(value, bool | int | float | np.generic | np.ndarray):
        return type(np.asarray(value).item()).__name__
    return None if value is None else type(value).__name__
