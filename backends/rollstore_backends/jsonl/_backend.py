"""The backend contract, on a journal and a file of lines."""

import contextlib
import os
import secrets
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from rollstore import Backend, Chunk, ConfigError, CorruptionError
from rollstore.plugins import require
from rollstore_backends._options import seconds
from rollstore_backends.jsonl import _foreign, _lines
from rollstore_backends.jsonl._http import HttpFiles
from rollstore_backends.jsonl._journal import FIRST, LABEL, Files, Journal, Removed
from rollstore_backends.jsonl._labels import new_label, read_label, slot_for
from rollstore_backends.jsonl._ledger import Drop, Lines, Offer, Span, Trim
from rollstore_backends.jsonl._local import LocalFiles
from rollstore_backends.jsonl._objects import ObjectFiles

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")
# The engine retries too, and a server that is down must be reported within seconds.
_S3_CLIENT = {"connect_timeout": 3, "retries": {"max_attempts": 1}}


class JsonlBackend(Backend):
    """One record a line, with the bookkeeping in a folder beside the file.

    Options: `storage_options` for fsspec; `max_line_bytes`, the longest line of other software to read;
    and for local files `fsync`, to survive a power cut, `lock_timeout` in seconds, and `hidden_folder`, to
    start the name of a new folder with a dot.
    """

    durable = True
    sharing: Literal["process", "host"] = "host"
    frees_records = False  # their lines stay in the file
    keeps_bytes = False

    def __init__(
        self,
        path: str,
        name: str,
        *,
        create: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        fsync: bool = False,
        lock_timeout: float = 30,
        max_line_bytes: int = 256 << 20,
        hidden_folder: bool = False,
    ) -> None:
        super().__init__(path, name)
        lock_timeout = seconds("lock_timeout", lock_timeout)
        if not isinstance(storage_options, Mapping | None):
            raise ConfigError("the option storage_options must be a mapping")
        for option, value in {"fsync": fsync, "hidden_folder": hidden_folder}.items():
            if not isinstance(value, bool):
                raise ConfigError(f"the option {option} must be true or false, got {value!r}")
        if not isinstance(max_line_bytes, int) or max_line_bytes <= 0:
            raise ConfigError(
                f"the option max_line_bytes must be a whole number above 0, got {max_line_bytes!r}"
            )
        if path.lower().endswith(_COMPRESSED):
            raise ConfigError("a compressed file cannot be a buffer: unpack it, or use rollstore import")
        self._files = self._files_at(path, dict(storage_options or {}), fsync, lock_timeout, hidden_folder)
        self._max_line_bytes = max_line_bytes
        self._start_draft()
        self._offered: tuple[Lines, Chunk] | None = None
        self._last_placed: dict[str, Lines | bytes] = {}
        if not self._find() and create:
            self._store()

    def _files_at(
        self, path: str, options: dict[str, Any], fsync: bool, lock_timeout: float, hidden_folder: bool
    ) -> Files:
        scheme, separator, _ = path.partition("://")
        if separator and scheme != "jsonl":
            import fsspec  # only here, since it takes a tenth of a second
            from fsspec.implementations.local import LocalFileSystem

            if scheme in ("s3", "s3a"):
                require("s3fs", "JSONL on S3")
                options["config_kwargs"] = _S3_CLIENT | options.get("config_kwargs", {})
            try:
                file_system, path = fsspec.url_to_fs(path, **{**options, "use_listings_cache": False})
            except (ImportError, ValueError) as error:
                raise ConfigError(f"fsspec cannot open it: {error}") from None
            if not isinstance(file_system, LocalFileSystem):
                self.sharing, self.durable = "process", scheme != "memory"
                return (HttpFiles if scheme in ("http", "https") else ObjectFiles)(file_system, path)
        self.path = self.file_path(path)
        if os.path.exists(self.path) and not os.path.isfile(self.path):
            raise ConfigError(f"{self.path} is not a regular file")
        return LocalFiles(self.path, fsync, lock_timeout, hidden_folder)

    def _start_draft(self) -> None:
        """Until the buffer is stored, its journal is in memory, so that a look at a file leaves no trace."""
        self._journal = Journal(self._files, FIRST, secrets.token_hex(16))
        self._stored = self._opening = False

    def _find(self) -> bool:
        """Follow the stored buffer of this name, if there is one."""
        self._files.locate()
        self._free_slot = FIRST
        for slot in (FIRST, slot_for(self.name)):
            label = read_label(self._files, slot)
            if label and label.name == self.name:
                self._journal, self._stored = self._files.journal(slot, label.identity), True
                return True
            if label and slot != FIRST:
                raise CorruptionError(f"{self._files.folder}/{slot} holds another buffer, {label.name!r}")
            if label:
                self._free_slot = slot_for(self.name)
        return False

    def _current(self) -> Journal:
        if not self._stored and not self._opening and not self._journal.ledger.headers:
            self._find()
        return self._journal

    def _store(self) -> None:
        self._files.locate()
        ledger = self._journal.ledger
        label = new_label(self.name, ledger.identity)
        if ledger.headers and not self._files.claim(FIRST, label, ledger):
            raise ConfigError(
                "this handle has only looked at the file, and another has made it a buffer since. Nothing "
                "was changed. Open it again; with create=True, handles share it from the start"
            )
        while not self._find():
            slot = self._free_slot
            if not self._files.claim(slot, label, ledger) and not read_label(self._files, slot):
                raise CorruptionError(f"{self._files.folder}/{slot}/{LABEL} is missing")

    def _check_file(self) -> None:
        """Refuse a file that was removed or replaced. While records are left, reading them will tell."""
        journal = self._journal
        with journal.reading():
            if (last := journal.ledger.last) is None:
                return
            if self._files.size(journal.file) is None:
                what = "is missing"
            elif any(isinstance(at, Lines) for at in journal.ledger.chunks.values()):
                return
            elif zlib.crc32(self._files.read(journal.file, last.start, last.stop)) != last.checksum:
                what = f"has changed in bytes {last.start} to {last.stop}"
            else:
                return
        raise CorruptionError(f"{journal.file} {what}. To start afresh, remove {journal.folder}")

    def append(self, header: bytes, chunks: Mapping[str, Chunk]) -> int:
        position = self._append(header, chunks, None)
        assert position is not None
        return position

    def append_after(
        self, known: tuple[int, bytes], header: bytes, chunks: Mapping[str, Chunk], limit: int
    ) -> list[tuple[int, bytes]] | None:
        try:
            if self._append(header, chunks, known) is None:
                return None
        except Removed:
            return None
        return self.headers(known[0], limit)

    def _append(
        self, header: bytes, chunks: Mapping[str, Chunk], known: tuple[int, bytes] | None
    ) -> int | None:
        """The position, or None if the log lacks `known`."""
        placed, new, data = self._encode(chunks)
        if known:
            self._current()
        if not self._stored and not self._opening:
            if known and not self._journal.ledger.holds(known):
                return None  # before a folder is made
            self._store()
        journal = self._journal
        with journal.writing():
            if known and not journal.ledger.holds(known):
                return None
            # A retry brings its keys again, and their lines must not be written twice.
            if stored := {key for key in chunks if key in journal.ledger.chunks}:
                placed, new, data = self._encode({k: c for k, c in chunks.items() if k not in stored})
            journal.append(header, placed, new, data)
            self._last_placed = {key: at for key, at in placed.items() if isinstance(at, Lines)}
            return journal.ledger.newest

    def _encode(
        self, chunks: Mapping[str, Chunk]
    ) -> tuple[dict[str, Lines | bytes], dict[str, Lines], bytes]:
        """The chunks that need no lines written, those that do, and their lines."""
        placed: dict[str, Lines | bytes] = {}
        new, parts, size = {}, [], 0
        for key, chunk in chunks.items():
            if self._offered and chunk is self._offered[1]:
                placed[key] = self._offered[0]
            elif key in self._last_placed:  # a retry, though the records may have been taken since
                placed[key] = self._last_placed[key]
            elif records := chunk.records():
                data, hints = _lines.encode(records)
                new[key] = Lines(size, size + len(data), zlib.crc32(data), hints)
                parts.append(data)
                size += len(data)
            else:
                placed[key] = chunk.to_bytes(key)
        return placed, new, b"".join(parts)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Journal]:
        """A buffer that was destroyed reads as empty."""
        journal = self._current()
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(journal.reading())
            except Removed:
                journal = Journal(self._files, FIRST, "")
            yield journal

    def headers(self, start: int, limit: int) -> list[tuple[int, bytes]]:
        with self._reading() as journal:
            headers, first = journal.ledger.headers, max(start, journal.ledger.first)
            positions = range(first, min(first + limit, journal.ledger.newest + 1))
            page = [(position, headers[position]) for position in positions if position in headers]
            if len(page) < limit:  # so salvage gets the intact headers, and no engine reaches the end
                journal.refuse_if_damaged()
            return page

    def chunk_keys(self) -> list[str]:
        with self._reading() as journal:
            return list(journal.ledger.chunks)

    def load(self, keys: Sequence[str]) -> list[Chunk | None]:
        with self._reading() as journal:
            found = [journal.ledger.chunks.get(key) for key in keys]
            if None in found:
                journal.refuse_if_damaged()
        return [None if at is None else self._chunk(key, at) for key, at in zip(keys, found, strict=True)]

    def _chunk(self, key: str, at: Lines | bytes) -> Chunk:
        if isinstance(at, bytes):
            return Chunk.from_bytes(key, at)
        file = f"{self._journal.folder}/{at.part}" if at.part else self._journal.file
        try:
            data = self._files.read(file, at.start, at.stop)
        except FileNotFoundError:
            raise CorruptionError(f"{file}, which holds chunk {key}, is missing") from None
        if len(data) < at.stop - at.start:
            raise CorruptionError(f"{file} was cut short: it ends before byte {at.stop}, in chunk {key}")
        if zlib.crc32(data) != at.checksum:
            first = _foreign.line_number(self._files, file, at.start)
            raise CorruptionError(
                f"{file} is damaged or was edited in lines {first} to {first + len(data.splitlines()) - 1} "
                f"(bytes {at.start} to {at.stop}, chunk {key}): their checksum does not match"
            )
        return (
            _foreign.chunk_of(data) if at.hints is None else Chunk.from_records(_lines.decode(data, at.hints))
        )

    def trim(self, position: int) -> None:
        journal = self._current()
        with contextlib.suppress(Removed), journal.writing():
            if (position := min(position, journal.ledger.newest)) > journal.ledger.first:
                journal.free(Trim(position))

    def drop(self, keys: Sequence[str]) -> None:
        journal = self._current()
        with contextlib.suppress(Removed), journal.writing():
            if held := [key for key in dict.fromkeys(keys) if key in journal.ledger.chunks]:
                journal.free(Drop(held))

    def unlogged(self) -> Iterator[tuple[str, Chunk]]:
        journal, logged = self._current(), None
        self._check_file()
        # The engine asks for more only if the last chunk went in, so only then does the offer move on.
        while (self._stored or self._free_slot == FIRST) and (offered := self._offer(journal, logged)):
            self._offered, self._opening = offered, not self._stored
            logged = (offered[0].start, offered[0].stop)
            yield f"byte {logged[0]}", offered[1]
        self._offered, self._opening = None, False

    def _offer(self, journal: Journal, logged: Span | None) -> tuple[Lines, Chunk] | None:
        def waiting() -> list[Span]:
            start, stop = offer = journal.ledger.offer
            if start < stop and offer != logged:
                return [offer]
            return journal.ledger.foreign_after(stop, self._files.size(journal.file) or 0)

        with journal.reading():
            if logged is None and not waiting():
                return None
        with journal.writing():
            journal.undo_unfinished()
            found = _foreign.ForeignLines(self._files, journal.file, self._max_line_bytes).first_chunk(
                waiting()
            )
            span = (found[0].start, found[0].stop) if found else (journal.ledger.offer[1],) * 2
            if span != journal.ledger.offer:
                journal.commit(Offer(span))
            return found

    def names(self) -> list[str]:
        self._files.locate()
        labels = (read_label(self._files, slot) for slot in self._files.slots())
        return sorted(label.name for label in labels if label)

    def destroy(self) -> None:
        journal = self._current()
        try:
            with journal.writing():
                journal.destroy()
        except Removed:
            if self.name in self.names():  # a new buffer, which is not this handle's to destroy
                raise
        self._start_draft()
        self._last_placed = {}

    def close(self) -> None:
        self._files.close()
