"""What the recorders share: copies of an environment's values, in the form that its spaces declare."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rollstore import BatchWriter, ConfigError, Writer
from rollstore_contrib.trainers._transitions import ARRAY_SPACES

_logger = logging.getLogger("rollstore")


def writable(buffer: Writer | BatchWriter) -> Writer | BatchWriter:
    if not isinstance(buffer, Writer | BatchWriter):
        raise ConfigError(
            f"buffer must come from rollstore.open(...) or Buffer.writer(), got {type(buffer).__name__}"
        )
    return buffer


def reward_of(reward: Any) -> Any:
    """A float, or an array if there are several objectives."""
    return np.array(reward) if np.ndim(reward) else float(reward)


class Caster:
    """Copies, since an environment may clip its action in place and reuse its observation's memory.

    Many wrappers leave a space out of date. A value that does not fit is kept as it is, with one warning.
    """

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def __call__(self, value: Any, space: gymnasium.Space[Any] | None, field: str) -> Any:
        if isinstance(space, ARRAY_SPACES):
            if (array := _array_in(space, value)) is not None:
                return array
        elif isinstance(space, spaces.Dict):
            if isinstance(value, Mapping):
                return {key: self(part, space.get(key), f"{field}.{key}") for key, part in value.items()}
        elif isinstance(space, spaces.Sequence) and space.stack and isinstance(value, list | np.ndarray):
            stacked = batch_space(space.feature_space, len(value)) if len(value) else None
            return self(value, stacked, field)
        elif (parts := _parts_of(space, value)) is None:
            return copy.deepcopy(value)
        elif len(parts) == len(value):
            return tuple(self(item, part, f"{field}[]") for item, part in zip(value, parts, strict=True))
        if field not in self._warned:
            self._warned.add(field)
            _logger.warning("%s does not fit its space %s, so it is recorded as it is", field, space)
        return copy.deepcopy(value)


def _parts_of(space: gymnasium.Space[Any] | None, value: Any) -> list[Any] | None:
    """The space of each item, if the value is a sequence of such items."""
    if not isinstance(value, tuple | list | np.ndarray) or getattr(value, "shape", None) == ():
        return None
    if isinstance(space, spaces.Tuple):
        return list(space.spaces)
    if isinstance(space, spaces.Sequence) and not space.stack:
        return [space.feature_space] * len(value)
    if isinstance(space, spaces.OneOf) and len(value) and value[0] in range(len(space)):
        return [spaces.Discrete(len(space)), space[int(value[0])]]
    return None


def _array_in(space: gymnasium.Space[Any], value: Any) -> Any:
    """None if the cast would do more than round floats and add or drop axes of length 1."""
    shape, dtype = space.shape or (), np.dtype(space.dtype)
    try:
        given = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError):
        return None
    if given.dtype == dtype and given.shape == shape:
        return given.copy()[()]
    if given.dtype.kind not in "biuf" or given.squeeze().shape != tuple(n for n in shape if n != 1):
        return None
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
    kept = np.isinf(array) == np.isinf(given) if dtype.kind == "f" else array == given
    return array.reshape(shape)[()] if kept.all() else None
