"""Pixels from JPEG and PNG files, and from video."""

import contextlib
import io
import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from rollstore.plugins import require
from rollstore_contrib.data import Source

JPEG = b"\xff\xd8\xff"


def _pillow() -> Any:
    return require("PIL.Image", "reading or writing images")


def pixels(data: bytes | np.ndarray, source: Source) -> np.ndarray:
    file = io.BytesIO(data if isinstance(data, bytes) else data.tobytes())
    with _pillow().open(file, formats=("JPEG", "PNG")) as image:
        source.options.limits.check("decompressed_bytes", 4 * math.prod(image.size), "an image")
        return np.asarray(image)


def png(image: np.ndarray) -> bytes:
    _pillow().fromarray(image).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


class Images:
    """Encoded images as an array for `Arrays`, which decodes only the rows that are asked for."""

    def __init__(self, encoded: Any, source: Source, shape: tuple[int, ...] | None = None) -> None:
        self._encoded, self._source = encoded, source
        first = pixels(encoded[0], source)
        self.shape, self.dtype = (len(encoded), *(shape or first.shape)), first.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.stack([pixels(data, self._source).reshape(self.shape[1:]) for data in self._encoded[rows]])


class Video:
    """Gives the frames of an MP4 file by their times. It is fastest if those ascend."""

    def __init__(self, file: IO[bytes], stack: contextlib.ExitStack, tolerance: float) -> None:
        # The format is fixed, because some others are lists of files or addresses to open.
        self._container = stack.enter_context(require("av", "reading videos").open(file, "r", format="mp4"))
        self._stream, self._tolerance = self._container.streams.video[0], tolerance
        self._frames: Iterator[Any] = iter(())
        self._time = math.inf

    def frame_at(self, time: float) -> np.ndarray:
        if not self._time + self._tolerance < time < self._time + 1:
            self._container.seek(int(time / self._stream.time_base), stream=self._stream)
            self._frames = self._container.decode(self._stream)
        frame = next((frame for frame in self._frames if frame.time > time - self._tolerance), None)
        if frame is None or frame.time > time + self._tolerance:
            raise ValueError(f"it has no frame at {time:.3f} s")
        self._time = frame.time
        return np.asarray(frame.to_ndarray(format="rgb24"))
