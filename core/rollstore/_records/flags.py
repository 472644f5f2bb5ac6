"""The flags that end an episode, and the other spellings that would be mistaken for plain fields."""

import functools
import re

import numpy as np

from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT, Column, bad_field
from rollstore._records.values import MISSING, Path

END_FLAGS = ("terminated", "truncated")
_LAST = re.compile(
    r"(is_?|episode_?|ep_)?(done|terminal|terminate|terminated|termination|term|truncate|truncated|truncation"
    r"|trunc|time_?out|last|end)s?|(end_of|last_of)_episode|last_step|game_over|timelimit\.truncated"
)
_NOT_LAST = re.compile(r"(not|non)_?(done|terminal|terminated)s?")
_FIRST = re.compile(r"is_?(first|init)|first|episode_?starts?")


def flag(batch: ColumnSet, name: str) -> np.ndarray:
    """An end flag of each record; false where it is missing."""
    column = batch.columns.get((name,))
    if column is None:
        return np.zeros(len(batch), bool)
    if column.kind != OBJECT and column.values.size == len(batch) and column.values.dtype.kind in "biuf":
        return column.values.reshape(-1).astype(bool)
    items = [np.asarray(False if item is MISSING or item is None else item) for item in column.items()]
    for index, item in enumerate(items):
        if item.size != 1 or item.dtype.kind not in "biuf":
            raise bad_field(index, (name,), f"a step of an episode needs one flag, got {item!r}")
    return np.array([bool(item) for item in items], bool)


def episode_ends(batch: ColumnSet) -> np.ndarray:
    return flag(batch, "terminated") | flag(batch, "truncated")  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=4096)
def may_mark_an_end(name: str) -> bool:
    """Whether a top-level field of this name may hold a flag, under any usual spelling."""
    lower = name.lower()
    return lower in ("next", "step_type") or any(each.fullmatch(lower) for each in (_LAST, _NOT_LAST, _FIRST))


def unread_flags(batch: ColumnSet) -> dict[Path, tuple[np.ndarray, bool]]:
    """Fields that look like end flags, but that no write reads as such.

    For each, a mask of the steps that it marks, and whether it marks first steps rather than last ones.
    With both proper flags, a field such as `done` is the user's own business.
    """
    if all((name,) in batch.columns for name in END_FLAGS):
        return {}
    found = {}
    for path, column in batch.columns.items():
        name = (path[1] if path[0] == "next" and len(path) > 1 else path[0]).lower()
        if not may_mark_an_end(name) or name == "next" or (len(path) == 1 and path[0] in END_FLAGS):
            continue
        if name == "step_type":  # dm_env's, in which 2 is the last step
            found[path] = _all_equal(column, 2), False
        else:
            found[path] = (
                _all_equal(column, 0 if _NOT_LAST.fullmatch(name) else 1),
                bool(_FIRST.fullmatch(name)),
            )
    return found


def _all_equal(column: Column, value: int) -> np.ndarray:
    """A flag with an entry for each agent ends the episode once it is set for all."""
    if column.kind == OBJECT:
        arrays = (np.asarray(item, object) for item in column.values)
        return np.array(
            [array.size and all(np.array_equal(x, value) for x in array.flat) for array in arrays], bool
        )
    if column.values.dtype.kind not in "biuf" or not column.values.size:
        return np.zeros(len(column.values), bool)
    return (column.values.reshape(len(column.values), -1) == value).all(axis=1)  # type: ignore[no-any-return]
