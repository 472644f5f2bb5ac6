"""Opens and checkpoints the buffers that a trainer's config names."""

import contextlib
import logging
import os
import pickle
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import rollstore
from rollstore import Batch, Buffer, ConfigError, StorageConfig

BufferOrTarget = Buffer | str | os.PathLike[str] | Mapping[str, Any] | StorageConfig

_logger = logging.getLogger("rollstore")


def existing(target: BufferOrTarget, **settings: Any) -> contextlib.AbstractContextManager[Buffer]:
    """Closes the buffer only if it had to open it."""
    if isinstance(target, Buffer):
        return contextlib.nullcontext(target)
    return rollstore.open(target, **settings | {"create": False})


def open_replay(target: BufferOrTarget, capacity: int) -> Buffer:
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


def sample(buffer: Buffer, n: int, **read: Any) -> Batch:
    """Seeded from NumPy's global state, which both RLlib and Stable-Baselines3 set from their `seed`."""
    return buffer.sample(n, seed=int(np.random.randint(2**62)), **read)


def checkpoint_of(buffer: Buffer) -> dict[str, bytes]:
    """The records of a buffer in memory, and just the address of one in shared storage."""
    if buffer.sharing != "private":
        return {"handle": pickle.dumps(buffer)}
    with tempfile.TemporaryDirectory() as folder:
        buffer.snapshot(path := Path(folder, "snapshot"))
        return {"snapshot": path.read_bytes()}


def from_checkpoint(checkpoint: Mapping[str, bytes]) -> Buffer:
    if "handle" in checkpoint:
        buffer: Buffer = pickle.loads(checkpoint["handle"])  # the trainer's checkpoint is itself a pickle
        return buffer
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "snapshot")).write_bytes(checkpoint["snapshot"])
        return rollstore.restore(path)
