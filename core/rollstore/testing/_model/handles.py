"""Real handles whose clock and connection the state machine controls."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from rollstore._api.async_buffer import AsyncBuffer
from rollstore._api.buffer import Buffer
from rollstore._api.handle import Handle
from rollstore._base.waiting import Steps
from rollstore._batches.intake import WriteOptions
from rollstore._engine.commands import ListEvictions
from rollstore._engine.local import LocalEngine
from rollstore._engine.logged import LoggedReplica
from rollstore._engine.opening import open_engine
from rollstore._format.chunk_bytes import FieldValues
from rollstore._storage.backend import Backend
from rollstore._storage.chunk import content_of
from rollstore.testing._model.awaited import Awaited, Loop
from rollstore.testing._scratch import Scratch

_ENTRIES_BETWEEN_COMPACTIONS = 16
_SPARE_BYTES = -(2**62)  # so that a sparse chunk is repacked however little space is wasted


class _Unreliable:
    """Passes calls on to a backend, but can lose the reply to an append that has really happened."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.loses_next_reply = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def append_and_read(self, *args: Any) -> Any:
        return self._maybe_lost(self._backend.append_and_read(*args))

    def append_after(self, *args: Any) -> Any:
        return self._maybe_lost(self._backend.append_after(*args))

    def _maybe_lost(self, reply: Any) -> Any:
        if self.loses_next_reply:
            self.loses_next_reply = False
            raise ConnectionError("the conformance kit lost this reply")
        return reply


def _handle(buffer: Buffer) -> Handle:
    return buffer._handle  # noqa: SLF001 (the kit drives the clock and the waiting writes)


def _engine(buffer: Buffer) -> LocalEngine:
    return cast(LocalEngine, _handle(buffer).engine)


def start_write(buffer: Buffer, data: Any, key: Any, **metadata: Any) -> Steps[np.ndarray]:
    """A write with no timeout that goes on only at `advance`. A thread would make examples unrepeatable."""
    handle = _handle(buffer)
    return (yield from handle.write(handle.prepare(data, WriteOptions(**metadata)), key, None))


def advance(write: Steps[np.ndarray]) -> list[int] | None:
    """The ids, or None while it waits."""
    try:
        next(write)
    except StopIteration as done:
        return list(done.value.tolist())
    return None


class Handles:
    """Remote ones are ordinary handles on the real clock, and only `open` and `as_async` may be used."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._name = scratch.name()
        self._now = 0.0

    def open(self, snapshot: str | None = None, **settings: Any) -> Buffer:
        """With a snapshot, this and all later handles are on a new buffer."""
        if snapshot:
            self._name = self._scratch.name()
        if self._scratch.is_remote:
            return self._scratch.buffer(self._name, snapshot, **settings)
        config = self._scratch.config(self._name, **settings)
        engine = open_engine(config, self._factory(), snapshot, clock=lambda: self._now)
        if isinstance(engine.replica, LoggedReplica):
            engine.replica.compaction.least_entries = _ENTRIES_BETWEEN_COMPACTIONS
            engine.replica.repacking.spare_bytes = _SPARE_BYTES
        self._scratch.at_end(engine.close)
        if config.hooks:
            engine.execute(ListEvictions())  # as a handle does that opens its own engine
        return Buffer(Handle(config, engine=engine))

    def as_async(self, buffer: Buffer) -> Buffer:
        """The same handle, with every call going through `AsyncBuffer`."""
        self._scratch.at_end((loop := Loop()).close)
        return cast(Buffer, Awaited(AsyncBuffer(_handle(buffer)), loop))

    def _factory(self) -> Callable[..., Backend]:
        return lambda *args, **options: cast(Backend, _Unreliable(self._scratch.kind(*args, **options)))

    def lose_next_reply(self, buffer: Buffer) -> None:
        cast(_Unreliable, _engine(buffer).replica.backend).loses_next_reply = True

    def field_chunks(self, buffer: Buffer) -> list[str]:
        """The keys of the stored chunks that hold updated or heavy values."""
        backend = _engine(buffer).replica.backend
        keys = list(backend.chunk_keys())
        chunks = zip(keys, backend.load(keys) if keys else [], strict=True)
        return [key for key, chunk in chunks if isinstance(content_of(chunk), FieldValues)]

    def crash(self, buffer: Buffer) -> None:
        """End it without a word to the others."""
        _engine(buffer).session.closed = True
        _engine(buffer).replica.watcher.stop()
        _engine(buffer).replica.backend.close()

    def pass_time(self, seconds: float, awake: list[Buffer]) -> None:
        for buffer in awake:
            len(buffer)  # a handle starts a timer when it sees the cause
        self._now += seconds
        for buffer in awake:
            with _engine(buffer).session:
                _engine(buffer).session.beat()
        for buffer in awake:
            with _engine(buffer).session:
                _engine(buffer).session.catch_up()
