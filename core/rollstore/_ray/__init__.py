"""Hosts any backend in named Ray actors. Ray itself is imported only when one of these is called."""

import dataclasses
from typing import TYPE_CHECKING, Any

from rollstore._base.errors import ConfigError
from rollstore._base.names import require
from rollstore._config.config import StorageConfig, Target, make_config
from rollstore._engine.interface import Engine

if TYPE_CHECKING:
    from rollstore._api.async_buffer import AsyncBuffer
    from rollstore._api.buffer import Buffer


def join_ray(namespace: str | None = None) -> str:
    """Connect to the running Ray cluster, if need be, and return `namespace` or else the current one.

    It never starts a cluster: without one it raises a ConfigError that says what to do.
    """
    require("ray", "wrap_in_ray=True")
    from rollstore._ray.cluster import connect

    return connect(namespace)


def with_namespace(config: StorageConfig) -> StorageConfig:
    """So that a pickled handle finds its actor from a driver with another namespace."""
    return dataclasses.replace(config, ray_namespace=join_ray(config.ray_namespace))


def open_remote_engine(config: StorageConfig, snapshot: str | None) -> Engine:
    config = with_namespace(config)
    from rollstore._ray.opening import open_engine

    return open_engine(config, snapshot)


def shutdown(target: "Target | Buffer | AsyncBuffer | None" = None, **settings: Any) -> bool:
    """Stop the Ray actors of a buffer, and return whether there were any.

    Takes the arguments of `open`, or an open buffer. All its handles stop working. Durable storage keeps
    its records; those of a `queue` are gone.
    """
    handle = getattr(target, "_handle", None)
    if handle is None:
        config = make_config(target, settings | {"wrap_in_ray": True})  # type: ignore[arg-type]
    elif settings:
        raise ConfigError("shutdown takes an open buffer or the arguments of open, not both")
    elif not (config := handle.config).wrap_in_ray:
        raise ConfigError(f"{handle} was opened without wrap_in_ray, so it has no actor: use close()")
    config = with_namespace(config)
    from rollstore._ray.cluster import stop_actors
    from rollstore._ray.opening import place_of

    return stop_actors(config.name, config.ray_namespace, place_of(config))
