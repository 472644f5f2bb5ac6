"""TorchRL: what an action led to lies under `next`. Time is the last axis of a batch."""

import math
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from rollstore_contrib.data import Arrays, Folder, Layout, Source, Steps, Table

_RESULTS = ("reward", "terminated", "truncated", "done")
_COUNTERS = (
    "step_count",
    "is_init",
    "episode_reward",
    "recurrent_state",
    "recurrent_state_h",
    "recurrent_state_c",
)
_LENGTH = "storage_metadata.json"


class TorchRl(Layout):
    def read_table(self, table: Table) -> Iterator[Steps] | None:
        """A TensorDict in memory, in HDF5, or as rows."""
        later = _with_next(table.first).get("next")
        if "action" not in table.first or not isinstance(later, Mapping) or later.keys().isdisjoint(_RESULTS):
            return None
        flags = [later[name] for name in _RESULTS[1:] if name in later]
        if np.ndim([*flags, later.get("reward", 0)][0]) < 2:  # each has an axis of its own, of length 1
            return (_steps(columns) for columns in table.columns())
        table.source.note("The axes are [environment, step]: each row holds many steps.")
        return (steps for row in table.records() for steps in _lanes(_with_next(row), table.source))

    def read_folder(self, folder: Folder) -> Iterator[Steps] | None:
        """What `TensorDict.memmap` and `ReplayBuffer.dumps` write."""
        root = "storage/" if f"storage/{_LENGTH}" in folder else ""
        if not all(root + path in folder for path in ("meta.json", "next/meta.json", "action.memmap")):
            return None
        return _memory_mapped(folder, root)


def _with_next(columns: dict[str, Any]) -> dict[str, Any]:
    """Undoes `flatten_keys`. LeRobot has "next.reward" too, but no next observation."""
    later = {name[5:]: column for name, column in columns.items() if str(name).startswith("next.")}
    if "next" in columns or not later.keys() & columns.keys() - set(_RESULTS):
        return columns
    return {name: column for name, column in columns.items() if not name.startswith("next.")} | {
        "next": later
    }


def _steps(columns: dict[str, Any]) -> Steps:
    columns = _with_next(columns)
    later = columns.pop("next")
    if isinstance(later, list):
        later = {name: [row[name] for row in later] for name in later[0]}
    # Outside `next`, these describe the step before.
    columns = {name: column for name, column in columns.items() if name not in _RESULTS or name not in later}
    columns |= {f"next.{name}": column for name, column in later.items()}
    fields = {name: f"next.{name}" for name in _RESULTS if name in later}
    if {"terminated", "truncated", "done"} <= fields.keys():
        del columns[fields.pop("done")]
    observed = [name for name in later if name in columns and name not in _COUNTERS]
    for name in observed:
        part = f".{name}" if len(observed) > 1 else ""
        fields |= {f"obs{part}": name, f"next_obs{part}": f"next.{name}"}
    collector = columns.get("collector")
    if "traj_ids" in (collector[0] if isinstance(collector, list) else collector or ()):
        fields["episode"] = "collector.traj_ids"
    if isinstance(collector, dict) and "mask" in collector:  # `split_trajectories` pads
        columns = _selected(columns, np.flatnonzero(collector["mask"]))
    return Steps(columns, fields)


def _lanes(row: dict[str, Any], source: Source) -> Iterator[Steps]:
    """The steps of one environment, or of each in a further axis."""
    mark = next(row["next"][name] for name in reversed(_RESULTS) if name in row["next"])
    if np.ndim(mark) > 2:
        for index in range(len(mark)):
            yield from _lanes(_selected(row, index), source)
        return
    if "traj_ids" not in row.get("collector", ()):  # the next row is another environment
        later, last = row["next"], np.arange(len(mark))[:, None] == len(mark) - 1
        never = np.zeros_like(last)
        done, cut = (np.asarray(later.pop(name, never), bool) for name in ("done", "truncated"))
        terminated = np.asarray(later.get("terminated", done & ~cut), bool)
        later |= {"terminated": terminated, "truncated": cut | ((done | last) & ~terminated)}
        row = {name: column for name, column in row.items() if name != "done"}
    yield _steps(row)


def _selected(column: Any, rows: Any) -> Any:
    if isinstance(column, dict):
        return {name: _selected(part, rows) for name, part in column.items()}
    return np.asarray(column)[rows]


def _memory_mapped(folder: Folder, root: str) -> Iterator[Steps]:
    source, shape = folder.source, folder.json(f"{root}meta.json")["shape"]
    with ExitStack() as stack:
        arrays, spans = Arrays(_tensors(folder, root, stack), source), [(0, shape[0])]
        if stored := root + _LENGTH in folder:  # a ring, whose first axis is time
            length = folder.json(root + _LENGTH)["len"] // math.prod(shape[1:])
            cursor = (
                folder.json("writer/metadata.json").get("cursor", 0)
                if "writer/metadata.json" in folder
                else 0
            )
            spans = [(cursor, length), (0, min(cursor, length))]
        for columns in (columns for start, stop in spans for columns in arrays.columns(start, stop)):
            if len(shape) == 1:
                yield _steps(columns)
            elif stored:
                yield _interleaved(columns, shape[1:])
            else:
                for index in range(len(columns["action"])):
                    yield from _lanes(_selected(columns, index), source)


def _interleaved(columns: dict[str, Any], environments: list[int]) -> Steps:
    """A row for each environment at each time. The column `env` keeps their steps apart."""

    def flat(column: Any) -> Any:
        if isinstance(column, dict):
            return {name: flat(part) for name, part in column.items()}
        return column.reshape(-1, *column.shape[1 + len(environments) :])

    steps = _steps(flat(columns))
    lanes = np.arange(len(steps.columns["action"])) % math.prod(environments)
    return Steps({**steps.columns, "env": lanes}, steps.fields)


def _tensors(folder: Folder, prefix: str, stack: ExitStack) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, entry in folder.json(f"{prefix}meta.json").items():
        path = posixpath.join(prefix, name)
        if isinstance(entry, dict) and f"{path}.memmap" in folder:
            members[name] = _Tensor(stack.enter_context(folder.open(f"{path}.memmap")), entry)
        elif isinstance(entry, dict) and entry.get("type") == "TensorDict":
            members[name] = _tensors(folder, f"{path}/", stack)
        elif isinstance(entry, dict):
            folder.source.warn(f"{path} is no tensor in a file, and was left out.")
    return members


class _Tensor:
    def __init__(self, file: IO[bytes], entry: dict[str, Any]) -> None:
        import ml_dtypes  # noqa: F401 (teaches NumPy "bfloat16")

        self._file, self.shape = file, tuple(entry["shape"])
        self.dtype = np.dtype(entry["dtype"].removeprefix("torch."))

    def __getitem__(self, rows: slice) -> np.ndarray:
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._file.seek(rows.start * size)
        data = self._file.read((rows.stop - rows.start) * size)
        return np.frombuffer(data, self.dtype).reshape(rows.stop - rows.start, *self.shape[1:])
