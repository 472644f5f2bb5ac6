"""Frames in memory, each once. The pool knows their numbers, and a holder has their bytes."""

import contextlib
import mmap
from array import array
from typing import Generic, Protocol, TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from rollstore._format.compression import compressed, decompressed, fill_from
from rollstore._records import targets
from rollstore._records.frames import Frames

_HUGE_PAGE = 2 << 20
_BOOKKEEPING_BYTES = 128  # about what the pool itself needs for a frame


class Holder(Frames, Protocol):
    nbytes: int

    def put(self, number: int, frame: bytes) -> None:
        """The number is one that was dropped, or the lowest that was never used."""

    def holds(self, number: int, frame: bytes) -> bool: ...

    def drop(self, number: int) -> None: ...


class FrameArray:
    """Frames of one size as the rows of one array, so that a read is one `take`."""

    def __init__(self, frame_bytes: int) -> None:
        self.rows = np.empty((0, frame_bytes), np.uint8)
        self.nbytes = 0
        self._memory = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)

    def _grow(self) -> None:
        """How many frames the records will share is unknown. A map can grow without a second copy."""
        count, frame_bytes = self.rows.shape
        size = (count + count // 4 + 1) * frame_bytes
        size += -size % (_HUGE_PAGE if size > _HUGE_PAGE else mmap.PAGESIZE)
        self.rows = np.empty((0, frame_bytes), np.uint8)  # a map that has a view cannot move
        try:
            self._memory.resize(size)
        except (BufferError, SystemError):  # only Linux can resize one
            old, self._memory = self._memory, mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            self._memory.write(old)
        finally:
            count = len(self._memory) // frame_bytes
            self.rows = np.frombuffer(self._memory, np.uint8, count * frame_bytes).reshape(count, frame_bytes)
        with contextlib.suppress(AttributeError, OSError):
            self._memory.madvise(
                mmap.MADV_HUGEPAGE
            )  # as NumPy asks for its arrays; it saves a fifth of a read

    def put(self, number: int, frame: bytes) -> None:
        if number == len(self.rows):
            self._grow()
        self.rows[number].data[:] = frame
        self.nbytes += len(frame)

    def holds(self, number: int, frame: bytes) -> bool:
        return bool(self.rows[number].tobytes() == frame)

    def drop(self, number: int) -> None:
        self.nbytes -= self.rows.shape[1]

    def fill(self, numbers: np.ndarray, out: np.ndarray) -> None:
        targets.take_into(self.rows, numbers, out)


class FrameList:
    """Frames of any size, as `compression` stores them."""

    def __init__(self, method: str | None) -> None:
        self.method = method
        self.stored: list[bytes] = []
        self.nbytes = 0
        self._sizes = array("q")

    def put(self, number: int, frame: bytes) -> None:
        stored = compressed(frame, self.method)
        if number == len(self.stored):
            self.stored.append(b"")
            self._sizes.append(0)
        self.stored[number], self._sizes[number] = stored, len(frame)
        self.nbytes += len(stored)

    def holds(self, number: int, frame: bytes) -> bool:
        return (
            self._sizes[number] == len(frame)
            and bytes(decompressed(self.stored[number], len(frame))) == frame
        )

    def drop(self, number: int) -> None:
        self.nbytes -= len(self.stored[number])
        self.stored[number] = b""

    def fill(self, numbers: np.ndarray, out: np.ndarray) -> None:
        fill_from(self.stored, numbers, out)


_Holder = TypeVar("_Holder", bound=Holder)


class FramePool(Generic[_Holder]):
    """Counts the uses of each frame, and frees it after the last."""

    def __init__(self, holder: _Holder) -> None:
        self.holder = holder
        self._number_of: dict[int, int] = {}  # by digest
        self._digests, self._uses = array("q"), array("q")
        self._free: list[int] = []
        self.added = 0  # counts equal frames too

    @property
    def nbytes(self) -> int:
        return self.holder.nbytes + _BOOKKEEPING_BYTES * (len(self._uses) - len(self._free))

    def add(self, frames: np.ndarray) -> np.ndarray:
        """The number of each row of bytes. A digest only says which frame to compare it with."""
        numbers = []
        for frame in map(np.ndarray.tobytes, frames):
            digest = xxh3_64_intdigest(frame) >> 4  # Python keeps 60 bits in a smaller object
            number = self._number_of.get(digest)
            if number is None or not self.holder.holds(number, frame):
                number = self._add_new(frame, digest)
            self._uses[number] += 1
            numbers.append(number)
        self.added += len(numbers)
        return np.array(numbers, np.int32)

    def _add_new(self, frame: bytes, digest: int) -> int:
        number = self._free[-1] if self._free else len(self._uses)
        self.holder.put(number, frame)
        if self._free:
            self._digests[self._free.pop()] = digest
        else:
            self._digests.append(digest)
            self._uses.append(0)
        self._number_of[digest] = number
        return number

    def release(self, numbers: np.ndarray) -> None:
        for number in numbers.ravel().tolist():
            self._uses[number] -= 1
            if not self._uses[number]:
                self._number_of.pop(self._digests[number], None)
                self.holder.drop(number)
                self._free.append(number)
