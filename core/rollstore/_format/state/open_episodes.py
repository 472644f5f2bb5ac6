"""The episodes that one handle has open, in arrays, so that a step of many environments needs no loop."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from rollstore._tables.table import NO_ROWS, Rows, as_run

CLOSED = -1
"""In place of the last step under a key that has no open episode."""

Keys = Sequence[Any] | np.ndarray
"""The episode key of each step of a write, or None for a step without one."""


class Lanes(msgspec.Struct):
    """The steps of a write that have a key, arranged so that those with the same key are neighbours."""

    order: Rows  # their indices in the write
    slots: Rows
    repeats: np.ndarray | None  # marks each that has the key of the one before; None if none has


class OpenEpisodes:
    """Each key has a slot, which holds the id of its episode and that of the episode's last step."""

    def __init__(self, items: Sequence[tuple[Any, tuple[int, int]]] = ()) -> None:
        self._fill(items)

    def _fill(self, items: Sequence[tuple[Any, tuple[int, int]]]) -> None:
        by_key = dict(items)
        self._slot_of = {key: slot for slot, key in enumerate(by_key)}
        self.episode, self.last = np.array(list(by_key.values()), np.int64).reshape(-1, 2).T.copy()
        self._most_slots = 2 * len(by_key) + 1024
        self._recent_keys: object = None
        self._recent_lanes = Lanes(NO_ROWS, NO_ROWS, None)

    def __len__(self) -> int:
        return int(np.count_nonzero(self.last != CLOSED))

    def items(self) -> list[tuple[Any, tuple[int, int]]]:
        """Each open key with its episode and last step, from the one that was written to longest ago."""
        keys, slots = list(self._slot_of), np.flatnonzero(self.last != CLOSED)
        slots = slots[self.last[slots].argsort()]
        found = zip(slots.tolist(), self.episode[slots].tolist(), self.last[slots].tolist(), strict=True)
        return [(keys[slot], (episode, last)) for slot, episode, last in found]

    def get(self, key: Any) -> tuple[int, int] | None:
        """The episode that is open under the key, and its last step."""
        slot = self._slot_of.get(key)
        if slot is None or (last := self.last.item(slot)) == CLOSED:
            return None
        return self.episode.item(slot), last

    def lanes(self, keys: Keys) -> Lanes:
        """Vector environments give the same keys at every step, so the last answer is kept."""
        comparable = keys.tobytes() if isinstance(keys, np.ndarray) else keys
        if comparable != self._recent_keys:
            if len(self._slot_of) > self._most_slots:  # free the slots of closed keys
                self._fill(self.items())
            self._recent_lanes = self._arrange(keys.tolist() if isinstance(keys, np.ndarray) else keys)
            self._recent_keys = comparable
        return self._recent_lanes

    def _arrange(self, keys: Sequence[Any]) -> Lanes:
        slot_of, distinct = self._slot_of, dict.fromkeys(keys)
        for key in distinct:
            if key not in slot_of and key is not None:
                slot_of[key] = len(slot_of)
        if len(slot_of) > len(self.last):
            added = np.full(2 * len(slot_of) - len(self.last), CLOSED)
            self.episode, self.last = np.append(self.episode, added), np.append(self.last, added)
        if len(distinct) == len(keys) and None not in distinct:
            slots = np.fromiter(map(slot_of.__getitem__, keys), np.int64, len(keys))
            return Lanes(slice(0, len(keys)), as_run(slots), None)
        slots = np.array([slot_of.get(key, -1) for key in keys], np.int64)
        order = slots.argsort(kind="stable")[np.count_nonzero(slots < 0) :]
        slots = slots[order]
        return Lanes(order, slots, np.diff(slots, prepend=-1) == 0)

    def keep_at_most(self, most: int) -> None:
        """Close the keys that were written to longest ago."""
        if len(self._slot_of) > most and len(self) > most:
            self.last[self.last < np.partition(self.last, -most)[-most]] = CLOSED
