"""A folder or zip file, as a layout sees it."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import IO, Any

from rollstore_contrib.data._arrays import Arrays
from rollstore_contrib.data._format import Source
from rollstore_contrib.data._gathering import blamed, plain_blocks
from rollstore_contrib.data._table import Table

Opener = Callable[[str], contextlib.AbstractContextManager[IO[bytes]]]
Reader = Callable[[Source], Iterator[Any]]


class Folder:
    """`paths` lists the files at any depth, relative to the folder, with `part-2` before `part-10`."""

    def __init__(self, paths: list[str], source: Source, opener: Opener, reader: Reader) -> None:
        self.paths = paths
        self.source = source
        self._known = set(paths)
        self._opener, self._reader = opener, reader

    def __contains__(self, path: str) -> bool:
        return path in self._known

    def open(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """A binary, seekable file. Only those in `paths` can be opened, whatever the data set names."""
        if path not in self._known:
            raise ValueError(f"the file {path} is missing")
        return self._opener(path)

    def json(self, path: str) -> Any:
        with self._source(path) as source:
            return json.load(source.file)

    @contextlib.contextmanager
    def table(self, path: str) -> Iterator[Table]:
        """The rows of a file in any known format."""
        with (
            self._source(path) as source,
            contextlib.closing(plain_blocks(self._reader(source), source)) as b,
        ):
            yield Table(b, source)

    @contextlib.contextmanager
    def arrays(self, path: str) -> Iterator[Arrays]:
        """The arrays of an HDF5 or NPZ file."""
        with self._source(path) as source, contextlib.closing(self._reader(source)) as items:  # type: ignore[type-var]
            yield next(items)

    @contextlib.contextmanager
    def _source(self, path: str) -> Iterator[Source]:
        with self.open(path) as file:
            source = Source(f"{self.source.name}/{path}", file, self.source.options)
            with blamed(source):
                yield source
