"""Writes version 3.0 of LeRobot's format. Images become PNG in the Parquet files, so no pixel changes."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollstore import Batch
from rollstore.plugins import require
from rollstore_contrib.data._layouts._images import png
from rollstore_contrib.data._layouts._writing import arrays_of_episodes, flattened
from rollstore_contrib.data._report import logger

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_FILES_PER_CHUNK, _FILE_MEGABYTES, _DEFAULT_FPS = 1000, 100, 30
_OWN_COLUMNS = ("timestamp", "frame_index", "episode_index", "index", "task_index")


def write_lerobot(
    batches: Iterator[Batch], folder: Path, fps: int | None, task: str, robot_type: str | None
) -> None:
    arrow, parquet = require("pyarrow", "Parquet"), require("pyarrow.parquet", "Parquet")
    tasks: dict[str, int] = {}
    episodes: list[dict[str, Any]] = []
    stats: dict[str, _Statistics] = {}
    total, files, schema = 0, 0, None
    file: Any = None
    with contextlib.ExitStack() as stack:
        for number, episode in enumerate(arrays_of_episodes(batches, "LeRobot")):
            steps = np.arange(len(episode["reward"]))
            fps = fps or _fps_of(episode.get("timestamp"))
            names = episode.pop("task", np.full(len(steps), task, object)).astype(str).tolist()
            own: list[np.ndarray] = [
                (steps / fps).astype(np.float32),
                steps,
                np.full(len(steps), number),
                total + steps,
            ]
            own.append(np.array([tasks.setdefault(name, len(tasks)) for name in names]))
            has_next_obs = "next_obs" in episode
            columns = _features(episode) | dict(zip(_OWN_COLUMNS, own, strict=True))
            table = arrow.table({name: _arrow_array(values) for name, values in columns.items()})
            if schema is None:
                schema, features = table.schema, {name: _feature(values) for name, values in columns.items()}
            if file is None or file.tell() > _FILE_MEGABYTES << 20:
                stack.close()
                place = dict(zip(("chunk_index", "file_index"), divmod(files, _FILES_PER_CHUNK), strict=True))
                file, files = stack.enter_context(_created(folder, _DATA_PATH.format(**place))), files + 1
                writer = stack.enter_context(parquet.ParquetWriter(file, schema))
            writer.write_table(table.cast(schema))
            for name, values in columns.items():
                if values.dtype != object:
                    stats.setdefault(name, _Statistics()).add(values)
            episodes.append(
                {"episode_index": number, "tasks": list(dict.fromkeys(names)), "length": len(steps)}
                | {f"data/{key}": value for key, value in place.items()}
                | {"dataset_from_index": total, "dataset_to_index": total + len(steps)}
                | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
            )
            total += len(steps)
    with _created(folder, "meta/episodes/chunk-000/file-000.parquet") as file:
        parquet.write_table(arrow.Table.from_pylist(episodes), file)
    parquet.write_table(_tasks_table(tasks), folder / "meta/tasks.parquet")
    (folder / "meta/stats.json").write_text(
        json.dumps({name: each.summary() for name, each in stats.items()})
    )
    info = {
        "codebase_version": "v3.0",
        "robot_type": robot_type,
        "total_episodes": len(episodes),
        "total_frames": total,
        "total_tasks": len(tasks),
        "chunks_size": _FILES_PER_CHUNK,
        "data_files_size_in_mb": _FILE_MEGABYTES,
        "video_files_size_in_mb": 2 * _FILE_MEGABYTES,
        "fps": fps,
        "splits": {"train": f"0:{len(episodes)}"},
        "data_path": _DATA_PATH,
        "video_path": None,
        "features": features,
    }
    (folder / "meta/info.json").write_text(json.dumps(info, indent=4))
    if has_next_obs:
        logger.warning("LeRobot keeps no next_obs, so that of each episode's last step is lost.")


def _created(folder: Path, path: str) -> Any:
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    return open(folder / path, "wb")


def _fps_of(times: np.ndarray | None) -> int:
    timed = times is not None and times.dtype.kind == "f" and times.ndim == 1 and len(times) > 1
    if times is not None and timed and 0 < (interval := float(np.median(np.diff(times)))) <= 1:
        return round(1 / interval)
    logger.warning("LeRobot needs a frame rate, and %d was written: --set fps=N gives another.", _DEFAULT_FPS)
    return _DEFAULT_FPS


def _features(episode: dict[str, Any]) -> dict[str, np.ndarray]:
    obs = episode.pop("obs")
    if isinstance(obs, np.ndarray):
        obs = {"image" if _is_image(obs) else "state": obs}
    episode = {name: values for name, values in episode.items() if name not in ("next_obs", "truncated")}
    results = {"reward": episode.pop("reward"), "done": episode.pop("terminated")}
    named = flattened({"observation": obs, "action": episode.pop("action"), "next": results}, ".")
    return named | {name: v for name, v in flattened(episode, ".").items() if name not in named}


def _is_image(values: np.ndarray) -> bool:
    return values.dtype == np.uint8 and values.ndim == 4 and values.shape[-1] == 3


def _feature(values: np.ndarray) -> dict[str, Any]:
    if _is_image(values):
        return {"dtype": "image", "shape": values.shape[1:], "names": ["height", "width", "channels"]}
    dtype = "string" if values.dtype == object else values.dtype.name
    return {"dtype": dtype, "shape": values.shape[1:] or (1,), "names": None}


def _arrow_array(values: np.ndarray) -> Any:
    arrow = require("pyarrow", "Parquet")
    if _is_image(values):
        kind = arrow.struct([("bytes", arrow.binary()), ("path", arrow.string())])
        return arrow.array([{"bytes": png(image)} for image in values], kind)
    array = arrow.array(values.reshape(-1))
    for width in reversed(values.shape[1:] if values.shape[1:] != (1,) else ()):  # that one is a scalar there
        array = arrow.ListArray.from_arrays(np.arange(0, len(array) + 1, width, dtype=np.int32), array)
    return array


def _tasks_table(tasks: dict[str, int]) -> Any:
    """LeRobot reads it with pandas, and expects the text in the index."""
    table = require("pyarrow", "Parquet").table({"task_index": list(tasks.values()), "task": list(tasks)})
    kinds = (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    columns = [
        {"name": n, "field_name": n, "pandas_type": p, "numpy_type": k, "metadata": None} for n, p, k in kinds
    ]
    return table.replace_schema_metadata(
        {"pandas": json.dumps({"index_columns": ["task"], "columns": columns})}
    )


class _Statistics:
    """What LeRobot's policies normalise with. For images it is by channel, on a scale from 0 to 1."""

    def __init__(self) -> None:
        self._frames = self._count = 0
        self._min: Any = np.inf
        self._max: Any = -np.inf
        self._mean: Any = 0.0
        self._squares: Any = 0.0  # of the distances from the mean

    def add(self, values: np.ndarray) -> None:
        self._frames += len(values)
        if _is_image(values):
            for image in values:
                self._merge(image.reshape(-1, 3, 1, 1) / 255)
        else:
            self._merge(values.reshape(len(values), *(values.shape[1:] or (1,))).astype(np.float64))

    def _merge(self, values: np.ndarray) -> None:
        count, shift = self._count + len(values), values.mean(0) - self._mean
        self._squares += len(values) * (values.var(0) + shift**2 * self._count / count)
        self._mean, self._count = self._mean + shift * len(values) / count, count
        self._min, self._max = np.minimum(self._min, values.min(0)), np.maximum(self._max, values.max(0))

    def summary(self) -> dict[str, Any]:
        figures = {
            "min": self._min,
            "max": self._max,
            "mean": self._mean,
            "std": np.sqrt(self._squares / self._count),
        }
        return {name: value.tolist() for name, value in figures.items()} | {"count": [self._frames]}
