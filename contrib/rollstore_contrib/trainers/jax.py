"""Feeds a JAX learner."""

from typing import Any

from rollstore import ConfigError, Queue, Reader
from rollstore.plugins import require
from rollstore_contrib.trainers._prefetching import Prefetcher
from rollstore_contrib.trainers._routes import Route

__all__ = ["prefetch"]


def prefetch(
    reader: Reader | Queue, n: int, *, device: Any = None, lease: bool = False, **read: Any
) -> Prefetcher:
    """Like `prefetch` of the module `torch`, with batches whose `to_jax()` copies nothing.

    `device` is a device, a sharding, or a name such as "gpu" or "cuda:1". It defaults to JAX's own.
    """
    return Prefetcher(reader, n, Route(_device(device)), lease, read)


def _device(given: Any) -> Any:
    jax = require("jax", "prefetch")
    if given is None:
        given = jax.config.jax_default_device or jax.local_devices()[0]
    if isinstance(given, jax.Device | jax.sharding.Sharding):
        return given
    try:
        platform, _, index = given.partition(":")
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (AttributeError, IndexError, RuntimeError, ValueError) as error:
        raise ConfigError(f"prefetch cannot use the device {given!r}: {error}") from None
