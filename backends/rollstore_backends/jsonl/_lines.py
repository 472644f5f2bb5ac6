"""Records as lines of strict JSON, and the hints that give back what JSON cannot say.

A hint is None where the JSON value is the value itself. Otherwise it is a list that starts with a tag.
"""

import base64
import functools
import itertools
import math
import struct
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import numpy as np

Hint = list[Any] | None

_DOUBLE = struct.Struct("<d")
_SMALLEST, _LARGEST = -(2**63), 2**64 - 1  # pandas refuses a file with a number outside these
_DECIMAL_BITS = 2000  # Python may be set to refuse longer decimals
_AS_THEY_ARE = frozenset({str, bool, type(None)})
_encode_lines = msgspec.json.Encoder().encode_lines
_decode_lines = msgspec.json.Decoder().decode_lines


def encode(records: list[dict[str, Any]]) -> tuple[bytes, bytes]:
    """The lines and their hints."""
    values, hints = zip(*map(_from_mapping, records), strict=True)
    return _encode_lines(values), msgspec.msgpack.encode(_runs(hints))


def decode(lines: bytes, hints: bytes) -> list[dict[str, Any]]:
    return _to_list(_decode_lines(lines), msgspec.msgpack.decode(hints))


def _runs(hints: Iterable[Hint]) -> list[tuple[int, Hint]]:
    return [(len(list(run)), hint) for hint, run in itertools.groupby(hints)]


def _from_value(value: Any) -> tuple[Any, Hint]:
    kind = type(value)
    if kind in _AS_THEY_ARE:
        return value, None
    if kind is float:
        return (value, None) if math.isfinite(value) else (None, ["float", _DOUBLE.pack(value)])
    if kind is int:
        if _SMALLEST <= value <= _LARGEST:
            return value, None
        return (str(value) if value.bit_length() < _DECIMAL_BITS else hex(value)), ["int"]
    if kind is np.ndarray:
        return _from_array(value)
    if kind is list:
        return _from_list(value)
    if kind is dict:
        return _from_mapping(value)
    if isinstance(value, str):
        return str(value), None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode(), ["bytes"]
    plain, hint = _from_array(np.asarray(value))
    return plain, ["complex" if kind is complex else "scalar", hint]


def _from_list(items: list[Any]) -> tuple[Any, Hint]:
    kinds = set(map(type, items))
    if (
        kinds <= _AS_THEY_ARE
        or (kinds == {int} and min(items) >= _SMALLEST and max(items) <= _LARGEST)
        or (kinds == {float} and math.isfinite(sum(items)))
    ):
        return items, None
    values, hints = zip(*map(_from_value, items), strict=True)
    return values, ["list", _runs(hints)] if any(hints) else None


def _from_mapping(mapping: dict[Any, Any]) -> tuple[Any, Hint]:
    values, hints, keys = {}, {}, {}
    for key, item in mapping.items():
        name = key
        if type(key) is not str:
            name = str(key)
            while name in mapping:
                name += "_"
            keys[name] = key
        values[name], hint = _from_value(item)
        if hint:
            hints[name] = hint
    # As bytes, since runs compare hints, and the key True equals the key 1.
    return values, ["map", hints, msgspec.msgpack.encode(keys) if keys else None] if hints or keys else None


def _from_array(array: np.ndarray) -> tuple[Any, Hint]:
    name, written_as = _describe(array.dtype)
    if written_as is None:
        return _readable(array), ["raw", name, array.shape, array.tobytes()]
    if array.dtype.kind == "c":
        pairs = array.ravel().view(array.real.dtype).reshape(*array.shape, 2)
        plain, hint = _from_array(pairs)
        return plain, ["pairs", name, hint]
    plain, not_finite = array, b""
    if written_as != array.dtype:
        with np.errstate(invalid="ignore"):
            plain = array.astype(written_as)
    if written_as.kind == "f" and not (finite := np.isfinite(plain)).all():
        not_finite = array[~finite].tobytes()
        if not_finite == not_finite[: array.itemsize] * (len(not_finite) // array.itemsize):
            not_finite = not_finite[: array.itemsize]
    # The encoder writes null for a number that is not finite. Only an empty array hides its shape.
    return plain.tolist(), ["array", name, None if array.size else array.shape, not_finite]


@functools.lru_cache(maxsize=256)
def _describe(dtype: np.dtype[Any]) -> tuple[str, np.dtype[Any] | None]:
    """The stored name, and the dtype whose JSON numbers are exact, if there is one."""
    if dtype.type.__module__ == "ml_dtypes":
        return dtype.name, np.dtype(np.int8 if "int" in dtype.name else np.float32)
    exact = dtype.kind in "biufc" and dtype.type not in (np.longdouble, np.clongdouble)
    return dtype.str, dtype if exact else None


def _readable(array: np.ndarray) -> Any:
    """For other programs only: the hint has the bytes."""

    def text(item: Any) -> str:
        if isinstance(item, bytes):
            return base64.b64encode(item).decode()
        return str(item).encode(errors="replace").decode()

    return np.array([text(item) for item in array.flat], object).reshape(array.shape).tolist()


@functools.lru_cache(maxsize=256)
def _dtype(name: str) -> np.dtype[Any]:
    if name[0] not in "<>|":
        import ml_dtypes  # noqa: F401 (it teaches NumPy its names)
    if np.dtype(name).hasobject:
        raise ValueError(f"arrays of dtype {name} are never stored")
    return np.dtype(name)


def _to_value(value: Any, hint: Hint) -> Any:
    return value if hint is None else _READERS[hint[0]](value, *hint[1:])


def _to_list(values: list[Any], runs: list[tuple[int, Hint]]) -> list[Any]:
    hints = itertools.chain.from_iterable(itertools.repeat(hint, count) for count, hint in runs)
    return [_to_value(value, hint) for value, hint in zip(values, hints, strict=True)]


def _to_mapping(values: dict[str, Any], hints: dict[str, Hint], keys: bytes | None) -> dict[Any, Any]:
    for name, hint in hints.items():
        values[name] = _to_value(values[name], hint)
    if keys is None:
        return values
    key_of = msgspec.msgpack.decode(keys)
    return {key_of.get(name, name): value for name, value in values.items()}


def _to_array(value: Any, name: str, shape: list[int] | None, not_finite: bytes) -> np.ndarray:
    dtype = _dtype(name)
    if shape is not None:
        return np.zeros(shape, dtype)
    plain = np.array(value, _describe(dtype)[1])  # null becomes NaN
    array = plain.astype(dtype, copy=False)
    if not_finite:
        array[np.isnan(plain)] = np.frombuffer(not_finite, dtype)
    return array


_READERS: dict[str, Callable[..., Any]] = {
    "array": _to_array,
    "bytes": base64.b64decode,
    "complex": lambda value, hint: _to_value(value, hint).item(),
    "float": lambda _, bits: _DOUBLE.unpack(bits)[0],
    "int": lambda text: int(text, 0),
    "list": _to_list,
    "map": _to_mapping,
    "pairs": lambda value, name, hint: _to_value(value, hint).view(_dtype(name))[..., 0],
    "raw": lambda _, name, shape, data: np.frombuffer(data, _dtype(name)).reshape(shape),
    "scalar": lambda value, hint: _to_value(value, hint)[()],
}
