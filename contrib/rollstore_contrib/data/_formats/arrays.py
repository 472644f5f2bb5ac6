"""Named arrays: NumPy's NPZ, and HDF5 as D4RL and Minari write it."""

import contextlib
import math
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from rollstore import ConfigError
from rollstore.plugins import require
from rollstore_contrib.data._blocks import Block, column_of, rows_per_block
from rollstore_contrib.data._cells import npy_header
from rollstore_contrib.data._files import natural_order
from rollstore_contrib.data._format import Format, Source
from rollstore_contrib.data._names import METADATA, usual_field
from rollstore_contrib.data._trajectories import INFOS, episode_block

Arrays = dict[tuple[str, ...], Any]
"""By path. Each has `shape` and `dtype`, and gives slices of its rows in ascending order."""


class Npz(Format):
    suffixes = (".npz",)

    def read(self, source: Source) -> Iterator[Block]:
        with zipfile.ZipFile(source.file) as archive, contextlib.ExitStack() as stack:
            size = sum(member.file_size for member in archive.infolist())
            source.options.limits.check("archive_bytes", size, "the archive")
            arrays: Arrays = {}
            for name in archive.namelist():
                file = stack.enter_context(archive.open(name))
                arrays[name.removesuffix(".npy"),] = _Npy(name.removesuffix(".npy"), file, source)
            yield from _blocks(arrays, source)


class _Npy:
    """Reads an array from front to back, since a compressed one cannot be mapped."""

    def __init__(self, name: str, file: IO[bytes], source: Source) -> None:
        try:
            self.shape, fortran, self.dtype = npy_header(file)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        self._name, self._file, self._start = name, file, 0
        self._held = np.empty((0, *self.shape[1:]), self.dtype)
        if fortran and len(self.shape) > 1:  # its rows are spread over the whole file
            size = math.prod(self.shape) * self.dtype.itemsize
            source.options.limits.check("decompressed_bytes", size, f"the Fortran-ordered array {name}")
            self._held = self._read(self.shape[::-1]).T

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        size = math.prod(shape) * self.dtype.itemsize
        if len(data := self._file.read(size)) < size:
            raise ValueError(f"the array {self._name} is cut short")
        return np.frombuffer(data, self.dtype).reshape(shape)

    def __getitem__(self, rows: slice) -> np.ndarray:
        self._held, self._start = self._held[rows.start - self._start :], rows.start
        if (lacking := rows.stop - rows.start - len(self._held)) > 0:
            self._held = np.concatenate([self._held, self._read((lacking, *self.shape[1:]))])
        return self._held[: rows.stop - rows.start]


class Hdf5(Format):
    suffixes = (".hdf5", ".h5", ".hdf")

    def read(self, source: Source) -> Iterator[Block]:
        h5py, table = require("h5py", "HDF5"), source.options.table
        with h5py.File(source.file, "r") as file:
            root = file
            for name in filter(None, (table or "").split("/")):
                if not isinstance(root := _members(root).get(name), h5py.Group):
                    raise ConfigError(f"{source.name} has no group {table!r}")
            if "data" in list(root) and _is_group(root, "data"):  # robomimic
                root = root["data"]
            names = sorted(root, key=natural_order)
            groups = [name for name in names if _is_group(root, name)]
            episodes = [name for name in groups if any(map(usual_field, root[name]))]
            if any(map(usual_field, names)) or not (episodes or groups == names):
                yield from _blocks(_datasets(root, (), source, set()), source)
                return
            source.note("Each group of the file is an episode.")
            if episodes and (others := sorted(set(names) - set(episodes))):
                source.note(f"Left out, for being no episode: {', '.join(others)}.")
            for name in episodes or groups:
                for block in _blocks(_datasets(root[name], (), source, set()), source):
                    block.columns[METADATA["episode"]] = [f"{source.name} {name}"] * block.length
                    yield block


def _is_group(group: Any, name: str) -> bool:
    return hasattr(_member(group, name), "keys")


def _member(group: Any, name: str) -> Any:
    if not isinstance(group.get(name, getlink=True), require("h5py", "HDF5").HardLink):
        raise ValueError(f"{name!r} is a link, which could lead to another file and is not followed")
    return group[name]


def _members(group: Any) -> dict[str, Any]:
    return {name: _member(group, name) for name in group}


def _datasets(group: Any, path: tuple[str, ...], source: Source, seen: set[Any]) -> Arrays:
    limits = source.options.limits
    found: Arrays = {}
    limits.check("depth", len(path), "the nesting")
    if group.id in seen:
        raise ValueError(f"the group {'/'.join(path)} is linked from two places")
    seen.add(group.id)
    for name, member in _members(group).items():
        if hasattr(member, "keys"):
            if (*path, name) != ("metadata",):  # D4RL keeps the policy's weights there
                found |= _datasets(member, (*path, name), source, seen)
        elif getattr(member, "shape", None) is not None:
            if member.external or member.is_virtual:
                raise ValueError(f"the data of {name!r} is in other files, which are not read")
            chunk_bytes = math.prod(member.chunks or ()) * member.dtype.itemsize
            limits.check("decompressed_bytes", chunk_bytes, f"a chunk of {name!r}")
            limits.check("archive_bytes", member.nbytes - member.id.get_storage_size(), f"the array {name!r}")
            is_text = require("h5py", "HDF5").check_string_dtype(member.dtype)
            found[*path, name] = _Texts(member) if is_text else member
    return found


class _Texts:
    def __init__(self, dataset: Any) -> None:
        self.shape, self.dtype, self._texts = dataset.shape, dataset.dtype, dataset.asstr("utf-8")

    def __getitem__(self, rows: slice) -> Any:
        return self._texts[rows]


def _blocks(arrays: Arrays, source: Source) -> Iterator[Block]:
    lengths = {path: array.shape[0] for path, array in arrays.items() if array.shape}
    named = {path: length for path, length in lengths.items() if usual_field(path[0])}
    if not lengths:
        return
    steps = min(named.values()) if named else max(lengths.values(), key=list(lengths.values()).count)
    for path, length in named.items():
        if length != steps and (usual_field(path[0]), length) != ("obs", steps + 1):
            shortest = "/".join(min(named, key=named.__getitem__))
            raise ValueError(f"{'/'.join(path)} has {length:,} rows, but {shortest} has {steps:,}")
    extra = {path: length - steps for path, length in lengths.items() if length - steps in (0, bool(named))}
    if skipped := ["/".join(path) for path in arrays if path not in extra]:
        source.note(f"Left out, for not having a row for each record: {', '.join(skipped)}.")
    row_bytes = sum(math.prod(arrays[path].shape[1:]) * arrays[path].dtype.itemsize for path in extra)
    source.options.limits.check("decompressed_bytes", row_bytes, "a row")
    size = rows_per_block(row_bytes)
    # In Minari's infos, for one, only some arrays may have an entry for the reset.
    uneven = {path[0] for path, more in extra.items() if not more}
    for start in range(0, steps, size):
        stop = min(start + size, steps)
        columns: dict[str, Any] = {}
        for (*parents, name), more in extra.items():
            level = columns
            for parent in parents:
                level = level.setdefault(parent, {})
            rows = column_of(arrays[*parents, name][start : stop + more])
            if more and parents and parents[0] in uneven and not usual_field(parents[0]):
                rows = rows[1:] if parents[0] in INFOS else rows[:-1]
            level[name] = rows
        yield episode_block(columns, stop - start)
