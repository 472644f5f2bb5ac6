"""From a config to the actors of a buffer: finds or starts them, joins them, and stops them."""

import contextlib
import dataclasses
import os
from typing import Any

import msgspec

from rollstore._base.errors import BackendError, ConfigError, RollstoreError
from rollstore._config import shares
from rollstore._config.config import StorageConfig, stored_settings
from rollstore._engine.interface import Engine
from rollstore._extensions.hooks import Hooks
from rollstore._extensions.registry import find_backend
from rollstore._format.settings import STORED, Settings
from rollstore._ray import cluster
from rollstore._service.connection import Link, tell
from rollstore._service.messages import Join, Place, Plan
from rollstore._service.remote import RemoteEngine, snapshot_path
from rollstore._sharding.engine import NO_SNAPSHOTS, ShardedEngine
from rollstore._storage.backend import Backend


def open_engine(config: StorageConfig, snapshot: str | None) -> Engine:
    if snapshot is not None and config.shards > 1:
        raise ConfigError(NO_SNAPSHOTS)
    place = place_of(config)
    # Hooks run in the client, and need not be picklable.
    join = Join(dataclasses.replace(config, hooks=()), place, snapshot and snapshot_path(snapshot))
    actor = cluster.find_actor(config.name, 0, config.ray_namespace)
    if actor is None:
        actor = cluster.start_actors(_plan_of(config))
    try:
        first = Link(actor, join)
    except RollstoreError:
        with contextlib.suppress(RollstoreError):
            if tell(actor, config.name, "stop_if_unused"):  # a config that failed must not keep the name
                cluster.stop_actors(config.name, config.ray_namespace, None)
        raise
    shared_path = "" if place.storage_type is None else first.welcome.path
    if first.welcome.shards == 1:
        return RemoteEngine(first, shared_path)
    links = _join_other_shards(first, join.config)
    return ShardedEngine([RemoteEngine(link, shared_path) for link in links], config.seed)


def place_of(config: StorageConfig) -> Place:
    path, file = config.path or "", None
    with contextlib.suppress(ConfigError):  # it names no file
        file = Backend.file_path(path.removeprefix("file://"))
    only_a_name = config.storage_type == "queue" and not path and config.shards == 1
    return Place(
        None if only_a_name else config.storage_type, path, file, dict(config.options), config.shards
    )


def _plan_of(config: StorageConfig) -> Plan:
    """Refuses what is wrong before an actor is started for it."""
    Settings().changed({"on_full": "evict"} | shares.share_of(stored_settings(config), config.shards))
    hooks = Hooks(config.hooks, config.name).manager if config.hooks else None
    factory: Any = find_backend(config.storage_type or "", hooks)
    if factory.sharing == "private" and not config.create:
        names = [repr(name) for name, shard in cluster.running_actors(config.ray_namespace) if not shard]
        raise ConfigError(
            f"there is no buffer {config.name!r} in the Ray namespace {config.ray_namespace!r}: "
            + (f"the buffers there are {', '.join(names)}" if names else "there are no buffers there")
        )
    if factory.sharing == "process" and config.shards > 1:
        raise ConfigError(
            f"{config.storage_type} storage belongs to one process and cannot have shards={config.shards}: "
            "use queue, SQLite or a database server"
        )
    inherited: dict[str, Any] = dict.fromkeys(STORED)
    place = place_of(config)._replace(storage_type=config.storage_type)
    return Plan(dataclasses.replace(config, hooks=(), **inherited), factory, place, os.getcwd(), 0)


def _join_other_shards(first: Link, config: StorageConfig) -> list[Link]:
    links, shards = [first], first.welcome.shards
    # From the first shard, so that openers who race cannot give the others different settings.
    settings = shares.whole_of(msgspec.structs.asdict(first.settings), shards)
    join = Join(dataclasses.replace(config, **settings), None)
    try:
        for shard in range(1, shards):
            actor = cluster.find_actor(config.name, shard, config.ray_namespace)
            if actor is None:
                raise BackendError(
                    f"the Ray actor of {shares.stored_name(config.name, shard, shards)!r} is gone: call "
                    f"rollstore.shutdown(name={config.name!r}) and open it again"
                )
            links.append(Link(actor, join))
    except BaseException:
        for link in links:
            link.close()
        raise
    return links
