"""Keeps SQLite's "this file is in use" locks from being lost.

They are POSIX locks, which a process loses when it closes any descriptor of the file, as after copying it.
Another process would then take itself for the last user, and delete the write-ahead log from under this one.
So on Linux the same bytes are also locked in a way that belongs to one descriptor.
"""

import contextlib
import fcntl
import os
import struct
import threading
from collections import Counter
from collections.abc import Iterator

_IN_USE_BYTES = {"": (0x4000_0002, 510), "-shm": (128, 1)}  # by suffix, from SQLite's file format
_SET_LOCK = getattr(fcntl, "F_OFD_SETLK", None)

# One set of descriptors a file, since closing one would cost the other connections their POSIX locks.
_descriptors: dict[str, dict[str, int]] = {}
_connections = Counter[str]()
_guard = threading.RLock()


def connecting(file: str) -> None:
    with _guard:
        _connections[file] += 1


def hold(file: str) -> None:
    """Call it once the file is in WAL mode and has been read."""
    with _guard:
        held = _descriptors.setdefault(file, {})
        for suffix in _IN_USE_BYTES if _SET_LOCK else ():
            with contextlib.suppress(OSError):  # SQLite's own locks still stand
                if suffix not in held:
                    held[suffix] = os.open(file + suffix, os.O_RDONLY)
                _lock(held[suffix], suffix, fcntl.F_RDLCK)


@contextlib.contextmanager
def disconnecting(file: str) -> Iterator[None]:
    """The last connection must find the bytes free, to merge the log into the file as it closes."""
    with _guard:
        _connections[file] -= 1
        held = {}
        if not _connections[file]:
            del _connections[file]
            held = _descriptors.pop(file, {})
        try:
            for suffix, descriptor in held.items():
                with contextlib.suppress(OSError):
                    _lock(descriptor, suffix, fcntl.F_UNLCK)
            yield
        finally:
            for descriptor in held.values():
                os.close(descriptor)


def _lock(descriptor: int, suffix: str, kind: int) -> None:
    assert _SET_LOCK is not None
    fcntl.fcntl(descriptor, _SET_LOCK, struct.pack("hhqqi4x", kind, os.SEEK_SET, *_IN_USE_BYTES[suffix], 0))
