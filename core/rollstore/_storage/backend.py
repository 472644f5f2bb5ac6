"""What storage must do to hold a buffer."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from rollstore._base.errors import ConfigError
from rollstore._base.secrets import redact
from rollstore._storage.chunk import Chunk

Sharing = Literal["private", "process", "host", "network"]


class Backend(ABC):
    """An ordered log of headers with a store of chunks, for one named buffer.

    Each handle opens its own backend and makes one call at a time, except that `wait` may run beside
    the others. Raise whatever the driver raises: the engine retries for a few seconds, and then turns it
    into a BackendError. A ConfigError, RecordError or CorruptionError is passed on at once.
    """

    durable: bool = False
    """Whether an append that has returned survives the death of the process."""

    sharing: Sharing = "process"
    """Who may open the same buffer. A private backend has one handle, so the engine logs nothing to it."""

    frees_records: bool = True
    """Whether `drop` gives back the space of a chunk's records. If not, moving records would only add to
    it.
    """

    keeps_bytes: bool = True
    """Whether it keeps `Chunk.to_bytes` for records. If it keeps only `Chunk.records()`, sharing frames and
    compressing them would save nothing, so their chunks are cut as usual."""

    shows: Literal["records", "scalars", "nothing"] = "records"
    """How much of `Chunk.records()` the storage shows to other software. What it does not show may be kept
    in chunks of its own if it is heavy, so that a read of other fields need not load it."""

    _last_wait: tuple[int, float] = (-1, 0.0)

    def __init__(self, path: str, name: str, *, create: bool = True) -> None:
        """Open the buffer `name`. With `create=False`, make nothing. Further keywords are the `options`.

        Set `self.path` to a form that finds the same storage from another working directory.
        """
        self.path = path
        self.name = name

    @abstractmethod
    def append(self, header: bytes, chunks: Mapping[str, Chunk]) -> int:
        """Add the header to the log and return its position.

        Positions count up from 1, without gaps, in commit order. The chunks are stored before or with
        the header. Keys are short ASCII; a retry may bring the same key with the same content again.
        """

    @abstractmethod
    def headers(self, start: int, limit: int) -> Sequence[tuple[int, bytes]]:
        """The first kept headers at `start` or later, in order, with their positions.

        It gives `limit` of them if there are that many, for a `limit` of up to 1,024. Only a page that has
        two headers and 64 KiB may end early, and where it ends must depend only on the headers.
        """

    @abstractmethod
    def load(self, keys: Sequence[str]) -> Sequence[Chunk | None]:
        """The chunks in the order asked for, with None for a missing one."""

    @abstractmethod
    def trim(self, position: int) -> None:
        """Free the headers before `position`, but never the newest. Idempotent."""

    @abstractmethod
    def drop(self, keys: Sequence[str]) -> None:
        """Free these chunks. Idempotent."""

    def append_and_read(
        self, header: bytes, chunks: Mapping[str, Chunk], start: int, limit: int
    ) -> Sequence[tuple[int, bytes]]:
        """`append`, then `headers`. Override it to save a round trip."""
        self.append(header, chunks)
        return self.headers(start, limit)

    def append_after(
        self, known: tuple[int, bytes], header: bytes, chunks: Mapping[str, Chunk], limit: int
    ) -> Sequence[tuple[int, bytes]] | None:
        """`append_and_read` from the position of `known`, but only if the log still holds that very header.

        Otherwise store nothing and return None: the log was trimmed, or belongs to a new buffer of this
        name. This default looks first. Override it to look and append in one atomic step.
        """
        if [tuple(found) for found in self.headers(known[0], 1)] != [known]:
            return None
        return self.append_and_read(header, chunks, known[0], limit)

    def append_many(
        self, known: tuple[int, bytes], entries: Sequence[tuple[bytes, Mapping[str, Chunk]]], limit: int
    ) -> Sequence[tuple[int, bytes]] | None:
        """`append_after` for several headers, each with its chunks, in order. Only a server calls it.

        This default appends one at a time. Override it to store them all in one commit.
        """
        if self.append_after(known, *entries[0], limit) is None:
            return None
        for header, chunks in entries[1:]:
            self.append(header, chunks)
        return self.headers(known[0], limit)

    def load_ranges(self, ranges: Mapping[str, tuple[Sequence[int], Sequence[int]]]) -> Mapping[str, bytes]:
        """By key, slices of the chunk's bytes, joined. They come as starts and stops, and may pass the end.

        Override it so that samples read single records. A chunk that is left out, as this default leaves
        all, is loaded whole. The engine checks the bytes itself.
        """
        return {}

    def wait(self, position: int, timeout: float) -> None:
        """Return once there may be a header after `position`, and within `timeout` seconds.

        This default only sleeps, for longer as the log stays still. Override it with a blocking read.
        """
        last_position, last_pause = self._last_wait
        pause = min(2 * last_pause, 0.02) if position == last_position else 0.0005
        self._last_wait = (position, pause)
        time.sleep(min(pause, timeout))

    def unlogged(self) -> Iterator[tuple[str, Chunk]]:
        """Records that other software put in this storage, each chunk with a label that never changes.

        On opening, the engine passes each of these very objects to `append`, once for each label.
        """
        return iter(())

    def names(self) -> Sequence[str]:
        """The buffers in this storage, where it can list them."""
        return []

    def chunk_keys(self) -> Sequence[str]:
        """The keys of the stored chunks, where it can list them. Salvage needs them if the log is damaged."""
        return []

    def shrink(self) -> None:  # noqa: B027 (optional)
        """Hand the space that `trim` and `drop` have freed to the system, when `Buffer.compact` asks."""

    def destroy(self) -> None:
        """Remove this buffer and leave the others."""
        raise NotImplementedError(f"{type(self).__name__} cannot remove a buffer")

    def close(self) -> None:  # noqa: B027 (optional)
        """Let go of connections and files."""

    @staticmethod
    def file_path(path: str) -> str:
        """The absolute file name in a plain path, `scheme:///relative` or `scheme:////absolute`."""
        _, separator, rest = path.partition("://")
        if not path or (separator and (not rest.startswith("/") or rest == "/")):
            raise ConfigError(
                f"path {redact(path)!r} names no file: use a path, scheme:///relative or scheme:////absolute"
            )
        return os.path.realpath(os.path.expanduser(rest[1:] if separator else path))
