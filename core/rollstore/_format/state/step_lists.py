"""The stored steps of each episode, for reads that need more than a step's neighbours."""

from array import array
from collections import defaultdict

import numpy as np

from rollstore._tables.table import Rows, Table, TableColumn, count_of

_Changes = list[tuple[np.ndarray, np.ndarray]]  # episodes, and the ids of their steps


class StepLists:
    """A cache that the first such read builds. A change is only noted, and the next read applies it."""

    def __init__(self, table: Table, episode_of: TableColumn) -> None:
        self._table, self._episode_of = table, episode_of
        self._lists: dict[int, array[int]] | None = None
        self._added: _Changes = []
        self._removed: _Changes = []
        self._notes_left = 0

    def add(self, rows: Rows) -> None:
        """These new rows have been given their episodes."""
        self._note(self._added, rows)

    def remove(self, rows: Rows) -> None:
        """These rows are about to be removed."""
        self._note(self._removed, rows)

    def _note(self, changes: _Changes, rows: Rows) -> None:
        if self._lists is not None:
            changes.append((self._episode_of[rows].copy(), self._table.ids[rows].copy()))
            self._notes_left -= count_of(rows) + 8
            if self._notes_left < 0:  # building again is cheaper by now
                self._lists, self._added, self._removed = None, [], []

    def current(self) -> "dict[int, array[int]]":
        """For each episode that has a stored step, the ids of those steps in order."""
        if self._lists is None:
            self._lists, self._notes_left = self._built(), self._table.count + 1024
        lists = self._lists
        if not (self._added or self._removed):
            return lists
        for episodes, added in self._added:
            for episode, step in zip(episodes.tolist(), added.tolist(), strict=True):
                if episode in lists:
                    lists[episode].append(step)
                elif episode >= 0:
                    lists[episode] = array("q", [step])
        for episode, ids in _by_episode(self._removed).items():
            steps = lists[episode]
            if len(ids) == len(steps):
                del lists[episode]
            elif max(ids) == steps[len(ids) - 1]:  # the oldest ones, as in an eviction
                del steps[: len(ids)]
            else:
                lists[episode] = array("q", np.setdiff1d(steps, ids, assume_unique=True).tobytes())
        self._added, self._removed, self._notes_left = [], [], self._table.count + 1024
        return lists

    def _built(self) -> "dict[int, array[int]]":
        rows = self._table.living()
        rows = rows[self._episode_of[rows].argsort(kind="stable")]
        episodes, starts = np.unique(self._episode_of[rows], return_index=True)
        found = zip(episodes.tolist(), np.split(self._table.ids[rows], starts)[1:], strict=True)
        return {episode: array("q", ids.tobytes()) for episode, ids in found if episode >= 0}


def _by_episode(changes: _Changes) -> dict[int, list[int]]:
    found = defaultdict(list)
    for episodes, ids in changes:
        for episode, step in zip(episodes.tolist(), ids.tolist(), strict=True):
            if episode >= 0:
                found[episode].append(step)
    return found
