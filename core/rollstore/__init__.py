"""Rollstore: a queue, replay buffer and data set for reinforcement-learning experience."""

from rollstore import strategies, units
from rollstore._async_buffer import AsyncBuffer
from rollstore._backend import Backend
from rollstore._batch_writer import AsyncBatchWriter, BatchWriter
from rollstore._buffer import Buffer
from rollstore._config import StorageConfig
from rollstore._config_files import load_config
from rollstore._errors import (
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
from rollstore._lease import AsyncLease, Lease
from rollstore._mix import mix
from rollstore._open import open, open_async, restore
from rollstore._protocols import Queue, Reader, Writer
from rollstore._ray import shutdown
from rollstore._records.batch import Batch
from rollstore._records.chunk import Chunk

__all__ = [
    "AsyncBatchWriter",
    "AsyncBuffer",
    "AsyncLease",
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
    "shutdown",
    "strategies",
    "units",
]
