"""Reads the arrays and containers of other libraries. Their errors pass through, for the caller to word.

A library is looked up in `sys.modules`, since none of its values can exist before it is imported.
"""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollstore._records.dtypes import named_dtype

# These keep their own form, even if they offer an array too.
_NOT_ARRAYS = (int, float, str, bytes, list, tuple, type(None), np.generic, type, Mapping)


def array_of(value: Any) -> np.ndarray | None:
    """The numbers of a tensor, an image or anything with `__array__` or DLPack; None for other values."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _from_tensor(value)
    if isinstance(value, _NOT_ARRAYS):
        return None
    images = sys.modules.get("PIL.Image")
    if images is not None and isinstance(value, images.Image):
        return _from_image(value)
    ways: list[Callable[[Any], np.ndarray]] = []
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        ways += [_from_array_like]
    if hasattr(value, "__dlpack__"):
        ways += [np.from_dlpack, _from_dlpack_through_torch]
    errors = []
    for way in ways:
        try:
            return way(value)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return None


def _from_tensor(tensor: Any) -> np.ndarray:
    torch, tensor = sys.modules["torch"], tensor.detach().cpu()
    name = str(tensor.dtype).removeprefix("torch.")
    if name == "bfloat16" or name.startswith("float8"):
        bits = tensor.view(torch.int16 if name == "bfloat16" else torch.int8)
        return np.asarray(bits.numpy()).view(named_dtype(name))
    return np.asarray(tensor.numpy(force=True))


def _from_image(image: Any) -> np.ndarray:
    if image.mode in ("P", "PA"):
        raise ValueError(
            "it would lose its palette. Store image.convert('RGB') for the colours, "
            "or np.asarray(image) for the indices"
        )
    pixels = np.asarray(image)
    return pixels.view(np.uint8).astype(bool) if image.mode == "1" else pixels  # Pillow's True is 255


def _from_array_like(value: Any) -> np.ndarray:
    array: np.ndarray = np.asanyarray(value)
    # pandas, Arrow and Polars turn whole numbers with gaps into floats, which rounds the large ones.
    own_type = getattr(value, "dtype", getattr(value, "type", "")) if array.dtype.kind == "f" else ""
    if not isinstance(own_type, np.dtype) and str(own_type).lower().startswith(("int", "uint")):
        raise ValueError("its whole numbers have gaps. Fill them, or give a list with None")
    return array


def _from_dlpack_through_torch(value: Any) -> np.ndarray:
    """NumPy's DLPack knows neither bfloat16 nor other devices."""
    return _from_tensor(importlib.import_module("torch").from_dlpack(value))


def is_tensordict(value: Any) -> bool:
    """True for a tensorclass too, but not for the wrappers of a TensorDict's other values."""
    library = sys.modules.get("tensordict")
    return (
        library is not None
        and library.is_tensor_collection(type(value))
        and not library.utils.is_non_tensor(value)
    )


def is_wrapped(value: Any) -> bool:
    """Whether this is how a TensorDict holds text and other values that are no tensors."""
    library = sys.modules.get("tensordict")
    return library is not None and bool(library.utils.is_non_tensor(value))


def is_lazy_stack(value: Any) -> bool:
    return is_tensordict(value) and isinstance(value, sys.modules["tensordict"].LazyStackedTensorDict)


def is_jagged(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and bool(value.is_nested)


def fields_of(tensordict: Any) -> dict[str, Any]:
    """Its entries, each with all of its batch dimensions."""
    if is_lazy_stack(tensordict) and len({frozenset(part.keys()) for part in tensordict.tensordicts}) > 1:
        raise ValueError("the parts of this stack differ in their keys. Give them as a list")
    unbatched = getattr(sys.modules["tensordict"], "UnbatchedTensor", ())
    fields = {}
    for key, value in tensordict.items():
        if isinstance(value, unbatched) and tensordict.batch_dims:
            fields[key] = [value.data] * len(tensordict)
        else:
            fields[key] = value.tolist() if is_wrapped(value) else value
    return fields
