"""A buffer's figures as plain data."""

from typing import Any

import msgspec
import numpy as np

from rollstore._config import shares
from rollstore._engine.clients import clients_of, merged_clients
from rollstore._engine.session import Session
from rollstore._engine.set_aside import counts_by_reason
from rollstore._engine.stalls import stalls_in, why_write_waits
from rollstore._format.state.dropping import DROP_REASONS
from rollstore._format.state.records import KEPT, NO_VERSION, Records
from rollstore._format.state.state import State
from rollstore._format.state.subscriptions import ASIDE, DELAYED, LEASED, READY, UNREAD, WAITING, Subscription
from rollstore._selection.decision import whole_stream
from rollstore._tables.table import NO_ROWS

_STATUSES = {"ready": READY, "leased": LEASED, "delayed": DELAYED, "set_aside": ASIDE}


def stats_of(session: Session) -> dict[str, Any]:
    records = session.replica.state.records
    versions = (
        records.version[records.find_present(records.table.ids[records.table.living()])]
        if records.version.values is not None
        else NO_ROWS
    )
    versions = versions[versions != NO_VERSION]
    return _with_stalls(
        figures_of(session, with_episodes=True)
        | {
            "min_version": int(versions.min()) if len(versions) else None,
            "max_version": int(versions.max()) if len(versions) else None,
        }
    )


def figures_of(session: Session, with_episodes: bool) -> dict[str, Any]:
    """The part of `stats` that says why a call waits. Counting episodes takes a look at every record."""
    state = session.replica.state
    records = state.records
    return {
        "name": session.name,
        "size": records.count,
        "bytes": records.bytes,
        "groups": records.group_count,
        "incomplete_groups": len(records.groups.open),
        "open_episodes": records.episodes.count_unfinished(records.visible) if with_episodes else 0,
        "consumed": records.consumed,
        "rewound": _rewound(records),
        "set_aside": counts_by_reason(records),
        "waiting_writes": len(state.parked),
        "reserved": state.reserved,
        "ratio": _ratio(state),
        "writers": state.stream.writers,
        "stream": state.stream.status,
        "subscriptions": {
            name: _counts(subscription) for name, subscription in records.subscriptions.items()
        },
        "marks": _marks(records),
        "totals": msgspec.structs.asdict(state.totals) | {"filtered": state.filtered},
        "dropped": {
            name: dict.fromkeys(DROP_REASONS, 0) | each.dropped
            for name, each in records.subscriptions.items()
        },
        "clients": clients_of(session),
        "settings": msgspec.json.decode(msgspec.json.encode(msgspec.structs.asdict(state.settings))),
    }


def why_no_room(session: Session) -> str:
    return why_write_waits(figures_of(session, with_episodes=True))


def _with_stalls(figures: dict[str, Any]) -> dict[str, Any]:
    return figures | {"stalls": [stall._asdict() for stall in stalls_in(figures)]}


def _rewound(records: Records) -> int:
    """How many records a rewind has brought back that are still unread."""
    unread = [
        each.having(each.rewound_rows(), *UNREAD)
        for each in records.subscriptions.values()
        if len(each.rewound)
    ]
    return len(np.unique(np.concatenate(unread))) if unread else 0


def _ratio(state: State) -> dict[str, Any] | None:
    if not state.settings.samples_per_insert:
        return None
    holds_back = None if state.ratio_allows_write() else "writers"
    if not state.ratio_allows_sample() and state.records.count >= (state.settings.min_size or 0):
        holds_back = "readers"
    return {"samples_owed": float(state.samples_owed()), "holds_back": holds_back}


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
        "clients": merged_clients([part["clients"] for part in parts]),
        "ratio": None,  # shards cannot have one
        "stalls": [],
    }
    return _with_stalls(
        {
            name: not_added[name] if name in not_added else _total([p[name] for p in parts])
            for name in parts[0]
        }
    )


def _total(values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return {
            name: _total([value.get(name) or type(first)() for value in values])
            for name, first in values[0].items()
        }
    return values[0] if isinstance(values[0], list) else sum(values)
