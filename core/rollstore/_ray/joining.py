"""The ways into Ray. It is imported only when one of them is called."""

import dataclasses
import os
import sys

from rollstore._base.names import require
from rollstore._config.config import StorageConfig
from rollstore._engine.interface import Engine

_inherited = False


def join_ray(namespace: str | None = None) -> str:
    """Connect to the running Ray cluster, if need be, and return `namespace` or else the current one.

    It never starts a cluster: without one it raises a ConfigError that says what to do.
    """
    require("ray", "wrap_in_ray=True")
    from rollstore._ray.cluster import connect

    return connect(namespace, _inherited)


def with_namespace(config: StorageConfig) -> StorageConfig:
    """So that a pickled handle finds its actor from a driver with another namespace."""
    return dataclasses.replace(config, ray_namespace=join_ray(config.ray_namespace))


def open_remote_engine(config: StorageConfig, snapshot: str | None) -> Engine:
    config = with_namespace(config)
    from rollstore._ray.connecting import open_engine

    return open_engine(config, snapshot)


def stop_remote_buffer(config: StorageConfig) -> bool:
    config = with_namespace(config)
    from rollstore._ray.cluster import stop_actors
    from rollstore._ray.connecting import address_of

    return stop_actors(config.name, config.ray_namespace, address_of(config))


def running_buffers() -> list[tuple[str, str]]:
    """The namespace and the name of each."""
    join_ray()
    from rollstore._ray.cluster import all_actors

    return [(namespace, name) for namespace, name, shard in all_actors() if not shard]


def _note_fork() -> None:
    global _inherited
    _inherited = getattr(sys.modules.get("ray"), "is_initialized", bool)()


os.register_at_fork(after_in_child=_note_fork)
