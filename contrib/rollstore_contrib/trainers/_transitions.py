"""Between stored transitions and what a trainer expects for its spaces."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollstore import RecordError

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


def scalars(column: Any, field: str) -> np.ndarray:
    return _shaped(column, np.dtype(float), (), field, "one number a step")


def fitted(column: Any, space: gymnasium.Space[Any] | None, field: str) -> Any:
    """A column with the dtype and shape of its space. Only axes of length 1 may come or go."""
    if isinstance(space, spaces.Dict):
        if not isinstance(column, dict) or space.keys() - column.keys():
            raise RecordError(f"field {field!r} must be a mapping with the keys {list(space.keys())}")
        return {key: fitted(column[key], part, f"{field}.{key}") for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        if isinstance(column, dict) or any(np.isscalar(row) or len(row) != len(space) for row in column):
            raise RecordError(f"field {field!r} must have {len(space)} parts, for {space}")
        parts = [fitted([row[i] for row in column], part, f"{field}[{i}]") for i, part in enumerate(space)]
        return list(zip(*map(by_record, parts), strict=True))
    if not isinstance(space, ARRAY_SPACES):
        return column
    return _shaped(column, np.dtype(space.dtype), space.shape or (), field, space)


def fitted_like(column: Any, example: Any, field: str) -> Any:
    """Like `fitted`, where the space is known only by one of its values."""
    if isinstance(example, dict):
        if not isinstance(column, dict) or example.keys() - column.keys():
            raise RecordError(f"field {field!r} must be a mapping with the keys {list(example)}")
        return {key: fitted_like(column[key], part, f"{field}.{key}") for key, part in example.items()}
    if not isinstance(example, np.ndarray | np.number | int | float):
        return column
    return _shaped(column, np.asarray(example).dtype, np.shape(example), field, "the environment's steps")


def _shaped(column: Any, dtype: np.dtype[Any], shape: tuple[int, ...], field: str, what: Any) -> np.ndarray:
    try:
        array = np.asarray(column, dtype)
    except (TypeError, ValueError):
        if isinstance(column, list) and len(column) > 1:  # the sources of a mix may differ in such axes
            return np.concatenate([_shaped([row], dtype, shape, field, what) for row in column])
        raise RecordError(f"field {field!r} must be numbers of one shape, for {what}") from None
    if [n for n in array.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        raise RecordError(f"field {field!r} has shape {array.shape[1:]}, but needs shape {shape}, for {what}")
    if array.dtype.kind != "f" and array is not column and not np.array_equal(array, column):
        raise RecordError(f"field {field!r} holds values that are not {array.dtype}, for {what}")
    return array.reshape(len(array), *shape)


def by_record(column: Any) -> Any:
    """A column that is indexed by record, even if it is a nested mapping."""
    if not isinstance(column, dict):
        return column
    return [dict(zip(column, row, strict=True)) for row in zip(*map(by_record, column.values()), strict=True)]


def to_unit_range(actions: Any, space: gymnasium.Space[Any] | None) -> Any:
    """Buffers hold the actions that the environment got, while policies learn them from -1 to 1."""
    if isinstance(space, spaces.Dict):
        return {key: to_unit_range(actions[key], part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return [tuple(map(to_unit_range, action, space)) for action in actions]
    if isinstance(space, spaces.Box) and _is_scaled(space):
        return 2 * (actions - space.low) / (space.high - space.low) - 1
    return actions


def from_unit_range(actions: np.ndarray, space: gymnasium.Space[Any]) -> np.ndarray:
    if isinstance(space, spaces.Box) and _is_scaled(space):
        return np.asarray(space.low + (actions + 1) / 2 * (space.high - space.low), space.dtype)
    return actions


def _is_scaled(space: spaces.Box) -> bool:
    return space.low.dtype.kind == "f" and space.is_bounded() and bool((space.low < space.high).all())
