"""The replica of a buffer in shared or durable storage. It learns everything by replaying the log."""

import threading
import time
from collections.abc import Callable, Container, Sequence

import numpy as np

from rollstore._base.errors import BackendError, CorruptionError, RollstoreError
from rollstore._base.waiting import logger
from rollstore._batches.batch import Batch
from rollstore._engine.compaction import Compaction, checkpoint_of, state_in
from rollstore._engine.replica import RecordsRemoved, Replica
from rollstore._format import entries
from rollstore._format.entries import Checkpoint, Header, chunk_keys, decode_header
from rollstore._format.state.state import EntryId, Outcome, State
from rollstore._payloads.memory import Pools
from rollstore._payloads.stored import Loader, MissingChunk, chunk_lengths, split
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Storage
from rollstore._storage.chunk import Chunk
from rollstore._tables.table import GONE, Rows

_PAGE = 1024
_FOLLOWER_LINGERS = 1.0
Page = Sequence[tuple[int, bytes]]


class LoggedReplica(Replica):
    does_io = True

    def __init__(
        self, backend: Backend, storage: Storage, cache_bytes: int, clock: Callable[[], float]
    ) -> None:
        super().__init__(backend, clock)
        self.storage = storage
        self.compaction = Compaction(backend, storage)
        self._cache_bytes = cache_bytes
        self._loader = Loader(backend, storage, self.pools, cache_bytes)
        self._last_header = b""
        self._torn = False  # replay was interrupted, so the state cannot be trusted
        self._own: EntryId | None = None
        self._own_position = 0
        self._closed = False
        self._follower: threading.Thread | None = None
        self._follower_lock = threading.Lock()
        self._someone_waits = threading.Event()

    def sync(self) -> None:
        self._start_over_if_torn()
        self._follow(self.storage.call(self.backend.headers, self.state.position, _PAGE))

    def commit(self, header: Header, batch: Batch | None = None) -> Outcome:
        chunks = []
        if batch is not None and isinstance(header.entry, entries.Write):
            header.entry.chunks = chunk_lengths(len(batch), header.entry.sizes)
            chunks = [Chunk(part) for part in split(batch, header.entry.chunks)]
        return self.append(header, chunks)

    def append(self, header: Header, chunks: list[Chunk]) -> Outcome:
        self._start_over_if_torn()
        self._own = EntryId(header.handle, header.number)
        keyed = dict(zip(chunk_keys(*self._own, len(chunks)), chunks, strict=True))
        data = entries.encode_header(header)
        while (page := self._send(data, keyed)) is None:
            self.sync()  # loads the checkpoint of a trimmed log, or finds that this is another buffer's
        self._follow(page)
        if isinstance(header.entry, entries.Leave):
            return 0
        handle = self.state.handles.get(header.handle)
        if handle is None or handle.number != header.number:
            raise CorruptionError(
                f"{self.storage.label}: the log lacks an entry that was just appended to it"
            )
        return handle.outcome

    def _send(self, data: bytes, chunks: dict[str, Chunk]) -> Page | None:
        if not self.state.position:
            return self.storage.call(self.backend.append_and_read, data, chunks, 0, _PAGE)
        known = (self.state.position, self._last_header)
        return self.storage.call(self.backend.append_after, known, data, chunks, _PAGE)

    def tidy(self, next_header: Callable[[entries.Entry], Header], at_once: bool = False) -> None:
        try:
            if at_once or self.compaction.is_due(self.state, self._own_position):
                self.compaction.drop_all()
                entry, pieces = checkpoint_of(self.state)
                if self.append(next_header(entry), pieces) == 0:
                    self.compaction.trim(entry.covers)
                self.compaction.drop_own(at_once=True)
            self.compaction.drop_own()
            if at_once:
                self.storage.call_once(self.backend.shrink)
        except BackendError as error:
            if at_once:
                raise
            logger.warning("Could not free space, and will try again: %s", error)

    def payloads(self, rows: np.ndarray, cache: bool, only: Container[str] | None = None) -> Batch:
        try:
            return self._loader.payloads(self.state, rows, cache, only)
        except MissingChunk as missing:
            self.sync()
            stored = missing.ids[self.state.records.table.find(missing.ids) != GONE]
            if len(stored):
                where = f"chunk {missing.key}, which holds record {stored[0]}"
                raise CorruptionError(f"{self.storage.label}: {where}, is missing") from None
            raise RecordsRemoved from None

    def removing(self, rows: Rows) -> None:
        self._loader.forget(self.state, rows)

    def destroy(self) -> None:
        self.storage.call_once(self.backend.destroy)
        self.compaction = Compaction(self.backend, self.storage)  # nothing is left to drop

    def close(self) -> None:
        self._closed = True
        self._someone_waits.set()
        with self._follower_lock:  # or it might not have started yet
            follower = self._follower
        if follower:
            follower.join()
        with self.lock:
            try:
                self.compaction.drop_own(at_once=True)
            except BackendError as error:
                logger.warning("Could not free space: %s", error)
            self.storage.call_once(self.backend.close)

    def _follow(self, page: Page) -> None:
        """Replay a page that starts at the last header applied, and the pages after it."""
        before = self.state.position
        try:
            while True:
                position = self.state.position
                if page and page[0][0] > max(position, 1):
                    self._reload()
                elif position and (not page or page[0][0] != position or page[0][1] != self._last_header):
                    raise CorruptionError(
                        f"{self.storage.label}: log entry {position} is no longer what this handle read. "
                        "The storage was removed or went back to an older state; open it again"
                    )
                elif self._replay(page[1:] if position else page) and len(page) < _PAGE:
                    return
                page = self.storage.call(self.backend.headers, self.state.position, _PAGE)
        finally:
            if self.state.position != before:
                self.changes.notify()

    def _replay(self, page: Page) -> bool:
        """Returns False if it loaded a checkpoint instead of finishing."""
        for position, data in page:
            state = self.state
            if position != state.position + 1:
                raise CorruptionError(f"{self.storage.label}: log entry {state.position + 1} is missing")
            header = self._decode(data, position)
            entry = header.entry
            if type(entry) is Checkpoint and not state.revision and entry.covers + 1 == position:
                self._reload()
                return False
            size, self._torn = state.records.bytes, True
            self._apply(header)
            self._last_header, self._torn = data, False
            own = (header.handle, header.number) == self._own
            if own:
                self._own_position = position
            if type(entry) is Checkpoint:
                self.compaction.note_checkpoint(state.checkpoint_covers)
            if freed := state.chunks.freed:
                state.chunks.freed = []
                size = abs(size - state.records.bytes) or state.records.bytes // max(
                    state.chunks.table.count, 1
                )
                self.compaction.note_freed(position, freed, own, size)
        return True

    def _decode(self, data: bytes, position: int) -> Header:
        try:
            return decode_header(data, position)
        except RollstoreError as error:
            raise type(error)(f"{self.storage.label}: {error}") from None

    def _reload(self) -> None:
        """Load the newest checkpoint. Another handle may replace it meanwhile, so try while it changes."""
        tried = None
        while True:
            headers, checkpoints = self._read_all()
            header, entry = max(
                checkpoints, key=lambda c: (not c[1].restores, c[1].covers), default=(None, None)
            )
            if header is None or entry is None or header == tried:
                raise CorruptionError(
                    f"{self.storage.label}: the log starts at entry {min(headers, default=0)}, and the "
                    "checkpoint of what came before is missing"
                )
            pieces = self.storage.call(
                self.backend.load, chunk_keys(header.handle, header.number, entry.pieces)
            )
            state = state_in(pieces, f"{self.storage.label}: the checkpoint")
            if state is not None and entry.covers in headers:
                if state.position <= self.state.position and self.state.revision:
                    raise CorruptionError(f"{self.storage.label}: log entry {self.state.position} is missing")
                self.adopt(state)
                self._last_header = headers[entry.covers]
                return
            tried = header

    def _read_all(self) -> tuple[dict[int, bytes], list[tuple[Header, Checkpoint]]]:
        headers: dict[int, bytes] = {}
        start = 0
        while page := self.storage.call(self.backend.headers, start, _PAGE):
            headers.update(page)
            start = max(page[-1][0], start) + 1
            if len(page) < _PAGE:
                break
        decoded = (self._decode(data, position) for position, data in headers.items())
        return headers, [(header, header.entry) for header in decoded if isinstance(header.entry, Checkpoint)]

    def _start_over_if_torn(self) -> None:
        if self._torn:
            self.state = State()
            self.state.observer = self
            self.pools = Pools(self.state.records.table)
            self._loader = Loader(self.backend, self.storage, self.pools, self._cache_bytes)
            self._torn = False

    def _on_wait(self) -> None:
        self._someone_waits.set()
        with self._follower_lock:
            if self._follower is None and not self._closed:
                self._follower = threading.Thread(
                    target=self._follow_for_waiters, name="rollstore-log", daemon=True
                )
                self._follower.start()

    def _follow_for_waiters(self) -> None:
        """One thread watches the log for all who wait, so that coroutines hold no threads."""
        while not self._closed:
            self._someone_waits.clear()
            if (
                not self.changes.waiters
                and not self._closed
                and not self._someone_waits.wait(_FOLLOWER_LINGERS)
            ):
                with self._follower_lock:
                    if not self.changes.waiters:
                        self._follower = None
                        return
            try:
                if self.changes.waiters and not self._closed:
                    self.storage.call_once(self.backend.wait, self.state.position, 0.25)
                    with self.lock:
                        self._start_over_if_torn()
                        self._follow(self.storage.call_once(self.backend.headers, self.state.position, _PAGE))
            except RollstoreError:
                self.changes.notify()  # each waiter meets the error itself, or finds it gone
                time.sleep(0.1)
