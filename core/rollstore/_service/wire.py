"""Messages as bytes without pickle: a MessagePack tree, and then the arrays to which it points.

In the tree, anything but a number, a text or None is a list that starts with its tag. Decoding builds only
what `schema` has found, and tests each field against its annotation.
"""

import functools
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from rollstore._base import errors
from rollstore._base.errors import ConfigError, RollstoreError
from rollstore._engine import commands, metrics, operating
from rollstore._engine.interface import Command
from rollstore._format.codec import MOST_RECORDS
from rollstore._records.column_set import ColumnSet
from rollstore._records.dtypes import dtype_name, is_storable, named_dtype
from rollstore._service import messages, record_bytes
from rollstore._service.by_name import Plugins
from rollstore._service.record_bytes import Parts
from rollstore._service.schema import Definition, Schema, name_of
from rollstore._service.transport import ServerGoneError

MOST_TREE_BYTES = 16 << 20
"""In a request. A byte of the tree can grow to fifty in memory, so it has a lower bound than the arrays."""

_LENGTH = struct.Struct("<Q")
_LIST, _TUPLE, _SET, _DICT, _BIG_INT, _ARRAY, _OBJECTS, _RECORDS, _ERROR, _PLUGIN = range(10)
_TAGS: dict[type, int] = {list: _LIST, tuple: _TUPLE, frozenset: _SET}
_LEAVES = frozenset({str, bytes, float, bool, type(None)})
_DECODED_LEAVES = _LEAVES | {int}
_ERRORS = {
    kind.__name__: kind
    for kind in (*vars(errors).values(), ServerGoneError)
    if isinstance(kind, type) and issubclass(kind, RollstoreError)
}
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode


class MalformedError(RollstoreError):
    """The bytes are not a message."""


@functools.cache
def schema() -> Schema:
    assert commands and metrics and operating  # imported for their subclasses of Command
    return Schema(messages.ON_THE_WIRE, Command)


class Wire:
    def __init__(self, plugins: Plugins, most_tree_bytes: float = math.inf) -> None:
        self._schema, self._plugins, self._most_tree_bytes = schema(), plugins, most_tree_bytes
        self._encoders: dict[type, Callable[[Any, Parts], Any]] = {
            kind: self._encoder_of(definition) for kind, definition in self._schema.by_kind.items()
        }
        self._encoders |= dict.fromkeys(_TAGS, self._sequence)
        self._encoders |= {int: self._int, np.ndarray: self._array, ColumnSet: self._records}

    def encode(self, message: Any) -> Parts:
        """Raises ConfigError for what cannot travel. Arrays are not copied."""
        arrays, whole = Parts(), Parts()
        try:
            tree = _encode(self._tree(message, arrays))
        except (UnicodeEncodeError, RecursionError) as error:
            raise ConfigError(f"this cannot go to a server: {error}") from None
        whole.add([_LENGTH.pack(len(tree)), tree], _LENGTH.size + len(tree))
        whole.add(arrays.pieces, arrays.size)
        return whole

    def _tree(self, value: Any, arrays: Parts) -> Any:
        kind = type(value)
        return value if kind in _LEAVES else self._encoders.get(kind, self._other)(value, arrays)

    def _encoder_of(self, definition: Definition) -> Callable[[Any, Parts], Any]:
        name, fields, tree = name_of(definition.kind), list(definition.defaults.items()), self._tree
        if "" in definition.tests:
            return lambda value, arrays: [name, [tree(item, arrays) for item in value]]

        def encode(value: Any, arrays: Parts) -> Any:
            # By name and without defaults, so that an older server refuses just what it does not know.
            given = {}
            for field, default in fields:
                if (item := getattr(value, field)) is not default:
                    given[field] = item if type(item) in _LEAVES else tree(item, arrays)
            return [name, given]

        return encode

    def _int(self, value: int, arrays: Parts) -> Any:
        return value if -(2**63) <= value < 2**64 else [_BIG_INT, hex(value)]

    def _sequence(self, value: Any, arrays: Parts) -> Any:
        return [_TAGS[type(value)], *[self._tree(item, arrays) for item in value]]

    def _array(self, value: np.ndarray, arrays: Parts) -> Any:
        if value.dtype.kind == "O" and value.ndim == 1:
            return [_OBJECTS, *[self._tree(item, arrays) for item in value.tolist()]]
        if not is_storable(value.dtype):
            raise ConfigError(f"an array of {value.dtype} and shape {value.shape} cannot go to a server")
        return [_ARRAY, dtype_name(value.dtype), value.shape, arrays.add_array(value)]

    def _records(self, batch: ColumnSet, arrays: Parts) -> Any:
        packed = record_bytes.pack(batch)
        rest = {
            name: self._tree(value, arrays)
            for name in self._schema.of_records
            if (value := getattr(batch, name)) is not None
        }
        return [_RECORDS, arrays.add(packed.pieces, packed.size), packed.size, rest]

    def _other(self, value: Any, arrays: Parts) -> Any:
        if isinstance(value, Mapping):
            return [_DICT, *[self._tree(item, arrays) for pair in value.items() for item in pair]]
        if isinstance(value, np.generic):
            return self._tree(value.item(), arrays)
        if isinstance(value, RollstoreError):
            name = next(kind.__name__ for kind in type(value).__mro__ if _ERRORS.get(kind.__name__) is kind)
            return [_ERROR, name, str(value).encode(errors="replace").decode()]
        for plain in (int, float):
            if isinstance(value, plain):
                return self._tree(plain(value), arrays)
        if isinstance(value, str):
            return str.__str__(value)
        if problem := self._schema.problems.get(type(value)):
            raise ConfigError(f"{type(value).__name__} cannot go to a server: {problem}")
        name, options = self._plugins.describe(value)
        return [_PLUGIN, name, self._tree(options, arrays)]

    def decode(self, data: memoryview) -> Any:
        """Arrays are views of `data`. Raises MalformedError, or ConfigError for an unknown name."""
        try:
            (length,) = _LENGTH.unpack_from(data)
            if length > min(len(data), self._most_tree_bytes):
                raise ValueError(f"it has {length:,} bytes besides its arrays")
            end = _LENGTH.size + length
            return self._value(_decode(data[_LENGTH.size : end]), data[end + -end % record_bytes.ALIGNMENT :])
        except ConfigError:
            raise
        except Exception as error:  # whatever a constructor makes of a stranger's values
            raise MalformedError(
                f"the message is malformed: {type(error).__name__}: {error!s:.200}"
            ) from None

    def _value(self, tree: Any, arrays: memoryview) -> Any:
        if type(tree) in _DECODED_LEAVES:
            return tree
        if type(tree) is not list:
            raise ValueError(f"it holds a {type(tree).__name__} without a tag")
        tag = tree[0]
        if type(tag) is str:
            return self._instance(tag, tree[1], arrays)
        if tag == _ARRAY:
            _, name, shape, offset = tree
            dtype = named_dtype(name)
            if offset < 0 or not dtype.itemsize or max(shape, default=0) > max(len(arrays), MOST_RECORDS):
                raise ValueError("an array lies outside the data")
            return np.ndarray(shape, dtype, arrays, offset) if all(shape) else np.empty(shape, dtype)
        if tag == _RECORDS:
            return self._column_set(arrays, *tree[1:])
        items = [item if type(item) in _DECODED_LEAVES else self._value(item, arrays) for item in tree[1:]]
        return self._plugins.make(*items) if tag == _PLUGIN else _FROM_ITEMS[tag](items)

    def _instance(self, name: str, given: Any, arrays: memoryview) -> Any:
        if (definition := self._schema.by_name.get(name)) is None:
            raise _unknown(name)
        kind, _, tests = definition
        if "" in tests:
            if not tests[""](whole := kind(self._value(item, arrays) for item in given)):
                raise ValueError(f"{name} has an item of the wrong type")
            return whole
        for field, item in given.items():
            if type(item) not in _DECODED_LEAVES:
                item = given[field] = self._value(item, arrays)
            if (test := tests.get(field)) is None:
                raise _unknown(f"{name}.{field}")
            if not test(item):
                raise ValueError(f"{name}.{field} has the wrong type")
        return kind(**given)

    def _column_set(self, arrays: memoryview, offset: int, size: int, rest: dict[str, Any]) -> ColumnSet:
        batch = record_bytes.unpack(arrays[offset : offset + size])
        for name, item in rest.items():
            if not self._schema.of_records[name](value := self._value(item, arrays)):
                raise ValueError(f"the records' {name} has the wrong type")
            setattr(batch, name, value)
        for values in msgspec.structs.astuple(batch.meta):
            if type(values) is np.ndarray and len(values) not in (batch.length, 1):
                raise ValueError("the records' metadata has the wrong length")
        return batch


def _unknown(name: str) -> ConfigError:
    return ConfigError(
        f"the other side does not know {name!r:.100}: give the server and its clients the same Rollstore"
    )


_FROM_ITEMS: dict[int, Callable[[list[Any]], Any]] = {
    _LIST: list,
    _TUPLE: tuple,
    _SET: frozenset,
    _DICT: lambda items: dict(zip(items[::2], items[1::2], strict=True)),
    _BIG_INT: lambda items: int(items[0], 16),
    _OBJECTS: lambda items: np.fromiter(items, object, len(items)),
    _ERROR: lambda items: _ERRORS[items[0]](str(items[1])),
}
