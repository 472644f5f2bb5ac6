"""Arguments that take one value for a whole write, or one for each record."""

import contextlib
from collections.abc import Sized
from typing import Any

import numpy as np

from rollstore._base.errors import RecordError
from rollstore._base.logs import logger
from rollstore._records import foreign
from rollstore._records.values import Unsupported, as_array, plain_value

_PLAIN_ITEMS = frozenset({int, float, str, type(None), np.int64, np.float32, np.float64})


def array_of(name: str, value: Any, dtype: Any) -> np.ndarray:
    """A new array from one value, a sequence or any library's array."""
    is_plain = type(value) in _PLAIN_ITEMS or (type(value) is np.ndarray and not value.dtype.hasobject)
    try:
        return np.array(value if is_plain else _for_numpy(value), dtype)
    except Unsupported as error:
        raise RecordError(f"{name}: {error}. Nothing was changed.") from None
    except (TypeError, ValueError, OverflowError, RecursionError):
        raise RecordError(f"{name} cannot be {value!r}. Nothing was changed.") from None


def _for_numpy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value if set(map(type, value)) <= _PLAIN_ITEMS else [_for_numpy(item) for item in value]
    if foreign.is_wrapped(value):
        return _for_numpy(value.tolist())
    array = as_array(value)
    if array is None:
        return plain_value(value)
    if array.dtype == object:
        return _for_numpy(array.tolist()) if array.ndim else plain_value(array.item())
    return array if array.ndim else array[()]


def one_or_each(name: str, value: Any, count: int, dtype: Any = None) -> np.ndarray:
    array = array_of(name, value, dtype)
    if array.ndim == 0:
        return np.full(count, array, array.dtype)
    if array.shape not in ((count,), (count, 1)):
        raise RecordError(
            f"{name} takes one value or one for each of the {count} records, got shape {array.shape}. "
            "Nothing was changed."
        )
    return array.reshape(count)


def plain_key(name: str, key: Any) -> int | str:
    if isinstance(key, int | np.integer) and not isinstance(key, bool) and -(2**63) <= int(key) < 2**63:
        return int(key)
    if isinstance(key, str) and key.encode(errors="replace").decode() == key:
        return str.__str__(key)
    if (value := plain_value(key)) is not key:
        return plain_key(name, value)
    raise RecordError(f"{name} must be a str or a 64-bit int, got {key!r}. Nothing was written.")


def keys_of(name: str, value: Any, count: int) -> np.ndarray:
    if isinstance(value, int | str):
        return np.full(count, np.array(plain_key(name, value), object), object)
    keys = one_or_each(name, value, count, object).tolist()
    return np.array([None if key is None else plain_key(name, key) for key in keys], object)


class TupleKeys:
    """Tells whether `episode=(a, b)` is one key or, as in release 0.1.0, a key for each of two records."""

    def __init__(self) -> None:
        self._in_use = self._warned = False

    def spread(self, given: tuple[Any, ...], batch: Sized) -> list[Any]:
        """A key for each record. Once a tuple could only be one key, all that this handle is given are."""
        self._in_use |= len(given) != len(batch) and len(given) > 1
        if self._in_use:
            return [given] * len(batch)
        if len({type(part) for part in given} - {type(None)}) > 1 and not self._warned:
            self._warned = True
            logger.warning(
                "episode=%r is taken as a key for each of the %d records. If it is one key, give a list that "
                "has it once for each record.",
                given,
                len(batch),
            )
        return list(given)


def episode_keys_of(value: Any, count: int) -> np.ndarray:
    """Like `keys_of`, but a key may be a tuple, and keys that are all whole numbers may stay in an array."""
    if type(value) is np.ndarray and value.dtype.kind == "i" and value.shape == (count,):
        return value.astype(np.int64)
    items = value.tolist() if type(value) is np.ndarray and value.dtype == object else value
    if isinstance(items, list | tuple | range) and len(items) == count:
        kinds = set(map(type, items))
        if kinds == {int}:
            with contextlib.suppress(OverflowError):
                return np.array(items, np.int64)
        elif any(issubclass(kind, tuple) for kind in kinds):
            return np.array([_episode_key(key) for key in items], object)
    keys = array_of("episode", value, None) if hasattr(type(value), "__dlpack__") else None
    if keys is not None and keys.dtype.kind == "i":
        return one_or_each("episode", keys, count, np.int64)
    return keys_of("episode", value, count)


def _episode_key(key: Any) -> int | str | bytes | None:
    return _tuple_key(key) if isinstance(key, tuple) else None if key is None else plain_key("episode", key)


def _tuple_key(key: tuple[Any, ...]) -> int | str | bytes | None:
    """Bytes, which every format can store, and which no key of the caller's can meet."""
    if not key:
        raise RecordError("an episode key cannot be an empty tuple. Nothing was written.")
    # A list of 1-tuples has always been a column of keys.
    return _episode_key(key[0]) if len(key) == 1 else ascii(_plain_parts(key)).encode()


def _plain_parts(key: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        _plain_parts(part) if isinstance(part, tuple) else plain_key("each part of an episode key", part)
        for part in key
    )
