"""The experiences that Trinity-RFT keeps in SQL blobs."""

import struct
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from rollstore_contrib.data import _pickles
from rollstore_contrib.data._cells import json_value
from rollstore_contrib.data._limits import Limits

BLOB_COLUMNS = ("serialized_exp", "experience_bytes")
_HEADER = struct.Struct("<4sBQQ")
_DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": ml_dtypes.bfloat16,
    "BOOL": "?",
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "I8": "i1",
    "U8": "u1",
}


def experiences(blob: Any, limits: Limits) -> Iterator[dict[str, Any]]:
    if not isinstance(blob, bytes):
        raise ValueError("the row has no experience")
    if not blob.startswith(b"TRXP"):  # before Trinity-RFT 0.6, the whole experience was pickled
        yield _pickles.loads(blob, limits)
        return
    _, version, plain_size, tensors_size = _HEADER.unpack(blob[: _HEADER.size].ljust(_HEADER.size))
    if version != 1:
        raise ValueError(f"the experience has version {version} of Trinity's format, and only 1 is known")
    if _HEADER.size + plain_size + tensors_size != len(blob):
        raise ValueError("the experience is not as long as its header says")
    items = _pickles.loads(blob[_HEADER.size : _HEADER.size + plain_size], limits)["items"]
    for key, tensor in _safetensors(blob[_HEADER.size + plain_size :], limits):
        index, name, *inner = key.split(":", 2)
        if inner:
            items[int(index)].setdefault("multi_modal_inputs", {})[inner[0]] = tensor
        else:
            items[int(index)][name] = tensor
    for item in items:
        item.pop("multi_modal_input_keys", None)
        yield item | {"experience_type": _experience_type(item)}


def _experience_type(item: dict[str, Any]) -> str:
    """Trinity-RFT 0.6 does not store it."""
    if "chosen" in item:
        return "dpo"
    return (
        "multi_turn" if item.get("messages") or not np.all(item.get("action_mask", True)) else "single_turn"
    )


def _safetensors(data: bytes, limits: Limits) -> Iterator[tuple[str, np.ndarray]]:
    start, total = 8 + int.from_bytes(data[:8], "little"), 0
    for key, entry in json_value(data[8:start].decode() or "{}", limits).items():
        if key != "__metadata__":
            begin, end = entry["data_offsets"]
            total += end - begin
            if not 0 <= begin <= end or total > len(data):
                raise ValueError(f"the tensor {key!r} overlaps another")
            dtype = np.dtype(_DTYPES[entry["dtype"]])
            yield key, _pickles.array_of(data[start + begin : start + end], dtype, entry["shape"])
