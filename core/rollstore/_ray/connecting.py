"""From a config to the actors of a buffer: finds or starts them, and joins them."""

import contextlib
import dataclasses
import os
import secrets
from typing import Any

import msgspec

from rollstore._base.errors import BackendError, ConfigError, RollstoreError
from rollstore._config import shares
from rollstore._config.config import StorageConfig, stored_settings
from rollstore._config.settings import STORED, convert
from rollstore._engine.interface import Engine
from rollstore._engine.opening import check_on_their_own, open_backend
from rollstore._extensions.hooks import Hooks
from rollstore._extensions.registry import find_backend
from rollstore._ray import cluster
from rollstore._ray.transport import RayTransport
from rollstore._service import snapshot_transfer
from rollstore._service.bypass import OpenStorage
from rollstore._service.connection import Connection, tell
from rollstore._service.messages import Address, Destroy, Join, Plan, Stop
from rollstore._service.remote import RemoteEngine
from rollstore._service.transport import Transport
from rollstore._sharding import snapshots
from rollstore._sharding.engine import ShardedEngine
from rollstore._storage.backend import Backend
from rollstore._storage.snapshot_files import ClientPath, opened_snapshot

_BYPASS = "bypass"  # the one option that is not the storage's


def open_engine(config: StorageConfig, snapshot: str | None) -> Engine:
    bypass = convert(_BYPASS, config.options.get(_BYPASS, True), bool)
    config = dataclasses.replace(config, options=_storage_options(config))
    address, handle = address_of(config), secrets.randbits(63)
    restores_shards = snapshot is not None and config.shards > 1
    sends_snapshot = restores_shards or isinstance(snapshot, ClientPath)
    # Hooks run in the client, and need not be picklable.
    join = Join(dataclasses.replace(config, hooks=()), address, "" if sends_snapshot else snapshot)
    actor = cluster.find_actor(config.name, 0, config.ray_namespace)
    if actor is not None and restores_shards and not _stop_if_unused(actor, config):
        raise ConfigError(f"{config.name!r} already exists there: destroy it, or restore under another name")
    if actor is None or restores_shards:
        actor = cluster.start_actors(_plan_of(config))
    try:
        if snapshot is not None and restores_shards:
            shards = [_shard_transport(config, shard, config.shards) for shard in range(config.shards)]
            snapshots.send(shards, handle, snapshot)
        elif isinstance(snapshot, ClientPath):
            with opened_snapshot(snapshot, "rb") as file:
                snapshot_transfer.send(_transport(actor, config), handle, file)
        first = Connection(_transport(actor, config), join, handle)
    except RollstoreError as error:
        with contextlib.suppress(RollstoreError):
            _stop_if_unused(actor, config)
        _blame_other_actor(error, config, address)
        raise
    shared_path = "" if address.storage_type is None else first.welcome.path
    engines = [
        RemoteEngine(each, shared_path, _storage_of(each, config, shard) if bypass else None, bypass)
        for shard, each in enumerate(_join_other_shards(first, join.config, restores_shards))
    ]
    return engines[0] if len(engines) == 1 else ShardedEngine(engines, config.seed)


def _stop_if_unused(actor: Any, config: StorageConfig) -> bool:
    """An opening that failed or was interrupted must not keep the name."""
    if is_unused := bool(tell(_transport(actor, config), Stop(only_if_unused=True))):
        cluster.stop_actors(config.name, config.ray_namespace, None)
    return is_unused


def _storage_options(config: StorageConfig) -> dict[str, Any]:
    return {name: value for name, value in config.options.items() if name != _BYPASS}


def _storage_of(connection: Connection, config: StorageConfig, shard: int) -> OpenStorage | None:
    """How this client opens the actor's storage; None if that is on another node, or was not named."""
    welcome = connection.welcome
    in_reach = ("network", "host") if welcome.node == cluster.this_node() else ("network",)
    if welcome.sharing not in in_reach or address_of(config).storage_type is None:
        return None
    name = shares.stored_name(config.name, shard, welcome.shards)
    own = dataclasses.replace(config, name=name, path=welcome.path, create=False)
    return lambda: open_backend(own, _factory_of(own))


def _transport(actor: Any, config: StorageConfig) -> RayTransport:
    return RayTransport(
        actor, config.name, lambda: cluster.stop_actors(config.name, config.ray_namespace, None)
    )


def _blame_other_actor(error: RollstoreError, config: StorageConfig, address: Address) -> None:
    """Each job without a namespace gets a new one, and so cannot see the actor that has its file open."""
    if address.file is None or address.storage_type is None or _factory_of(config).sharing != "process":
        return
    for name, namespace in cluster.holders_of(address.file):
        if (name, namespace) != (config.name, config.ray_namespace):
            raise ConfigError(
                f"{address.file} is held by the Ray actor of {name!r} in the namespace {namespace!r}, and "
                f"this job asked for {config.name!r} in the namespace {config.ray_namespace!r}. Give all "
                "jobs the same name and ray_namespace, or stop that actor with "
                f"rollstore.shutdown(name={name!r}, ray_namespace={namespace!r})"
            ) from error


def _factory_of(config: StorageConfig) -> Any:
    return find_backend(
        config.storage_type or "", Hooks(config.hooks, config.name).manager if config.hooks else None
    )


def address_of(config: StorageConfig) -> Address:
    path, file = config.path or "", None
    with contextlib.suppress(ConfigError):  # it names no file
        file = Backend.file_path(path.removeprefix("file://"))
    only_a_name = config.storage_type == "queue" and not path and config.shards == 1
    return Address(
        None if only_a_name else config.storage_type, path, file, _storage_options(config), config.shards
    )


def _plan_of(config: StorageConfig) -> Plan:
    """Refuses what is wrong before an actor is started for it."""
    check_on_their_own(shares.share_of(stored_settings(config), config.shards))
    factory = _factory_of(config)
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
    address = address_of(config)._replace(storage_type=config.storage_type)
    return Plan(dataclasses.replace(config, hooks=(), **inherited), factory, address, os.getcwd(), 0)


def _shard_transport(config: StorageConfig, shard: int, shards: int) -> Transport:
    actor = cluster.find_actor(config.name, shard, config.ray_namespace)
    if actor is None:
        raise BackendError(
            f"the Ray actor of {shares.stored_name(config.name, shard, shards)!r} is gone: call "
            f"rollstore.shutdown(name={config.name!r}) and open it again"
        )
    return _transport(actor, config)


def _join_other_shards(first: Connection, config: StorageConfig, restores: bool) -> list[Connection]:
    connections, shards = [first], first.welcome.shards
    if shards == 1:
        return connections
    # From the first shard, so that openers who race cannot give the others different settings.
    settings = shares.whole_of(msgspec.structs.asdict(first.settings), shards)
    join = Join(dataclasses.replace(config, **settings), None, "" if restores else None)
    try:
        for shard in range(1, shards):
            connections.append(Connection(_shard_transport(config, shard, shards), join, first.handle))
    except BaseException:
        for connection in connections:
            if restores:  # or the next opener would take some shards for the whole
                with contextlib.suppress(RollstoreError):
                    connection.ask(Destroy())
            connection.close()
        if restores:
            first.transport.stop_server()
        raise
    return connections
