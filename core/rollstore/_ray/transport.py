"""Carries requests to an actor."""

import asyncio
from collections.abc import Callable
from typing import Any

import ray
from ray import exceptions

from rollstore._base.errors import BackendError
from rollstore._ray.packing import Packed, pack, unpack
from rollstore._service.messages import Reply, Request
from rollstore._service.transport import Exchange, ServerGoneError, Unreachable


class RayTransport:
    def __init__(self, actor: Any, name: str, stop_server: Callable[[], object] = lambda: None) -> None:
        self._actor, self._name, self._stop_server = actor, name, stop_server
        self.label = f"the Ray actor of {name!r}"

    def send(self, request: Request) -> Exchange:
        return _Exchange(self._actor, self._name, request)

    def stop_server(self) -> None:
        self._stop_server()

    def close(self) -> None:
        """Ray keeps its own connections."""


def _on_an_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


class _Exchange:
    def __init__(self, actor: Any, name: str, request: Request) -> None:
        self._name = name
        self._outcome: Packed | Exception = b""
        if not ray.is_initialized():  # any call of Ray would now start a new cluster
            raise ServerGoneError(
                f"{name!r} cannot be reached, because this process has left the Ray cluster"
            )
        message = pack(request)
        try:
            self._reference = actor.call.remote(message)
        except exceptions.RayError as error:
            raise self._explained(error) from error

    def block(self) -> None:
        try:
            # `ray.get` lends a waiting task's CPU to other tasks, but complains on an event loop.
            on_a_loop = _on_an_event_loop()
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
            return Unreachable(str(error))
        reason = " ".join(str(error).split())
        if isinstance(error, exceptions.RayActorError | exceptions.ActorUnschedulableError | ValueError):
            return ServerGoneError(
                f"the Ray actor of {self._name!r} is gone: it was shut down, or the node that holds its file "
                f"was lost. Ray says: {reason}"
            )
        return BackendError(f"{self._name!r}: Ray failed with {type(error).__name__}: {reason}")
