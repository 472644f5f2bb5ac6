"""Memory that a server shares with the clients on its host, so that payloads need not pass through it.

It is an anonymous file. That takes no room in /dev/shm, and the system frees it when its last user has gone,
however they ended. The server hands out slots, and clients copy in and out. Nobody takes a lock: a slot
starts with a token that the server clears before the slot is used again. A reader checks it after copying.
"""

import contextlib
import fcntl
import mmap
import os
import secrets
import struct
import time
import weakref
from typing import Any

from rollstore._service.messages import MemoryName, Slot

HEAD_BYTES = 64
MOST_SLOT_BYTES = 1 << 30
"""Also the size of one mapping. Slots are aligned to their size, so none lies in two."""

_HEAD = struct.Struct("<QQ")  # the token, and the slot's size
_FILE_BYTES = 1 << 43  # only what is written takes memory. More would use up the mappings of a process
_KEPT_SECONDS = 10.0  # the pages of a free slot, since new ones cost more than the copy into them
_PIECES_PER_WRITE = 1024
_POPULATE_WRITE = 23  # Python has no name for it


class SharedMemory:
    def __init__(self, name: MemoryName, descriptor: int) -> None:
        self.name, self._descriptor = name, descriptor
        self._mappings: dict[int, mmap.mmap] = {}
        self._mapped_bytes: dict[int, int] = {}  # of each slot that this process has written to
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def of_server(cls, name: MemoryName) -> "SharedMemory":
        """Raises OSError unless the server is a process of this host that this user may look into."""
        path = f"/proc/{name.process:d}/fd/{name.descriptor:d}"
        if not os.readlink(path).startswith(f"/memfd:rollstore-{name.label} "):
            raise FileNotFoundError("the server is on another host, or in another container")
        memory = cls(name, os.open(path, os.O_RDWR))
        memory.mapping(0)
        return memory

    def mapping(self, offset: int) -> mmap.mmap:
        start = offset - offset % MOST_SLOT_BYTES
        if start not in self._mappings:
            self._mappings[start] = mmap.mmap(self._descriptor, MOST_SLOT_BYTES, offset=start)
        return self._mappings[start]

    def write(self, slot: Slot, pieces: list[Any], size: int) -> None:
        mapping, offset = self.mapping(slot.offset), slot.offset % MOST_SLOT_BYTES
        if size > self._mapped_bytes.get(slot.offset, 0):
            try:  # all pages in one call, which costs far less than a fault for each
                mapping.madvise(_POPULATE_WRITE, offset, HEAD_BYTES + size)
            except OSError:  # for lack of memory, or before Linux 5.14
                self._write_to_file(slot, pieces, size)
                return
            self._mapped_bytes[slot.offset] = size
        offset += HEAD_BYTES
        for piece in pieces:
            end = offset + memoryview(piece).nbytes
            mapping[offset:end] = piece
            offset = end

    def _write_to_file(self, slot: Slot, pieces: list[Any], size: int) -> None:
        offset = slot.offset + HEAD_BYTES
        for start in range(0, len(pieces), _PIECES_PER_WRITE):
            offset += os.pwritev(self._descriptor, pieces[start : start + _PIECES_PER_WRITE], offset)
        if offset != slot.offset + HEAD_BYTES + size:
            raise OSError("the shared memory is full")

    def view(self, offset: int, size: int) -> memoryview:
        start = offset % MOST_SLOT_BYTES
        return memoryview(self.mapping(offset))[start + HEAD_BYTES : start + size]

    def size_if_holds(self, offset: int, token: int) -> int:
        """The size of the slot if it still holds what the token stands for, or else 0."""
        # With a system call, which no processor moves ahead of the copy that came before it.
        found, size = _HEAD.unpack(os.pread(self._descriptor, _HEAD.size, offset))
        return int(size) if found == token else 0

    def release_all(self) -> None:
        for mapping in self._mappings.values():
            mapping.madvise(mmap.MADV_REMOVE)

    def label(self, slot: Slot, token: int) -> None:
        os.pwrite(self._descriptor, _HEAD.pack(token, slot.size), slot.offset)


class Slots:
    """The server's side. Sizes are powers of two."""

    def __init__(self) -> None:
        """Raises OSError where the system has no such memory."""
        if not hasattr(os, "memfd_create"):
            raise OSError("it needs Linux")
        label = secrets.token_hex(8)
        descriptor = os.memfd_create(f"rollstore-{label}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        self.memory = SharedMemory(MemoryName(os.getpid(), descriptor, label), descriptor)
        os.ftruncate(descriptor, _FILE_BYTES)
        # A client that made the file shorter would crash whoever read beyond its end.
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
        self.memory.mapping(0)
        weakref.finalize(self, self.memory.release_all)  # even if clients still have the file open
        self._end = 0
        self._free: dict[int, list[tuple[float, int]]] = {}  # by size: when each was freed, and its offset
        self._released_up_to = 0.0

    def take(self, least: int) -> Slot:
        size = max(1 << (least + HEAD_BYTES - 1).bit_length(), mmap.PAGESIZE)
        if free := self._free.get(size):
            offset = free.pop()[1]
        else:
            offset = self._end + -self._end % size
            if offset + size > _FILE_BYTES:
                raise OSError("the shared memory is used up")
            self.memory.mapping(offset)
            self._end = offset + size
        return Slot(self.memory.name.label, offset, size, secrets.randbits(62) + 1)

    def free(self, slot: Slot) -> None:
        """For a slot that its writer has finished with."""
        self.memory.label(slot, 0)
        self._free.setdefault(slot.size, []).append((time.monotonic(), slot.offset))

    def release_idle(self) -> None:
        start, self._released_up_to = self._released_up_to, time.monotonic() - _KEPT_SECONDS
        for size, free in self._free.items():
            for freed, offset in free:
                if start <= freed < self._released_up_to:
                    self._release_pages(offset, size)

    def abandon(self, slot: Slot) -> None:
        """For a slot whose writer may only be paused. It is never given out again."""
        self._release_pages(slot.offset, slot.size)

    def _release_pages(self, offset: int, size: int) -> None:
        with contextlib.suppress(OSError):
            self.memory.mapping(offset).madvise(mmap.MADV_REMOVE, offset % MOST_SLOT_BYTES, size)
