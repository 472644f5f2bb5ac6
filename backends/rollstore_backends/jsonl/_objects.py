"""Buffers on an object store, or any other fsspec file system that is not local, for one process.

Appending to an object rewrites it, so each change is a new, numbered segment of the journal, and the lines
of each write are a new object. A segment is created only if its number is free: that finds a second writer.
"""

import contextlib
import os
import posixpath
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import msgspec

from rollstore import ConfigError
from rollstore_backends.jsonl import _frames
from rollstore_backends.jsonl._journal import LABEL, Files, Journal, Removed
from rollstore_backends.jsonl._labels import read_label
from rollstore_backends.jsonl._ledger import Change, Ledger, Lines

_REQUEST_BYTES = 4096  # reading one more segment is taken to cost as much as this many bytes
_UPLOAD_SECONDS, _SLOWEST_BYTES_PER_SECOND = 20.0, 50_000
_SECONDS_BETWEEN_LOOKS = 1.0  # at the label, by reads, most of which need no other request
_IDENTITY_BYTES = 128  # a segment that starts with a ledger has its identity within these


class ObjectFiles(Files):
    def __init__(self, file_system: Any, file: str) -> None:
        super().__init__(file)
        self.fs = file_system
        self._trusted = "s3" not in file_system.protocol

    def size(self, file: str) -> int | None:
        try:
            return int(self.fs.size(file))
        except FileNotFoundError:
            return None

    def read(self, file: str, start: int = 0, stop: int | None = None) -> bytes:
        try:
            data = bytes(self.fs.cat_file(file, start=start or None, end=stop))
        except OSError:
            if stop is not None and (size := self.size(file)) is not None and size <= start:
                return b""  # S3 refuses a range that starts past the end
            raise
        # A server may answer a request for a range with the whole file.
        return data[start:stop] if stop is not None and len(data) > stop - start else data

    def names_in(self, folder: str) -> list[str]:
        try:
            return sorted(posixpath.basename(path.rstrip("/")) for path in self.fs.ls(folder, detail=False))
        except FileNotFoundError:
            return []

    def slots(self) -> list[str]:
        return self.names_in(self.folder)

    def claim(self, slot: str, label: bytes, ledger: Ledger) -> bool:
        self.check_conditional_writes()
        if "s3" not in self.fs.protocol:  # S3 has no folders, and would make a misspelt bucket
            for folder in ("journal", "lines"):
                self.fs.makedirs(f"{self.folder}/{slot}/{folder}", exist_ok=True)
        if not self.create(f"{self.folder}/{slot}/{LABEL}", label):
            return False
        first = _segment(f"{self.folder}/{slot}", 1)
        return not ledger.headers or self.create(first, _frames.whole_journal(1, ledger.items()))

    def check_conditional_writes(self) -> None:
        """Some stores with S3's interface accept If-None-Match, and overwrite all the same."""
        if self._trusted:
            return
        probe = f"{self.folder}/.probe-{os.urandom(8).hex()}"
        self.create(probe, b"first")
        try:
            self._trusted = not self.create(probe, b"second")
        finally:
            with contextlib.suppress(PermissionError):
                self.fs.rm_file(probe)
        if not self._trusted:
            raise ConfigError(
                "this S3 store ignores If-None-Match, so a second process could overwrite writes unnoticed. "
                "Nothing was written. Use a store or a version that has conditional writes, or a local file"
            )

    def upload(self, file: str, data: bytes, **options: Any) -> None:
        if self.fs.async_impl:  # no timeout of S3's client covers its wait for "100 Continue"
            options["timeout"] = _UPLOAD_SECONDS + len(data) / _SLOWEST_BYTES_PER_SECOND
        self.fs.pipe_file(file, data, **options)

    def create(self, file: str, data: bytes) -> bool:
        """False if the file is there with other content."""
        try:
            self.upload(file, data, mode="create")
        except FileExistsError:
            return self.read(file) == data  # the client repeats a request whose reply was lost
        return True

    def journal(self, slot: str, identity: str) -> Journal:
        journal = _journals.setdefault((self.file, identity), _ObjectJournal(self, slot, identity))
        journal.load_if_changed()
        return journal


def _segment(folder: str, number: int) -> str:
    return f"{folder}/journal/{number:012d}"


def _starts_with_ledger(segment: bytes) -> bool:
    return isinstance(next(_frames.read_frames(segment[_frames.HEAD_BYTES :]), None), Ledger)


class _ObjectJournal(Journal):
    """All the handles of a process share one."""

    def __init__(self, files: ObjectFiles, slot: str, identity: str) -> None:
        super().__init__(files, slot, identity)
        self._files, self._lock = files, threading.RLock()
        self._newest = 0
        self._bases: list[int] = []  # the segments that hold a whole ledger
        self._in_doubt = False  # a request failed, but may have landed
        self._stray: tuple[str, str] | None = None  # lines that may not have committed: a key and the part
        self._destroyed = False
        self._slot, self._looked = slot, time.monotonic()

    def _numbers(self) -> list[int]:
        return [int(name) for name in self._files.names_in(f"{self.folder}/journal") if name.isdecimal()]

    def load_if_changed(self) -> None:
        with self._lock:
            numbers = self._numbers()
            if numbers and (numbers[-1] != self._newest or self.damage):
                self._load(numbers)

    def _load(self, numbers: list[int]) -> None:
        files = [_segment(self.folder, number) for number in numbers]
        # Not `cat`, which would take brackets in the path for a pattern.
        nowhere = [None] * len(files)
        contents = self._files.fs.cat_ranges(files, nowhere, nowhere, on_error="return")
        for error in contents:
            if isinstance(error, Exception):
                raise error
        segments = dict(zip(numbers, contents, strict=True))
        self._bases = [number for number, data in segments.items() if _starts_with_ledger(data)]
        self.ledger, self.damage = Ledger(self.ledger.identity), None
        if not self._bases:
            self.note_damage(f"the start of the journal, {files[0]} or one before it, is damaged or missing")
        for number in range(self._bases[-1] if self._bases else numbers[0], numbers[-1] + 1):
            file, data = _segment(self.folder, number), segments.get(number, b"")
            if _frames.read_head(data) != (number, len(data)):
                self.note_damage(f"{file} is {'damaged' if number in segments else 'missing'}")
            self.replay(data[_frames.HEAD_BYTES :], file, _frames.HEAD_BYTES)
        self.stored_bytes = sum(len(data) + _REQUEST_BYTES for data in contents)
        self._newest = numbers[-1]

    def _is_destroyed(self, seconds_old: float = 0) -> bool:
        """Only the label tells that another process has done it. The answer may be `seconds_old`."""
        if not self._destroyed and time.monotonic() >= self._looked + seconds_old:
            label = read_label(self._files, self._slot)
            self._destroyed = label is None or label.identity != self.ledger.identity
            self._looked = time.monotonic()
        return self._destroyed

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self._lock:
            if self._is_destroyed(_SECONDS_BETWEEN_LOOKS):
                raise self.removed()
            yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._lock:
            if self._is_destroyed():
                raise self.removed()
            if self._in_doubt:
                self.load_if_changed()
                self._remove_stray_lines()
                self._in_doubt = False
            self.refuse_if_damaged()
            if not self._bases:
                self._add_segment(self.ledger)
            yield

    def _remove_stray_lines(self) -> None:
        if self._stray and self._stray[0] not in self.ledger.chunks:
            with contextlib.suppress(FileNotFoundError):
                self._files.fs.rm_file(f"{self.folder}/{self._stray[1]}")
        self._stray = None

    def _add_segment(self, item: Change | Ledger) -> None:
        self._files.check_conditional_writes()
        file = _segment(self.folder, self._newest + 1)
        data = _frames.whole_journal(self._newest + 1, item.items() if isinstance(item, Ledger) else [item])
        self._in_doubt = True
        if not self._files.create(file, data):
            self._remove_stray_lines()
            raise self._second_writer()
        # The number is also free if another process has rewritten the journal since, or destroyed it.
        if not self._still_ours():
            self._files.fs.rm_file(file)  # but not the lines: that process may have read the segment first
            raise self._second_writer()
        if isinstance(item, Ledger):
            self._bases.append(self._newest + 1)
        else:
            self.ledger.apply(item)
        self._newest += 1
        self.stored_bytes += len(data) + _REQUEST_BYTES
        self._in_doubt, self._stray = False, None

    def _still_ours(self) -> bool:
        if not self._bases:
            return not self._is_destroyed()
        try:
            start = self._files.read(_segment(self.folder, self._bases[-1]), 0, _IDENTITY_BYTES)
        except FileNotFoundError:
            return False
        return self.ledger.identity.encode() in start

    def _second_writer(self) -> ConfigError | Removed:
        if self._is_destroyed():
            self._remove_stray_lines()
            return self.removed()
        self._in_doubt, self._stray = False, None
        return ConfigError(
            "another process has changed this buffer, and JSONL on an object store is for one process at a "
            "time. Nothing was written. Open it again, or share it with `rollstore serve` or wrap_in_ray=True"
        )

    def commit(self, change: Change) -> None:
        self._add_segment(change)

    def append(
        self, header: bytes, placed: dict[str, Lines | bytes], new: dict[str, Lines], data: bytes
    ) -> None:
        if new:
            self._files.check_conditional_writes()
            part = f"lines/{self.ledger.newest + 1:012d}-{os.urandom(4).hex()}.jsonl"
            self._in_doubt, self._stray = True, (next(iter(new)), part)
            self._files.upload(f"{self.folder}/{part}", data)
            placed |= {key: msgspec.structs.replace(lines, part=part) for key, lines in new.items()}
        super().append(header, placed, new, data)

    def rewrite(self) -> None:
        self._add_segment(self.ledger)
        self.stored_bytes = self.ledger.weight
        # Bases go first, so that a process that finds a number free also finds its base gone.
        self._remove([_segment(self.folder, number) for number in self._bases[:-1]])
        del self._bases[:-1]
        self._remove([_segment(self.folder, number) for number in self._numbers() if number < self._newest])

    def _remove(self, files: list[str]) -> None:
        if any(mark in self.folder for mark in "*?["):  # `rm` is one request, but expands patterns
            for file in files:
                self._files.fs.rm_file(file)
        elif files:
            self._files.fs.rm(files)

    def destroy(self) -> None:
        self._destroyed = True
        _journals.pop((self._files.file, self.ledger.identity), None)
        label = f"{self.folder}/{LABEL}"
        self._remove([file for file in self._files.fs.find(self.folder) if file != label])
        self._remove([label])


_journals: "weakref.WeakValueDictionary[tuple[str, str], _ObjectJournal]" = weakref.WeakValueDictionary()


def _start_afresh_after_fork() -> None:
    _journals.clear()
    # Before 2025.5, fsspec waits for ever on the parent's event loop unless it is told.
    if reset := getattr(sys.modules.get("fsspec.asyn"), "reset_lock", None):
        reset()


os.register_at_fork(after_in_child=_start_afresh_after_fork)
