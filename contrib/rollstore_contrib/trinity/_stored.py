"""The wrappers that keep what they are given: in a database, and in a JSONL file."""

import threading
import time
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

import rollstore
from rollstore.plugins import redact
from rollstore.strategies import Candidates, LeastUsed
from rollstore_contrib.trinity._config import (
    BufferConfig,
    ReadStrategy,
    StorageConfig,
    batch_size_of,
    default_file,
    is_json_file,
)
from rollstore_contrib.trinity._experience import items_of, number_in_info, records_of
from rollstore_contrib.trinity._wrapper import Wrapper

_ACTOR_THREADS = 128  # each waiting read holds one
_LOOK_FOR_THE_END_SECONDS = 0.2
_WITHOUT_REWARDS = ("sft", "dpo")


class _HighestThenNewest:
    def pick(self, candidates: Candidates, n: int, rng: np.random.Generator) -> np.ndarray:
        return np.argsort(candidates.priorities, kind="stable")[::-1][:n]


_STRATEGIES: dict[ReadStrategy, Any] = {
    ReadStrategy.DEFAULT: LeastUsed(ties="newest"),
    ReadStrategy.LFU: LeastUsed(ties="newest"),
    ReadStrategy.LRU: "lifo",
    ReadStrategy.FIFO: "fifo",
    ReadStrategy.RANDOM: "uniform",
    ReadStrategy.PRIORITY: _HighestThenNewest(),
}


class _StoredWrapper(Wrapper):
    """It counts its writers itself. The buffer's own count is stored, so the next run would find it ended."""

    _prefix: ClassVar[str]

    def __init__(self, storage_config: Any, config: Any) -> None:
        super().__init__(storage_config, config)
        self._buffer = rollstore.open(self._storage.path, **self._settings())
        self._writers, self._ended, self._counting = 0, False, threading.Lock()

    def _settings(self) -> dict[str, Any]:
        return {}

    @classmethod
    def get_wrapper(cls, storage_config: Any, config: Any) -> Any:
        """The named actor, or with `wrap_in_ray=False` a plain object."""
        if getattr(storage_config, "wrap_in_ray", True):
            return cls._actor(cls._prefix, storage_config, config, _ACTOR_THREADS)
        return cls(storage_config, config)

    def acquire(self) -> int:
        """Count one more writer, and return the count."""
        with self._counting:
            self._writers, self._ended = self._writers + 1, False
            return self._writers

    def release(self) -> int:
        """Count one writer less, and return the count. At zero the stream ends."""
        with self._counting:
            self._writers = max(self._writers - 1, 0)
            self._ended = not self._writers
            return self._writers

    def write(self, data: Iterable[Any]) -> None:
        """Store all the items, or none."""
        if self._ended:
            raise rollstore.EndedError(f"the last writer has released {self._storage.name!r}")
        records = records_of(data)
        self._buffer.write(records, priority=[number_in_info(record, "priority") for record in records])

    def close(self) -> None:
        """Let go of the file or the connection."""
        self._buffer.close()


class DBWrapper(_StoredWrapper):
    """Experiences in SQLite, DuckDB, PostgreSQL or MySQL. Reads delete nothing."""

    _prefix = "sql"

    @classmethod
    def _path(cls, storage: StorageConfig, config: BufferConfig) -> str:
        return storage.path or f"sqlite:///{default_file(storage, config, '.db')}"

    def _settings(self) -> dict[str, Any]:
        required = None if self._storage.algorithm_type in _WITHOUT_REWARDS else ["reward"]
        return {"name": self._storage.name, "required_fields": required}

    def read(self, batch_size: int | None = None, strategy: ReadStrategy | None = None) -> list[Any]:
        """Wait for `batch_size` experiences that have a reward, and count a use of each."""
        size, order = batch_size_of(batch_size, self._config), _STRATEGIES[ReadStrategy(strategy)]
        timeout = self._storage.max_read_timeout
        deadline = time.monotonic() + timeout
        while not self._ended:
            wait = min(max(deadline - time.monotonic(), 0), _LOOK_FOR_THE_END_SECONDS)
            try:
                # Unlike a sample, a lease stores its use, and never repeats a record.
                lease = self._buffer.lease(size, strategy=order, timeout=wait)
            except rollstore.WaitTimeoutError:
                if wait:
                    continue
                raise rollstore.WaitTimeoutError(
                    f"{self._storage.name!r} had {len(self._buffer)} of {size} experiences after "
                    f"max_read_timeout={timeout:g} s"
                ) from None
            lease.requeue()
            return items_of(lease.batch)
        raise StopIteration


class FileWrapper(_StoredWrapper):
    """Experiences, tasks or mappings in a file, one a line."""

    _prefix = "json"

    @classmethod
    def _path(cls, storage: StorageConfig, config: BufferConfig) -> str:
        path = storage.path or default_file(storage, config, ".jsonl")
        if not is_json_file(path):
            raise rollstore.ConfigError(f"a FileWrapper needs a .json or .jsonl path, got {redact(path)!r}")
        return path

    def _settings(self) -> dict[str, Any]:
        # Trinity loads the file's folder with `datasets`, which takes every visible JSON file in it for data.
        return {"storage_type": "jsonl", "options": {"hidden_folder": True}}

    def read(self) -> list[Any]:
        """All the items in the file, oldest first."""
        return [item for batch in self._buffer.scan(1024) for item in items_of(batch)]
