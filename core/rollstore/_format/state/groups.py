"""Which records belong to which group, and which groups still wait for members."""

from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np

from rollstore._format.entries import Key
from rollstore._format.state.episodes import MOST_OPEN
from rollstore._tables.indexes import PRESENCE, Indexes
from rollstore._tables.table import NO_ROWS, Rows, Table

NO_GROUP = -1


class Group(msgspec.Struct, array_like=True):
    """Records that are leased, evicted and found stale together."""

    key: Key
    size: int
    missing: int  # members that have not arrived
    ids: np.ndarray  # stored members, ascending
    counted: int = 0  # members that are not set aside
    # Members that arrive late share the fate of the early ones, or they would form a short group.
    evicted: bool = False
    stale_for: list[str] = []


class GroupTable:
    """A key names a group only while that is open. Its id names it for good."""

    def __init__(self, table: Table, indexes: Indexes) -> None:
        self._table, self._indexes = table, indexes
        self.id_of = table.column("group", np.int64, NO_GROUP)
        self.by_id: dict[int, Group] = {}
        self.open: dict[Key, int] = {}  # the groups that still take members
        self.timed_out: set[int] = set()  # those that were closed incomplete, and still have members
        self.next_id = 0
        self.followers = 0  # counted records beyond the first of each group

    @property
    def in_use(self) -> bool:
        """Whether any record ever had a group."""
        return self.id_of.values is not None

    def starts(self, keys: Sequence[Key | None], sizes: Sequence[int] | None) -> int | None:
        """How many groups and lone records a write adds; None if a size contradicts an open group's."""
        started = 0
        missing: dict[Key, tuple[int, int]] = {}
        for (key, size), count in Counter(zip(keys, sizes or [0] * len(keys), strict=True)).items():
            if key is None or not size:
                started += count if key is None else 1
                continue
            group = self.by_id[self.open[key]] if key in self.open else None
            # `room` is how many more members the group under this key takes before the next one starts.
            open_size, room = missing.get(key) or ((group.size, group.missing) if group else (size, 0))
            if room and open_size != size:
                return None
            new_groups = -(-max(count - room, 0) // size)
            counts_again = bool(group and room and not group.counted)  # its earlier members have all left
            started += new_groups + counts_again
            missing[key] = (size, (room - count) % size)
        return started

    def join(self, rows: np.ndarray, keys: Sequence[Key | None], sizes: Sequence[int] | None) -> list[int]:
        """Put counted rows into groups, and return the ids of those groups.

        Rows without a size form a complete group. Those with one fill the open group under their key, and
        then start the next.
        """
        indices: dict[tuple[Key | None, int], list[int]] = {}
        for index, key_and_size in enumerate(zip(keys, sizes or [0] * len(keys), strict=True)):
            indices.setdefault(key_and_size, []).append(index)
        group_ids = []
        for (key, size), members in indices.items():
            while members and key is not None:
                group_id = self.open.get(key) if size else None
                if group_id is None:
                    group_id = self._start(key, size or len(members), shared=bool(size))
                room = self.by_id[group_id].missing
                self._add(group_id, rows[members[:room]])
                members = members[room:]
                group_ids.append(group_id)
        return group_ids

    def _start(self, key: Key, size: int, shared: bool) -> int:
        group_id = self.next_id
        self.next_id += 1
        self.by_id[group_id] = Group(key, size, size, NO_ROWS)
        if shared:
            oldest = next(iter(self.open.values())) if len(self.open) >= MOST_OPEN else None
            if oldest is not None and not len(self.by_id[oldest].ids):
                self.close(oldest)  # groups whose members have all left must not pile up
            self.open[key] = group_id
        return group_id

    def _add(self, group_id: int, rows: np.ndarray) -> None:
        group = self.by_id[group_id]
        self.id_of[rows] = group_id
        if len(group.ids):
            self._indexes.touch(self._table.find(group.ids[:1]), PRESENCE)
        group.ids = np.sort(np.concatenate([group.ids, self._table.ids[rows]]))
        group.missing -= len(rows)
        self._count(group, len(rows))
        if not group.missing:
            self.close(group_id)

    def close(self, group_id: int) -> None:
        """Take no more members, which frees the key."""
        group = self.by_id[group_id]
        if self.open.get(group.key) == group_id:
            del self.open[group.key]
        if not len(group.ids):
            del self.by_id[group_id]
        elif group.missing:
            self.timed_out.add(group_id)

    def complete_early(self, group_id: int) -> None:
        """The members that have arrived are now all that the group has."""
        group = self.by_id[group_id]
        group.size, group.missing = group.size - group.missing, 0
        self._indexes.touch(self._table.find(group.ids[:1]), PRESENCE)
        self.close(group_id)

    def incomplete_under(self, key: Key) -> list[int]:
        """The ids of those that have timed out, and of the open one."""
        closed = sorted(group_id for group_id in self.timed_out if self.by_id[group_id].key == key)
        return [*closed, self.open[key]] if key in self.open else closed

    def is_open(self, group_id: int) -> bool:
        """Whether the group still takes members."""
        return group_id in self.by_id and self.open.get(self.by_id[group_id].key) == group_id

    def _count(self, group: Group, change: int) -> None:
        self.followers += max(group.counted + change - 1, 0) - max(group.counted - 1, 0)
        group.counted += change

    def count(self, rows: Rows, sign: int) -> None:
        """These rows start (+1) or stop (-1) counting towards the bounds."""
        for group_id, count in Counter(self.id_of[rows].tolist()).items():
            if group_id != NO_GROUP:
                self._count(self.by_id[group_id], sign * count)

    def leave(self, rows: Rows) -> None:
        """Take rows that are no longer counted out of their groups."""
        for group_id, count in Counter(self.id_of[rows].tolist()).items():
            if group_id != NO_GROUP:
                group = self.by_id[group_id]
                whole = count == len(group.ids)
                group.ids = NO_ROWS if whole else np.setdiff1d(group.ids, self._table.ids[rows])
                if whole and not self.is_open(group_id):
                    del self.by_id[group_id]
                    self.timed_out.discard(group_id)

    def of(self, rows: Rows) -> list[Group | None]:
        """The group of each row, or None."""
        return [self.by_id.get(group_id) for group_id in self.id_of[rows].tolist()]

    def ids_in(self, rows: Rows) -> list[int]:
        """The ids of these rows' groups, each once."""
        return [group_id for group_id in dict.fromkeys(self.id_of[rows].tolist()) if group_id in self.by_id]

    def leaders(self, rows: np.ndarray) -> np.ndarray:
        """The rows of the first members of these rows' groups."""
        ids = [self.by_id[group_id].ids[:1] for group_id in self.ids_in(rows)]
        return self._table.find(np.concatenate([NO_ROWS, *ids]))

    def led_by(self, rows: np.ndarray, incomplete_too: bool) -> dict[int, np.ndarray]:
        """The members of the groups that these rows lead, by the row's index.

        A record without a group is a group of one.
        """
        ids, group_ids = self._table.ids[rows], self.id_of[rows].tolist()
        groups = {group_id: self.by_id[group_id] for group_id in set(group_ids) if group_id in self.by_id}
        leaders = {
            group_id: group.ids.item(0) if incomplete_too or not group.missing else None
            for group_id, group in groups.items()
        }
        return {
            index: groups[group_id].ids if group_id in groups else ids[index : index + 1]
            for index, (record, group_id) in enumerate(zip(ids.tolist(), group_ids, strict=True))
            if leaders.get(group_id, record) == record
        }

    def keys_and_sizes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of each row's group; None and 0 without one. Members are mostly together, so it goes by runs."""
        group_ids = self.id_of[rows]
        starts = np.ones(len(rows), bool)
        starts[1:] = group_ids[1:] != group_ids[:-1]
        groups, runs = list(map(self.by_id.get, group_ids[starts].tolist())), starts.cumsum() - 1
        keys = np.fromiter([group and group.key for group in groups], object, len(groups))
        return keys.take(runs), np.array([group.size if group else 0 for group in groups], np.int64).take(
            runs
        )

    @property
    def newest_size(self) -> int:
        """A guess at the size of groups."""
        return next(reversed(self.by_id.values())).size if self.by_id else 1

    def with_mates(self, rows: np.ndarray) -> np.ndarray:
        """These rows and the other members of their groups, in order."""
        mates = [self.by_id[group_id].ids for group_id in self.ids_in(rows)]
        return np.union1d(rows, self._table.find(np.concatenate([NO_ROWS, *mates])))
