"""Python values as record fields that come back with their own types, without pickle.

A record gives back arrays for tensors, and lists for tuples. These frameworks mostly hold tensors, so a bare
array stands for a tensor, and what would otherwise change its type is stored under a tag.
"""

import pickle
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rollstore import Batch, RecordError
from rollstore.plugins import require

_TAG = "_type"
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})


def tensor_of(array: Any) -> Any:
    array = np.asarray(array)
    if array.dtype.isbuiltin == 1 and array.flags.writeable:
        return torch.from_numpy(array)
    return Batch({"value": array[None]}).to_torch()["value"][0]  # which knows bfloat16 and float8


def object_array(items: list[Any]) -> np.ndarray:
    """One element an item. `np.array` would make more axes of items that are lists of one length."""
    return np.fromiter(items, object, len(items))


def _is_loaded(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class Values:
    """`switch` says how a user of this plug-in turns pickle on."""

    def __init__(self, allow_pickle: bool, switch: str) -> None:
        self._allow_pickle, self._switch = allow_pickle, switch

    def stored(self, value: Any, field: str) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, torch.Tensor):
            return {_TAG: "nested", "value": list(value.unbind())} if value.is_nested else value
        if isinstance(value, list):
            return [item if type(item) in _PLAIN else self.stored(item, field) for item in value]
        if _is_loaded(value, "tensordict", "NonTensorData") or _is_loaded(
            value, "tensordict", "NonTensorStack"
        ):
            return self.stored(value.tolist(), field)
        if _is_loaded(value, "tensordict", "TensorDictBase"):
            fields = self.stored(dict(value.items()), field)
            return {_TAG: "tensordict", "value": fields, "shape": list(value.batch_size)}
        if isinstance(value, Mapping):
            if _TAG not in value and all(type(key) is str for key in value):
                return {key: self.stored(item, f"{field}.{key}") for key, item in value.items()}
            return {_TAG: "pairs", "value": self.stored([list(pair) for pair in value.items()], field)}
        return self._tagged(value, field)

    def _tagged(self, value: Any, field: str) -> dict[str, Any]:
        if type(value) in (tuple, set, torch.Size):
            return {_TAG: type(value).__name__, "value": self.stored(list(value), field)}
        if isinstance(value, torch.dtype):
            return {_TAG: "dtype", "value": str(value).removeprefix("torch.")}
        if (
            isinstance(value, np.ndarray | np.generic)
            and not value.dtype.names
            and value.dtype.kind not in "mM"
        ):
            kind = "ndarray" if isinstance(value, np.ndarray) else "scalar"
            if value.dtype.kind not in "OUS":
                return {_TAG: kind, "value": value}
            items = self.stored(np.ravel(value).tolist(), field)
            return {_TAG: kind, "value": items, "dtype": value.dtype.str, "shape": list(value.shape)}
        if _is_loaded(value, "PIL.Image", "Image"):
            image = {"mode": value.mode, "shape": list(value.size), "palette": value.getpalette()}
            return {_TAG: "image", "value": value.tobytes(), **image}
        if self._allow_pickle:
            return {_TAG: "pickle", "value": pickle.dumps(value)}
        raise RecordError(
            f"field {field!r} holds a {type(value).__name__}, which only pickle can store. Convert it, or "
            f"{self._switch}. Nothing was written."
        )

    def restored(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return tensor_of(value)
        if isinstance(value, list):
            return [item if type(item) in _PLAIN else self.restored(item) for item in value]
        if not isinstance(value, dict):
            return value
        if _TAG in value:
            return self._untagged(value[_TAG], value["value"], value)
        return {key: self.restored(item) for key, item in value.items()}

    def _untagged(self, kind: str, value: Any, details: dict[str, Any]) -> Any:
        match kind:
            case "tuple" | "set" | "Size" | "pairs":
                build: Any = {"tuple": tuple, "set": set, "Size": torch.Size, "pairs": dict}[kind]
                return build(self.restored(value))
            case "nested":
                return torch.nested.as_nested_tensor(self.restored(value), layout=torch.jagged)
            case "tensordict":
                library = require("tensordict", "reading a TensorDict")
                fields = {
                    name: library.NonTensorStack(*item)
                    if isinstance(item, list) and details["shape"]
                    else item
                    for name, item in self.restored(value).items()
                }
                return library.TensorDict(fields, details["shape"])
            case "dtype" if isinstance(dtype := getattr(torch, value, None), torch.dtype):
                return dtype
            case "ndarray" | "scalar":
                if "dtype" in details:
                    value = (
                        object_array(self.restored(value)).astype(details["dtype"]).reshape(details["shape"])
                    )
                return np.asarray(value) if kind == "ndarray" else np.asarray(value)[()]
            case "image":
                image = require("PIL.Image", "reading an image").frombytes(
                    details["mode"], details["shape"], value
                )
                if details["palette"]:
                    image.putpalette(details["palette"])
                return image
            case "pickle" if self._allow_pickle:
                return pickle.loads(value)
            case "pickle":
                raise RecordError(f"a stored value is pickled. If you trust its writer, {self._switch}.")
        raise RecordError(f"a stored value has the unknown {_TAG} {kind!r}")
