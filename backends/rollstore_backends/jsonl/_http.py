"""A file on a web server, which need not serve ranges of it or tell its size."""

import functools
import os
import shutil
import tempfile
from typing import IO

from rollstore_backends.jsonl._objects import ObjectFiles


class HttpFiles(ObjectFiles):
    @functools.cached_property
    def _copy(self) -> IO[bytes] | None:
        """The file on the local disk, if each read of a part would download all of it."""
        with self.fs.open(self.file, cache_type="none") as remote:
            try:
                remote.seek(1)
                remote.read(1)
            except ValueError:  # how fsspec says that the server has no ranges
                pass
            else:
                return None
        copy = tempfile.TemporaryFile()  # noqa: SIM115 (until `close`)
        try:
            with self.fs.open(self.file, block_size=0) as stream:
                shutil.copyfileobj(stream, copy)
            copy.flush()
        except BaseException:
            copy.close()
            raise
        return copy

    def size(self, file: str) -> int | None:
        try:
            copy = self._copy if file == self.file else None
        except FileNotFoundError:
            return None
        return os.fstat(copy.fileno()).st_size if copy else super().size(file)

    def read(self, file: str, start: int = 0, stop: int | None = None) -> bytes:
        if file != self.file or not self._copy:
            return super().read(file, start, stop)
        stop = os.fstat(self._copy.fileno()).st_size if stop is None else stop
        return os.pread(self._copy.fileno(), stop - start, start)

    def close(self) -> None:
        if copy := vars(self).pop("_copy", None):
            copy.close()
