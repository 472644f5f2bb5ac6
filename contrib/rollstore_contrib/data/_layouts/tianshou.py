"""Tianshou's `ReplayBuffer.save_hdf5`: a ring, or one for each environment, with its empty slots."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rollstore_contrib.data import Arrays, Layout, Steps


class Tianshou(Layout):
    def read_arrays(self, arrays: Arrays) -> Iterator[Steps] | None:
        return (
            _steps(arrays) if "_meta" in arrays and {"maxsize", "_size"} <= set(arrays.attributes) else None
        )


def _steps(arrays: Arrays) -> Iterator[Steps]:
    members = _without_pickles(arrays["_meta"], "")
    if "terminated" in members:
        members.pop("done", None)
    if arrays.attributes.get("stack_num", 1) > 1:
        arrays.source.warn("Tianshou stacks its frames as it samples, and each record has only one.")
    slots, episode = Arrays(members, arrays.source), 0
    for start, size, newest in _rings(arrays):
        oldest = newest + 1 if size else start
        for first, stop in ((oldest, start + size), (start, oldest)):
            for columns in slots.columns(first, stop):
                ends = np.any(
                    [columns[name] for name in ("terminated", "truncated", "done") if name in columns], 0
                )
                numbers = episode + np.cumsum(ends) - ends
                episode += int(ends.sum())
                yield Steps(columns | {"_episode": numbers}, {"episode": "_episode"})
        episode += 1


def _rings(arrays: Arrays) -> list[tuple[int, int, int]]:
    """The first slot of each, the number of steps in it, and the slot of its newest step."""
    if "_offset" in arrays:
        return list(
            zip(*(arrays[name][:].tolist() for name in ("_offset", "_lengths", "last_index")), strict=True)
        )
    size = int(arrays.attributes["_size"])
    return [(0, size, int(arrays["last_index"][0]) if "last_index" in arrays else size - 1)]


def _without_pickles(group: Arrays, prefix: str) -> dict[str, Any]:
    """Tianshou pickles arrays of objects, such as text."""
    members = {}
    for name in group:
        member = group[name]
        if isinstance(member, Arrays):
            members[name] = _without_pickles(member, f"{prefix}{name}.")
        elif getattr(member, "attrs", {}).get("__data_type__", "ndarray") in ("ndarray", "Tensor"):
            members[name] = member
        elif prefix.startswith(("info.", "policy.")):
            group.source.warn(f"{prefix}{name} holds pickled objects, and was left out.")
        else:
            raise ValueError(f"{prefix}{name} holds pickled objects, which only code could rebuild")
    return members
