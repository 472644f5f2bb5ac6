"""Lets a thread choose the memory into which its reads gather large columns, such as pinned memory."""

import contextlib
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, wait
from contextvars import ContextVar
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

LEAST_BYTES = 1 << 17
_PIECE_BYTES = 1 << 20  # a smaller piece takes less time to copy than to hand to a thread
_MOST_PIECES = 4


class Target(NamedTuple):
    allocate: Callable[[int], np.ndarray]
    threads: Executor | None


_target: ContextVar[Target | None] = ContextVar("target", default=None)
current_target = _target.get


@contextlib.contextmanager
def gather_into(allocate: Callable[[int], np.ndarray], threads: Executor | None = None) -> Iterator[None]:
    """Inside the block, this thread's reads from memory put each column of 128 KiB or more where you say.

    `allocate(nbytes)` gives a new uint8 array of that size, and `threads` share the copying.
    """
    token = _target.set(Target(allocate, threads))
    try:
        yield
    finally:
        _target.reset(token)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    target, nbytes = current_target(), math.prod(shape) * dtype.itemsize
    if target is None or nbytes < LEAST_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    return target.allocate(nbytes).view(dtype).reshape(shape)


def take_into(array: np.ndarray, indices: np.ndarray, out: np.ndarray) -> np.ndarray:
    """The indices must be in range, since the mode of `take` that checks them would copy twice."""
    target, pieces = current_target(), min(out.nbytes // _PIECE_BYTES, _MOST_PIECES)
    if target is None or target.threads is None or pieces < 2:
        return array.take(indices, 0, out, "clip")

    def copy(start: int, stop: int) -> None:
        array.take(indices[start:stop], 0, out[start:stop], "clip")

    own, *others = pairwise(len(indices) * piece // pieces for piece in range(pieces + 1))
    copies = [target.threads.submit(copy, *bounds) for bounds in others]
    try:
        copy(*own)
    finally:
        wait(copies)  # the array may change once this returns
    for each in copies:
        each.result()
    return out


def gather(arrays: list[np.ndarray], indices: np.ndarray) -> list[np.ndarray]:
    """Like the kernel of this name, for the current target."""
    return [take_into(each, indices, empty((len(indices), *each.shape[1:]), each.dtype)) for each in arrays]
