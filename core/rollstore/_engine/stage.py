"""Gathers small writes to a private buffer, so that many of them share the cost of one entry.

Nothing else can reach the buffer, so their ids are certain. They are stored before any call that a
preview cannot answer.
"""

import time
from typing import Any, Protocol

import numpy as np
from msgspec.structs import astuple

from rollstore._batches.batch import Batch, columns_of
from rollstore._batches.intake import WriteOptions
from rollstore._engine.session import Session
from rollstore._engine.stage_columns import LEAST_RECORDS, MOST_RECORDS, StageColumns
from rollstore._engine.writing import write_entry
from rollstore._format.rules import room
from rollstore._records.values import Limits

_NUMBERS = frozenset({float, int, np.float32, np.float64})


class Preview(Protocol):
    """Shows the first of the staged records to samples."""

    def close(self) -> tuple[int, np.ndarray | None]:
        """Returns how many it has shown, and the priorities that those have now."""


class Staging:
    def __init__(self, session: Session, limits: Limits) -> None:
        self._session, self._replica, self._limits = session, session.replica, limits
        self.count = 0
        self._stage: StageColumns | None = None
        self._preview: Preview | None = None
        self._revision = self._first_id = self._room = self._misses = 0
        self._have_priorities = self._busy = False
        self._began = 0.0  # when the first of the staged records was written

    def write(self, data: Any, options: WriteOptions) -> np.ndarray | None:
        version, episode, priority, *others = astuple(options)
        for other in others:  # so that a new keyword takes the full path
            if other is not None:
                return None
        if type(data) is dict:
            batch, count = None, 1
        elif type(data) is Batch and (given := columns_of(data)).meta.is_empty():
            batch, count = given, given.length
        else:
            return None
        if version is not None and (type(version) is not int or not 0 <= version < 2**53):
            return None
        if priority is not None and (type(priority) not in _NUMBERS or not 0 <= priority < 1e30):
            return None
        if episode is not None and (
            count > MOST_RECORDS // 4 or (episode := _episode_keys(episode, count)) is None
        ):
            return None
        # Holding signals back would double the cost of a write. So a handler may run at any call below, and
        # use the buffer. `_busy` keeps it off the stage, and whatever else it does ends in a flush.
        with self._replica.lock:
            if self._busy:
                return None
            try:
                self._busy = True
                # A record without a priority gets the largest of those stored, so the two kinds do not mix.
                joins = not self.count or self._have_priorities == (priority is not None)
                if not (joins and 0 < count <= self._room - self.count) and not self._begin(data, count):
                    return None
                stage, index = self._stage, self.count
                assert stage is not None
                if not index:
                    self._began = time.time()
                if not (stage.put_record(data, index) if batch is None else stage.put_batch(batch, index)):
                    with self._session:
                        self._stage, self._room = None, 0
                    return None
                if not self._room or index != self.count:
                    return None
                # No call from here to the count, and so no handler.
                end, self._have_priorities = index + count, priority is not None
                if version is not None:
                    stage.versions[index:end] = version
                if priority is not None:
                    stage.priorities[index:end] = priority
                if episode is not None:
                    stage.episode_keys[index:end] = episode
                first_id, self.count = self._first_id + index, end
            finally:
                self._busy = False
            self._replica.changes.notify()
            return np.arange(first_id, first_id + count)

    def size(self) -> int | None:
        """How many records the buffer holds with those that are staged; None if the state alone knows."""
        with self._replica.lock:
            state = self._replica.state
            if self._replica.flush_stage != self._flush:
                return None
            size = state.records.count + self.count
            return min(size, state.settings.capacity or size) if self.count else size

    def _begin(self, data: Any, count: int) -> bool:
        with self._session:
            state = self._replica.state
            if not 0 < count <= min(room.guaranteed_capacity(state), MOST_RECORDS // 4):
                return False
            if self._stage is None or self._revision != state.revision:
                self._stage, self._revision = self._learn(data), state.revision
            return self._stage is not None and count <= self._stage.size // 4 and self._open() is not None

    def _open(self) -> StageColumns | None:
        state = self._replica.state
        if self._stage is None or self._revision != state.revision:
            return None
        self._first_id, self._room = state.next_id, min(room.guaranteed_capacity(state), self._stage.size)
        self._replica.flush_stage = self._flush
        return self._stage if self._room > 0 else None

    def show(self, preview: Preview) -> StageColumns | None:
        """Call it inside the session. Returns the columns in which the next writes will be staged, if any."""
        self._preview, self._replica.flush_stage = preview, self._flush
        return None if self._busy else self._open()

    def _learn(self, data: Any) -> StageColumns | None:
        self._misses += 1
        if self._misses > 4 and self._misses % 256:  # where layouts keep changing, trying is a waste
            return None
        return StageColumns.like(data, self._replica.state.settings, self._limits)

    def _flush(self) -> None:
        stage, count, preview = self._stage, self.count, self._preview
        self._replica.flush_stage, self._preview, self.count, self._room = None, None, 0, 0
        shown, priorities = (0, None) if preview is None else preview.close()
        if stage is None or not count:
            return
        if count >= LEAST_RECORDS:
            self._misses = 0
        # In two entries, since rows must not move under those that have been sampled.
        parts = [stage.records(start, stop) for start, stop in ((0, shown), (shown, count)) if start < stop]
        stage.clear(count)
        if shown:
            parts[0].meta.priorities = priorities
        for part in parts:
            self._session.commit(
                write_entry(part, stage.sizes, self._replica.state.settings, None, False), part, self._began
            )


def _episode_keys(given: Any, count: int) -> list[Any] | None:
    """A key for each record, or None if they need the full checks."""
    if (type(given) is int and 0 <= given < 2**63) or (type(given) is str and given.isascii()):
        return [given] * count
    if type(given) is np.ndarray and given.shape == (count,) and given.dtype.kind == "i":
        return given.tolist()  # type: ignore[no-any-return]
    return [int(given)] * count if type(given) is np.int64 else None
