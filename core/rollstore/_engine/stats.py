"""A buffer's figures as plain data."""

from typing import Any

import msgspec

from rollstore._config import shares
from rollstore._format.state.records import ASIDE, DELAYED, LEASED, NO_VERSION, READY
from rollstore._format.state.state import State
from rollstore._selection.decision import whole_stream

_STATUSES = {"ready": READY, "leased": LEASED, "delayed": DELAYED, "set_aside": ASIDE}


def stats_of(state: State, name: str) -> dict[str, Any]:
    records, table = state.records, state.records.table
    versions = records.version[table.living()] if records.version.values is not None else table.ids[:0]
    versions = versions[versions != NO_VERSION]
    return {
        "name": name,
        "size": records.count,
        "bytes": records.bytes,
        "groups": records.group_count,
        "incomplete_groups": len(records.groups.open),
        "waiting_writes": len(state.parked),
        "writers": state.stream.writers,
        "stream": state.stream.status,
        "min_version": int(versions.min()) if len(versions) else None,
        "max_version": int(versions.max()) if len(versions) else None,
        "subscriptions": {
            subscription.name: {label: subscription.counts[status] for label, status in _STATUSES.items()}
            for subscription in records.subscriptions.values()
        },
        "totals": msgspec.structs.asdict(state.totals),
        "settings": msgspec.json.decode(msgspec.json.encode(msgspec.structs.asdict(state.settings))),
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
    return sum(values)
