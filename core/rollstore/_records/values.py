"""The values that a record may hold: checking, measuring and copying them."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from rollstore._records.dtypes import is_storable, named_dtype

Path = tuple[str, ...]
"""The keys that lead to a field through nested mappings."""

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


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def as_array(value: Any) -> np.ndarray | None:
    """An array or tensor as a plain array, without a copy where possible; None for anything else."""
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and hasattr(value, "mask"):
            raise Unsupported("a masked array would lose its mask: store the mask as a field")
        return np.asarray(value)
    torch = sys.modules.get("torch")  # without the import there are no tensors
    if torch is None or not isinstance(value, torch.Tensor):
        return None
    try:
        tensor = value.detach().cpu()
        name = str(tensor.dtype).removeprefix("torch.")
        if name == "bfloat16" or name.startswith("float8"):
            bits = tensor.view(torch.int16 if name == "bfloat16" else torch.int8)
            return np.asarray(bits.numpy()).view(named_dtype(name))
        return np.asarray(tensor.numpy(force=True))
    except (TypeError, RuntimeError, NotImplementedError) as error:
        raise Unsupported(f"this tensor has no NumPy form: {error}") from error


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
        return {_key(key): normalise(item, depth - 1) for key, item in mapping.items()}
    if (array := as_array(value)) is not None:
        return normalise(array, depth)
    if isinstance(value, str):
        return _checked_text(str.__str__(value))
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    for plain in (int, float):
        if isinstance(value, plain):
            return plain(value)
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
    plain = key.item() if isinstance(key, np.generic) else key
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
