"""What carries requests to a server, and its replies back."""

from typing import Protocol

from rollstore._base.errors import BackendError
from rollstore._base.waiting import Pause
from rollstore._service.messages import Reply, Request


class Unreachable(Exception):
    """The call may or may not have run, and the server may come back."""


class ServerGoneError(BackendError):
    """The server will not come back."""


class Exchange(Pause, Protocol):
    """One request on its way. As a pause, it ends when the reply is there."""

    def reply(self) -> Reply:
        """May raise Unreachable or ServerGoneError."""


class Transport(Protocol):
    label: str
    """Names the server in errors."""

    def send(self, request: Request) -> Exchange:
        """May raise Unreachable or ServerGoneError."""

    def stop_server(self) -> None:
        """After its buffer was destroyed."""

    def close(self) -> None:
        """Let go of connections."""
