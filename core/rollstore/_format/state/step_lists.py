"""The stored steps of each episode, for reads that need more than a step's neighbours."""

import numpy as np

from rollstore._tables.table import NO_ROWS, Rows, Table, TableColumn, count_of

_NO_LIST = 0  # always empty. Records without an episode have it, and steps that are not listed yet
_SPARE = 1024


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The numbers of all these ranges, end to end."""
    ends = lengths.cumsum()
    return np.repeat(starts - ends + lengths, lengths) + np.arange(ends[-1] if len(ends) else 0)  # type: ignore[no-any-return]


class StepLists:
    """A cache that the first such read builds. A change is only noted, and the next read applies it.

    All lists lie in one array of ids, each with room to grow. A list that outgrows its room moves to the end
    of the array. When too much has been left behind, everything is built again.
    """

    def __init__(self, table: Table, episode_of: TableColumn) -> None:
        self._table, self._episode_of = table, episode_of
        self._list_of = table.local_column("step list", np.int32, _NO_LIST)
        self._index_of = table.local_column("step index", np.int64)  # counts on when the first ones leave
        self._in_use = False
        self._forget()

    def _forget(self) -> None:
        self.ids, self._used = NO_ROWS, 0
        self._number_of: dict[int, int] = {}  # for each episode, its list
        # For each list: where its index 0 would lie in `ids`, and where it starts, ends and must end.
        self._origin, self._start, self._end, self._limit = np.zeros((4, 1), np.int64)
        self._added: list[np.ndarray] = []
        self._removed: list[tuple[np.ndarray, np.ndarray]] = []
        self._notes_left = self._table.count + _SPARE

    def add(self, rows: Rows) -> None:
        """These new rows have been given their episodes."""
        if self._takes_note(rows):
            self._added.append(self._table.ids[rows].copy())

    def remove(self, rows: Rows) -> None:
        """These rows are about to be removed."""
        if self._takes_note(rows):
            self._removed.append((self._list_of[rows].copy(), self._index_of[rows].copy()))

    def _takes_note(self, rows: Rows) -> bool:
        if self._in_use:
            self._notes_left -= count_of(rows) + 8
            if self._notes_left < 0:  # building again is cheaper by now
                self._in_use = False
                self._forget()
        return self._in_use

    def bounds(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where in `ids` the steps of these living rows' episodes start and end. Any change may move them."""
        self._catch_up()
        lists = self._list_of.array().take(rows)
        return self._start.take(lists), self._end.take(lists)

    def places(self, rows: np.ndarray) -> np.ndarray:
        """After `bounds`, where in `ids` these living steps lie."""
        return self._origin.take(self._list_of[rows]) + self._index_of[rows]  # type: ignore[no-any-return]

    def steps_of(self, episodes: np.ndarray) -> np.ndarray:
        """The ids of the stored steps of these episodes."""
        self._catch_up()
        lists = list({self._number_of.get(episode, _NO_LIST) for episode in episodes.tolist()})
        return self.ids.take(_ranges(self._start[lists], self._end[lists] - self._start[lists]))

    def _catch_up(self) -> None:
        if self._in_use and not (self._added or self._removed):
            return
        table = self._table
        if not self._in_use or self._used > 4 * (table.count + _SPARE):
            self._forget()
            self._list_of.array()[:] = _NO_LIST
            self._append(table.living())
        else:
            if self._removed:
                self._drop(*map(np.concatenate, zip(*self._removed, strict=True)))
            if self._added:
                self._append(table.find_living(np.concatenate(self._added)))
        self._added, self._removed, self._notes_left, self._in_use = [], [], table.count + _SPARE, True

    def _drop(self, lists: np.ndarray, indices: np.ndarray) -> None:
        listed = lists != _NO_LIST
        lists, indices = lists[listed].astype(np.int64), indices[listed]
        old_starts = self._start[lists]
        np.add.at(self._start, lists, 1)
        # That is all if the oldest steps have left, as in an eviction. Other lists must close their gaps.
        if np.count_nonzero(gapped := self._origin[lists] + indices >= self._start[lists]):
            for number, old_start in set(
                zip(lists[gapped].tolist(), old_starts[gapped].tolist(), strict=True)
            ):
                start, end = self._start[number], self._end[number]
                rows = self._table.find_living(self.ids[old_start:end])
                self.ids[start:end] = self._table.ids[rows]
                self._index_of[rows] = np.arange(start, end) - self._origin[number]

    def _append(self, rows: np.ndarray) -> None:
        episodes = self._episode_of[rows]
        order = episodes.argsort(kind="stable")[np.count_nonzero(episodes < 0) :]
        if not len(order):
            return
        rows, episodes = rows[order], episodes[order]
        bounds = np.concatenate([[True], episodes[1:] != episodes[:-1], [True]]).nonzero()[0]
        known, counts = self._number_of, bounds[1:] - bounds[:-1]
        lists = np.array([known.setdefault(each, len(known) + 1) for each in episodes[bounds[:-1]].tolist()])
        if len(known) >= len(self._end):
            grown = np.zeros((4, 2 * len(known)), np.int64)
            grown[:, : len(self._end)] = self._origin, self._start, self._end, self._limit
            self._origin, self._start, self._end, self._limit = grown
        if np.count_nonzero(is_full := self._end[lists] + counts > self._limit[lists]):
            self._move(lists[is_full], counts[is_full])
        places, each_list = _ranges(self._end[lists], counts), lists.repeat(counts)
        self._end[lists] += counts
        self.ids[places] = self._table.ids[rows]
        self._list_of.array()[rows] = each_list
        self._index_of.array()[rows] = places - self._origin[each_list]

    def _move(self, lists: np.ndarray, more: np.ndarray) -> None:
        lengths = self._end[lists] - self._start[lists]
        rooms = 2 * lengths + more
        limits = self._used + rooms.cumsum()
        starts, self._used = limits - rooms, int(limits[-1])
        if self._used > len(self.ids):
            self.ids = np.concatenate([self.ids, np.zeros(self._used * 3 // 2 - len(self.ids), np.int64)])
        self.ids[_ranges(starts, lengths)] = self.ids[_ranges(self._start[lists], lengths)]
        self._origin[lists] += starts - self._start[lists]
        self._start[lists], self._end[lists], self._limit[lists] = starts, starts + lengths, limits
