"""Carries requests to a server over a socket."""

import asyncio
import contextlib
import itertools
import os
import socket
import ssl
import threading
import weakref
from collections.abc import Iterator

import msgspec
import numpy as np

from rollstore._base.errors import BackendError, ConfigError, FullError, RollstoreError
from rollstore._service.messages import Reply, Request
from rollstore._service.transport import Exchange, ServerGoneError, Unreachable
from rollstore._service.wire import Wire
from rollstore._sockets import address, tls
from rollstore._sockets.address import Endpoint
from rollstore._sockets.frames import HEAD, MARK, MOST_HELLO_BYTES, Greeting, Hello, frame, plain_frame

_CONNECT_SECONDS = 10.0
_MOST_IDLE = 4
_FIRST_READ_BYTES = 64 << 10
_MOST_NAMES_BYTES = 64 << 20


class SocketTransport:
    """A thread that waits has a connection to itself, and reads its own reply. Coroutines share one."""

    def __init__(self, endpoint: Endpoint, name: str, wire: Wire) -> None:
        self.label = f"the server of {name!r} at {endpoint}"
        self.greeting = Greeting()
        self.wire, self._endpoint, self._name = wire, endpoint, name
        self._tls = None if endpoint.file else tls.context(endpoint.key, for_server=False)
        self._numbers = itertools.count(1)
        self._idle: list[socket.socket] = []
        self._shared: list[_SharedLine] = []  # one at most
        self._is_closed = False
        weakref.finalize(self, _close_all, self._idle, self._shared, os.getpid()).atexit = False
        _transports.add(self)

    def send(self, request: Request) -> Exchange:
        message, most = self.wire.encode(request), self.greeting.most_bytes
        if message.size > most:
            raise FullError(
                f"a message of {message.size:,} bytes is more than {self.label} takes, {most:,}: send fewer "
                "records at once, or raise its --max-message. Nothing was written."
            )
        number = next(self._numbers) & 0xFFFFFFFF
        return _Exchange(self, number, frame(number, message))

    def stop_server(self) -> None:
        """It goes on for its other buffers."""

    def close(self) -> None:
        self._is_closed = True
        _close_all(self._idle, self._shared, os.getpid())

    def drop_inherited(self) -> None:
        """In a forked child. Or else the server would not notice that the parent has closed them."""
        while self._idle:
            self._idle.pop().close()

    def greet(self) -> None:
        """May raise Unreachable."""
        self._idle.append(self._connect())

    def buffer_names(self) -> list[str]:
        """Of all the buffers that the server can give."""
        self.label = f"the server at {self._endpoint}"
        try:
            self._connect(lists=True).close()
        except Unreachable as error:
            raise BackendError(
                f"{self.label} cannot be reached ({error}): start it with `rollstore serve`"
            ) from None
        if self.greeting.names is None:
            raise _not_a_server(self.label)
        return self.greeting.names

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ssl.SSLCertVerificationError:
            raise ConfigError(f"{self.label} has another key: check {address.KEY_VARIABLE}") from None
        except PermissionError as error:
            raise ConfigError(f"{self.label} is open only to the user who started it: {error}") from None
        except (ConnectionRefusedError, FileNotFoundError) as error:
            if self.greeting.in_memory:
                raise ServerGoneError(
                    f"the records of {self._name!r} are lost: they were in the memory of the server at "
                    f"{self._endpoint}, which has stopped. To outlive a server, use durable storage"
                ) from None
            if not self.greeting.may_return:
                raise ServerGoneError(f"{self.label} has stopped") from None
            raise Unreachable(error.strerror) from None
        except (OSError, EOFError) as error:
            raise Unreachable(str(error) or type(error).__name__) from None

    def _open_socket(self) -> socket.socket:
        endpoint = self._endpoint
        if not endpoint.file:
            address.tune(connection := socket.create_connection(endpoint[1:3], _CONNECT_SECONDS))
            return connection
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(_CONNECT_SECONDS)
            connection.connect(endpoint.file)
            if address.peer_user(connection) != os.getuid():
                raise PermissionError("another user runs it")
        except BaseException:
            connection.close()
            raise
        return connection

    def _take_greeting(self, message: bytes | memoryview) -> None:
        try:
            greeting = msgspec.msgpack.decode(message, type=Greeting)
        except msgspec.DecodeError:
            raise _not_a_server(self.label) from None
        if greeting.refusal:
            raise BackendError(f"{self.label} refuses: {greeting.refusal}")
        self.greeting = greeting

    def _connect(self, lists: bool = False) -> socket.socket:
        with self._explaining(), contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(self._open_socket())
            if self._tls:
                connection = on_failure.enter_context(self._tls.wrap_socket(connection))
            connection.sendall(plain_frame(Hello(self._name, lists)))
            self._take_greeting(
                self._receive(connection, 0, _MOST_NAMES_BYTES if lists else MOST_HELLO_BYTES)
            )
            connection.settimeout(None)
            on_failure.pop_all()
            return connection

    def _receive(self, connection: socket.socket, number: int, most_bytes: int = 2**62) -> memoryview:
        data = connection.recv(_FIRST_READ_BYTES)  # the whole of most replies
        while len(data) < HEAD.size:
            if not (more := connection.recv(_FIRST_READ_BYTES)):
                raise ConnectionResetError("the server closed the connection")
            data += more
        mark, found, size = HEAD.unpack_from(data)
        if mark != MARK or size > most_bytes:
            raise _not_a_server(self.label)
        if found != number or (filled := len(data) - HEAD.size) > size:
            raise ConnectionResetError("the reply is to another request")
        if filled == size:
            return memoryview(bytearray(data))[HEAD.size :]
        message = memoryview(np.empty(size, np.uint8).data)
        message[:filled] = memoryview(data)[HEAD.size :]
        while filled < size:
            if not (count := connection.recv_into(message[filled:])):
                raise ConnectionResetError("the server closed the connection")
            filled += count
        return message

    def exchange(self, number: int, data: bytes) -> memoryview:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        try:
            connection.sendall(data)
            message = self._receive(connection, number)
        except BaseException as error:
            connection.close()
            if not isinstance(error, OSError) or isinstance(error, RollstoreError):
                raise
            _close_all(self._idle, [], os.getpid())  # they are most likely broken too
            raise Unreachable(str(error)) from None
        self._idle.append(connection)
        if self._is_closed or len(self._idle) > _MOST_IDLE:
            with contextlib.suppress(IndexError):
                self._idle.pop(0).close()
        return message

    async def exchange_shared(self, number: int, data: bytes) -> memoryview:
        """On the loop of `_background`, which outlives those of the program."""
        if not self._shared or self._shared[0].task.done():
            self._shared[:] = [_SharedLine(self)]
        return await self._shared[0].exchange(number, data)

    async def open_streams(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        with self._explaining():
            connection = await asyncio.to_thread(self._open_socket)
            reader, writer = await asyncio.open_connection(
                sock=connection, ssl=self._tls, server_hostname="" if self._tls else None, limit=1 << 22
            )
            try:
                writer.write(plain_frame(Hello(self._name)))
                async with asyncio.timeout(_CONNECT_SECONDS):
                    self._take_greeting((await _next_frame(reader))[1])
            except BaseException:
                writer.transport.abort()
                raise
            return reader, writer


def _not_a_server(label: str) -> ConfigError:
    return ConfigError(f"{label} is not a Rollstore server, or is one of another version")


async def _next_frame(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    mark, number, size = HEAD.unpack(await reader.readexactly(HEAD.size))
    if mark != MARK:
        raise ConnectionResetError("the reply is malformed")
    return number, await reader.readexactly(size)


class _SharedLine:
    """One connection for any number of waiting coroutines. Replies come in any order."""

    def __init__(self, transport: SocketTransport) -> None:
        self._waiting: dict[int, asyncio.Future[memoryview]] = {}
        self._unsent: list[bytes] = []
        self._writer: asyncio.StreamWriter | None = None
        self.task = asyncio.create_task(self._read(asyncio.create_task(transport.open_streams())))

    async def exchange(self, number: int, data: bytes) -> memoryview:
        reply: asyncio.Future[memoryview] = asyncio.get_running_loop().create_future()
        self._waiting[number] = reply
        if self._writer is None:
            self._unsent.append(data)
        elif not self._writer.is_closing():
            self._writer.write(data)
        try:
            return await reply
        finally:
            del self._waiting[number]

    async def _read(self, opening: "asyncio.Task[tuple[asyncio.StreamReader, asyncio.StreamWriter]]") -> None:
        failure: Exception = Unreachable("the connection was closed")
        try:
            reader, self._writer = await opening
            while self._unsent:
                self._writer.write(self._unsent.pop(0))
            while True:
                number, message = await _next_frame(reader)
                if (reply := self._waiting.get(number)) is not None and not reply.done():
                    reply.set_result(memoryview(bytearray(message)))
        except (Unreachable, RollstoreError) as error:
            failure = error
        except (OSError, EOFError):
            pass
        finally:
            if self._writer is not None:
                self._writer.transport.abort()
            for reply in self._waiting.values():
                if not reply.done():
                    reply.set_exception(failure)


class _Exchange:
    """The request leaves when it is known whether a thread or a coroutine waits for the reply."""

    def __init__(self, transport: SocketTransport, number: int, data: bytes) -> None:
        self._transport, self._number, self._data = transport, number, data
        self._outcome: memoryview | Exception = Unreachable("it was never sent")

    def block(self) -> None:
        try:
            self._outcome = self._transport.exchange(self._number, self._data)
        except (Unreachable, RollstoreError) as error:
            self._outcome = error

    async def wait(self) -> None:
        work = self._transport.exchange_shared(self._number, self._data)
        try:
            self._outcome = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, _background()))
        except (Unreachable, RollstoreError) as error:
            self._outcome = error

    def reply(self) -> Reply:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        try:
            if type(reply := self._transport.wire.decode(self._outcome)) is not Reply:
                raise _not_a_server(self._transport.label)
        except RollstoreError as error:  # the call has run, so the client must join again
            raise BackendError(f"{self._transport.label}: {error}") from None
        return reply


def _close_all(idle: list[socket.socket], shared: list[_SharedLine], process: int) -> None:
    with contextlib.suppress(IndexError):
        while True:
            idle.pop().close()
    while shared and process == os.getpid():
        task = shared.pop().task
        task.get_loop().call_soon_threadsafe(task.cancel)


_transports: "weakref.WeakSet[SocketTransport]" = weakref.WeakSet()
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _background() -> asyncio.AbstractEventLoop:
    if (loop := _loops.get(os.getpid())) is None:
        if (loop := _loops.setdefault(os.getpid(), new := asyncio.new_event_loop())) is new:
            threading.Thread(target=new.run_forever, name="rollstore-sockets", daemon=True).start()
        else:
            new.close()
    return loop


def _after_fork() -> None:
    for transport in _transports:
        transport.drop_inherited()


os.register_at_fork(after_in_child=_after_fork)
