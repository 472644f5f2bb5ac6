"""Named arrays: NumPy's NPZ, and HDF5."""

import contextlib
import math
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from rollstore import ConfigError
from rollstore.plugins import require
from rollstore_contrib.data._arrays import Arrays
from rollstore_contrib.data._cells import npy_header
from rollstore_contrib.data._format import Format, Source


class Npz(Format):
    suffixes = (".npz",)

    def read(self, source: Source) -> Iterator[Arrays]:
        with zipfile.ZipFile(source.file) as archive, contextlib.ExitStack() as stack:
            size = sum(member.file_size for member in archive.infolist())
            source.options.limits.check("archive_bytes", size, "the archive")
            files = {name.removesuffix(".npy"): archive.open(name) for name in archive.namelist()}
            yield Arrays({n: _Npy(n, stack.enter_context(file), source) for n, file in files.items()}, source)


class _Npy:
    """Reads an array from front to back, since a compressed one cannot be mapped."""

    def __init__(self, name: str, file: IO[bytes], source: Source) -> None:
        try:
            self.shape, fortran, self.dtype = npy_header(file)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        self._name, self._file, self._start, self._offset = name, file, 0, file.tell()
        self._held = np.empty((0, *self.shape[1:]), self.dtype)
        if fortran and len(self.shape) > 1 and not self.dtype.hasobject:  # its rows lie all over the file
            size = math.prod(self.shape) * self.dtype.itemsize
            source.options.limits.check("decompressed_bytes", size, f"the Fortran-ordered array {name}")
            self._held = self._read(self.shape[::-1]).T

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        if self.dtype.hasobject:
            raise ValueError(
                f"{self._name}: arrays of dtype object are refused, since only code could rebuild them"
            )
        size = math.prod(shape) * self.dtype.itemsize
        if len(data := self._file.read(size)) < size:
            raise ValueError(f"the array {self._name} is cut short")
        return np.frombuffer(data, self.dtype).reshape(shape)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        if not self._start <= start <= self._start + len(self._held):
            self._file.seek(self._offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize)
            self._held, self._start = self._held[:0], start
        if (lacking := stop - self._start - len(self._held)) > 0:
            kept = self._held[start - self._start :]
            self._held, self._start = np.concatenate([kept, self._read((lacking, *self.shape[1:]))]), start
        return self._held[start - self._start : stop - self._start]


class Hdf5(Format):
    suffixes = (".hdf5", ".h5", ".hdf")

    def read(self, source: Source) -> Iterator[Arrays]:
        table = source.options.table
        with require("h5py", "HDF5").File(source.file, "r") as file:
            root = Arrays(_Group(file, (), source, {}), source, file.attrs)
            for name in filter(None, (table or "").split("/")):
                if name not in root or not isinstance(root := root[name], Arrays):
                    raise ConfigError(f"{source.name} has no group {table!r}")
            yield root


class _Group(Mapping[str, Any]):
    """Opens a member only when it is asked for, and none that reaches into another file."""

    def __init__(self, group: Any, path: tuple[str, ...], source: Source, shared: dict[int, Any]) -> None:
        self._h5py = require("h5py", "HDF5")
        self._group, self._path, self._source, self._shared = group, path, source, shared
        source.options.limits.check("depth", len(path), "the nesting")
        info = self._h5py.h5o.get_info(group.id)
        if info.rc > 1 and shared.setdefault(info.addr, path) != path:
            raise ValueError(f"the group {'/'.join(path)} is linked from two places")

    def __iter__(self) -> Iterator[str]:
        yield from self._group

    def __len__(self) -> int:
        return len(self._group)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and "/" not in name and self._group.id.links.exists(name.encode())

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise ValueError(f"{'/'.join((*self._path, name))} is missing")
        if not isinstance(self._group.get(name, getlink=True), self._h5py.HardLink):
            raise ValueError(f"{name!r} is a link, which could lead to another file and is not followed")
        member, limits = self._group[name], self._source.options.limits
        if isinstance(member, self._h5py.Group):
            group = _Group(member, (*self._path, name), self._source, self._shared)
            return Arrays(group, self._source, member.attrs)
        if getattr(member, "shape", None) is None:
            return None
        if member.external or member.is_virtual:
            raise ValueError(f"the data of {name!r} is in other files, which are not read")
        chunk_bytes = math.prod(member.chunks or ()) * member.dtype.itemsize
        limits.check("decompressed_bytes", chunk_bytes, f"a chunk of {name!r}")
        limits.check("archive_bytes", member.nbytes - member.id.get_storage_size(), f"the array {name!r}")
        return _Texts(member) if self._h5py.check_string_dtype(member.dtype) else member


class _Texts:
    def __init__(self, dataset: Any) -> None:
        self.shape, self.dtype, self._texts = dataset.shape, dataset.dtype, dataset.asstr("utf-8")

    def __getitem__(self, rows: slice) -> Any:
        return self._texts[rows]
