"""A client's line to one server. It repeats calls across restarts, and keeps what the client holds alive."""

import atexit
import contextlib
import itertools
import math
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from rollstore._base.errors import BackendError, RollstoreError
from rollstore._base.logs import logger
from rollstore._base.waiting import Deadline, Pause, Steps, run
from rollstore._config.config import StorageConfig
from rollstore._engine.interface import Found
from rollstore._engine.session import warn_of_expiry
from rollstore._format.settings import Settings
from rollstore._service.messages import (
    Cancel,
    Forget,
    Join,
    Leave,
    Located,
    Ping,
    ReadCall,
    Reply,
    Request,
    SlotWrite,
    Welcome,
    WriteCall,
)
from rollstore._service.shared_memory import SharedMemory
from rollstore._service.transport import Exchange, ServerGoneError, Transport, Unreachable

RESTART_SECONDS = 120.0
_IDLE_PING_SECONDS = 60.0


def tell(transport: Transport, call: Any, handle: int = 0) -> Any:
    """Call a server without being its client."""
    deadline = Deadline(RESTART_SECONDS)
    while True:
        try:
            exchange = transport.send(Request(handle, 0, 0, 0, call))
            exchange.block()
            return _value_of(exchange.reply())
        except Unreachable as error:
            _wait_for_restart(transport, deadline, error).block()


def _value_of(reply: Reply) -> Any:
    if reply.error is not None:
        raise reply.error
    return reply.value


def _wait_for_restart(transport: Transport, deadline: Deadline, error: Unreachable) -> Pause:
    if not deadline.left:
        raise BackendError(
            f"{transport.label} did not come back within {deadline.timeout:g} s: {error}"
        ) from None
    return deadline.sleep(0.1, lambda waited: f"{transport.label} has been away for {waited:g} s.")


class Connection:
    """A request whose reply was lost is sent again, and the server runs it only once. If the server has
    restarted, and after any other doubt, the client joins again and says what it holds. So nothing is left
    stranded.
    """

    def __init__(self, transport: Transport, join: Join, handle: int | None = None) -> None:
        self.name = join.config.name
        self.settings, self._revision = Settings(), 0
        self.writers: int | None = 0
        self.leases: set[int] = set()
        self._long_calls: set[object] = set()
        self._closed = False
        self.transport, self._first_join = transport, join
        self.handle = secrets.randbits(63) if handle is None else handle
        self._received: list[int] = []
        self.memory: SharedMemory | None = None  # the server's, once opened; it must not outlive the server
        self._serials = itertools.count()
        self._epoch, self._joined_in = 0, -1
        self._lock, self._joining = threading.Lock(), threading.Lock()
        self._last_ping = time.monotonic()
        self.welcome: Welcome = run(self._repeated(self._first_contact))
        self.stop = threading.Event()
        _connections.add(self)
        atexit.unregister(_fall_silent)
        atexit.register(_fall_silent)  # the last to be registered runs first
        arguments = (
            weakref.ref(self),
            self.stop,
            self._next_look(),
            (transport, Forget(self.handle)),
        )
        threading.Thread(target=_beat, args=arguments, name="rollstore-heartbeat", daemon=True).start()

    @contextlib.contextmanager
    def staying_in_touch(self) -> Iterator[None]:
        """Sends heartbeats meanwhile, even if the client holds nothing."""
        self._long_calls.add(call := object())
        try:
            yield
        finally:
            self._long_calls.discard(call)

    def ask(self, call: Any) -> Any:
        return run(self.call(call))

    def call(self, call: Any, repeats: list[int] | None = None) -> Steps[Any]:
        """Each epoch in which the call may have run without a reply is added to `repeats`."""

        request: Request | None = None

        def attempt() -> Steps[Reply]:
            nonlocal request
            if self._closed and not isinstance(
                call, Leave
            ):  # joining again would take back what leaving let go
                raise RollstoreError(f"{self.name!r} is closed")
            if (epoch := self._joined()) != (request and request.epoch):
                request = self._request(epoch, call)
            assert request is not None
            try:
                exchange = self.transport.send(request)
                yield exchange
                reply = self._reply_of(request, exchange)
            except Unreachable:
                if repeats is not None:
                    repeats.append(request.epoch)
                raise
            except BaseException as error:
                if not isinstance(error, Exception) and isinstance(call, ReadCall | WriteCall | SlotWrite):
                    self._cancel(request)
                raise
            if repeats and not reply.unknown_client:  # this reply is that of the request's only run
                repeats[:] = [epoch for epoch in repeats if epoch != request.epoch]
            found = reply.value.found if isinstance(reply.value, Located) else reply.value
            if isinstance(found, Found) and found.lease is not None:
                with self._lock:
                    if request.epoch != self._epoch:  # the next join lets this lease go
                        return Reply(unknown_client=True)
                    self.leases.add(found.lease)
            return reply

        return self._repeated(attempt)

    def _repeated(self, attempt: Callable[[], Steps[Reply]]) -> Steps[Any]:
        deadline = None
        while True:
            try:
                reply = yield from attempt()
            except Unreachable as error:
                if deadline is None:  # often only a connection has broken, so try again at once
                    deadline = Deadline(RESTART_SECONDS)
                    continue
                try:
                    yield _wait_for_restart(self.transport, deadline, error)
                except BaseException:
                    self._doubt(self._epoch)
                    raise
            else:
                if not reply.unknown_client:
                    return _value_of(reply)

    def _request(self, epoch: int, call: Any) -> Request:
        received, self._received = self._received, []
        return Request(self.handle, epoch, next(self._serials), self._revision, call, tuple(received))

    def _reply_of(self, request: Request, exchange: Exchange) -> Reply:
        try:
            reply = exchange.reply()
        except BackendError as error:
            self._doubt(request.epoch)
            if isinstance(error, ServerGoneError):
                self.memory = None
            raise
        self._received.append(request.serial)
        # After a failure of the storage too, the log may hold what the client never got.
        if reply.unknown_client or isinstance(reply.error, BackendError):
            self._doubt(request.epoch)
        if isinstance(reply.error, ServerGoneError):
            self.memory = None
        if reply.was_expired:
            warn_of_expiry(self.name)
        for warning in reply.warnings:
            logger.warning("%s", warning)
        if reply.settings is not None:
            with self._lock:
                if reply.settings[0] > self._revision:
                    self._revision, self.settings = reply.settings
        return reply

    def _doubt(self, epoch: int) -> None:
        with self._lock:
            self._epoch = max(self._epoch, epoch + 1)

    def _exchange(self, epoch: int, call: Any) -> Reply:
        request = self._request(epoch, call)
        exchange = self.transport.send(request)
        exchange.block()
        return self._reply_of(request, exchange)

    def _first_contact(self) -> Steps[Reply]:
        yield from ()
        self._joined_in = self._epoch
        return self._exchange(self._epoch, self._first_join)

    def _joined(self) -> int:
        """The epoch in which the server knows this client."""
        with self._joining:
            while self._joined_in != self._epoch:
                first = self._first_join.config
                config = StorageConfig(
                    name=self.name, create=False, label=first.label, seed=first.seed, limits=first.limits
                )
                with self._lock:
                    epoch, join = (
                        self._epoch,
                        Join(config, None, None, self.writers, frozenset(self.leases), self.welcome.identity),
                    )
                try:
                    welcome = _value_of(self._exchange(epoch, join))
                except BaseException:
                    self._doubt(epoch)
                    raise
                self.welcome = welcome or self.welcome
                if (memory := self.memory) is not None and memory.name != self.welcome.memory:
                    self.memory = None
                self._joined_in = epoch
            return self._joined_in

    def _cancel(self, request: Request) -> None:
        try:
            self._exchange(request.epoch, Cancel(request.serial))
        except (Unreachable, RollstoreError):
            self._doubt(request.epoch)  # the heartbeat joins again, which has the same effect

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self.stop.set()
        try:
            if self.writers or self.leases:
                self.ask(Leave())
            else:
                try:  # nothing is worth waiting for a restart
                    self._exchange(self._joined_in, Leave())
                except Unreachable:
                    self._exchange(self._joined_in, Leave())
        except (Unreachable, BackendError) as error:
            if (self.writers or self.leases) and not isinstance(error, ServerGoneError):
                logger.warning("Could not give back what a handle of %r held: %s", self.name, error)
        finally:
            self.transport.close()

    def _next_look(self) -> float:
        return min(self.settings.lease_seconds / 8, 1.0)  # another handle may shorten lease_seconds

    def look(self) -> float:
        """Ping if it is time. Returns when to look again."""
        holds = self.writers != 0 or self.leases or self._long_calls or self._joined_in != self._epoch
        if holds or time.monotonic() - self._last_ping > _IDLE_PING_SECONDS:
            self._last_ping = time.monotonic()
            try:
                self.ask(Ping())
            except ServerGoneError:
                return math.inf
            except RollstoreError as error:
                logger.debug("Could not renew leases, and will try again: %s", error)
        return self._next_look()


def _beat(
    reference: "weakref.ref[Connection]",
    stop: threading.Event,
    pause: float,
    farewell: tuple[Transport, Forget],
) -> None:
    # Through a weak reference, so that a handle that is dropped falls silent.
    while pause < math.inf and not stop.wait(pause):
        connection = reference()
        if connection is None:
            with contextlib.suppress(RollstoreError):
                tell(*farewell)
            return
        pause = connection.look()
        del connection


_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _fall_silent() -> None:
    """Before the exit handler of a transport such as Ray, after which a call could crash the process."""
    for connection in _connections:
        connection.stop.set()
