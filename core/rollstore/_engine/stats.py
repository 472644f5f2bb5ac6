"""A buffer's figures as plain data."""

from typing import Any

import msgspec

from rollstore._format.state.records import ASIDE, DELAYED, LEASED, NO_VERSION, READY
from rollstore._format.state.state import State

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
        "settings": msgspec.json.decode(msgspec.json.encode(state.settings)),
    }
