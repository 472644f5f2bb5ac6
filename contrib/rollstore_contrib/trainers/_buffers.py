"""Opens the buffers and readers that a trainer's config names."""

import contextlib
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard, cast

import numpy as np

import rollstore
from rollstore import AsyncBuffer, Batch, Buffer, ConfigError, Reader, StorageConfig

BufferOrTarget = Buffer | str | os.PathLike[str] | Mapping[str, Any] | StorageConfig
ReaderOrMaker = Reader | Callable[[Buffer], Reader]

_logger = logging.getLogger("rollstore")


def is_reader(value: Any) -> TypeGuard[Reader]:
    # A reader's class and an AsyncBuffer have the methods too.
    return isinstance(value, Reader) and not isinstance(value, type | AsyncBuffer)


def existing(target: BufferOrTarget | Reader, **settings: Any) -> contextlib.AbstractContextManager[Any]:
    """Closes the buffer only if it had to open it."""
    if is_reader(target):
        return contextlib.nullcontext(target)
    return rollstore.open(cast(Any, target), **settings | {"create": False})


def reader_of(buffer: Buffer, reader: ReaderOrMaker | None) -> Reader:
    """What the argument `reader` stands for: the buffer, a reader, or what a function makes of the buffer."""
    if reader is None:
        return buffer
    made = reader(buffer) if callable(reader) and not is_reader(reader) else reader
    if not is_reader(made):
        raise ConfigError(
            "reader must be a Reader, such as a buffer, a view or a mix, or a function that makes one from "
            f"the buffer, got {type(made).__name__}"
        )
    return made


def open_replay(target: BufferOrTarget, capacity: int, reader: ReaderOrMaker | None) -> tuple[Buffer, Reader]:
    """The buffer that takes the trainer's steps, and the reader that it samples."""
    if is_reader(target) and not isinstance(target, Buffer):
        raise ConfigError(
            "buffer is where the trainer writes its steps, so it cannot be a mix or another reader: "
            "pass that as reader, and the buffer for the new steps as buffer"
        )
    buffer = _bounded(target, capacity)
    if is_reader(reader) and buffer is not target and buffer.sharing == "private":
        _logger.warning(
            "the trainer's own steps go to a new buffer in memory, which its reader does not read: "
            "to train on them, pass the reader's online buffer as buffer"
        )
    try:
        return buffer, reader_of(buffer, reader)
    except BaseException:
        if buffer is not target:
            buffer.close()
        raise


def _bounded(target: BufferOrTarget, capacity: int) -> Buffer:
    """An empty buffer without a bound takes the trainer's capacity. Any other keeps its own settings."""
    buffer = target if isinstance(target, Buffer) else rollstore.open(target)
    settings = buffer.stats()["settings"]
    bounded = any(settings[bound] is not None for bound in ("capacity", "max_bytes", "max_groups"))
    if not bounded and not len(buffer):
        buffer.reconfigure(capacity=capacity, on_full="evict")
    elif bounded and settings["on_full"] == "block":
        error = ConfigError(f"{buffer!r} would block its own trainer once it is full: set on_full='evict'")
        if buffer is not target:
            buffer.close()
        raise error
    elif settings["capacity"] != capacity:
        _logger.warning("%r keeps capacity=%s, not the trainer's %s", buffer, settings["capacity"], capacity)
    return buffer


def sample(reader: Reader, n: int, **read: Any) -> Batch:
    """Seeded from NumPy's global state, which both RLlib and Stable-Baselines3 set from their `seed`."""
    return reader.sample(n, seed=int(np.random.randint(2**62)), **read)
