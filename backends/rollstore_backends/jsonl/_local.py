"""Buffers in local files, for all the processes of one machine.

Writers hold a lock. Readers need none: the head of the journal says how much of it is committed, and a
rewritten journal takes the old one's place in one step. No file stays open between calls.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import struct
import time
import zlib
from collections.abc import Iterator

import msgspec

from rollstore import CorruptionError
from rollstore_backends._locks import lock_file
from rollstore_backends.jsonl import _frames
from rollstore_backends.jsonl._foreign import is_record
from rollstore_backends.jsonl._journal import LABEL, Files, Journal
from rollstore_backends.jsonl._ledger import Append, Change, Ledger, Lines

_PENDING = struct.Struct("<QQ")  # where lines are about to go, and their size; a copy of them follows
_BLOCK = 1 << 20


class _Open:
    """A descriptor for one `with`. It costs a fraction of a file object."""

    def __init__(self, file: str, flags: int) -> None:
        self._descriptor = os.open(file, flags, 0o666)

    def __enter__(self) -> int:
        return self._descriptor

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)


def _read(descriptor: int, start: int, stop: int) -> bytes:
    parts = []
    while start < stop and (part := os.pread(descriptor, min(stop - start, 64 * _BLOCK), start)):
        parts.append(part)
        start += len(part)
    return b"".join(parts)


def _write(descriptor: int, data: bytes, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, memoryview(data)[done:], offset + done)


class LocalFiles(Files):
    def __init__(self, file: str, fsync: bool, lock_timeout: float, hidden_folder: bool) -> None:
        super().__init__(file)
        self._fsync, self.lock_timeout = fsync, lock_timeout
        parent, name = os.path.split(self.folder)
        hidden = os.path.join(parent, f".{name}")
        self._folders = (hidden, self.folder) if hidden_folder else (self.folder, hidden)

    def locate(self) -> None:
        """A folder that exists is used under either name, so that all handles share it."""
        self.folder = next(filter(os.path.isdir, self._folders), self._folders[0])

    def size(self, file: str) -> int | None:
        try:
            return os.stat(file).st_size
        except FileNotFoundError:
            return None

    def read(self, file: str, start: int = 0, stop: int | None = None) -> bytes:
        with _Open(file, os.O_RDONLY) as descriptor:
            return _read(descriptor, start, os.fstat(descriptor).st_size if stop is None else stop)

    def slots(self) -> list[str]:
        try:
            return [name for name in os.listdir(self.folder) if not name.startswith(".")]
        except FileNotFoundError:
            return []

    def claim(self, slot: str, label: bytes, ledger: Ledger) -> bool:
        draft = self.scratch_name()
        os.makedirs(draft)
        try:
            self.put(f"{draft}/{LABEL}", label)
            self.put(f"{draft}/journal", _frames.whole_journal(secrets.randbits(64), ledger.items()))
            self.put(f"{draft}/pending", b"")
            self.sync_folder(draft)
            os.rename(draft, f"{self.folder}/{slot}")
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False
            raise
        self.sync_folder(self.folder)
        self.sync_folder(os.path.dirname(self.folder))
        return True

    def journal(self, slot: str, identity: str) -> Journal:
        return _LocalJournal(self, slot, identity)

    def scratch_name(self) -> str:
        return f"{self.folder}/.{secrets.token_hex(8)}"

    def put(self, file: str, data: bytes) -> None:
        with _Open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
            _write(descriptor, data, 0)
            self.sync(descriptor)

    def sync(self, descriptor: int) -> None:
        if self._fsync:
            os.fsync(descriptor)

    def sync_folder(self, folder: str) -> None:
        if self._fsync:
            with _Open(folder, os.O_RDONLY) as descriptor:
                os.fsync(descriptor)


class _LocalJournal(Journal):
    def __init__(self, files: LocalFiles, slot: str, identity: str) -> None:
        super().__init__(files, slot, identity)
        self._files, self._journal_file = files, f"{self.folder}/journal"
        self._generation: int | None = None
        self._journal = self._pending = -1  # open inside `writing`

    def reading(self) -> contextlib.AbstractContextManager[None]:
        with self._open(self._journal_file, os.O_RDONLY) as journal:
            self._catch_up(journal)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._open(f"{self.folder}/pending", os.O_RDWR | os.O_CREAT) as self._pending:
            _locks.add(self._pending)
            try:
                lock_file(self._pending, self._files.lock_timeout, self.folder)
                with self._open(self._journal_file, os.O_RDWR) as self._journal:
                    self._catch_up(self._journal)
                    self.refuse_if_damaged()
                    yield
            finally:
                fcntl.flock(self._pending, fcntl.LOCK_UN)
                _locks.discard(self._pending)

    def _open(self, file: str, flags: int) -> _Open:
        try:
            return _Open(file, flags)
        except FileNotFoundError:
            if os.path.isdir(self.folder):
                raise CorruptionError(f"{file} is missing") from None
            raise self.removed() from None

    def _read_head(self, journal: int) -> tuple[int | None, int]:
        for pause in (0.001, 0.01, 0.1):  # a writer may be in the middle of it
            if head := _frames.read_head(os.pread(journal, _frames.HEAD_BYTES, 0)):
                return head
            time.sleep(pause)
        self.note_damage(f"{self._journal_file} is damaged at byte 0: its checksum does not match")
        return None, os.fstat(journal).st_size

    def _catch_up(self, journal: int) -> None:
        if self.damage:
            return
        generation, size = self._read_head(journal)
        follows = generation is not None and generation == self._generation and size >= self.stored_bytes
        start = self.stored_bytes if follows else _frames.HEAD_BYTES
        if start == size:
            return
        data = _read(journal, start, size)
        if start + len(data) < size:
            self.note_damage(f"{self._journal_file} has {start + len(data)} of its {size} bytes")
        self._generation = None  # after an interrupt in between, start over
        self.replay(data, self._journal_file, start)
        self.stored_bytes, self._generation = size, generation

    def commit(self, change: Change) -> None:
        generation, frame = self._generation, _frames.frame(change)
        assert generation is not None
        size, self._generation = self.stored_bytes + len(frame), None
        _write(self._journal, frame, self.stored_bytes)
        self._files.sync(self._journal)
        _write(self._journal, _frames.head(generation, size), 0)
        self._files.sync(self._journal)
        self.ledger.apply(change)
        self.stored_bytes, self._generation = size, generation

    def append(
        self, header: bytes, placed: dict[str, Lines | bytes], new: dict[str, Lines], data: bytes
    ) -> None:
        if not new:
            return super().append(header, placed, new, data)
        try:
            start, written = self._add_lines(data)
            stop, checksum = start + len(written), zlib.crc32(written, self.ledger.own_checksum)
            shift = stop - len(data)
            for key, lines in new.items():
                placed[key] = msgspec.structs.replace(
                    lines, start=lines.start + shift, stop=lines.stop + shift
                )
            self.commit(Append(self.ledger.newest + 1, header, placed, (start, stop), checksum))
        except BaseException:
            with contextlib.suppress(OSError):
                self._catch_up(self._journal)  # it may have committed after all
                self.undo_unfinished()
            raise
        if len(data) > _BLOCK:
            os.ftruncate(self._pending, 0)
        return None

    def _add_lines(self, data: bytes) -> tuple[int, bytes]:
        """Returns where they went and what was written, which starts with a line end if one was lacking."""
        size = self._files.size(self.file) or 0
        if size < self.ledger.end:
            raise CorruptionError(
                f"{self.file} has {size} of its {self.ledger.end} bytes. "
                f"To start afresh, remove {self.folder}"
            )
        if size > self.ledger.end:
            self.undo_unfinished()
        with _Open(self.file, os.O_RDWR | os.O_APPEND | os.O_CREAT) as file:
            size = os.lseek(file, 0, os.SEEK_END)
            if size and os.pread(file, 1, size - 1) != b"\n":
                data = b"\n" + data
            _write(self._pending, _PENDING.pack(size, len(data)) + data, 0)
            self._files.sync(self._pending)
            # Other software appends without the lock, so only the write itself tells where it went.
            done = os.write(file, data)
            start = os.lseek(file, 0, os.SEEK_CUR) - done
            while done < len(data):
                done += os.write(file, memoryview(data)[done:])
            self._files.sync(file)
        if not size:
            self._files.sync_folder(os.path.dirname(self.file))
        return start, data

    def undo_unfinished(self) -> None:
        start, length = _PENDING.unpack(os.pread(self._pending, _PENDING.size, 0).ljust(_PENDING.size, b"\0"))
        if not length or start < self.ledger.end:
            return
        if (self._files.size(self.file) or 0) > start:
            ours = _read(self._pending, _PENDING.size, _PENDING.size + length)
            with _Open(self.file, os.O_RDWR) as file:
                tail = _read(file, start, start + length + 64 * _BLOCK)
                if ours.startswith(tail):
                    os.ftruncate(file, start)
                else:  # other software has appended since, and its lines stay where they are
                    separator = ours.startswith(b"\n")
                    _write(file, b" " * (_own_bytes(tail, ours) - separator), start + separator)
                self._files.sync(file)
        os.ftruncate(self._pending, 0)

    def rewrite(self) -> None:
        generation = secrets.randbits(64)
        data = _frames.whole_journal(generation, self.ledger.items())
        self._files.put(f"{self._journal_file}.new", data)
        os.replace(f"{self._journal_file}.new", self._journal_file)
        self._files.sync_folder(self.folder)
        self.stored_bytes, self._generation = len(data), generation

    def destroy(self) -> None:
        self.undo_unfinished()
        size = self._files.size(self.file)
        if size is not None and self._own_lines_are_in_place():  # otherwise they may be anyone's
            self._remove_own_lines(size)
        scratch = self._files.scratch_name()
        os.rename(self.folder, scratch)
        shutil.rmtree(scratch)
        with contextlib.suppress(OSError):
            os.rmdir(self._files.folder)

    def _blocks(self, start: int, stop: int) -> Iterator[bytes]:
        return (self._files.read(self.file, at, min(at + _BLOCK, stop)) for at in range(start, stop, _BLOCK))

    def _own_lines_are_in_place(self) -> bool:
        checksum, edges = 0, [0, *(edge for span in self.ledger.foreign for edge in span), self.ledger.end]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            for block in self._blocks(start, stop):
                checksum = zlib.crc32(block, checksum)
        return checksum == self.ledger.own_checksum != 0

    def _remove_own_lines(self, size: int) -> None:
        spans = self.ledger.foreign_after(0, size)
        if not spans:
            os.remove(self.file)
        elif len(spans) == 1 and spans[0][0] == 0:
            os.truncate(self.file, spans[0][1])
        else:
            with open(f"{self.folder}/kept", "wb") as kept:
                block = b"\n"
                for start, stop in spans:
                    kept.write(b"" if block.endswith(b"\n") else b"\n")
                    for block in self._blocks(start, stop):
                        kept.write(block)
                kept.flush()
                os.fsync(kept.fileno())
            shutil.copymode(self.file, kept.name)
            os.replace(kept.name, self.file)


def _own_bytes(tail: bytes, ours: bytes) -> int:
    """How much of `ours` was written before other software appended the rest of `tail`."""
    whole = 0
    for line in ours.splitlines(keepends=True):
        if not tail.startswith(line, whole):
            mixed = tail[whole:].partition(b"\n")[0]
            if not is_record(mixed):
                # Their line starts with a brace, at the latest where the two begin to differ.
                cut = len(os.path.commonprefix([mixed, line])) + 1  # noqa: RUF071 (not paths)
                while (cut := mixed.rfind(b"{", 0, cut)) > 0:
                    if is_record(mixed[cut:]):
                        return whole + cut
            break
        whole += len(line)
    return whole


# A child that kept a copy of a locked descriptor would hold the lock after its parent was killed.
_locks: set[int] = set()


def _close_inherited_locks() -> None:
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)
