"""What the three wrappers share: their configs, and getting or creating their named actor."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any

from rollstore import Backend, ConfigError
from rollstore.plugins import join_ray, redact
from rollstore_contrib.trinity._config import BufferConfig, StorageConfig, own_copy


def _located(path: str) -> str:
    """The same file from any working directory."""
    scheme, separator, _ = path.partition("://")
    if not separator:
        return Backend.file_path(path)
    return f"{scheme}:///{Backend.file_path(path)}" if scheme in ("sqlite", "duckdb") else path


class Wrapper(ABC):
    def __init__(self, storage_config: Any, config: Any) -> None:
        self._storage, self._config = self._settled(storage_config, config)

    @classmethod
    def _settled(cls, storage_config: Any, config: Any) -> tuple[StorageConfig, BufferConfig]:
        storage, shared = own_copy(StorageConfig, storage_config), own_copy(BufferConfig, config)
        path = cls._path(storage, shared)
        return dataclasses.replace(storage, path=path and _located(path)), shared

    @classmethod
    @abstractmethod
    def _path(cls, storage: StorageConfig, config: BufferConfig) -> str | None:
        """The checked path, or the default one."""

    @classmethod
    def _identity(cls, storage: StorageConfig, config: BufferConfig) -> dict[str, Any]:
        """What two callers of `get_wrapper` must agree on."""
        return {"path": storage.path}

    def configs(self) -> tuple[StorageConfig, BufferConfig]:
        """The settings in use, with the default path filled in."""
        return self._storage, self._config

    @classmethod
    def _actor(cls, prefix: str, storage_config: Any, config: Any, max_concurrency: int) -> Any:
        configs = cls._settled(storage_config, config)
        asked, name = cls._identity(*configs), f"{prefix}-{configs[0].name}"
        options = {"name": name, "namespace": join_ray(configs[0].ray_namespace), "get_if_exists": True}
        import ray

        actor = ray.remote(cls).options(**options, max_concurrency=max_concurrency).remote(*configs)
        try:
            running = cls._identity(*ray.get(actor.configs.remote()))
        except ray.exceptions.ActorDiedError as error:
            raise ConfigError(f"the actor {name!r} did not start: {redact(str(error))}") from None
        for setting, value in running.items():
            if value != asked[setting]:
                raise ConfigError(
                    f"the actor {name!r} already runs with {setting}={redact(value)!r}, not with "
                    f"{setting}={redact(asked[setting])!r}: use another name or ray_namespace"
                )
        return actor
