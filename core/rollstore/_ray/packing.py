"""A message as one piece of memory: a pickle, then the arrays of its batch, copied once.

Messages are never stored, and they pass only between processes that Ray already trusts with pickles.
"""

import io
import itertools
import pickle
import struct
from typing import Any, NamedTuple

import numpy as np
from ray import cloudpickle

from rollstore._base.errors import ConfigError
from rollstore._format import codec
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT, Column, objects
from rollstore._records.values import Path

Packed = bytes | np.ndarray
"""Ray sends small `bytes` cheapest, but only an array can be read in its object store without a copy."""

_LENGTH = struct.Struct("<Q")
_INLINE_BYTES = 100 << 10  # larger messages go through the object store


class _Run(NamedTuple):
    """Vectors of one dtype, such as tokens, end to end. That is ten times cheaper than describing each."""

    dtype: str
    ends: list[int]


def _as_run(column: Column) -> tuple[_Run, list[np.ndarray]] | None:
    vectors = column.values.tolist() if column.kind == OBJECT else None
    if not vectors or type(vectors[0]) is not np.ndarray or (dtype := vectors[0].dtype).kind not in "biuf":
        return None
    if not all(type(v) is np.ndarray and v.dtype is dtype and v.strides == (v.itemsize,) for v in vectors):
        return None
    return (
        (_Run(dtype.str, list(itertools.accumulate(map(len, vectors)))), vectors)
        if dtype.isbuiltin == 1
        else None
    )


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    payload: list[Any] | None = None

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not ColumnSet or self.payload is not None:
            return None
        runs: dict[Path, _Run] = {}
        self.payload = []
        for path, column in value.columns.items():
            if found := _as_run(column):
                runs[path] = found[0]
                self.payload += found[1]
        others = {path: column for path, column in value.columns.items() if path not in runs}
        self.payload += codec.encode_parts(others, value.length)
        # A pickle of its own, or this method would be called for each of its items.
        return pickle.dumps((list(value.columns), runs, value.meta, value.offsets, value.ragged))


class _Unpacker(pickle.Unpickler):
    payload: memoryview
    copies: bool

    def persistent_load(self, described: bytes) -> ColumnSet:
        paths, runs, *rest = pickle.loads(described)
        columns, offset = {}, 0
        for path, (dtype, ends) in runs.items():
            flat = np.frombuffer(self.payload, dtype, ends[-1], offset)
            offset += flat.nbytes
            flat = flat.copy() if self.copies else flat
            columns[path] = objects((flat[a:b] for a, b in itertools.pairwise([0, *ends])), len(ends))
        others, length = codec.decode(self.payload[offset:])
        columns |= {path: column.copy() for path, column in others.items()} if self.copies else others
        return ColumnSet({path: columns[path] for path in paths}, length, *rest)


def pack(message: Any) -> Packed:
    file = io.BytesIO()
    packer = _Packer(file)
    try:
        packer.dump(message)
    except (pickle.PicklingError, TypeError) as error:
        raise ConfigError(f"what goes to a Ray actor must be picklable: {error}") from error
    data = b"".join([_LENGTH.pack(file.tell()), file.getbuffer(), *(packer.payload or ())])
    return data if len(data) < _INLINE_BYTES else np.frombuffer(data, np.uint8)


def unpack(packed: Packed, copies: bool = False) -> Any:
    """Without `copies`, the arrays of a batch are read-only views of `packed`."""
    data = memoryview(packed)  # type: ignore[arg-type]
    end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    unpacker = _Unpacker(io.BytesIO(data[_LENGTH.size : end]))
    unpacker.payload, unpacker.copies = data[end:], copies
    try:
        return unpacker.load()
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"the Ray actor cannot import a backend or strategy that it was sent ({error}): install it on "
            "the actor's node, or name it in the job's runtime_env"
        ) from error
