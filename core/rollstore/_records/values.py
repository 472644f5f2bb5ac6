"""The values that a record may hold: checking, measuring and copying them."""

import dataclasses
import enum
import uuid
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from rollstore._records import foreign
from rollstore._records.dtypes import is_storable

Path = tuple[str, ...]
"""The keys that lead to a field through nested mappings."""

_T = TypeVar("_T")
_Positive = Annotated[int, msgspec.Meta(gt=0)]


class Limits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    record_bytes: _Positive = 256 << 20
    depth: Annotated[int, msgspec.Meta(gt=0, le=200)] = 32
    fields: _Positive = 4096


class _Missing:
    def __repr__(self) -> str:
        return "MISSING"


MISSING = _Missing()
"""Stands in a column for a field that the record lacks."""


class Unsupported(Exception):
    """A value that cannot be stored. Whoever knows the record turns it into a RecordError."""

    def __init__(self, reason: str, path: Path = ()) -> None:
        super().__init__(reason)
        self.path = path


_PLAIN = frozenset({float, int, bool, bytes, complex, type(None)})
_SIZES = {float: 8, int: 8, bool: 1, complex: 16, type(None): 0, _Missing: 0}


def _read(how: Callable[[Any], _T], value: Any) -> _T:
    try:
        return how(value)
    except MemoryError:
        raise
    except Exception as error:  # each library has errors of its own
        reason = str(error).strip().rstrip(".") or type(error).__name__
        raise Unsupported(f"this {type(value).__name__} cannot be stored: {reason}") from error


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if type(value) is dict:
        return value
    if isinstance(value, Mapping):
        if foreign.is_tensordict(value):
            return _read(foreign.fields_of, value)
        return None if foreign.is_wrapped(value) else value
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not foreign.is_wrapped(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def as_columns(value: Mapping[str, Any]) -> Mapping[str, Any]:
    """A TensorDict or a tensorclass as a plain mapping of its columns. Other mappings stay."""
    return _read(foreign.fields_of, value) if foreign.is_tensordict(value) else value


def as_rows(value: Any) -> list[Any] | None:
    """The parts of a container whose rows may differ in shape; None for anything else."""
    if foreign.is_jagged(value) or foreign.is_lazy_stack(value):
        return _read(lambda rows: list(rows.unbind(0)), value)
    return None


def as_array(value: Any) -> np.ndarray | None:
    """Any library's array as a plain one, without a copy where possible; None for anything else."""
    array = value if isinstance(value, np.ndarray) else _read(foreign.array_of, value)
    if array is None or type(array) is np.ndarray:
        return array
    if hasattr(array, "mask"):
        raise Unsupported("a masked array would lose its mask: store the mask as a field")
    return np.asarray(array)


def plain_value(value: Any) -> Any:
    """An enum's value or a UUID's text. Anything else, and an enum that is a number or a str, stays."""
    if isinstance(value, enum.Enum) and not isinstance(value, int | float | str | bytes):
        return plain_value(value.value)
    return str(value) if isinstance(value, uuid.UUID) else value


def normalise(value: Any, depth: int) -> Any:
    """The value in the types that are stored. Arrays are not copied. `depth` is the nesting left."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is str:
        return value if value.isascii() else _checked_text(value)
    if kind is np.ndarray or (isinstance(value, np.generic) and not isinstance(value, str | bytes)):
        if not is_storable(value.dtype):
            raise Unsupported(f"arrays of dtype {value.dtype} cannot be stored")
        return value
    if isinstance(value, list | tuple):
        check_depth(depth)
        return [item if type(item) in _PLAIN else normalise(item, depth - 1) for item in value]
    if (mapping := as_mapping(value)) is not None:
        check_depth(depth)
        stored = {_key(key): normalise(item, depth - 1) for key, item in mapping.items()}
        if len(stored) < len(mapping):
            raise Unsupported("two keys of a nested mapping have the same value")
        return stored
    if foreign.is_jagged(value):
        return normalise(as_rows(value), depth)
    if foreign.is_wrapped(value):
        return normalise(value.tolist(), depth)
    if (array := as_array(value)) is not None:
        return normalise(array, depth)
    if isinstance(value, str):
        return _checked_text(str.__str__(value))
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    for plain in (int, float):
        if isinstance(value, plain):
            return plain(value)
    if isinstance(value, enum.Enum | uuid.UUID):
        return normalise(plain_value(value), depth)
    raise Unsupported(f"values of type {kind.__name__} cannot be stored")


def all_stored_as_they_are(values: list[Any]) -> bool:
    """A quick test that `normalise` would change and refuse none. It may say no where it could say yes."""
    kinds = set(map(type, values))
    if kinds == {str}:
        return all(map(str.isascii, values))
    if kinds == {np.ndarray} or all(issubclass(kind, np.number | np.bool_) for kind in kinds):
        return all(map(is_storable, {value.dtype for value in values}))
    return kinds <= _PLAIN


def too_large(size: int, most: int) -> str:
    return f"{size:,} bytes is more than limits.record_bytes = {most:,}"


def check_depth(depth: int) -> None:
    if depth <= 0:
        raise Unsupported("nested more deeply than limits.depth allows, or contains itself")


def _checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Unsupported(f"the text has a lone surrogate at character {error.start}") from None
    return text


def _key(key: Any) -> Any:
    if type(key) is str and key.isascii():
        return key
    plain = key.item() if isinstance(key, np.generic) else plain_value(key)
    if isinstance(plain, str) or (isinstance(plain, int) and -(2**63) <= plain < 2**63):
        return normalise(plain, 0)
    raise Unsupported(f"keys of nested mappings must be str or int, got {key!r}")


def size_of(value: Any) -> int:
    """Payload bytes of a normalised value, the same on every backend."""
    kind = type(value)
    if kind in _SIZES:
        return _SIZES[kind]
    if kind is str:
        return len(value) if value.isascii() else len(value.encode())
    if kind is bytes:
        return len(value)
    if kind is list:
        return sum(map(size_of, value))
    if kind is dict:
        return sum(map(size_of, value.values()))
    return int(value.nbytes)


def copy_of(value: Any) -> Any:
    kind = type(value)
    if kind is np.ndarray:
        return value.copy()
    if kind is list:
        return [item if type(item) in _PLAIN else copy_of(item) for item in value]
    if kind is dict:
        return {key: copy_of(item) for key, item in value.items()}
    return value
