"""Values as frames: which are cut into them, and how they are put together again.

A frame is only bytes. Whoever keeps the frames gives each a number, and a value is then a form and numbers.
"""

import math
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollstore._records import targets
from rollstore._records.dtypes import dtype_name, named_dtype
from rollstore._records.projection import top_level
from rollstore._records.values import Path

LEAST_FRAME_BYTES = 64
"""A smaller frame would cost more to keep track of than sharing it saves."""
LEAST_COMPRESSED_BYTES = 1 << 10


class Frames(Protocol):
    def fill(self, numbers: np.ndarray, out: np.ndarray) -> None:
        """Copy each of these frames into a row of `out`, which is of uint8."""


class Form(NamedTuple):
    """What a value is, apart from its bytes."""

    dtype: str  # a stored name, or "bytes" or "str"
    shape: tuple[int, ...]  # of text, its number of bytes
    axis: int | None  # along which its frames are stacked; None if it is a single frame

    @property
    def is_text(self) -> bool:
        return self.dtype in ("bytes", "str")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (1 if self.is_text else named_dtype(self.dtype).itemsize)

    @property
    def frame_count(self) -> int:
        return 1 if self.axis is None else self.shape[self.axis]

    @property
    def frame_bytes(self) -> int:
        return self.nbytes // self.frame_count

    def cut(self, values: np.ndarray) -> np.ndarray:
        """The frames of a column of such values, as rows of bytes."""
        if self.axis:
            values = np.moveaxis(values, self.axis + 1, 1)
        return np.ascontiguousarray(values).view(np.uint8).reshape(-1, self.frame_bytes)

    def cut_one(self, value: Any) -> np.ndarray:
        if self.is_text:
            return np.frombuffer(value.encode() if self.dtype == "str" else value, np.uint8)[None]
        return self.cut(value[None])

    def assemble(self, numbers: np.ndarray, frames: Frames) -> np.ndarray:
        """A column with a value for each row of `numbers`.

        Each frame stays in one piece, and the column is a view with the axis in its place.
        """
        axis, shape = self.axis, self.shape
        shape = (shape[axis], *shape[:axis], *shape[axis + 1 :]) if axis else shape
        stacks = targets.empty((len(numbers), *shape), named_dtype(self.dtype))
        frames.fill(numbers.ravel(), stacks.view(np.uint8).reshape(numbers.size, -1))
        return stacks.transpose(0, *range(2, axis + 2), 1, *range(axis + 2, stacks.ndim)) if axis else stacks


class Framed:
    """Stands for one value in a column of objects, or inside a list or mapping there."""

    __slots__ = ("form", "numbers")

    def __init__(self, form: Form, numbers: np.ndarray) -> None:
        self.form, self.numbers = form, numbers

    @property
    def nbytes(self) -> int:
        """About what it takes in memory itself."""
        return int(self.numbers.nbytes) + 256

    def value(self, frames: Frames) -> Any:
        if not self.form.is_text:
            return np.ascontiguousarray(self.form.assemble(self.numbers[None], frames)[0])
        data = self.form._replace(dtype="|u1").assemble(self.numbers[None], frames).tobytes()
        return data.decode() if self.form.dtype == "str" else data


def replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of nested lists and mappings, with `replace` applied to all else in them."""
    if type(value) is list:
        return [replaced(item, replace) for item in value]
    if type(value) is dict:
        return {key: replaced(item, replace) for key, item in value.items()}
    return replace(value)


def framed_in(value: Any) -> list[Framed]:
    """In the order in which `replaced` meets them."""
    if type(value) in (list, dict):
        return [
            each for item in (value if type(value) is list else value.values()) for each in framed_in(item)
        ]
    return [value] if type(value) is Framed else []


class Framing:
    """What the settings `frames` and `compress` ask for."""

    def __init__(self, axes: Mapping[str, int | None], compress: str | None) -> None:
        self.compress = compress
        following = {prefix + name: axis for name, axis in axes.items() for prefix in ("next_", "next.")}
        self._axes = following | dict(axes)

    def _name_for(self, path: Path) -> str | None:
        """The innermost of the named fields that holds this one."""
        names = (".".join(path[:end]) for end in range(len(path), 0, -1))
        return next((name for name in names if name in self._axes), None)

    def shares(self, path: Path) -> bool:
        return self._name_for(path) is not None

    def shares_any(self, fields: Container[str] | None) -> bool:
        """Whether these top-level fields may hold shared frames. None means all."""
        return fields is None or any(name in fields for name in top_level(tuple(self._axes)) or ())

    def form_of(self, path: Path, value: Any, listed: bool = False) -> Form | None:
        """None for a value that stays as it is. For one that is `listed`, the list is the first axis."""
        name = self._name_for(path)
        if type(value) in (bytes, str) and name is not None and len(value) >= LEAST_FRAME_BYTES:
            size = len(value.encode() if type(value) is str else value)
            return Form(type(value).__name__, (size,), None)
        if type(value) is not np.ndarray or not value.ndim:
            return None
        if name is None:
            large = self.compress and value.nbytes >= LEAST_COMPRESSED_BYTES
            return Form(dtype_name(value.dtype), value.shape, None) if large else None
        if value.nbytes < LEAST_FRAME_BYTES:
            return None
        axis = self._axes[name]
        if axis is None or (listed and not axis) or not -value.ndim <= axis < value.ndim:
            return Form(dtype_name(value.dtype), value.shape, None)
        too_small = value.nbytes // value.shape[axis] < LEAST_FRAME_BYTES
        return Form(dtype_name(value.dtype), value.shape, None if too_small else axis % value.ndim)

    def framed(self, path: Path, item: Any, add: Callable[[np.ndarray], np.ndarray]) -> Any:
        """An item of a column of objects, with a `Framed` for each value whose frames were given to `add`."""
        if not self.compress and not self.shares(path):
            return item

        def replace(value: Any) -> Any:
            is_candidate = type(value) in (np.ndarray, bytes, str)
            form = self.form_of(path, value, type(item) is list) if is_candidate else None
            return value if form is None else Framed(form, add(form.cut_one(value)))

        return replaced(item, replace)
