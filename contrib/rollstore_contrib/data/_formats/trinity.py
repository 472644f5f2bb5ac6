"""The experiences that Trinity-RFT keeps in SQL blobs."""

import struct
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from rollstore_contrib.data import _pickles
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
    for key, tensor in _tensors(blob[_HEADER.size + plain_size :]):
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


def _tensors(data: bytes) -> Iterator[tuple[str, np.ndarray]]:
    """Its NumPy loader lacks bfloat16."""
    for key, tensor in sorted(safetensors.deserialize(data) if data else []):  # type: ignore[no-untyped-call, unused-ignore]
        yield (
            key,
            _pickles.array_of(bytes(tensor["data"]), np.dtype(_DTYPES[tensor["dtype"]]), tensor["shape"]),
        )
