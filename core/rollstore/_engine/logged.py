"""The replica of a buffer in shared or durable storage. It learns everything by replaying the log."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import cast

import numpy as np

from rollstore._base.errors import BackendError, CorruptionError, ReplacedError, RollstoreError
from rollstore._base.logs import logger
from rollstore._engine import uploading
from rollstore._engine.compaction import Compaction, checkpoint_of, state_in
from rollstore._engine.log_reading import PAGE, all_headers, checkpoints_in, decoded, was_the_end
from rollstore._engine.repacking import Repacking
from rollstore._engine.replica import NextHeader, RecordsRemoved, Replica
from rollstore._engine.timers import Timers
from rollstore._format import entries, envelope
from rollstore._format.entries import Checkpoint, chunk_keys
from rollstore._format.headers import Header, encode_header
from rollstore._format.snapshot import Snapshot
from rollstore._format.state.state import EntryId, Outcome, Refusal, State
from rollstore._payloads.fresh_chunks import FreshChunks
from rollstore._payloads.interface import MissingChunk
from rollstore._payloads.stored import StoredPayloads
from rollstore._records.column_set import ColumnSet
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Caller
from rollstore._storage.chunk import Chunk

Page = Sequence[tuple[int, bytes]]
Encoded = tuple[bytes, dict[str, Chunk]]
"""A header with its chunks."""


class LoggedReplica(Replica):
    does_io = True
    payloads: StoredPayloads

    def __init__(
        self, backend: Backend, caller: Caller, timers: Timers, served: bool, cache_bytes: int
    ) -> None:
        super().__init__(backend, caller, timers)
        self.compaction, self.repacking = Compaction(backend, caller), Repacking()
        self._fresh = FreshChunks(backend, cache_bytes) if served else None
        loads_from = cast(Backend, self._fresh or backend)
        self._new_payloads = functools.partial(
            StoredPayloads, backend=loads_from, caller=caller, cache_bytes=cache_bytes, lends=served
        )
        self.payloads = self._new_payloads(self.state)
        self.store_together: Callable[[list[Encoded]], None] | None = None  # a server's group commit
        self._served = served
        self._last_header = b""
        self._torn = False  # replay was interrupted, so the state cannot be trusted
        self._gives_long_pages = False
        self._own: EntryId | None = None
        self._own_position = 0

    def sync(self) -> None:
        self._start_over_if_torn()
        page = self._page()
        if len(page) == 1 and page[0] == (self.state.position, self._last_header):
            self._note_look()  # nothing is new, as is usual
        else:
            self._follow(page)

    def append(self, header: Header, chunks: list[Chunk], least_version: int = 1) -> Outcome:
        self._start_over_if_torn()
        self._own = EntryId(header.handle, header.sequence)
        keyed = dict(zip(chunk_keys(*self._own, len(chunks)), chunks, strict=True))
        version = max(self.state.format, header.entry.needs_format(), least_version)
        (self.store_together or self.store)([(encode_header(header, version, self._served), keyed)])
        handle = self.state.handles.get(header.handle)
        if handle is not None and handle.sequence == header.sequence:
            return handle.outcome
        if handle is None and isinstance(header.entry, entries.Leave):
            return 0
        if version < self.state.format:
            return Refusal.OUTDATED
        raise CorruptionError(f"{self.caller.label}: the log lacks an entry that was just appended to it")

    @property
    def known(self) -> tuple[int, bytes]:
        """The last header that was applied, with its position."""
        return self.state.position, self._last_header

    def store(self, encoded: list[Encoded]) -> None:
        while (page := self._send(encoded)) is None:
            self.sync()  # loads the checkpoint of a trimmed log, or finds that this is another buffer's
        self._gives_long_pages |= len(page) > 1
        if self._fresh is not None:
            self._fresh.keep({key: chunk for _, chunks in encoded for key, chunk in chunks.items()})
        self._follow(page, until=encoded[-1][0])

    def _send(self, encoded: list[Encoded]) -> Page | None:
        if len(encoded) > 1:
            return self.caller.call(self.backend.append_many, self.known, encoded, PAGE)
        if not self.state.position:
            return self.caller.call(self.backend.append_and_read, *encoded[0], 0, PAGE)
        return self.caller.call(self.backend.append_after, self.known, *encoded[0], PAGE)

    def restore(self, snapshot: Snapshot, next_header: NextHeader) -> bool:
        return uploading.upload(self, snapshot, next_header, self.append)

    def gather(self, rows: np.ndarray, fields: Container[str] | None, cache: bool) -> ColumnSet:
        try:
            return super().gather(rows, fields, cache)
        except MissingChunk as missing:
            self.sync()
            if missing.key in self.state.chunks.bytes_by_key():
                raise CorruptionError(f"{self.caller.label}: chunk {missing.key} is missing") from None
            raise RecordsRemoved from None

    def tidy(self, next_header: NextHeader, after: entries.Entry) -> None:
        try:
            # Repacking needs format 2, and a reader must not lock an older release out.
            if self.state.format > 1 or isinstance(after, entries.Write | entries.Delete):
                self.repacking.run_if_due(self, self.payloads, next_header)
            if self.compaction.is_due(self.state, self._own_position):
                self._checkpoint(next_header)
            self.compaction.drop_own()
        except BackendError as error:
            logger.warning("Could not free space, and will try again: %s", error)

    def compact(self, next_header: NextHeader) -> None:
        self.repacking.run_if_due(self, self.payloads, next_header, asked=True)
        self._checkpoint(next_header)
        self.caller.call_once(self.backend.shrink)

    def _checkpoint(self, next_header: NextHeader) -> None:
        self.compaction.drop_all()
        entry, pieces = checkpoint_of(self.state)
        if self.append(next_header(entry), pieces) == 0:
            self.compaction.trim(entry.covers)
        self.compaction.drop_own(at_once=True)

    def destroy(self) -> None:
        try:
            self.sync()
        except ReplacedError:
            if self.caller.call(self.backend.headers, 0, 1):  # another buffer has the name now
                raise
        except CorruptionError:
            pass  # a damaged buffer can be removed too
        self.caller.call_once(self.backend.destroy)
        self.compaction = Compaction(self.backend, self.caller)  # nothing is left to drop

    def close(self) -> None:
        self.watcher.stop()
        with self.lock:
            try:
                self.compaction.drop_own(at_once=True)
            except BackendError as error:
                logger.warning("Could not free space: %s", error)
            except CorruptionError:
                pass  # the buffer is gone, and its chunks with it
            self.caller.call_once(self.backend.close)

    def watch(self) -> float | None:
        """One thread follows the log for all who wait, so that coroutines hold no threads."""
        if not self.changes.waiters:
            return super().watch()
        try:
            self.caller.call_once(self.backend.wait, self.state.position, 0.25)
            with self.lock:
                self.sync()
        except RollstoreError:
            self.changes.notify()  # each waiter meets the error itself, or finds it gone
            raise
        return 0

    def _page(self) -> Page:
        """The log from the last entry that was applied, so that it shows whether it is still the same log."""
        page = self.caller.call(self.backend.headers, self.state.position, PAGE)
        if len(page) > 1:
            self._gives_long_pages = True
        elif page and not self._gives_long_pages:  # so this need not be the end
            return [*page, *self.caller.call(self.backend.headers, page[0][0] + 1, PAGE)]
        return page

    def _follow(self, page: Page, until: bytes | None = None) -> None:
        """Replay this page and the next ones, up to the header `until` or else to the end of the log."""
        before, previous = self.state.position, None
        self.timers.count_look(self.state)
        try:
            while True:
                position = self.state.position
                if page and page[0][0] > max(position, 1):
                    self._reload()
                elif position and (not page or page[0][0] != position or page[0][1] != self._last_header):
                    raise self._replaced()
                else:
                    news = page[1:] if position else page
                    if not news and until is None:
                        return
                    if self._replay(news) and until is not None and until in [data for _, data in news]:
                        return
                    if previous and was_the_end(self.backend, self.caller, previous):
                        return
                    if until is None:
                        previous = page
                    elif not news:
                        until = None
                page = self._page()
        finally:
            if self.state.position != before:
                self.changes.notify()
            self._keep_watching()

    def _replaced(self) -> ReplacedError:
        return ReplacedError(
            f"{self.caller.label}: log entry {self.state.position} is no longer what this handle read. "
            "The storage was removed or went back to an older state; open it again"
        )

    def _replay(self, page: Page) -> bool:
        """Returns False if it loaded a checkpoint instead of finishing."""
        for position, data in page:
            state = self.state
            if position != state.position + 1:
                raise CorruptionError(f"{self.caller.label}: log entry {state.position + 1} is missing")
            header = decoded(data, position, self.caller)
            entry, version = header.entry, envelope.version_of(data)
            if type(entry) is Checkpoint and not state.revision and entry.covers + 1 == position:
                self._reload()  # a restore: the buffer starts from this checkpoint
                return False
            size, self._torn = state.chunks.stored_bytes, True
            self._apply(header, version)
            self._last_header, self._torn = data, False
            own = (header.handle, header.sequence) == self._own or header.handle in self.on_expiry
            if own:
                self._own_position = position
            if type(entry) is Checkpoint:
                self.compaction.note_checkpoint(state.checkpoint_covers)
            if freed := state.chunks.freed:
                state.chunks.freed = []
                if self._fresh is not None:
                    self._fresh.forget(freed)
                # An entry that adds about as much as it frees is taken to free a chunk of the usual size.
                usual = state.records.bytes // max(state.chunks.runs.table.count, 1)
                self.compaction.note_freed(position, freed, own, max(size - state.chunks.stored_bytes, usual))
        return True

    def _reload(self) -> None:
        """Load the newest checkpoint. Another handle may replace it meanwhile, so try while it changes."""
        tried = None
        while True:
            log = {
                at: (decoded(data, at, self.caller), data)
                for at, data in all_headers(self.backend, self.caller)
            }
            entry, header = max(
                checkpoints_in(log), key=lambda c: (not c[0].restores, c[0].covers), default=(None, None)
            )
            if header is None or entry is None or header == tried:
                raise CorruptionError(
                    f"{self.caller.label}: the log starts at entry {min(log, default=0)}, and the "
                    "checkpoint of what came before is missing"
                )
            pieces = self.caller.call(
                self.backend.load, chunk_keys(header.handle, header.sequence, entry.pieces)
            )
            state = state_in(pieces, f"{self.caller.label}: the checkpoint")
            if state is not None and entry.covers in log:
                self._check_same_buffer(state)
                self.adopt(state)
                if self._fresh is not None:  # the entries that freed some of them were never read
                    self._fresh.forget()
                self._last_header = log[entry.covers][1]
                return
            tried = header

    def _check_same_buffer(self, loaded: State) -> None:
        own = self.state
        if own.creator and loaded.creator and own.creator != loaded.creator:
            raise self._replaced()
        # A checkpoint of release 0.1.0 names no creator, but in one buffer these never go down.
        if loaded.next_id < own.next_id or loaded.revision < own.revision or loaded.format < own.format:
            raise self._replaced()
        if loaded.position <= own.position and own.revision:
            raise CorruptionError(f"{self.caller.label}: log entry {own.position} is missing")
        loaded.creator = loaded.creator or own.creator

    def _start_over_if_torn(self) -> None:
        if self._torn:
            self.state = State()
            self.state.observer = self
            self.payloads = self._new_payloads(self.state)
            self._torn = False
