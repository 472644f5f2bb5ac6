"""A message as one piece of memory: a pickle, then the columns of its batch, copied once.

Messages are never stored, and they pass only between processes that Ray already trusts with pickles.
"""

import io
import pickle
import struct
from typing import Any

import numpy as np
from ray import cloudpickle

from rollstore._base.errors import ConfigError
from rollstore._records.column_set import ColumnSet
from rollstore._service import record_bytes
from rollstore._service.record_bytes import ALIGNMENT, Parts

Packed = bytes | np.ndarray
"""Ray sends small `bytes` cheapest, but only an array can be read in its object store without a copy."""

_LENGTH = struct.Struct("<Q")
_INLINE_BYTES = 100 << 10  # larger messages go through the object store
_COLUMNS = pickle.PickleBuffer(bytearray())  # stands in the pickle for the bytes that follow it


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    columns: Parts | None = None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is ColumnSet and value.columns and self.columns is None:
            self.columns = record_bytes.pack(value)
            return _with_columns, (value.with_columns({}), _COLUMNS)
        # Finding out whether a class has to travel by value takes cloudpickle longer than all the rest.
        if isinstance(value, type) and value.__module__.startswith("rollstore."):
            return NotImplemented
        return super().reducer_override(value)


def _with_columns(batch: ColumnSet, data: memoryview) -> ColumnSet:
    batch.columns = record_bytes.unpack(data).columns
    return batch


def pack(message: Any) -> Packed:
    file = io.BytesIO()
    packer = _Packer(file, protocol=5, buffer_callback=lambda buffer: buffer is not _COLUMNS)
    try:
        packer.dump(message)
    except (pickle.PicklingError, TypeError) as error:
        raise ConfigError(f"what goes to a Ray actor must be picklable: {error}") from error
    whole = Parts()
    whole.add([_LENGTH.pack(file.tell()), file.getbuffer()], _LENGTH.size + file.tell())
    data = b"".join(whole.pieces + (packer.columns.pieces if packer.columns else []))
    return data if len(data) < _INLINE_BYTES else np.frombuffer(data, np.uint8)


def unpack(packed: Packed, copies: bool = False) -> Any:
    """Without `copies`, the arrays of a batch are read-only views of `packed`."""
    data = memoryview(packed)  # type: ignore[arg-type]
    end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    columns = data[end + -end % ALIGNMENT :]
    columns = memoryview(bytearray(columns)) if copies else columns
    try:
        return pickle.loads(data[_LENGTH.size : end], buffers=[columns])
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"the Ray actor cannot import a backend or strategy that it was sent ({error}): install it on "
            "the actor's node, or name it in the job's runtime_env"
        ) from error
