"""Who uses a buffer, what each of them holds and for how long, as plain data."""

import time
from typing import Any

from rollstore._engine.session import Session
from rollstore._format.rules.handles import holds_something
from rollstore._format.state.state import EntryId, HandleState, State

Client = dict[str, Any]

_LISTED_WHEN_IDLE_SECONDS = 600  # nothing tells whether a handle that holds nothing is still alive
_HELD = ("leases", "reservations", "waiting_writes")


def seconds_since(moment: float) -> float | None:
    """None if the moment is unknown. Another machine's clock may be ahead."""
    return round(max(time.time() - moment, 0.0), 3) if moment else None


def clients_of(session: Session) -> list[Client]:
    """The handles that the log knows, and the other clients of this server."""
    state, connected = session.replica.state, session.replica.labels
    recently = time.time() - _LISTED_WHEN_IDLE_SECONDS
    clients = [
        _client(state, handle, known, is_own=handle == session.handle)
        for handle, known in state.handles.items()
        if known.heard_at > recently or handle in connected or holds_something(state, handle)
    ]
    for handle in connected.keys() - state.handles.keys() - {session.handle}:
        clients.append(_client(state, handle, HandleState(label=connected[handle]), is_own=False))
    return _in_order(clients)


def _client(state: State, handle: int, known: HandleState, is_own: bool) -> Client:
    def held(entry_id: EntryId, records: int) -> dict[str, Any]:
        return {"records": records, "seconds": seconds_since(known.began.get(entry_id.sequence, 0))}

    client = {
        "id": f"{handle:016x}",
        "label": known.label or "unlabelled",
        "writers": known.writers,
        "writer_seconds": seconds_since(known.writer_since) if known.writers else None,
        "leases": [
            {
                "subscription": lease.subscription,
                "records": len(state.records.table.find_living(lease.ids)),
                "seconds": seconds_since(lease.since),
            }
            for lease in known.leases.values()
        ],
        "reservations": [held(each, n) for each, n in state.reservations.items() if each.handle == handle],
        "waiting_writes": [held(each, w.count) for each, w in state.parked.items() if each.handle == handle],
        "open_episodes": len(state.records.episodes.open.get(handle, ())),
    }
    sends_heartbeats = not is_own and (known.writers or any(client[kind] for kind in _HELD))
    return client | {"silent_seconds": seconds_since(known.heard_at) if sends_heartbeats else None}


def merged_clients(parts: list[list[Client]]) -> list[Client]:
    """Of several shards, in all of which a handle has the same id."""
    by_id: dict[str, list[Client]] = {}
    for client in (client for part in parts for client in part):
        by_id.setdefault(client["id"], []).append(client)
    return _in_order([_joined(views) for views in by_id.values()])


def _joined(views: list[Client]) -> Client:
    def known(name: str) -> list[Any]:
        return [view[name] for view in views if view[name] is not None]

    return views[0] | {
        **{kind: [each for view in views for each in view[kind]] for kind in _HELD},
        "writers": max(known("writers")),
        "writer_seconds": max(known("writer_seconds"), default=None),
        "open_episodes": sum(known("open_episodes")),
        "silent_seconds": min(known("silent_seconds"), default=None),
    }


def _in_order(clients: list[Client]) -> list[Client]:
    return sorted(clients, key=lambda client: (client["label"], client["id"]))
