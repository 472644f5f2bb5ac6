"""Keeps what a first pass has read on disk for a second one."""

import contextlib
import io
import pickle
import tempfile
from collections.abc import Iterator
from typing import IO, Any


class Spool:
    """Its file has no name and holds only what this process put there, so it is safe to unpickle."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._count = 0

    def add(self, item: Any) -> int:
        """Returns the place from which `at` reads it."""
        place = self._file.seek(0, io.SEEK_END)
        pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
        self._count += 1
        return place

    def at(self, place: int) -> Any:
        self._file.seek(place)
        return pickle.load(self._file)

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))


@contextlib.contextmanager
def spool() -> Iterator[Spool]:
    with tempfile.TemporaryFile() as file:
        yield Spool(file)
