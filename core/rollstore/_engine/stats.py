"""A buffer's figures as plain data."""

from typing import Any

import msgspec
import numpy as np

from rollstore._config import shares
from rollstore._format.state.dropping import DROP_REASONS
from rollstore._format.state.records import KEPT, NO_VERSION, Records
from rollstore._format.state.state import State
from rollstore._format.state.subscriptions import ASIDE, DELAYED, LEASED, READY, WAITING, Subscription
from rollstore._selection.decision import whole_stream

_STATUSES = {"ready": READY, "leased": LEASED, "delayed": DELAYED, "set_aside": ASIDE}


def stats_of(state: State, name: str) -> dict[str, Any]:
    records, table = state.records, state.records.table
    versions = (
        records.version[records.find_present(table.ids[table.living()])]
        if records.version.values is not None
        else table.ids[:0]
    )
    versions = versions[versions != NO_VERSION]
    return {
        "name": name,
        "size": records.count,
        "bytes": records.bytes,
        "groups": records.group_count,
        "incomplete_groups": len(records.groups.open),
        "waiting_writes": len(state.parked),
        "reserved": state.reserved,
        "writers": state.stream.writers,
        "stream": state.stream.status,
        "min_version": int(versions.min()) if len(versions) else None,
        "max_version": int(versions.max()) if len(versions) else None,
        "subscriptions": {
            name: _counts(subscription) for name, subscription in records.subscriptions.items()
        },
        "marks": _marks(records),
        "totals": msgspec.structs.asdict(state.totals) | {"filtered": state.filtered},
        "dropped": {
            name: dict.fromkeys(DROP_REASONS, 0) | each.dropped
            for name, each in records.subscriptions.items()
        },
        "settings": msgspec.json.decode(msgspec.json.encode(msgspec.structs.asdict(state.settings))),
    }


def _counts(subscription: Subscription) -> dict[str, int]:
    statuses = _STATUSES | ({"waiting": WAITING} if subscription.waits_for else {})
    return {label: subscription.counts[status] for label, status in statuses.items()}


def _marks(records: Records) -> dict[str, Any]:
    """For each mark, the records that are stored only so that a rewind to it can bring them back."""
    if not records.has_marks:
        return {}
    rows = records.table.living()
    rows = rows[records.retention[rows] == KEPT]
    masks: dict[str, dict[str, np.ndarray]] = {}
    for subscription in records.subscriptions.values():
        if (marks := subscription.marks) is not None:
            for name, serial in marks.serials.items():
                masks.setdefault(name, {})[subscription.name] = marks.since(serial, rows)
    kept = {name: rows[np.any(list(own.values()), axis=0)] for name, own in masks.items()}
    return {
        name: {"subscriptions": sorted(masks[name]), "records": len(own), "bytes": records.size.total(own)}
        for name, own in kept.items()
    }


def merged_stats(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Of a buffer, from those of its shards."""

    def versions(name: str) -> list[int]:
        return [part[name] for part in parts if part[name] is not None]

    not_added = {
        "name": shares.buffer_name(parts[0]["name"]),
        "writers": parts[0]["writers"],
        "stream": whole_stream([part["stream"] for part in parts]),
        "min_version": min(versions("min_version"), default=None),
        "max_version": max(versions("max_version"), default=None),
        "settings": shares.whole_of(parts[0]["settings"], len(parts)),
    }
    return {
        name: not_added[name] if name in not_added else _total([p[name] for p in parts]) for name in parts[0]
    }


def _total(values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return {
            name: _total([value.get(name) or type(first)() for value in values])
            for name, first in values[0].items()
        }
    return values[0] if isinstance(values[0], list) else sum(values)
