"""Gives space back: drops chunks that nothing refers to, and replaces the old log by a checkpoint."""

import time
from collections.abc import Sequence

from rollstore._format import checkpoint, entries
from rollstore._format.state.state import State
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Caller
from rollstore._storage.chunk import Chunk, content_of

_PIECE_BYTES = 8 << 20
_ENTRY_WEIGHT = 4096  # replaying an entry takes about as long as loading this much of a checkpoint
_DROP_KEYS, _DROP_BYTES, _DROP_SECONDS = 64, 16 << 20, 1.0
_KEYS_PER_DROP = 4096


def checkpoint_of(state: State, restores: bool = False) -> tuple[entries.Checkpoint, list[Chunk]]:
    data = checkpoint.dump(state)
    pieces = [Chunk(data[start : start + _PIECE_BYTES]) for start in range(0, len(data), _PIECE_BYTES)]
    return entries.Checkpoint(state.position, len(pieces), len(data), restores), pieces


def state_in(pieces: Sequence[Chunk | None], what: str) -> State | None:
    """None if a piece is missing."""
    contents = [content for content in map(content_of, pieces) if isinstance(content, bytes)]
    return checkpoint.load(b"".join(contents), what) if len(contents) == len(pieces) else None


class Compaction:
    """The handle whose entry frees a chunk drops it. Since that one may die, the next to compact does too."""

    least_entries = 1000

    def __init__(self, backend: Backend, caller: Caller) -> None:
        self._backend, self._caller = backend, caller
        self._freed: list[tuple[int, list[str]]] = []  # by anyone since the checkpoint, with the position
        self._own: list[str] = []
        self._own_bytes = 0
        self._last_drop = time.monotonic()

    def note_freed(self, position: int, keys: list[str], own: bool, size: int) -> None:
        self._freed.append((position, keys))
        if own:
            self._own += keys
            self._own_bytes += size

    def note_checkpoint(self, covers: int) -> None:
        self._freed = [(position, keys) for position, keys in self._freed if position > covers]

    def drop_own(self, at_once: bool = False) -> None:
        """In batches, which saves a transaction for each acknowledgement."""
        enough = len(self._own) >= _DROP_KEYS or self._own_bytes >= _DROP_BYTES
        if self._own and (at_once or enough or time.monotonic() - self._last_drop > _DROP_SECONDS):
            keys, self._own, self._own_bytes, self._last_drop = self._own, [], 0, time.monotonic()
            self._drop(keys)

    def drop_all(self) -> None:
        self._drop([key for _, keys in self._freed for key in keys])
        self._freed, self._own, self._own_bytes = [], [], 0

    def _drop(self, keys: list[str]) -> None:
        for start in range(0, len(keys), _KEYS_PER_DROP):
            self._caller.call_once(self._backend.drop, keys[start : start + _KEYS_PER_DROP])

    def is_due(self, state: State, own_position: int) -> bool:
        """Only the handle whose entry is exactly at the limit compacts, so that handles do not all do it at
        once. If that one fails, any handle does once the log is half as long again."""
        allowed = max(self.least_entries, state.checkpoint_size // _ENTRY_WEIGHT)
        overdue = own_position - state.checkpoint_covers - allowed
        return overdue == 0 or overdue > allowed // 2

    def trim(self, covers: int) -> None:
        # The margin spares handles that are only a little behind from loading the checkpoint.
        self._caller.call_once(self._backend.trim, max(covers - self.least_entries // 4, 1))
