"""How exported files hold what JSON and Parquet cannot: metadata, dtypes, shapes, bytes and NaN.

A record's `_types` mirrors the record, with a name such as "float32[17]" wherever the stored value alone
would not give the original back.
"""

import base64
import importlib
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rollstore import Batch
from rollstore_contrib.data._blocks import Block
from rollstore_contrib.data._format import DataError
from rollstore_contrib.data._names import METADATA

TYPES = "_types"
_ARRAY = re.compile(r"([<>|]?\w+(?:\[\d*[a-zA-Z]+\])?)(?:\[([\d,]*)\])?", re.ASCII)


def metadata_of(batch: Batch) -> dict[str, list[Any]]:
    """Columns for the metadata that any of the records has."""
    columns = {
        "episode": [None if number < 0 else number for number in batch.episodes.tolist()],
        "group": batch.groups.tolist(),
        "group_size": [size or None for size in batch.group_sizes.tolist()],
        "version": [None if number < 0 else number for number in batch.versions.tolist()],
        "priority": [None if math.isnan(priority) else priority for priority in batch.priorities.tolist()],
    }
    return {METADATA[name]: items for name, items in columns.items() if any(i is not None for i in items)}


def exported_records(batch: Batch) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each record, and its metadata."""
    if reserved := [name for name in batch if name == TYPES or name in METADATA.values()]:
        raise DataError(
            f"the field {reserved[0]!r} cannot be exported, since files use its name for metadata"
        )
    metadata = Block(metadata_of(batch), len(batch)).records()
    for record, known in zip(batch.records(), metadata, strict=True):
        yield record, {name: value for name, value in known.items() if value is not None}


def types_of(value: Any) -> Any:
    """None where the plain form is exact."""
    if isinstance(value, np.ndarray | np.generic):
        dtype = value.dtype
        name = dtype.name if dtype.isnative and dtype.kind not in "SU" else dtype.str
        return f"{name}[{','.join(map(str, value.shape))}]" if isinstance(value, np.ndarray) else name
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            return ["pairs", types_of([list(pair) for pair in value.items()])]
        return {key: kind for key, item in value.items() if (kind := types_of(item))} or None
    if isinstance(value, list):
        kinds = [types_of(item) for item in value]
        return ["list", kinds] if any(kinds) else None
    if isinstance(value, bytes | complex) or (isinstance(value, float) and not math.isfinite(value)):
        return type(value).__name__
    return None


def plain(value: Any) -> Any:
    """The value in the types of strict JSON."""
    if isinstance(value, np.ndarray | np.generic):
        kind = value.dtype.kind
        if kind in "Mm":
            return value.astype(np.int64).tolist()
        if kind == "c":
            return plain(np.stack([value.real, value.imag], axis=-1))
        if value.dtype.type.__module__ == "ml_dtypes" or (kind == "f" and value.itemsize > 8):
            return plain(value.astype(np.float64))
        exact = kind in "biuU" or (kind == "f" and np.isfinite(value).all())
        return value.tolist() if exact else plain(value.tolist())
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            return [[key, plain(item)] for key, item in value.items()]
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, complex):
        return [plain(value.real), plain(value.imag)]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def restored_record(record: Mapping[str, Any]) -> dict[str, Any]:
    try:
        fields = {name: value for name, value in record.items() if name != TYPES}
        return restored(fields, record[TYPES])  # type: ignore[no-any-return]
    except (TypeError, KeyError, AttributeError, OverflowError, ValueError) as error:
        raise ValueError(f"the record does not match its {TYPES} ({error})") from None


def restored(value: Any, kind: Any) -> Any:
    if kind is None:
        return value
    if isinstance(kind, dict):
        return {key: restored(item, kind.get(key)) for key, item in value.items()}
    if isinstance(kind, list):
        container, kinds = kind
        if container == "pairs":
            return dict(restored(value, kinds))
        return [restored(item, each) for item, each in zip(value, kinds, strict=True)]
    if kind == "bytes":
        return _decoded(value)
    if kind in ("float", "complex"):
        return float(value) if kind == "float" else complex(*map(float, value))
    return _array(value, kind)


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return value if isinstance(value, bytes) else base64.b64decode(value, validate=True)


def _array(value: Any, kind: str) -> Any:
    match = _ARRAY.fullmatch(kind)
    if match is None:
        raise ValueError(f"unknown type {kind!r}")
    name, shape = match.groups()
    narrow = re.fullmatch(r"bfloat16|float[468]_\w+|u?int[124]", name)
    dtype = np.dtype(getattr(importlib.import_module("ml_dtypes"), name) if narrow else name)
    if (dtype.kind in "OVT" and not narrow) or dtype.itemsize > 1 << 20:
        raise ValueError(f"unknown type {kind!r}")
    if dtype.kind == "c":
        array = np.array(value, np.float64).reshape(-1, 2).view(np.complex128).astype(dtype)
    elif narrow or dtype.kind in "Mm":
        array = np.array(value, np.float64 if narrow else np.int64).astype(dtype)
    else:
        array = np.array(_decoded(value) if dtype.kind == "S" else value, dtype)
    array = array.reshape([int(size) for size in shape.split(",")] if shape else ())
    return array[()] if shape is None else array
