"""Notices steps that were left out of an episode, so that their neighbours are not linked."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rollstore._base.errors import RecordError
from rollstore._format.entries_2 import FOLLOWS_GAP, STARTS_EPISODE
from rollstore._format.state.episodes import MOST_OPEN
from rollstore._records.column_set import ColumnSet
from rollstore._records.flags import episode_ends

Remember = Callable[[], None]
"""To call once the write has been accepted. A write that fails may be tried again, so it leaves no trace."""


class _OpenEpisodes:
    """The serials of the first and the last step of each open episode, by its key."""

    def __init__(self) -> None:
        self._by_key: dict[Any, tuple[int, int]] = {}

    def follow(self, batch: ColumnSet) -> tuple[np.ndarray, np.ndarray, Remember]:
        """For each step, the first one under its key, and the one before it or -1."""
        changes: dict[Any, tuple[int, int] | None] = {}
        found = []
        keys, serials = batch.metadata("episode_keys").tolist(), batch.metadata("steps").tolist()
        for key, serial, ended in zip(keys, serials, episode_ends(batch).tolist(), strict=True):
            found.append(changes.get(key, self._by_key.get(key)) or (serial, -1))
            changes[key] = None if ended or key is None else (found[-1][0], serial)

        def remember() -> None:
            for key, serials in changes.items():
                self._by_key.pop(key, None)
                if serials:
                    self._by_key[key] = serials
            while len(self._by_key) > MOST_OPEN:
                self._by_key.pop(next(iter(self._by_key)), None)

        firsts, lasts = np.array(found, np.int64).reshape(-1, 2).T
        return firsts, lasts, remember


class Continuity:
    """A step continues its episode only if the step that came before it is the last one that was written."""

    def __init__(self) -> None:
        self._offered, self._written = _OpenEpisodes(), _OpenEpisodes()
        self._next_serial = 2**62  # above all ids, which are the serials of steps that were read

    def number(self, batch: ColumnSet) -> Remember:
        """Before hooks may drop some, give new steps the metadata that steps have when they are read."""
        meta, first = batch.meta, self._next_serial
        self._next_serial += batch.length
        meta.steps = np.arange(first, first + batch.length)
        try:
            meta.episodes, meta.previous_steps, remember = self._offered.follow(batch)
        except RecordError:  # flags that only a hook makes valid
            meta.steps = None
            return lambda: None
        return remember

    def find_breaks(self, batch: ColumnSet) -> Remember:
        _, last, remember = self._written.follow(batch)
        previous, steps = batch.metadata("previous_steps"), batch.metadata("steps")
        of_another = (last >= 0) & ((last < batch.metadata("episodes")) | (last >= steps))
        after_gap = (previous != -1) & (previous != last)
        in_episode = np.array([key is not None for key in batch.metadata("episode_keys").tolist()], bool)
        batch.meta.episode_breaks = in_episode * (of_another * STARTS_EPISODE + after_gap * FOLLOWS_GAP)
        return remember
