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
    key: Key
    size: int
    missing: int
    ids: np.ndarray  # stored members, ascending
    counted: int = 0  # members that are not set aside
    # Members that arrive late share the fate of the early ones, or they would form a short group.
    evicted: bool = False
    stale_for: list[str] = []


class Groups:
    def __init__(self, table: Table, indexes: Indexes) -> None:
        self._table, self._indexes = table, indexes
        self.number = table.column("group", np.int64, NO_GROUP)
        self.by_number: dict[int, Group] = {}
        self.open: dict[Key, int] = {}
        self.next_number = 0
        self.followers = 0  # counted records beyond the first of each group

    @property
    def in_use(self) -> bool:
        return self.number.values is not None

    def starts(self, keys: Sequence[Key | None], sizes: Sequence[int] | None) -> int | None:
        """How many groups and lone records a write adds; None if a size contradicts an open group's."""
        started = 0
        missing: dict[Key, tuple[int, int]] = {}
        for (key, size), count in Counter(zip(keys, sizes or [0] * len(keys), strict=True)).items():
            if key is None or not size:
                started += count if key is None else 1
                continue
            group = self.by_number[self.open[key]] if key in self.open else None
            open_size, room = missing.get(key) or ((group.size, group.missing) if group else (size, 0))
            if room and open_size != size:
                return None
            started += -(-max(count - room, 0) // size) + bool(group and room and not group.counted)
            missing[key] = (size, (room - count) % size)
        return started

    def join(self, rows: np.ndarray, keys: Sequence[Key | None], sizes: Sequence[int] | None) -> list[int]:
        """Put counted rows into groups, and return the numbers of those groups."""
        places: dict[tuple[Key | None, int], list[int]] = {}
        for place, key_and_size in enumerate(zip(keys, sizes or [0] * len(keys), strict=True)):
            places.setdefault(key_and_size, []).append(place)
        numbers = []
        for (key, size), members in places.items():
            while members and key is not None:
                number = self.open.get(key) if size else None
                if number is None:
                    number = self._start(key, size or len(members), shared=bool(size))
                room = self.by_number[number].missing
                self._add(number, rows[members[:room]])
                members = members[room:]
                numbers.append(number)
        return numbers

    def _start(self, key: Key, size: int, shared: bool) -> int:
        number = self.next_number
        self.next_number += 1
        self.by_number[number] = Group(key, size, size, NO_ROWS)
        if shared:
            oldest = next(iter(self.open.values())) if len(self.open) >= MOST_OPEN else None
            if oldest is not None and not len(self.by_number[oldest].ids):
                self.close(oldest)  # groups whose members have all left must not pile up
            self.open[key] = number
        return number

    def _add(self, number: int, rows: np.ndarray) -> None:
        group = self.by_number[number]
        self.number[rows] = number
        if len(group.ids):
            self._indexes.touch(self._table.find(group.ids[:1]), PRESENCE)
        group.ids = np.sort(np.concatenate([group.ids, self._table.ids[rows]]))
        group.missing -= len(rows)
        self._count(group, len(rows))
        if not group.missing:
            self.close(number)

    def close(self, number: int) -> None:
        """Take no more members, which frees the key."""
        group = self.by_number[number]
        if self.open.get(group.key) == number:
            del self.open[group.key]
        if not len(group.ids):
            del self.by_number[number]

    def is_open(self, number: int) -> bool:
        return number in self.by_number and self.open.get(self.by_number[number].key) == number

    def _count(self, group: Group, change: int) -> None:
        self.followers += max(group.counted + change - 1, 0) - max(group.counted - 1, 0)
        group.counted += change

    def count(self, rows: Rows, sign: int) -> None:
        for number, count in Counter(self.number[rows].tolist()).items():
            if number != NO_GROUP:
                self._count(self.by_number[number], sign * count)

    def leave(self, rows: Rows) -> None:
        """Take rows that are no longer counted out of their groups."""
        for number, count in Counter(self.number[rows].tolist()).items():
            if number != NO_GROUP:
                group = self.by_number[number]
                whole = count == len(group.ids)
                group.ids = NO_ROWS if whole else np.setdiff1d(group.ids, self._table.ids[rows])
                if whole and not self.is_open(number):
                    del self.by_number[number]

    def of(self, rows: Rows) -> list[Group | None]:
        return [self.by_number.get(number) for number in self.number[rows].tolist()]

    def numbers_in(self, rows: Rows) -> list[int]:
        return [number for number in dict.fromkeys(self.number[rows].tolist()) if number in self.by_number]

    def leaders(self, rows: np.ndarray) -> np.ndarray:
        """The rows of the first members of these rows' groups."""
        ids = [self.by_number[number].ids[:1] for number in self.numbers_in(rows)]
        return self._table.find(np.concatenate([NO_ROWS, *ids]))

    def member_ids(self, rows: np.ndarray, incomplete_too: bool) -> list[np.ndarray]:
        """For each row that leads a group, the members; a record without a group is a group of one."""
        ids = self._table.ids[rows]
        members = []
        for place, (record, group) in enumerate(zip(ids.tolist(), self.of(rows), strict=True)):
            if group is None:
                members.append(ids[place : place + 1])
            else:
                leads = group.ids[0] == record and (incomplete_too or not group.missing)
                members.append(group.ids if leads else NO_ROWS)
        return members

    def with_mates(self, rows: np.ndarray) -> np.ndarray:
        mates = [self.by_number[number].ids for number in self.numbers_in(rows)]
        return np.union1d(rows, self._table.find(np.concatenate([NO_ROWS, *mates])))
