"""What the rules take for granted about a state. A checksum shows only that the bytes are as written."""

from collections import Counter

import msgspec
import numpy as np

from rollstore._format.entries import MOST_IDS, is_int64, require
from rollstore._format.notes import BFLOAT16
from rollstore._format.state.chunks import NO_PART
from rollstore._format.state.dropping import ASIDE_REASONS
from rollstore._format.state.groups import NO_GROUP
from rollstore._format.state.records import CONSUMED, KEPT, SHELVED
from rollstore._format.state.state import State
from rollstore._format.state.subscriptions import ASIDE, DONE, LEASED, UNREAD, WAITING


def check_state(state: State) -> None:
    """Raises ValueError. It takes time in proportion to the state, as loading does."""
    records = state.records
    rows = records.table.living()
    ids, retention = records.table.ids[rows], records.retention[rows]
    counters = [
        state.next_id,
        state.position,
        state.revision,
        state.updates,
        state.filtered,
        *msgspec.structs.astuple(state.totals),
    ]
    counters += [count for each in records.subscriptions.values() for count in each.dropped.values()]
    counters += [count for subscription in records.subscriptions.values() for count in subscription.counts]
    require(all(abs(counter) < MOST_IDS for counter in counters) and state.revision > 0, "counters")
    require((np.diff(ids, prepend=-1, append=state.next_id) > 0).all(), "ids")
    require(np.isfinite(records.priority[rows]).all(), "priorities")
    counted = rows[retention < SHELVED]
    found = (len(counted), records.size.total(counted), int(np.count_nonzero(retention == CONSUMED)))
    require((records.count, records.bytes, records.consumed) == found, "counts")
    require(set(records.subscriptions) == set(state.settings.subscriptions), "subscriptions")
    require(not state.settings.unknown_subscriptions, "settings")
    require((records.aside_reason[rows] < len(ASIDE_REASONS)).all(), "reasons")
    require(len(state.history.write_times.ids) == len(state.history.write_times.times), "times")
    _check_deliveries(state, rows)
    _check_groups(state, rows)
    _check_parts(state, rows)
    _check_marks(state, rows)
    require(all((field.kind[rows] <= BFLOAT16).all() for field in records.noted.values()), "notes")
    require(state.format > 1 or not (records.noted or state.settings.max_lease_seconds), "settings")
    require(all(each.handle in state.handles for each in state.reservations), "reservations")
    for entry_id, entry in state.parked.items():
        require(entry_id.handle in state.handles, "parked writes")
        entry.check()


def _check_deliveries(state: State, rows: np.ndarray) -> None:
    records = state.records
    leases = [held for handle in state.handles.values() for held in handle.leases.values()]
    for held in [*leases, *state.delays.values()]:
        require(held.subscription in records.subscriptions and is_int64(held.ids), "leases")
    for name, subscription in records.subscriptions.items():
        statuses = subscription.status[rows]
        counts = np.bincount(statuses, minlength=len(subscription.counts))
        require(len(counts) == len(subscription.counts) == WAITING + 1, "statuses")
        require(all(counts[s] == subscription.counts[s] for s in (*UNREAD, ASIDE)), "statuses")
        held_ids = np.concatenate([rows[:0], *(held.ids for held in leases if held.subscription == name)])
        require(
            np.array_equal(np.sort(records.table.find_living(held_ids)), rows[statuses == LEASED]), "leases"
        )


def _check_groups(state: State, rows: np.ndarray) -> None:
    table, groups = state.records.table, state.records.groups
    every = groups.by_id.values()
    require(all(is_int64(group.ids) and 0 <= group.missing <= group.size for group in every), "groups")
    require(all(group.size < 2**63 and abs(group.counted) < MOST_IDS for group in every), "groups")
    require(max(groups.by_id, default=-1) < groups.next_id < MOST_IDS, "groups")
    require(all(groups.by_id[group_id].missing for group_id in groups.open.values()), "groups")
    members = table.find(np.concatenate([rows[:0], *(group.ids for group in every)]))
    group_ids = np.repeat(np.array(list(groups.by_id), np.int64), [len(group.ids) for group in every] or 0)
    require(np.array_equal(np.sort(members), rows[groups.id_of[rows] != NO_GROUP]), "groups")
    require(np.array_equal(groups.id_of[members], group_ids), "groups")


def _check_parts(state: State, rows: np.ndarray) -> None:
    chunks, pointed_at = state.chunks, Counter[int]()
    for pointers in filter(None, [chunks.moved, *chunks.layers.values()]):
        pointed_at.update(pointers.part[rows].tolist())
        require((pointers.index[rows] >= 0).all(), "parts")
    del pointed_at[NO_PART]
    require(pointed_at == {part_id: part.left for part_id, part in chunks.parts.items()}, "parts")
    require(max(chunks.parts, default=-1) < chunks.next_part < MOST_IDS, "parts")


def _check_marks(state: State, rows: np.ndarray) -> None:
    records = state.records
    kept = rows[records.retention[rows] == KEPT]
    require((records.retention[rows] <= KEPT).all() and records.pinned(kept).all(), "marks")
    for subscription in records.subscriptions.values():
        require(
            is_int64(subscription.rewound) and len(set(subscription.rewound)) == len(subscription.rewound),
            "marks",
        )
        if (marks := subscription.marks) is not None:
            require(
                0 < min(marks.serials.values()) <= marks.last_serial < MOST_IDS > marks.last_turn >= 0,
                "marks",
            )
            require(subscription.has(rows[marks.since(1, rows)], DONE).all(), "marks")
