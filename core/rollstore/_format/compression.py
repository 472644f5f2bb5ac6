"""One frame as it is stored: a byte that names the method, then the data."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollstore._base.errors import CorruptionError

_PLAIN, _LZ4, _ZSTD = b"\0", b"\1", b"\2"
_of_this_thread = threading.local()


@functools.cache
def _lz4() -> Any:
    import lz4.block

    return lz4.block


def _zstd() -> Any:
    """A context is costly to make, and serves one thread at a time."""
    if not hasattr(_of_this_thread, "library"):
        import zstandard

        _of_this_thread.compressor = zstandard.ZstdCompressor()
        _of_this_thread.decompressor = zstandard.ZstdDecompressor()
        _of_this_thread.library = zstandard
    return _of_this_thread


def compressed(frame: bytes, method: str | None) -> bytes:
    """A frame that would not get smaller stays as it is."""
    if method == "lz4" and len(frame) < 1 << 30:  # LZ4 takes less than 2 GiB
        smaller = _LZ4 + _lz4().compress(frame, store_size=False)
    elif method == "zstd":
        smaller = _ZSTD + _zstd().compressor.compress(frame)
    else:
        return _PLAIN + frame
    return smaller if len(smaller) <= len(frame) else _PLAIN + frame


def decompressed(stored: bytes | memoryview, size: int) -> bytes | memoryview:
    """Exactly `size` bytes, or else a CorruptionError. It never makes more, whatever the data claims."""
    method, frame = stored[:1], memoryview(stored)[1:]
    try:
        if method == _LZ4:
            frame = _lz4().decompress(frame, uncompressed_size=size)
        elif method == _ZSTD:
            zstd = _zstd()
            if (claimed := zstd.library.frame_content_size(frame)) != size:
                raise ValueError(f"it claims {claimed:,} bytes instead of {size:,}")
            frame = zstd.decompressor.decompress(frame)
        elif method != _PLAIN:
            raise ValueError("its method of compression is unknown")
        if len(frame) != size:
            raise ValueError(f"it has {len(frame):,} bytes instead of {size:,}")
    except (ValueError, _lz4().LZ4BlockError, _zstd().library.ZstdError) as error:
        raise CorruptionError(f"a frame is malformed: {error}") from None
    return frame


def fill_from(stored: Sequence[bytes | memoryview], numbers: np.ndarray, out: np.ndarray) -> None:
    """Decompress each of these frames into a row of `out`."""
    size, target = out.shape[1], out.reshape(-1).data
    starts: dict[int, int] = {}
    for start, number in zip(range(0, out.size, size), numbers.tolist(), strict=True):
        first = starts.setdefault(number, start)
        frame = decompressed(stored[number], size) if first == start else target[first : first + size]
        target[start : start + size] = frame
