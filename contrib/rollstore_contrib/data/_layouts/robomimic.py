"""robomimic: a group `data/demo_N` for each demonstration."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from rollstore import Batch
from rollstore.plugins import require
from rollstore_contrib.data import Arrays, Layout, Steps
from rollstore_contrib.data._layouts._writing import arrays_of_episodes, flattened

_DEMO = re.compile(r"demo_(\d+)")
_GYM = 2  # among robomimic's types of environment


class Robomimic(Layout):
    def __init__(self, env_name: str = "unknown", env_type: int | str = _GYM, env_kwargs: str = "{}") -> None:
        self._env_args = {"env_name": env_name, "type": int(env_type), "env_kwargs": json.loads(env_kwargs)}

    def read_arrays(self, arrays: Arrays) -> Iterator[Steps] | None:
        data = arrays["data"] if "data" in arrays else arrays  # noqa: SIM401 (it is no dict)
        if not isinstance(data, Arrays) or not (names := list(data)) or not all(map(_DEMO.fullmatch, names)):
            return None
        if not isinstance(first := data[names[0]], Arrays) or "actions" not in first:
            return None
        if "mask" in arrays:
            arrays.source.leave_out("mask", "listing subsets of the demonstrations")
        return _demos(data, sorted(names, key=lambda name: int(name.removeprefix("demo_"))))

    def write(self, batches: Iterator[Batch], file: IO[bytes]) -> None:
        with tempfile.TemporaryFile() as scratch:  # HDF5 goes back to what it has written
            with require("h5py", "HDF5").File(scratch, "w") as root:
                data, total = root.create_group("data"), 0
                for number, episode in enumerate(arrays_of_episodes(batches, "robomimic")):
                    members = {"actions": _with_axis(episode.pop("action")), "rewards": episode.pop("reward")}
                    members["dones"] = episode.pop("dones", episode.pop("terminated")).astype(np.int64)
                    del episode["truncated"]
                    for name in episode.keys() & {"obs", "next_obs"}:  # it knows only one level of names
                        value = episode.pop(name)
                        parts = flattened(value, "_") if isinstance(value, dict | tuple) else {"flat": value}
                        members |= {f"{name}/{key}": _with_axis(part) for key, part in parts.items()}
                    demo = data.create_group(f"demo_{number}")
                    for name, values in (flattened(episode, "/") | members).items():
                        demo[name] = values
                    demo.attrs["num_samples"] = len(members["dones"])
                    total += len(members["dones"])
                data.attrs.update(total=total, env_args=json.dumps(self._env_args))
            scratch.seek(0)
            shutil.copyfileobj(scratch, file)


def _demos(data: Arrays, names: list[str]) -> Iterator[Steps]:
    for name in names:
        for columns in data[name].columns():
            fields = {}
            if "dones" in columns:  # it stays 1 for as long as the task is solved, which is worth keeping
                fields = {"terminated": "dones", "dones": "dones", "done": "-"}
            yield Steps(columns, fields, name)


def _with_axis(values: object) -> np.ndarray:
    """robomimic's networks need a last axis even for one number."""
    if not isinstance(values, np.ndarray):
        raise ValueError("robomimic needs an action that is one array, and observations that are arrays")
    return values[:, None] if values.ndim == 1 else values
