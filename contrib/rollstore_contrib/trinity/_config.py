"""Trinity's settings, under its names."""

import dataclasses
import enum
import os
from typing import Any, Self, TypeVar

from rollstore import ConfigError


class _AnyCase(enum.Enum):
    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        """Also takes the members of Trinity's own enums."""
        return cls.__members__.get(str(getattr(value, "name", value)).upper())


class StorageType(_AnyCase):
    SQL = "sql"
    QUEUE = "queue"
    FILE = "file"


class ReadStrategy(_AnyCase):
    DEFAULT = None
    FIFO = "fifo"
    RANDOM = "random"
    LRU = "lru"
    LFU = "lfu"
    PRIORITY = "priority"


@dataclasses.dataclass
class StorageConfig:
    """Where one buffer is, and how it behaves."""

    name: str = ""
    storage_type: StorageType = StorageType.FILE
    path: str | None = None
    wrap_in_ray: bool = True
    capacity: int = 10000
    max_read_timeout: float = 1800
    use_priority_queue: bool = False
    reuse_cooldown_time: float | None = None
    replay_buffer_kwargs: dict[str, Any] = dataclasses.field(
        default_factory=lambda: {"priority_fn": "linear_decay", "decay": 0.1}
    )
    ray_namespace: str | None = None
    algorithm_type: str | None = None


@dataclasses.dataclass
class BufferConfig:
    """What all the buffers of a run share."""

    train_batch_size: int | None = None
    max_retry_times: int = 3
    max_retry_interval: float = 1
    cache_dir: str | None = None


def is_database_url(path: str) -> bool:
    """Whether `DBWrapper` takes this path."""
    return path.startswith(("sqlite:///", "duckdb:///", "postgresql://", "mysql://"))


def is_json_file(path: str) -> bool:
    """Whether `FileWrapper` takes this path."""
    return path.endswith((".json", ".jsonl"))


Config = TypeVar("Config", StorageConfig, BufferConfig)


def own_copy(kind: type[Config], config: Any) -> Config:
    """From any object with the same attributes, so that an actor need not import its class."""
    values = {f.name: getattr(config, f.name) for f in dataclasses.fields(kind) if hasattr(config, f.name)}
    if "storage_type" in values:
        values["storage_type"] = StorageType(values["storage_type"])
    if values.get("path"):
        values["path"] = os.fspath(values["path"])
    return kind(**values)


def default_file(storage: StorageConfig, config: BufferConfig, suffix: str) -> str:
    if not config.cache_dir:
        raise ConfigError(f"the buffer {storage.name!r} needs a path, or a cache_dir to put its file in")
    return os.path.join(config.cache_dir, storage.name + suffix)


def batch_size_of(batch_size: int | None, config: BufferConfig) -> int:
    if size := batch_size or config.train_batch_size:
        return size
    raise ConfigError("this needs a batch size: set train_batch_size in the BufferConfig")
