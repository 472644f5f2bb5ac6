"""Moves arrays between the host and a PyTorch device. Only `device_named` imports PyTorch."""

import functools
import sys
from typing import Any

import numpy as np

from rollstore._base.errors import ConfigError
from rollstore._base.names import require
from rollstore._records.dtypes import is_ml_dtype, named_dtype

Tensor = Any
Device = Any

_SIGNED_TWINS = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}
_INDEXABLE = frozenset(
    ["bool", "uint8", *_SIGNED_TWINS.values(), "float16", "bfloat16", "float32", "float64", "complex64"]
)
_DTYPE_NAMES = _INDEXABLE | {"uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2"}
_MOST_PINNED_BYTES = 32 << 20  # PyTorch keeps pinned memory once it has had it


def device_named(name: Any, what: str) -> Device:
    """With its index, so that it means the same in every thread. Raises ConfigError if it is not there."""
    torch = require("torch", what)
    try:
        device = torch.device(name)
        if device.type == "meta":
            raise ValueError("it holds no values")
        return torch.empty(0, device=device).device
    except Exception as error:  # PyTorch has several kinds, AssertionError among them
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"{what} cannot use the device {name!r}: {reason}") from None


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, PyTorch raises a plain RuntimeError."""
    return isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("out of memory", "can't allocate memory", "not enough memory")
    )


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> Any:
    """None for the dtypes that stay in host memory."""
    is_known = dtype.isnative and dtype.name in _DTYPE_NAMES
    return getattr(sys.modules["torch"], dtype.name, None) if is_known else None


@functools.cache
def numpy_dtype(dtype: Any) -> Any:
    """The reverse of `torch_dtype`."""
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPE_NAMES:
        return None
    return named_dtype(name) if name.startswith(("bfloat", "float8")) else np.dtype(name)


def is_plain_tensor(value: Any) -> bool:
    """Whether it is a dense tensor with values, which a device can hold as it is."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_meta)
        and numpy_dtype(value.dtype) is not None
    )


def is_off_host(value: Any) -> bool:
    return is_plain_tensor(value) and not value.is_cpu


def own_copy(tensor: Tensor) -> Tensor | None:
    """On the same device; None if that has no room."""
    try:
        return tensor.detach().clone(memory_format=sys.modules["torch"].contiguous_format)
    except RuntimeError as error:
        if is_out_of_memory(error):
            return None
        raise


@functools.cache
def _indexable_dtype(dtype: Any) -> Any:
    is_indexable = str(dtype).removeprefix("torch.") in _INDEXABLE
    return dtype if is_indexable else getattr(sys.modules["torch"], _SIGNED_TWINS[dtype.itemsize])


def bits(tensor: Tensor) -> Tensor:
    """A view with a dtype for which every device has the kernels that index and join."""
    dtype = _indexable_dtype(tensor.dtype)
    return tensor if dtype is tensor.dtype else tensor.view(dtype)


def as_dtype(tensor: Tensor, dtype: Any) -> Tensor:
    """The reverse of `bits`."""
    return tensor if dtype is tensor.dtype else tensor.view(dtype)


def take(tensor: Tensor, indices: Tensor) -> Tensor:
    return as_dtype(bits(tensor).index_select(0, indices), tensor.dtype)


def joined(tensors: list[Tensor]) -> Tensor:
    return as_dtype(sys.modules["torch"].cat([bits(tensor) for tensor in tensors]), tensors[0].dtype)


def from_numpy(array: np.ndarray) -> Tensor:
    """Without a copy where PyTorch allows it."""
    torch, flags = sys.modules["torch"], array.flags
    if not (flags.c_contiguous and flags.writeable and flags.aligned and array.dtype.isnative):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    elif 1 in array.shape and min(array.strides) < 0:  # NumPy counts such an array as contiguous
        array = array.copy()
    if is_ml_dtype(array.dtype):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def is_permuted(array: np.ndarray) -> bool:
    """Whether it is not contiguous, but PyTorch can take it as it is."""
    flags, dtype = array.flags, array.dtype
    if flags.c_contiguous or not (flags.writeable and flags.aligned and dtype.isnative) or is_ml_dtype(dtype):
        return False
    return all(stride > 0 and not stride % dtype.itemsize for stride in array.strides)


def upload(array: np.ndarray, device: Device) -> Tensor:
    """It does not wait for the device's other work, yet the array may change as soon as it returns.

    On the CPU, the tensor may share the array's memory.
    """
    if device.type != "cuda" or not 0 < array.nbytes <= _MOST_PINNED_BYTES or is_ml_dtype(array.dtype):
        return from_numpy(array).to(device)
    dtype = torch_dtype(array.dtype)
    pinned = sys.modules["torch"].empty(array.shape, dtype=dtype, device="cpu", pin_memory=True)
    pinned.numpy()[...] = array
    return pinned.to(device, non_blocking=True)


def keep_for_current_stream(tensor: Tensor) -> None:
    """PyTorch may reuse a freed tensor's memory at once, unless it knows of the streams that still use it."""
    if tensor.is_cuda:
        tensor.record_stream(sys.modules["torch"].cuda.current_stream(tensor.device))


class StreamOrder:
    """Makes calls take effect in their order, whichever CUDA stream each is made on."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._stream: Any = None

    def follow(self) -> None:
        """The current stream waits for the one on which this was last called."""
        if self._device.type == "cuda":
            stream = sys.modules["torch"].cuda.current_stream(self._device)
            if self._stream is not None and stream != self._stream:
                stream.wait_stream(self._stream)
            self._stream = stream

    def finish(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
