"""LeRobot 2 and 3: frames in Parquet files, videos beside them, and `meta/` to describe both."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollstore import Batch, RollstoreError
from rollstore.plugins import require
from rollstore_contrib.data import Arrays, Folder, Layout, Source, Steps, Table
from rollstore_contrib.data._layouts._images import Images, Video
from rollstore_contrib.data._layouts._lerobot_export import write_lerobot

_INFO = "meta/info.json"


class LeRobot(Layout):
    marks_of_folder = (_INFO,)

    def __init__(self, fps: int | str | None = None, task: str = "", robot_type: str | None = None) -> None:
        self._fps, self._task, self._robot_type = None if fps is None else int(fps), task, robot_type
        if self._fps is not None and self._fps < 1:
            raise ValueError("fps must be at least 1")

    def read_folder(self, folder: Folder) -> Iterator[Steps] | None:
        if _INFO not in folder or "codebase_version" not in (info := folder.json(_INFO)):
            return None
        if not re.match(r"v?[23]\.", version := str(info["codebase_version"])):
            raise ValueError(f"it has version {version} of LeRobot's format, and only 2 and 3 are known")
        return _frames(folder, info)

    def read_table(self, table: Table) -> Iterator[Steps] | None:
        """One of its Parquet files alone."""
        names = list(table.first)
        if "episode_index" not in names or not any(str(name).startswith("observation.") for name in names):
            return None
        return (steps for columns in table.columns() for steps in _steps(columns, names, table.source))

    def write_folder(self, batches: Iterator[Batch], folder: Path) -> None:
        write_lerobot(batches, folder, self._fps, self._task, self._robot_type)


def _frames(folder: Folder, info: dict[str, Any]) -> Iterator[Steps]:
    paths = [path for path in folder.paths if path.startswith("data/") and path.endswith(".parquet")]
    if not paths:
        raise ValueError("data/ holds no Parquet files")
    tasks, count = _tasks(folder), 0
    with contextlib.ExitStack() as stack:
        cameras = _cameras(folder, info, paths, stack)
        for path in paths:
            with folder.table(path) as table:
                for columns in table.columns():
                    count += len(columns["episode_index"])
                    if tasks and "task_index" in columns:
                        columns.setdefault(
                            "task", [tasks[index] for index in np.ravel(columns["task_index"]).tolist()]
                        )
                    declared = [*columns, *info.get("features", ())]
                    columns |= {camera.name: _Frames(camera, columns) for camera in cameras}
                    yield from _steps(columns, declared, folder.source)
    if count != info.get("total_frames", count):
        folder.source.warn(f"its files hold {count:,} frames, but {_INFO} counts {info['total_frames']:,}.")


def _steps(columns: dict[str, Any], declared: list[str], source: Source) -> Iterator[Steps]:
    """`declared` includes cameras whose files are missing, so that obs has the same nesting without them."""
    fields = {"episode": "episode_index"}
    for field, prefix in (("obs", "observation."), ("action", "action.")):
        parts = {name: name.removeprefix(prefix) for name in declared if name.startswith(prefix)}
        nested_in_another = tuple(f"{part}." for part in parts.values())  # "state.gripper" beside "state"
        parts = {n: p.replace(".", "_") if p.startswith(nested_in_another) else p for n, p in parts.items()}
        present = {name: part for name, part in parts.items() if name in columns and field not in columns}
        fields |= {field if len(parts) == 1 else f"{field}.{part}": name for name, part in present.items()}
    known = {"reward": "next.reward", "terminated": "next.done", "truncated": "next.truncated"}
    fields |= {field: name for field, name in known.items() if name in columns}
    for name, column in columns.items():
        if isinstance(column, dict) and column.keys() == {"bytes", "path"}:
            if not all(column["bytes"]):
                raise ValueError(f"{name} names image files, and does not hold them")
            columns[name] = Images(column["bytes"], source)
    return (Steps(piece, fields) for piece in Arrays(columns, source).columns())


def _tasks(folder: Folder) -> dict[int, str]:
    if "meta/tasks.jsonl" in folder:
        with folder.table("meta/tasks.jsonl") as table:
            return {row["task_index"]: row["task"] for row in table.records()}
    if "meta/tasks.parquet" not in folder:
        return {}
    with folder.open("meta/tasks.parquet") as file:  # the text is the index of a data frame, often unnamed
        tasks = require("pyarrow.parquet", "Parquet").ParquetFile(file).read(use_threads=False).to_pydict()
    return dict(zip(tasks.pop("task_index"), tasks.get("task") or tasks["__index_level_0__"], strict=True))


class _Camera:
    def __init__(self, name: str, places: dict[int, tuple[str, float]], folder: Folder, fps: float) -> None:
        """`places` gives each episode's file, and the time at which it begins there."""
        self.name, self._places, self._folder, self._fps = name, places, folder, fps
        self._path, self._stack = "", contextlib.ExitStack()

    def frame(self, episode: int, time: float) -> np.ndarray:
        path, start = self._places[episode]
        try:
            if path != self._path:
                self.close()
                file = self._stack.enter_context(self._folder.open(path))
                self._path, self._video = path, Video(file, self._stack, 0.5 / self._fps)
            return self._video.frame_at(start + time)
        except RollstoreError:
            raise
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def close(self) -> None:
        self._stack.close()


class _Frames:
    """A camera's frames for some rows, as an array that decodes only what is asked for."""

    def __init__(self, camera: _Camera, columns: dict[str, Any]) -> None:
        times = (np.ravel(columns[name]).tolist() for name in ("episode_index", "timestamp"))
        self._camera, self._rows = camera, list(zip(*times, strict=True))
        first = camera.frame(*self._rows[0])
        self.shape, self.dtype = (len(self._rows), *first.shape), first.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.stack([self._camera.frame(*row) for row in self._rows[rows]])


def _cameras(
    folder: Folder, info: dict[str, Any], paths: list[str], stack: contextlib.ExitStack
) -> list[_Camera]:
    cameras = []
    for name in (name for name, feature in info.get("features", {}).items() if feature["dtype"] == "video"):
        places = dict(_places(folder, info, name, paths))
        lacking = sorted(
            path for path in {path for path, _ in places.values()} if not _is_there(folder, path)
        )
        if lacking or not places:
            folder.source.warn(f"{name} was left out, because the video {[*lacking, 'files'][0]} is missing.")
        else:
            cameras.append(
                stack.enter_context(contextlib.closing(_Camera(name, places, folder, info["fps"])))
            )
    return cameras


def _places(
    folder: Folder, info: dict[str, Any], camera: str, paths: list[str]
) -> Iterator[tuple[int, tuple[str, float]]]:
    template = info.get("video_path") or ""
    if "{episode_index" in template:  # version 2 has a video for each episode
        for episode in (int(re.findall(r"\d+", path)[-1]) for path in paths):
            chunk = episode // info["chunks_size"]
            yield episode, (template.format(video_key=camera, episode_chunk=chunk, episode_index=episode), 0)
    for path in (path for path in folder.paths if path.startswith("meta/episodes/")):
        with folder.table(path) as table:
            for row in table.records():
                chunk, file, start = (
                    row[f"videos/{camera}/{key}"] for key in ("chunk_index", "file_index", "from_timestamp")
                )
                video = template.format(video_key=camera, chunk_index=int(chunk), file_index=int(file))
                yield int(row["episode_index"]), (video, float(start))


def _is_there(folder: Folder, path: str) -> bool:
    """A clone without Git LFS has a pointer in place of each video."""
    if path not in folder:
        return False
    with folder.open(path) as file:
        return not file.read(23).startswith(b"version https://git-lfs")
