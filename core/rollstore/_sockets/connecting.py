"""From a config with a server's URL to an engine."""

import dataclasses
import functools
import secrets
import time

from rollstore._base.errors import BackendError, ConfigError
from rollstore._base.names import unknown
from rollstore._base.waiting import T
from rollstore._config.config import StorageConfig, make_config, stored_settings
from rollstore._config.settings import STORED, convert
from rollstore._engine.commands import SaveSnapshot
from rollstore._engine.interface import Command
from rollstore._engine.opening import check_on_their_own, open_backend
from rollstore._extensions.hooks import Manager
from rollstore._extensions.registry import find_backend
from rollstore._service import messages, snapshot_transfer
from rollstore._service.by_name import Plugins
from rollstore._service.connection import Connection
from rollstore._service.remote import RemoteEngine
from rollstore._service.transport import Unreachable
from rollstore._service.wire import Wire
from rollstore._sockets import address
from rollstore._sockets.address import Endpoint
from rollstore._sockets.transport import SocketTransport
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Caller
from rollstore._storage.snapshot_files import opened_snapshot

_OPTIONS = ("connect_timeout", "storage", "storage_options", "bypass")
_FOR_THE_SERVER = ("name", "create", "label", "seed", "limits", *STORED)
_FOR_THE_CLIENT = ("storage_type", "path", "options", "hooks", "cache_bytes", "ray_namespace")


def is_served(config: StorageConfig) -> bool:
    return config.storage_type == "rollstore"


class _ServedEngine(RemoteEngine):
    def execute(self, command: Command[T]) -> T:
        if not isinstance(command, SaveSnapshot):
            return super().execute(command)
        with opened_snapshot(command.path, "wb") as file:  # the client's file, with the client's rights
            snapshot_transfer.fetch(self.connection, self.connection.ask(messages.StartSnapshot()), file)
        return None  # type: ignore[return-value]


def open_engine(config: StorageConfig, snapshot: str | None, hooks: Manager | None) -> RemoteEngine:
    return connect(address.parse(config.path or ""), config, snapshot, hooks)


def connect(
    endpoint: Endpoint, config: StorageConfig, snapshot: str | None, hooks: Manager | None
) -> RemoteEngine:
    _check(config)
    transport = SocketTransport(endpoint, config.name, Wire(Plugins(hooks)))
    try:
        _greet(transport, convert("connect_timeout", config.options.get("connect_timeout", 5), float))
        handle = secrets.randbits(63)
        if snapshot is not None:
            with opened_snapshot(snapshot, "rb") as file:
                snapshot_transfer.send(transport, handle, file)
        asked = StorageConfig(**{name: getattr(config, name) for name in _FOR_THE_SERVER})
        bypass = convert("bypass", config.options.get("bypass", True), bool)
        storage = _storage_of(transport, config) if bypass else None
        connection = Connection(transport, messages.Join(asked, None, snapshot and ""), handle)
    except BaseException:
        transport.close()
        raise
    open_storage = None if storage is None else functools.partial(_open_storage, storage, hooks)
    engine = _ServedEngine(connection, endpoint.url(with_key=True), open_storage, shares_memory=bypass)
    engine.sharing = "host" if endpoint.file else "network"
    return engine


def _check(config: StorageConfig) -> None:
    for name in config.options.keys() - set(_OPTIONS):
        raise ConfigError(f"{unknown('option', name, _OPTIONS)}; those of the storage go to the server")
    default = StorageConfig()
    for field in dataclasses.fields(config):
        is_known = field.name in _FOR_THE_SERVER or field.name in _FOR_THE_CLIENT
        if not is_known and (value := getattr(config, field.name)) != getattr(default, field.name):
            raise ConfigError(f"a served buffer cannot be opened with {field.name}={value!r}")
    check_on_their_own(stored_settings(config))


def _greet(transport: SocketTransport, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return transport.greet()
        except Unreachable as error:
            if not time.monotonic() < deadline:
                raise BackendError(
                    f"{transport.label} cannot be reached ({error}): start it with `rollstore serve`, or "
                    "wait longer with options={'connect_timeout': seconds}"
                ) from None
        time.sleep(0.05)


def _storage_of(transport: SocketTransport, config: StorageConfig) -> StorageConfig | None:
    own = {"name": config.name, "create": False}
    if (given := config.options.get("storage")) is not None:
        return make_config(given, own | {"options": config.options.get("storage_options")})
    told = transport.greeting.storage
    if told is None or ":" in told.storage_type:  # nor does a client import what a server names
        return None
    return make_config(told.path, own | {"storage_type": told.storage_type, "options": told.options})


def _open_storage(config: StorageConfig, hooks: Manager | None) -> tuple[Backend, Caller]:
    return open_backend(config, find_backend(config.storage_type or "", hooks))
