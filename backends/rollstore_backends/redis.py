"""Buffers in Redis, shared over the network: a stream holds the log, and a hash the chunks."""

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

import redis

from rollstore import Backend, Chunk, ConfigError, CorruptionError
from rollstore.plugins import redact
from rollstore_backends._options import TIMEOUT, check_server_url, seconds

__all__ = ["RedisBackend"]

logger = logging.getLogger("rollstore")
Command = Sequence[bytes]

_FIELD = b"v1"  # the name of a stream entry's only field is the version of this layout
_LARGE_ARGUMENT = 16 << 10
_READ_BYTES = 512 << 10
_ADD_WHEN_FULL = b"#!lua flags=allow-oom\nreturn redis.call('XADD', KEYS[1], '0-*', ARGV[1], ARGV[2])"
_warned: set[str] = set()


class RedisBackend(Backend):
    """Options: `timeout`, the seconds that the server may stay silent, and `connect_args` for redis-py."""

    durable = True
    sharing = "network"

    def __init__(
        self,
        path: str,
        name: str,
        *,
        create: bool = True,
        timeout: float = TIMEOUT,
        connect_args: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path, name)
        check_server_url(path, "redis://host:6379/0")
        self._timeout = seconds("timeout", timeout)
        prefix = f"rollstore:{{{quote(name, safe='')}}}"
        self._log, self._chunks = f"{prefix}:log".encode(), f"{prefix}:chunks".encode()
        try:
            self._connection, self._waiter = (self._new_connection(connect_args or {}) for _ in range(2))
        except (TypeError, ValueError) as error:
            raise ConfigError(str(error)) from None
        try:
            self._check_keys()
            if create:
                self._warn_of_risks()
        except BaseException:
            self.close()
            raise

    def _new_connection(self, connect_args: Mapping[str, Any]) -> Any:
        """It connects on first use, and again after a failure. Retrying is left to the engine."""
        timeouts = {"socket_timeout": self._timeout, "socket_connect_timeout": self._timeout}
        url = self.path.replace("redis+unix://", "unix://", 1)
        pool = redis.ConnectionPool.from_url(url, **{**timeouts, **connect_args})
        fixed = {"protocol": 2, "decode_responses": False, "socket_read_size": _READ_BYTES}
        return pool.connection_class(**pool.connection_kwargs | fixed)

    def _call(self, *commands: Command) -> Any:
        return _exchange(self._connection, commands)

    def _check_keys(self) -> None:
        for key, expected in ((self._log, b"stream"), (self._chunks, b"hash")):
            if (found := self._call([b"TYPE", key])) not in (expected, b"none"):
                raise ConfigError(f"the key {key.decode()} holds another program's {found.decode()}")

    def _warn_of_risks(self) -> None:
        try:
            reply = self._call(b"CONFIG GET appendonly appendfsync maxmemory maxmemory-policy".split())
        except redis.ResponseError:  # hosted servers often disable CONFIG
            return
        for risk in _risks(dict(zip(reply[::2], reply[1::2], strict=True))):
            message = f"Redis at {redact(self.path)} {risk}"
            if message not in _warned:
                _warned.add(message)
                logger.warning(message)

    def _newest(self) -> int:
        newest = _headers_in(self._call([b"XREVRANGE", self._log, b"+", b"-", b"COUNT", b"1"]))
        return newest[0][0] if newest else 0

    def _range(self, start: int, limit: int) -> Command:
        return [b"XRANGE", self._log, b"0-%d" % start, b"+", b"COUNT", b"%d" % limit]

    def _append(self, header: bytes, chunks: Mapping[str, Chunk], *after: Command) -> Any:
        """The reply to the last command."""
        commands: list[Command] = [[b"XADD", self._log, b"0-*", _FIELD, header], *after]
        if chunks:
            pairs = [part for key, chunk in chunks.items() for part in (key.encode(), chunk.to_bytes(key))]
            commands.insert(0, [b"HSET", self._chunks, *pairs])
        try:
            replies = self._call([b"MULTI"], *commands, [b"EXEC"])
        except redis.exceptions.OutOfMemoryError:
            if chunks:
                raise
            # Readers must still lease and acknowledge on a full server, since that is what frees memory.
            return self._call([b"EVAL", _ADD_WHEN_FULL, b"1", self._log, _FIELD, header], *after)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies[-1]

    def append(self, header: bytes, chunks: Mapping[str, Chunk]) -> int:
        return int(self._append(header, chunks)[2:])

    def append_and_read(
        self, header: bytes, chunks: Mapping[str, Chunk], start: int, limit: int
    ) -> list[tuple[int, bytes]]:
        return _headers_in(self._append(header, chunks, self._range(start, limit)))

    def headers(self, start: int, limit: int) -> list[tuple[int, bytes]]:
        return _headers_in(self._call(self._range(start, limit)) or [])

    def load(self, keys: Sequence[str]) -> list[Chunk | None]:
        found = self._call([b"HMGET", self._chunks, *map(str.encode, keys)]) if keys else []
        return [
            None if data is None else Chunk.from_bytes(key, data)
            for key, data in zip(keys, found, strict=True)
        ]

    def trim(self, position: int) -> None:
        self._call([b"XTRIM", self._log, b"MINID", b"0-%d" % min(position, self._newest())])

    def drop(self, keys: Sequence[str]) -> None:
        if keys:
            self._call([b"HDEL", self._chunks, *map(str.encode, keys)])

    def wait(self, position: int, timeout: float) -> None:
        block = max(math.floor(1000 * min(timeout, self._timeout / 2)), 1)  # 0 would mean for ever
        command = [b"XREAD", b"COUNT", b"1", b"BLOCK", b"%d" % block, b"STREAMS", self._log]
        _exchange(self._waiter, [[*command, b"0-%d" % position]])

    def names(self) -> list[str]:
        keys, cursor = set(), b"0"
        while True:
            cursor, page = self._call([b"SCAN", cursor, *b"MATCH rollstore:{*}:log COUNT 1000".split()])
            keys.update(page)
            if cursor == b"0":
                return [unquote(key[len("rollstore:{") : -len("}:log")]) for key in keys]

    def chunk_keys(self) -> list[str]:
        return [key.decode() for key in self._call([b"HKEYS", self._chunks])]

    def destroy(self) -> None:
        self._call([b"UNLINK", self._log, self._chunks])

    def close(self) -> None:
        for connection in (self._connection, self._waiter):
            with contextlib.suppress(redis.RedisError):
                connection.disconnect()


def _exchange(connection: Any, commands: Sequence[Command]) -> Any:
    """Send the commands in one round trip, and return the reply to the last."""
    try:
        connection.send_packed_command(list(_packed(commands)))
        return [connection.read_response() for _ in commands][-1]
    except BaseException:
        connection.disconnect()  # or the next call would get the replies that are left
        raise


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


def _headers_in(entries: Sequence[Any]) -> list[tuple[int, bytes]]:
    for entry_id, (field, *_) in entries:
        if field[:1] == b"v" and field[1:].isdigit() and field != _FIELD:
            raise ConfigError(f"the stream has layout {field.decode()}: upgrade Rollstore to open it")
        if field != _FIELD or not entry_id.startswith(b"0-"):
            raise CorruptionError(f"entry {entry_id.decode()} of the stream was not written by Rollstore")
    return [(int(entry_id[2:]), fields[1]) for entry_id, fields in entries]


def _risks(settings: Mapping[bytes, bytes]) -> Iterator[str]:
    if settings.get(b"appendonly") == b"no":
        yield "has appendonly off, so a crash loses all since its last dump: set appendonly yes"
    elif (sync := settings.get(b"appendfsync", b"always")) != b"always":
        yield f"has appendfsync {sync.decode()}, so a crash can lose recent writes: set appendfsync always"
    policy = settings.get(b"maxmemory-policy", b"")
    if policy.startswith(b"allkeys") and settings.get(b"maxmemory") != b"0":
        yield f"has maxmemory-policy {policy.decode()}, so it can delete a whole buffer: set noeviction"
