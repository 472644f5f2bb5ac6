"""Where episodes start and end, for the adapters of any library."""

import secrets
from typing import Any

import numpy as np

from rollstore import Batch
from rollstore.units import NStep


def new_episode_key() -> int:
    """Random, so that it meets no key of another writer on the same handle."""
    return secrets.randbits(63)


def end_flag(batch: Batch, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Imported data often has only one of the two flags. `shape` is given for slices."""
    flags, shape = batch.get(name, False), shape or (len(batch),)
    if isinstance(flags, list):  # the sources of a mix may differ in shape
        flags = [np.resize(flag, shape[1:]) if shape[1:] else np.any(flag) for flag in flags]
    return np.asarray(flags, bool).reshape(shape) if name in batch else np.zeros(shape, bool)


def flattened(column: Any, shape: tuple[int, ...]) -> Any:
    """A column of slices, with one row for each step."""
    if len(shape) == 1:
        return column
    if isinstance(column, dict):
        return {name: flattened(part, shape) for name, part in column.items()}
    if isinstance(column, list):
        return [step for steps in column for step in steps]
    return column.reshape(-1, *column.shape[len(shape) :])


def steps_taken(batch: Batch, unit: NStep) -> np.ndarray:
    """For trainers that discount by gamma ** steps themselves: a time limit shortens a window."""
    steps = np.full(len(batch), unit.n)
    if 0 < unit.gamma < 1:
        discounts = np.asarray(batch["discount"], float)
        going_on = discounts > 0
        steps[going_on] = np.rint(np.log(discounts[going_on]) / np.log(unit.gamma))
    return steps
