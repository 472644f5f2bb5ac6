"""Rollstore: a queue, replay buffer and data set for reinforcement-learning experience."""

from rollstore import strategies, units
from rollstore._api import old_names as _old_names
from rollstore._api.async_buffer import AsyncBuffer
from rollstore._api.batch_writer import AsyncBatchWriter, BatchWriter
from rollstore._api.buffer import Buffer
from rollstore._api.lease import AsyncLease, Lease
from rollstore._api.mix import mix
from rollstore._api.opening import open, open_async, restore, serve, shutdown
from rollstore._api.protocols import Queue, Reader, Writer
from rollstore._api.reservation import AsyncReservation, Reservation
from rollstore._base.errors import (
    BackendError,
    ConfigError,
    CorruptionError,
    EndedError,
    EndOfStream,
    FullError,
    LeaseLostError,
    RecordError,
    RollstoreError,
    WaitTimeoutError,
    WriterLostError,
)
from rollstore._batches.batch import Batch
from rollstore._config.config import StorageConfig
from rollstore._config.files import load_config
from rollstore._storage.backend import Backend
from rollstore._storage.chunk import Chunk

_old_names.install()

__all__ = [
    "AsyncBatchWriter",
    "AsyncBuffer",
    "AsyncLease",
    "AsyncReservation",
    "Backend",
    "BackendError",
    "Batch",
    "BatchWriter",
    "Buffer",
    "Chunk",
    "ConfigError",
    "CorruptionError",
    "EndOfStream",
    "EndedError",
    "FullError",
    "Lease",
    "LeaseLostError",
    "Queue",
    "Reader",
    "RecordError",
    "Reservation",
    "RollstoreError",
    "StorageConfig",
    "WaitTimeoutError",
    "Writer",
    "WriterLostError",
    "load_config",
    "mix",
    "open",
    "open_async",
    "restore",
    "serve",
    "shutdown",
    "strategies",
    "units",
]
