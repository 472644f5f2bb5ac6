"""The first records that an import would give, for `rollstore head`."""

from typing import Any

from rollstore_contrib.data._checking import checked_source
from rollstore_contrib.data._files import is_file_system, known_layouts
from rollstore_contrib.data._format import Options
from rollstore_contrib.data._limits import Limits
from rollstore_contrib.data._report import ImportReport, logger
from rollstore_contrib.data._sources import is_buffer

_LOOKAHEAD = 256  # records, so that those shown have their next_obs and their episodes' ends


def first_entries(source: str, table: str | None, count: int) -> list[dict[str, Any]] | None:
    """None if it is no file, folder or glob of data. A large source is not read to its end."""
    options = Options(ImportReport(), Limits(), table=table, layouts=known_layouts(None))
    if is_buffer(source, options) or not _exists(source):
        return None
    with checked_source(source, options, lambda _: None, count + _LOOKAHEAD) as checked:
        records = checked.first_records(count)
    if source.lower().endswith(".json") and options.report.records == 1 and not options.report.mapping:
        return None  # a config file, whose own error says more
    for warning in options.report.warnings:
        logger.warning("%s", warning)
    entries, running = [], dict[int, int]()
    for number, (record, metadata) in enumerate(records):
        episode = None
        if (lane := metadata["episode"]) is not None and lane >= 0:  # named by its first step, as in a buffer
            episode = running.setdefault(lane, number)
            if record.get("terminated") or record.get("truncated"):
                del running[lane]
        known = {name: metadata[name] for name in ("priority", "version", "group")}
        entries.append({"id": number, **known, "episode": episode, "uses": None, "record": record})
    return entries


def _exists(source: str) -> bool:
    import fsspec

    scheme, separator, _ = source.partition("://")
    if separator and not is_file_system(scheme):
        return False
    try:
        system, path = fsspec.core.url_to_fs(source)
        return bool(system.exists(path) or system.glob(path))
    except Exception:  # each file system has errors of its own, and the buffer's error is shown instead
        return False
