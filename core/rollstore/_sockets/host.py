"""The process of `rollstore serve`: it accepts connections, and gives each to its buffer's station."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import resource
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

import msgspec

from rollstore._base.arguments import whole_number
from rollstore._base.errors import BackendError, ConfigError, RollstoreError
from rollstore._base.from_text import from_text
from rollstore._base.logs import logger
from rollstore._base.secrets import secrets_in
from rollstore._config.config import StorageConfig, stored_settings
from rollstore._config.settings import STORED
from rollstore._engine.listing import stored_names
from rollstore._engine.opening import check_on_their_own, open_backend
from rollstore._extensions.hooks import Hooks
from rollstore._extensions.registry import find_backend
from rollstore._service.by_name import Plugins
from rollstore._service.messages import Address, Plan, Reply
from rollstore._service.server import Server
from rollstore._service.wire import MOST_TREE_BYTES, MalformedError, Wire
from rollstore._sockets import address, connecting, tls
from rollstore._sockets.address import Endpoint
from rollstore._sockets.frames import MOST_HELLO_BYTES, Greeting, Hello, Storage, frame, plain_frame
from rollstore._sockets.link import Budget, Link
from rollstore._sockets.station import Station

MOST_MESSAGE_BYTES = 1 << 30
_HELLO_SECONDS = 10.0
_MOST_STRANGERS = 128  # connections that have not said hello; beyond that, the oldest is dropped
_STOP_SECONDS = 10.0
_OF_A_SERVER = {"storage_type", "path", "name", "create", "options", "cache_bytes", "hooks", *STORED}
_HOOKS_OF_A_HANDLE = ("before_write", "after_write", "after_read", "after_evict")


def message_limit(given: int | str) -> int:
    return whole_number("max_message", from_text("max_message in bytes", given, int))


class Host:
    def __init__(self, config: StorageConfig, most_bytes: int, may_return: bool) -> None:
        """Opens the storage once, so that a mistake shows at the start."""
        if connecting.is_served(config):
            raise ConfigError("a server takes the storage itself, not another server")
        for name, value in vars(config).items():
            if name not in _OF_A_SERVER and value != getattr(StorageConfig(), name):
                raise ConfigError(f"a server does not take {name}={value!r}, which is a handle's own setting")
        if most_bytes < 2 << 20:
            raise ConfigError(f"the limit for a message must be at least 2 MiB, got {most_bytes:,} bytes")
        check_on_their_own(stored_settings(config))
        hooks = Hooks(config.hooks, config.name).manager if config.hooks else None
        for name in _HOOKS_OF_A_HANDLE:
            if hooks and getattr(hooks.hook, f"rollstore_{name}").get_hookimpls():
                raise ConfigError(f"rollstore_{name} would never run in a server: give it to the clients")
        self._first, self._factory = config, find_backend(config.storage_type or "", hooks)
        backend, caller = open_backend(config, self._factory)
        caller.call_once(backend.close)
        self._is_private = backend.sharing == "private"
        inherited: dict[str, Any] = dict.fromkeys(STORED)
        self._config = dataclasses.replace(config, path=backend.path, **inherited)
        self.storage = f"{config.storage_type} {backend.path}"
        self._greeting = Greeting(
            most_bytes, not backend.durable and backend.sharing != "network", may_return
        )
        self._storage = Storage(config.storage_type or "", backend.path, dict(config.options))
        self._wire, self._budget = Wire(Plugins(hooks), MOST_TREE_BYTES), Budget(2 * most_bytes)
        self._stations: dict[str, Station] = {}
        self._strangers: dict[socket.socket, None] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def run(
        self, endpoint: Endpoint, on_ready: Callable[[Endpoint], None], lifeline: int | None = None
    ) -> None:
        """Until SIGTERM or SIGINT, or until the file descriptor `lifeline` can be read."""
        with contextlib.suppress(ValueError, OSError):  # each client needs one or two
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._tls = None if endpoint.file else tls.context(endpoint.key, for_server=True)
        with address.listen(endpoint) as listener:
            try:
                endpoint = endpoint if endpoint.file else endpoint._replace(port=listener.getsockname()[1])
                asyncio.run(self._serve(listener, endpoint, on_ready, lifeline))
            finally:
                self._stop_stations()
                # Last, so that the next server cannot start while this one still has the storage.
                if endpoint.file:
                    with contextlib.suppress(OSError):
                        os.unlink(endpoint.file)

    async def _serve(
        self,
        listener: socket.socket,
        endpoint: Endpoint,
        on_ready: Callable[[Endpoint], None],
        lifeline: int | None,
    ) -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            if signal.getsignal(number) is not signal.SIG_IGN or number == signal.SIGTERM:
                loop.add_signal_handler(number, stop.set)
        if lifeline is not None:
            loop.add_reader(lifeline, stop.set)
        listener.setblocking(False)
        self._start(self._accept(listener))
        if stored_settings(self._first):
            await asyncio.to_thread(self._create_first, endpoint)
        on_ready(endpoint)
        await stop.wait()

    def _create_first(self, endpoint: Endpoint) -> None:
        first = self._first
        config = StorageConfig(name=first.name, create=first.create, **stored_settings(first))
        connecting.connect(endpoint, config, None, None).close()

    def _stop_stations(self) -> None:
        for station in self._stations.values():
            station.stop()
        deadline = time.monotonic() + _STOP_SECONDS
        for name, station in self._stations.items():
            station.thread.join(max(deadline - time.monotonic(), 0))
            if station.thread.is_alive():
                logger.warning("Stopping without %r, whose storage does not answer", name)

    def _start(self, work: Any) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                logger.warning("Could not accept a connection: %s", error)
                await asyncio.sleep(1)
                continue
            if len(self._strangers) >= _MOST_STRANGERS:
                self._drop_stranger(next(iter(self._strangers)))
            self._strangers[connection] = None
            self._start(self._greet(connection))
            await asyncio.sleep(0)  # accepting need not wait, and a flood must not starve the greetings

    def _drop_stranger(self, connection: socket.socket) -> None:
        if self._strangers.pop(connection, True) is None:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    async def _greet(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        timer = loop.call_later(_HELLO_SECONDS, self._drop_stranger, connection)

        def no_stranger() -> None:
            self._strangers.pop(connection, None)
            timer.cancel()

        def on_hello(link: Link, number: int, message: memoryview) -> None:
            no_stranger()
            self._welcome(link, connection, message)

        link = Link(self._budget, MOST_HELLO_BYTES, on_hello, _refuse_hello)
        link.on_lost = no_stranger
        try:
            if self._tls:
                address.tune(connection)
            elif address.peer_user(connection) != os.getuid():
                raise PermissionError
            await loop.connect_accepted_socket(lambda: link, connection, ssl=self._tls)
        except OSError:  # also a wrong key
            no_stranger()
            connection.close()

    def _welcome(self, link: Link, connection: socket.socket, message: memoryview) -> None:
        try:
            hello = msgspec.msgpack.decode(message, type=Hello)
            if hello.lists:
                self._start(self._send_names(link))
                return
            station = self._station(hello.name)
        except (msgspec.DecodeError, ValueError, RollstoreError, RecursionError) as error:
            _refuse_hello(link, 0, str(error))
            link.close()
            return
        most_bytes = self._greeting.most_bytes
        if self._tls:  # a TLS session cannot move to another loop
            respond = functools.partial(_send_from_station, asyncio.get_running_loop(), link)
            link.most_bytes, link.on_lost, link.refuse = most_bytes, station.leave, self._refuse
            link.receive = lambda _, number, message: station.forward(number, message, respond)
            link.send(plain_frame(self._greeting))
            return
        try:
            greeting = plain_frame(msgspec.structs.replace(self._greeting, storage=self._storage))
        except TypeError:  # an option is no plain data
            greeting = plain_frame(self._greeting)
        new_link = functools.partial(Link, self._budget, most_bytes, link.receive, self._refuse)
        try:
            station.adopt(connection.dup(), new_link, greeting)
        except OSError:
            station.leave()
        link.close()

    async def _send_names(self, link: Link) -> None:
        link.receive = lambda *_: link.close()  # one answer is all that this connection gets
        try:
            if self._is_private:
                names = sorted(name for name, station in self._stations.items() if station.is_in_use)
            else:
                names = await asyncio.to_thread(stored_names, self._config, self._factory)
            link.send(plain_frame(Greeting(names=names)))
        except RollstoreError as error:
            _refuse_hello(link, 0, str(error))

    def _refuse(self, link: Link, number: int, reason: str) -> None:
        link.send(frame(number, self._wire.encode(Reply(error=MalformedError(reason)))))

    def _station(self, name: str) -> Station:
        if (station := self._stations.get(name)) is not None and station.enter():
            return station
        self._stations = {name: each for name, each in self._stations.items() if each.thread.is_alive()}
        config = dataclasses.replace(self._config, name=name)
        plan = Plan(
            config, self._factory, Address(config.storage_type, config.path or "", None, {}, 1), "", 0
        )
        new_server = functools.partial(Server, plan, "rollstore serve", "", False, self._greeting.most_bytes)
        try:
            station = Station(new_server, self._wire, secrets_in(config.path, config.options))
        except (OSError, RuntimeError) as error:
            raise BackendError(f"the server cannot take another buffer: {error}") from None
        station.enter()
        self._stations[name] = station
        return station


def _refuse_hello(link: Link, number: int, reason: str) -> None:
    link.send(plain_frame(Greeting(refusal=reason)))


def _send_from_station(loop: asyncio.AbstractEventLoop, link: Link, data: bytes) -> None:
    with contextlib.suppress(RuntimeError):  # the server is stopping
        loop.call_soon_threadsafe(link.send, data)
