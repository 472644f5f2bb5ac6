"""The trajectories that `imitation` saves: a Hugging Face data set with a row for each, or its older NPZ."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollstore_contrib.data import Arrays, Layout, Source, Steps, Table

_MARKS = ("obs", "acts", "infos", "terminal")


class Imitation(Layout):
    def read_table(self, table: Table) -> Iterator[Steps] | None:
        first = table.first
        if not set(_MARKS) <= first.keys() <= {*_MARKS, "rews"} or not isinstance(first["infos"], list):
            return None
        return (steps for n, row in enumerate(table.records()) for steps in _row(row, n, table.source))

    def read_arrays(self, arrays: Arrays) -> Iterator[Steps] | None:
        return _joined(arrays) if all(name in arrays for name in (*_MARKS, "indices")) else None


def _row(row: dict[str, Any], episode: int, source: Source) -> Iterator[Steps]:
    # jsonpickle wrote the infos. Read as plain JSON, the objects in them stay inert.
    infos = [json.loads(info) if isinstance(info, str) else info for info in row.pop("infos")]
    return _trajectory(row | ({"infos": infos} if any(infos) else {}), episode, source)


def _joined(arrays: Arrays) -> Iterator[Steps]:
    """`indices` says where to split the steps. Each trajectory has one observation more."""
    arrays.source.leave_out("infos", "being pickled")
    bounds = [0, *arrays["indices"][:].tolist(), arrays["acts"].shape[0]]
    for episode, terminal in enumerate(arrays["terminal"][:]):
        start, stop = bounds[episode : episode + 2]
        members = {name: arrays[name][start:stop] for name in ("acts", "rews") if name in arrays}
        members |= {"obs": arrays["obs"][start + episode : stop + episode + 1], "terminal": terminal}
        yield from _trajectory(members, episode, arrays.source)


def _trajectory(members: dict[str, Any], episode: int, source: Source) -> Iterator[Steps]:
    steps = len(members["acts"])
    members["terminal"] = (np.arange(steps) == steps - 1) & bool(members["terminal"])
    return (Steps(columns, {}, episode) for columns in Arrays(members, source).columns())
