"""A client's line to one actor. It repeats calls across restarts, and keeps what the client holds alive."""

import asyncio
import atexit
import contextlib
import itertools
import math
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import ray
from ray import exceptions

from rollstore._base.errors import BackendError, RollstoreError
from rollstore._base.waiting import Changes, Deadline, logger, run
from rollstore._config.config import StorageConfig
from rollstore._engine.interface import Pause, Steps
from rollstore._format.settings import Settings
from rollstore._ray.packing import Packed, pack, unpack
from rollstore._service.messages import Join, Reply, Request, Welcome

RESTART_SECONDS = 120.0
_IDLE_PING_SECONDS = 60.0
_NO_CHANGES = Changes(lambda: None)


class ActorGoneError(BackendError):
    """The actor will not come back."""


class _Unreachable(Exception):
    """The call may or may not have run, and the actor may come back."""


def sleep(deadline: Deadline, seconds: float, describe: Callable[[float], str]) -> Pause:
    return deadline.pause(_NO_CHANGES, seconds, describe)


class _Exchange:
    """One request on its way. As a `Pause`, it ends when the reply is there."""

    def __init__(self, actor: Any, name: str, request: Request) -> None:
        self._name = name
        self._outcome: Packed | Exception = b""
        if not ray.is_initialized():  # any call of Ray would now start a new cluster
            raise ActorGoneError(f"{name!r} cannot be reached, because this process has left the Ray cluster")
        message = pack(request)
        try:
            self._reference = actor.call.remote(message)
        except exceptions.RayError as error:
            raise self._explained(error) from error

    def block(self) -> None:
        try:
            # `ray.get` lends a waiting task's CPU to other tasks, but complains on an event loop.
            on_a_loop = asyncio._get_running_loop() is not None
            self._outcome = self._reference.future().result() if on_a_loop else ray.get(self._reference)
        except exceptions.RayError as error:
            self._outcome = error

    async def wait(self) -> None:
        try:
            self._outcome = await self._reference
        except exceptions.RayError as error:
            self._outcome = error

    def reply(self) -> Reply:
        if isinstance(self._outcome, Exception):
            raise self._explained(self._outcome)
        return unpack(self._outcome, copies=True)  # type: ignore[no-any-return]

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, exceptions.RayTaskError):
            return error  # type: ignore[no-any-return]  # from a user's strategy, say
        if isinstance(error, exceptions.ActorUnavailableError | exceptions.ObjectLostError):
            return _Unreachable(str(error))
        reason = " ".join(str(error).split())
        if isinstance(error, exceptions.RayActorError | exceptions.ActorUnschedulableError | ValueError):
            return ActorGoneError(
                f"the Ray actor of {self._name!r} is gone: it was shut down, or the node that holds its file "
                f"was lost. Ray says: {reason}"
            )
        return BackendError(f"{self._name!r}: Ray failed with {type(error).__name__}: {reason}")


def tell(actor: Any, name: str, method: str, *args: Any) -> Any:
    """Call the actor without being its client."""
    deadline = Deadline(RESTART_SECONDS)
    while True:
        exchange = _Exchange(actor, name, Request(0, 0, 0, 0, method, args))
        exchange.block()
        try:
            return _value_of(exchange.reply())
        except _Unreachable as error:
            _wait_for_restart(name, deadline, error).block()


def _value_of(reply: Reply) -> Any:
    if reply.error is not None:
        raise reply.error
    return reply.value


def _wait_for_restart(name: str, deadline: Deadline, error: _Unreachable) -> Pause:
    if not deadline.left:
        raise BackendError(
            f"the Ray actor of {name!r} did not come back within {deadline.timeout:g} s: {error}"
        ) from None
    return sleep(deadline, 0.1, lambda waited: f"the Ray actor of {name!r} has been away for {waited:g} s.")


class Link:
    """After any doubt the client joins again and says what it holds, so nothing is left stranded."""

    def __init__(self, actor: Any, join: Join) -> None:
        self.name, self.namespace = join.config.name, join.config.ray_namespace
        self.settings, self._revision = Settings(), 0
        self.writers: int | None = 0
        self.leases: set[int] = set()
        self.writes: set[int] = set()
        self._closed = False
        self._actor, self._first_join = actor, join
        self._handle = secrets.randbits(63)
        self._numbers = itertools.count()
        self._epoch, self._joined_in = 0, -1
        self._lock, self._joining = threading.Lock(), threading.Lock()
        self._last_ping = time.monotonic()
        self.welcome: Welcome = run(self._repeated(self._first_contact))
        self._stop = threading.Event()
        _links.add(self)
        arguments = (
            weakref.ref(self),
            self._stop,
            self._next_look(),
            (actor, self.name, "forget", self._handle),
        )
        threading.Thread(target=_beat, args=arguments, name="rollstore-heartbeat", daemon=True).start()

    def ask(self, method: str, *args: Any) -> Any:
        return run(self.call(method, *args))

    def call(
        self, method: str, *args: Any, leasing: bool = False, repeats: list[int] | None = None
    ) -> Steps[Any]:
        """Each epoch in which the call may have run without a reply is added to `repeats`."""

        def attempt() -> Steps[Reply]:
            if self._closed and method != "leave":  # joining again would take back what leaving let go
                raise RollstoreError(f"{self.name!r} is closed")
            request = self._request(self._joined(), method, args)
            try:
                exchange = _Exchange(self._actor, self.name, request)
                yield exchange
                reply = self._received(request, exchange)
            except _Unreachable:
                if repeats is not None:
                    repeats.append(request.epoch)
                raise
            except BaseException as error:
                if not isinstance(error, Exception) and method in ("read", "write"):
                    self._cancel(request)
                raise
            if leasing and type(reply.value) is tuple and reply.value[0] is not None:
                with self._lock:
                    if request.epoch != self._epoch:  # the next join lets this lease go
                        return Reply(unknown_client=True)
                    self.leases.add(reply.value[0])
            return reply

        return self._repeated(attempt)

    def _repeated(self, attempt: Callable[[], Steps[Reply]]) -> Steps[Any]:
        deadline = None
        while True:
            try:
                reply = yield from attempt()
            except _Unreachable as error:
                deadline = deadline or Deadline(RESTART_SECONDS)
                yield _wait_for_restart(self.name, deadline, error)
            else:
                if not reply.unknown_client:
                    return _value_of(reply)

    def _request(self, epoch: int, method: str, args: tuple[Any, ...]) -> Request:
        return Request(self._handle, epoch, next(self._numbers), self._revision, method, args)

    def _received(self, request: Request, exchange: _Exchange) -> Reply:
        try:
            reply = exchange.reply()
        except (_Unreachable, BackendError):
            self._doubt(request.epoch)
            raise
        # After a failure of the storage too, the log may hold what the client never got.
        if reply.unknown_client or isinstance(reply.error, BackendError):
            self._doubt(request.epoch)
        if reply.settings is not None:
            with self._lock:
                if reply.settings[0] > self._revision:
                    self._revision, self.settings = reply.settings
        return reply

    def _doubt(self, epoch: int) -> None:
        with self._lock:
            self._epoch = max(self._epoch, epoch + 1)

    def _exchange(self, epoch: int, method: str, *args: Any) -> Reply:
        request = self._request(epoch, method, args)
        exchange = _Exchange(self._actor, self.name, request)
        exchange.block()
        return self._received(request, exchange)

    def _first_contact(self) -> Steps[Reply]:
        yield from ()
        self._joined_in = self._epoch
        return self._exchange(self._epoch, "join", self._first_join)

    def _joined(self) -> int:
        """The epoch in which the actor knows this client."""
        with self._joining:
            while self._joined_in != self._epoch:
                first = self._first_join.config
                config = StorageConfig(name=self.name, create=False, seed=first.seed, limits=first.limits)
                with self._lock:
                    epoch, join = self._epoch, Join(config, None, None, self.writers, frozenset(self.leases))
                try:
                    _value_of(self._exchange(epoch, "join", join))
                except BaseException:
                    self._doubt(epoch)
                    raise
                self._joined_in = epoch
            return self._joined_in

    def _cancel(self, request: Request) -> None:
        # If it fails, the heartbeat joins again, which has the same effect.
        with contextlib.suppress(_Unreachable, RollstoreError):
            self._exchange(request.epoch, "cancel", request.number)

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self._stop.set()
        try:
            if self.writers or self.leases:
                self.ask("leave")
            else:
                self._exchange(self._joined_in, "leave")  # nothing is worth waiting for a restart
        except (_Unreachable, BackendError) as error:
            if (self.writers or self.leases) and not isinstance(error, ActorGoneError):
                logger.warning("Could not give back what a handle of %r held: %s", self.name, error)

    def _next_look(self) -> float:
        return min(self.settings.lease_seconds / 8, 1.0)  # another handle may shorten lease_seconds

    def _look(self) -> float:
        """Ping if it is time. Returns when to look again."""
        holds = self.writers != 0 or self.leases or self.writes or self._joined_in != self._epoch
        if holds or time.monotonic() - self._last_ping > _IDLE_PING_SECONDS:
            self._last_ping = time.monotonic()
            try:
                self.ask("ping")
            except ActorGoneError:
                return math.inf
            except RollstoreError as error:
                logger.debug("Could not renew leases, and will try again: %s", error)
        return self._next_look()


def _beat(
    reference: "weakref.ref[Link]", stop: threading.Event, pause: float, farewell: tuple[Any, ...]
) -> None:
    # Through a weak reference, so that a handle that is dropped falls silent.
    while pause < math.inf and not stop.wait(pause):
        link = reference()
        if link is None:
            with contextlib.suppress(RollstoreError):
                tell(*farewell)
            return
        pause = link._look()
        del link


_links: "weakref.WeakSet[Link]" = weakref.WeakSet()


@atexit.register
def _fall_silent() -> None:
    """Before Ray's own exit handler, after which a call could crash the process."""
    for link in _links:
        link._stop.set()
