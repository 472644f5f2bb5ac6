"""Links each step to its neighbours in its episode, however the episodes interleave."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollstore._format.entries_2 import FOLLOWS_GAP, STARTS_EPISODE
from rollstore._tables.indexes import PRESENCE, Indexes
from rollstore._tables.table import GONE, NO_ROWS, Rows, Table

NO_EPISODE = -1
MOST_OPEN = 65_536
# In place of the id of the following step.
_NOT_YET, _ENDS_HERE = -1, -2
# In place of the id of the previous step, which was never written.
_LOST = -2


class EpisodeLinks:
    """An episode's id is that of its first step."""

    def __init__(self, table: Table, indexes: Indexes) -> None:
        self._table, self._indexes = table, indexes
        self.id_of = table.column("episode", np.int64, NO_EPISODE)
        self.previous = table.column("previous", np.int64, -1)
        self._following = table.column("following", np.int64, _ENDS_HERE)
        self.open: dict[
            int, dict[Any, tuple[int, int]]
        ] = {}  # for each handle and key, the episode and its last step
        self.intact: dict[int, array[int]] = {}  # the steps of episodes that have lost none

    def link(
        self,
        handle: int,
        rows: slice,
        keys: Sequence[Any],
        ends: Sequence[bool],
        breaks: Sequence[int] | None,
    ) -> None:
        """Add each new step to the episode that its handle has open under its key, or start one.

        An end flag frees the key. A step that follows a gap is not linked to the one before, and its
        episode is no longer intact.
        """
        running = self.open.setdefault(handle, {})
        ids = self._table.ids[rows]
        episodes, previous = [], []
        for step, key, end, how in zip(ids.tolist(), keys, ends, breaks or [0] * len(ids), strict=True):
            episode, last = (NO_EPISODE, -1) if key is None else running.pop(key, (step, -1))
            if how & STARTS_EPISODE and key is not None:
                episode, last = step, -1
            if how & FOLLOWS_GAP and key is not None:
                self.intact.pop(episode, None)
                last = _LOST
            elif episode == step:
                self.intact[episode] = array("q", [step])
            elif episode in self.intact:
                self.intact[episode].append(step)
            if key is not None and not end:
                running[key] = (episode, step)
            episodes.append(episode)
            previous.append(last)
        while len(running) > MOST_OPEN:  # keys that were given up must not pile up
            del running[next(iter(running))]
        self.id_of.array()[rows] = episodes
        self.previous.array()[rows] = previous
        following = self._following.array()
        following[rows] = [
            _ENDS_HERE if end or key is None else _NOT_YET for key, end in zip(keys, ends, strict=True)
        ]
        before = self._table.find(self.previous[rows])
        linked = before != GONE
        following[before[linked]] = ids[linked]

    def leave(self, rows: Rows) -> None:
        """An episode that loses a step is no longer intact."""
        broken = [episode for episode in set(self.id_of[rows].tolist()) if self.intact.pop(episode, None)]
        if broken:
            self._indexes.touch(self._table.find_living(np.array(broken)), PRESENCE)

    def leaders(self, rows: np.ndarray) -> np.ndarray:
        """The rows of the first steps of these rows' episodes, where they are still stored."""
        return self._table.find_living(np.unique(self.id_of[rows]))

    def member_ids(self, rows: np.ndarray) -> list[np.ndarray]:
        """For each row that starts a finished, intact episode, its steps."""
        members = [NO_ROWS] * len(rows)
        ids = self._table.ids[rows]
        indices = [p for p in np.flatnonzero(self.id_of[rows] == ids).tolist() if ids[p] in self.intact]
        steps = [self.intact[episode] for episode in ids[indices].tolist()]
        last_rows = self._table.find(np.array([each[-1] for each in steps], np.int64))
        for index, each, following in zip(indices, steps, self._following[last_rows], strict=True):
            if following == _ENDS_HERE:
                members[index] = np.array(each, np.int64)
        return members

    def windows(self, rows: np.ndarray, length: int) -> np.ndarray:
        """Rows of `length` steps from each row on, as [length, n].

        The last step of an episode repeats. A step that has left or is yet to come is GONE.
        """
        steps = np.empty((length, len(rows)), np.int64)
        steps[0] = rows
        for offset in range(1, length):
            following = self._following[rows]
            rows = steps[offset] = np.where(following == _ENDS_HERE, rows, self._table.find(following))
        return steps

    def with_earlier(self, rows: np.ndarray, distance: int) -> np.ndarray:
        """These rows and the steps up to `distance` before them."""
        found = [rows]
        for _ in range(distance):
            rows = self._table.find_living(self.previous[rows])
            found.append(rows)
        return np.unique(np.concatenate(found))
