"""One connection to Redis, which sends several commands in a round trip."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import redis

from rollstore_backends._server_urls import reading_url

Command = Sequence[bytes]
_LARGE_ARGUMENT = 16 << 10
_READ_BYTES = 512 << 10


class Link:
    """It connects on first use, and again after a failure."""

    def __init__(
        self, url: str, timeout: float, connect_args: Mapping[str, Any], resends: bool = True
    ) -> None:
        self.url, self._resends = url, resends
        timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        fixed = {"protocol": 2, "decode_responses": False, "socket_read_size": _READ_BYTES}
        with reading_url(url, TypeError, ValueError):
            url = url.replace("redis+unix://", "unix://", 1)
            pool = redis.ConnectionPool.from_url(url, **{**timeouts, **connect_args})
            self._connection: Any = pool.connection_class(**pool.connection_kwargs | fixed)
        self._has_answered = False

    def call(self, *commands: Command) -> Any:
        """The reply to the last command. Raises the first error."""
        replies = self.replies(commands)
        raise_first_error(replies)
        return replies[-1]

    def replies(self, commands: Sequence[Command]) -> list[Any]:
        """For each command its reply, or the ResponseError."""
        if self._has_answered and self._resends:
            # Servers and proxies close idle connections. Any other failure is the engine's to retry.
            with contextlib.suppress(redis.ConnectionError):
                return self._exchange(commands)
        return self._exchange(commands)

    def _exchange(self, commands: Sequence[Command]) -> list[Any]:
        replies = []
        try:
            self._connection.send_packed_command(list(_packed(commands)))
            for _ in commands:
                try:
                    replies.append(self._connection.read_response())
                except redis.ResponseError as error:
                    replies.append(error)
        except BaseException:
            self.close()  # or the next call would get the replies that are left
            raise
        self._has_answered = True
        return replies

    def close(self) -> None:
        self._has_answered = False
        with contextlib.suppress(redis.RedisError):
            self._connection.disconnect()


def raise_first_error(replies: Sequence[Any]) -> None:
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply


def _packed(commands: Sequence[Command]) -> Iterator[bytes]:
    """The wire format. Large arguments go to the socket as they are, where redis-py would copy them."""
    small: list[bytes] = []
    for command in commands:
        small.append(b"*%d\r\n" % len(command))
        for argument in command:
            small.append(b"$%d\r\n" % len(argument))
            if len(argument) < _LARGE_ARGUMENT:
                small.append(argument)
            else:
                yield b"".join(small)
                yield argument
                small = []
            small.append(b"\r\n")
    yield b"".join(small)
