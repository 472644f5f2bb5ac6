"""Links each step to its neighbours in its episode, however the episodes interleave."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollstore._format.entries_2 import FOLLOWS_GAP, STARTS_EPISODE
from rollstore._format.state.open_episodes import CLOSED, Keys, OpenEpisodes
from rollstore._format.state.step_lists import StepLists
from rollstore._tables.indexes import PRESENCE, Indexes
from rollstore._tables.links import walk, within
from rollstore._tables.table import GONE, NO_ROWS, Rows, Table

NO_EPISODE = -1
MOST_OPEN = 65_536
DERIVED_COLUMNS = ("intact", "step number")
"""A checkpoint leaves these out, since release 0.1.0 would refuse them. `restore` fills them again."""
# In place of the id of the following step.
_NOT_YET, _ENDS_HERE = -1, -2
# In place of the id of the previous step: there is none, or it was never written.
_STARTS_HERE, _LOST = CLOSED, -2


def _latest(marked: np.ndarray) -> np.ndarray:
    """For each index, the last one up to it that is marked."""
    return np.maximum.accumulate(np.arange(len(marked)) * marked)


class EpisodeLinks:
    """An episode's id is that of its first step."""

    def __init__(self, table: Table, indexes: Indexes) -> None:
        self._table, self._indexes = table, indexes
        self.id_of = table.column("episode", np.int64, NO_EPISODE)
        self.previous = table.column("previous", np.int64, _STARTS_HERE)
        self.following = table.column("following", np.int64, _ENDS_HERE)
        self._intact = table.column("intact", bool)  # on the first step of an episode that has lost none
        # From 1, and again from 1 at a step that is written when the one before it is not stored.
        # It is 0 for a record without an episode. No rule depends on it.
        self.number = table.column("step number", np.uint32)
        self.open: dict[int, OpenEpisodes] = {}  # by handle
        self._stored = StepLists(table, self.id_of)

    def running_under(self, handle: int, key: Any) -> tuple[int, int] | None:
        """The episode that the handle has open under the key, and its last step."""
        running = self.open.get(handle)
        return None if running is None else running.get(key)

    def link(
        self,
        handle: int,
        rows: slice,
        keys: Keys,
        ends: Sequence[bool] | np.ndarray,
        breaks: Sequence[int] | None,
    ) -> None:
        """Add each new step to the episode that its handle has open under its key, or start one.

        An end flag frees the key. A step that follows a gap is not linked to the one before, and its
        episode is no longer intact.
        """
        if (running := self.open.get(handle)) is None:
            running = self.open[handle] = OpenEpisodes()
        lanes = running.lanes(keys)
        order, slots, repeats = lanes.order, lanes.slots, lanes.repeats
        own = rows if isinstance(order, slice) else order + rows.start
        ids, ended = self._table.ids[own], np.asarray(ends, bool)[order]
        left_open = ids.copy()
        left_open[ended] = CLOSED

        previous = running.last[slots].copy()
        if repeats is not None:
            np.copyto(previous[1:], left_open[:-1], where=repeats[1:])
        how = None if breaks is None else np.array(breaks)[order]
        if how is not None:
            previous[how & STARTS_EPISODE > 0] = _STARTS_HERE
        starts = previous == _STARTS_HERE
        episodes = running.episode[slots]
        np.copyto(episodes, ids, where=starts)
        if repeats is not None:
            episodes = episodes[_latest(starts | ~repeats)]
        running.episode[slots], running.last[slots] = episodes, left_open  # of repeated slots the last wins
        running.keep_at_most(MOST_OPEN)  # keys that were given up must not pile up

        self._intact.array()[own] = starts
        if how is not None:
            after_gap = how & FOLLOWS_GAP > 0
            previous[after_gap] = _LOST
            self._intact[self._table.find_living(episodes[after_gap])] = False
        self.id_of.array()[own], self.previous.array()[own] = episodes, previous
        following, before = self.following.array(), self._table.find(previous)
        following[own] = _NOT_YET - ended.view(np.int8)  # which is _ENDS_HERE for those that have ended
        following[before] = ids
        following[GONE] = _ENDS_HERE  # that row must keep its defaults
        numbers = self.number.array().take(before) + np.uint32(1)
        self.number[own] = numbers if repeats is None else _counted_on(numbers, before < rows.start)
        self._stored.add(rows)

    def leave(self, rows: Rows) -> None:
        """An episode that loses a step is no longer intact."""
        self._stored.remove(rows)
        if isinstance(rows, slice) and rows.start == self._table.first:  # no first step before them is left
            self._intact.array()[rows] = False
            return
        firsts = self._table.find(self.id_of[rows])
        if len(broken := firsts[self._intact.array().take(firsts)]):
            self._intact[broken] = False
            self._indexes.touch(broken, PRESENCE)

    def intact_ids(self) -> np.ndarray:
        """The episodes that have lost no step, finished or not."""
        return NO_ROWS if self._intact.values is None else self._table.ids[self._intact.values]

    def number_hints(self) -> np.ndarray:
        """Pairs of an id and a number, for the steps whose number does not follow from the stored links."""
        rows = NO_ROWS if self.number.values is None else self._table.living()
        rows = rows[(self.number[rows] > 1) & (self._table.find(self.previous[rows]) == GONE)]
        return np.stack([self._table.ids[rows], self.number[rows]], axis=1).reshape(-1)

    def restore(self, intact_ids: np.ndarray, number_hints: np.ndarray) -> None:
        """Fill the derived columns of a table that was loaded."""
        if self.id_of.values is None:
            return
        table, numbers = self._table, self.number.array()
        self._intact.array()[table.find_living(intact_ids)] = True
        rows = table.living()
        rows = rows[self.id_of[rows] != NO_EPISODE]
        rows = rows[self.id_of[rows].argsort(kind="stable")]
        numbers[rows] = 1
        numbers[table.find(number_hints[::2])] = number_hints[1::2]
        numbers[GONE] = 0
        numbers[rows] = _counted_on(numbers[rows], table.find(self.previous[rows]) == GONE)

    def leaders(self, rows: np.ndarray) -> np.ndarray:
        """The rows of the first steps of these rows' episodes, where they are still stored."""
        return self._table.find_living(np.unique(self.id_of[rows]))

    def member_ids(self, rows: np.ndarray) -> list[np.ndarray]:
        """For each row that starts a finished, intact episode, its steps."""
        members = [NO_ROWS] * len(rows)
        if len(indices := np.flatnonzero(self._intact[rows])):
            indices = indices[self.finished(rows[indices])]
            starts, ends = self._stored.bounds(rows[indices])
            for index, start, end in zip(indices.tolist(), starts.tolist(), ends.tolist(), strict=True):
                members[index] = self._stored.ids[start:end].copy()
        return members

    def finished(self, rows: np.ndarray) -> np.ndarray:
        """A mask of the living rows whose episode has ended at a stored step, or that have no episode."""
        starts, ends = self._stored.bounds(rows)
        return self.following[self._stored_at(rows, ends - 1, ends > starts)] == _ENDS_HERE  # type: ignore[no-any-return]

    def count_unfinished(self, among: Callable[[np.ndarray], np.ndarray]) -> int:
        """How many episodes have a stored step that `among` passes and that no step has followed yet."""
        if self.following.values is None:
            return 0
        rows = np.flatnonzero(self.following.values[: self._table.end] == _NOT_YET)
        return len(np.unique(self.id_of[rows[among(rows)]]))

    def with_whole_episodes(self, rows: np.ndarray) -> np.ndarray:
        """These rows and, for each that ends an episode, all its stored steps. Some may repeat."""
        if not len(ended := rows[self.following[rows] == _ENDS_HERE]):
            return rows
        return np.concatenate([rows, self._table.find(self._stored.steps_of(self.id_of[ended]))])

    def among_stored(self, rows: np.ndarray, fractions: np.ndarray, from_own: bool) -> np.ndarray:
        """For each living row, the step that lies this far through the stored steps of its episode.

        Fractions are below 1. `from_own` leaves out the steps before the row's own.
        """
        starts, ends = self._stored.bounds(rows)
        firsts = self._stored.places(rows) if from_own else starts
        return self._stored_at(rows, firsts + (fractions * (ends - firsts)).astype(np.int64), ends > starts)

    def _stored_at(self, rows: np.ndarray, places: np.ndarray, has_episode: np.ndarray) -> np.ndarray:
        """A record without an episode stands for itself."""
        if not len(self._stored.ids):
            return rows
        return np.where(has_episode, self._table.find(self._stored.ids.take(places, mode="clip")), rows)

    def windows(self, rows: np.ndarray, length: int) -> np.ndarray:
        """Rows of `length` steps from each row on, as [length, n].

        The last step of an episode repeats. A step that has left or is yet to come is GONE.
        """
        return walk(self._table, self.following, _ENDS_HERE, rows, length)

    def earlier(self, rows: np.ndarray, length: int) -> np.ndarray:
        """Like `windows`, but backwards. The first step of an episode repeats."""
        return walk(self._table, self.previous, _STARTS_HERE, rows, length)

    def with_earlier(self, rows: np.ndarray, distance: int) -> np.ndarray:
        """These rows and the steps up to `distance` before them."""
        return within(self._table, self.previous, _STARTS_HERE, rows, distance)

    def with_later(self, rows: np.ndarray, distance: int) -> np.ndarray:
        """These rows and the steps up to `distance` after them."""
        return within(self._table, self.following, _ENDS_HERE, rows, distance)


def _counted_on(numbers: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each number that is not known is one more than the one before it."""
    latest = _latest(known)
    return numbers[latest] + (np.arange(len(numbers)) - latest)  # type: ignore[no-any-return]
