"""Minari: `metadata.json` beside one HDF5 file, or beside a folder of Arrow or Parquet for each episode."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollstore import Batch
from rollstore.plugins import require
from rollstore_contrib.data import Arrays, Folder, Layout, Source, Steps
from rollstore_contrib.data._layouts._images import JPEG, Images
from rollstore_contrib.data._layouts._minari_export import write_minari

_EPISODE = re.compile(r"episode_(\d+)")
_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")
_HDF5_FILE = "main_data.hdf5"


class Minari(Layout):
    marks_of_folder = ("data/metadata.json",)

    def __init__(self, dataset_id: str | None = None) -> None:
        self._dataset_id = dataset_id

    def read_folder(self, folder: Folder) -> Iterator[Steps] | None:
        if "metadata.json" not in folder or not any(
            re.fullmatch(r"\d+/part-\d+\.\w+", p) for p in folder.paths
        ):
            return None  # its HDF5 file has marks of its own
        metadata = folder.json("metadata.json")
        known = isinstance(metadata, dict) and metadata.get("data_format") in ("arrow", "parquet")
        return _arrow_episodes(folder, metadata) if known else None

    def read_arrays(self, arrays: Arrays) -> Iterator[Steps] | None:
        names = list(arrays)
        if not names or not all(map(_EPISODE.fullmatch, names)):
            return None
        if not isinstance(first := arrays[names[0]], Arrays) or not all(name in first for name in _FIELDS):
            return None
        return _hdf5_episodes(arrays, sorted(names, key=lambda name: int(name.removeprefix("episode_"))))

    def write_folder(self, batches: Iterator[Batch], folder: Path) -> None:
        name = folder.name if re.search(r"-v\d+$", folder.name) else f"{folder.name}-v0"
        write_minari(batches, folder / "data" / _HDF5_FILE, self._dataset_id or name)


def _hdf5_episodes(arrays: Arrays, names: list[str]) -> Iterator[Steps]:
    for name in names:
        for columns in Arrays(_from_hdf5(arrays[name], arrays.source), arrays.source).columns():
            yield Steps(columns, {}, name)


def _from_hdf5(member: Any, source: Source) -> Any:
    if isinstance(member, Arrays):
        parts = {name: _from_hdf5(member[name], source) for name in member}
        indexes = [f"_index_{index}" for index in range(len(parts))]
        return tuple(parts[name] for name in indexes) if parts and parts.keys() == set(indexes) else parts
    shape = getattr(member, "shape", ())
    # JPEG files of one length make a matrix of bytes, and others an array of arrays.
    if shape and shape[0] and (member.dtype, len(shape)) in ((np.uint8, 2), (object, 1)):
        first = member[:1][0]
        if (
            isinstance(first, np.ndarray)
            and (data := first.tobytes()).startswith(JPEG)
            and data.endswith(b"\xff\xd9")
        ):
            return Images(member, source)
    return member


def _arrow_episodes(folder: Folder, metadata: dict[str, Any]) -> Iterator[Steps]:
    source, kind = folder.source, metadata["data_format"]
    arrow = require("pyarrow", "Minari's Arrow storage")
    spaces = {
        f"{name}s": json.loads(metadata.get(f"{name}_space", "{}")) for name in ("observation", "action")
    }
    for episode in range(metadata["total_episodes"]):
        with folder.open(f"{episode}/part-0.{kind}") as file:
            if kind == "arrow":
                table = arrow.ipc.open_file(file).read_all()
            else:
                table = require("pyarrow.parquet", "Parquet").ParquetFile(file).read(use_threads=False)
        table.validate(full=True)
        members = {}
        for name in table.column_names:
            # The last row holds only the last observation and its infos. The rest of it is padding.
            rows = table[name] if name in ("observations", "infos") else table[name][:-1]
            members[name] = _from_arrow(
                rows.combine_chunks(), table.field(name), spaces.get(name, {}), source
            )
        for columns in Arrays(members, source).columns():
            yield Steps(columns, {}, episode)


def _from_arrow(array: Any, field: Any, space: dict[str, Any], source: Source) -> Any:
    types = require("pyarrow", "Minari's Arrow storage").types
    if types.is_struct(array.type):
        inner = space.get("subspaces", {})
        inner = {str(index): each for index, each in enumerate(inner)} if isinstance(inner, list) else inner
        parts = {
            each.name: _from_arrow(part, each, inner.get(each.name, {}), source)
            for each, part in zip(array.type, array.flatten(), strict=True)
        }
        return tuple(parts[name] for name in inner) if space.get("type") == "Tuple" else parts
    if types.is_fixed_size_list(array.type):
        stated = (field.metadata or {}).get(b"shape")
        shape = _shape(space) if stated is None else [int(size) for size in stated.split(b",") if size]
        return array.flatten().to_numpy(zero_copy_only=False).reshape(len(array), *shape)
    if types.is_primitive(array.type) and not array.null_count:
        return array.to_numpy(zero_copy_only=False)
    items = array.to_pylist()
    return Images(items, source) if types.is_binary(array.type) and space.get("type") == "Box" else items


def _shape(space: dict[str, Any]) -> Any:
    """Arrow holds each value flat."""
    if "nvec" in space:
        return np.shape(space["nvec"])
    return space["shape"] if "shape" in space else np.ravel(space.get("n", -1))
