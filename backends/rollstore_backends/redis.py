"""Buffers in Redis, shared over the network: a stream holds the log, and a hash the chunks."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

import redis

from rollstore import Backend, Chunk, ConfigError, CorruptionError
from rollstore.plugins import redact
from rollstore_backends import _redis_checks
from rollstore_backends._guard import Guard, GuardedBackend, LogChanged, Page
from rollstore_backends._options import TIMEOUT, seconds, warn_once
from rollstore_backends._redis_directories import CLUSTER_EXAMPLE, directory_for
from rollstore_backends._redis_failover import FAILOVER_TIMEOUT, PrimaryLink
from rollstore_backends._redis_link import Command, Link, raise_first_error
from rollstore_backends._server_urls import check_server_url

__all__ = ["RedisBackend"]

_FIELD = b"v1"  # the name of a stream entry's only field is the version of this layout
_ADD_WHEN_FULL = b"#!lua flags=allow-oom\nreturn redis.call('XADD', KEYS[1], '0-*', ARGV[1], ARGV[2])"
_SCRIPT_BYTES, _SCRIPT_CHUNKS = 16 << 10, 64
# KEYS: the log and the chunks. ARGV: the guard's three values, a limit, the header, and then the chunks.
# It returns the new id and the page before it, or nothing if the log fails the guard.
_GUARDED_ADD = b"""#!lua %b
local page = redis.call('XRANGE', KEYS[1], ARGV[1], '+', 'COUNT', ARGV[4])
local first = page[1]
if first and (first[1] == ARGV[1] and first[2][2] == ARGV[2] or first[1] ~= ARGV[1] and ARGV[3] == '1') then
  %b return {redis.call('XADD', KEYS[1], '0-*', '%b', ARGV[5]), page}
end %b"""
_NOTE_NEW_CHUNKS = b"""local new = {}
for i = 6, #ARGV do
  if not redis.call('HMGET', KEYS[2], ARGV[i])[1] then new[#new + 1] = ARGV[i] end
end
if new[1] then redis.call('HSET', KEYS[2], '', cjson.encode(new)) end"""
_ADD_ALONE = _GUARDED_ADD % (b"flags=allow-oom", b"", _FIELD, b"")
_ADD_WITH_CHUNKS = _GUARDED_ADD % (b"", b"redis.call('HSET', KEYS[2], unpack(ARGV, 6))", _FIELD, b"")
# Lua would copy and hash every byte of large chunks. So a plain HSET stores those, in one transaction between
# these two scripts. If the log fails the guard, the first notes under the key '' which chunks are new, and
# the second removes those. The others belong to an earlier attempt that landed.
_ADD_BEFORE_CHUNKS = _GUARDED_ADD % (b"flags=allow-oom", b"", _FIELD, _NOTE_NEW_CHUNKS)
_UNDO_CHUNKS = b"""#!lua flags=allow-oom
local new = redis.call('HMGET', KEYS[1], '')[1]
if new then for _, key in ipairs(cjson.decode(new)) do redis.call('HDEL', KEYS[1], key, '') end end"""
# WAIT covers the log up to this connection's last write. So a reader makes one that leaves nothing behind.
_EMPTY_WRITE = b"""#!lua flags=allow-oom
redis.call('HSET', KEYS[1], '', '') redis.call('HDEL', KEYS[1], '')"""


class RedisBackend(GuardedBackend):
    """Options: `timeout`, the seconds that the server may stay silent, and `connect_args` for redis-py.

    Where there are replicas: `min_replicas` that must confirm each write, `failover_timeout`, the seconds
    that a call waits for them or for a new primary, and `sentinel_args` for the connections to sentinels.
    """

    durable = True
    sharing = "network"
    shows = "nothing"

    def __init__(
        self,
        path: str,
        name: str,
        *,
        create: bool = True,
        timeout: float = TIMEOUT,
        connect_args: Mapping[str, Any] | None = None,
        min_replicas: int = 0,
        failover_timeout: float = FAILOVER_TIMEOUT,
        sentinel_args: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path, name)
        check_server_url(path, "redis://host:6379/0")
        self._timeout = seconds("timeout", timeout)
        prefix = f"rollstore:{{{quote(name, safe='')}}}"
        self._log, self._chunks = f"{prefix}:log".encode(), f"{prefix}:chunks".encode()
        if type(min_replicas) is not int or min_replicas < 0:
            raise ConfigError(f"the option min_replicas must be a whole number, got {min_replicas!r}")
        failover_timeout = seconds("failover_timeout", failover_timeout)
        connect_args = connect_args or {}
        self._link_to = functools.partial(Link, timeout=self._timeout, connect_args=connect_args)
        self._directory = directory_for(path, self._log, self._timeout, connect_args, sentinel_args or {})
        self._link: Link | PrimaryLink
        self._write: Callable[..., Any]
        if self._directory.follows_failovers or min_replicas:
            self._link = PrimaryLink(
                self._directory, self._timeout, connect_args, min_replicas, failover_timeout
            )
            self._write = functools.partial(self._link.call, replicated=True)
        else:
            self._link = self._link_to(path)
            self._write = self._link.call
        self._waiter: Link | None = None
        self._confirmed = 0  # the replicas have the log up to this position
        try:
            self._check_server(create)
        except BaseException as error:
            self.close()
            if isinstance(error, redis.exceptions.NoPermissionError):  # such as SELECT, while connecting
                raise ConfigError(str(error)) from None
            if isinstance(error, redis.exceptions.MovedError):
                raise ConfigError(f"the server is part of a cluster: write {CLUSTER_EXAMPLE}") from None
            raise

    def _check_server(self, create: bool) -> None:
        _redis_checks.check_version(self._link)
        forbidden = _redis_checks.forbidden_commands(self._link, self._log, self._chunks)
        # A user who may only read can still open a buffer that is there.
        if (
            forbidden & _redis_checks.TO_READ
            or (not self._has_log() and create and forbidden & _redis_checks.TO_CREATE)
            or ("WAIT" in forbidden and "XADD" not in forbidden)
        ):
            raise ConfigError(f"the server {_redis_checks.describe(forbidden)}")
        self._can_guard = not forbidden & _redis_checks.TO_GUARD
        self._confirms_reads = (
            isinstance(self._link, PrimaryLink) and not forbidden & _redis_checks.TO_CONFIRM_READS
        )
        if forbidden:
            warn_once(f"Redis at {redact(self.path)} {_redis_checks.describe(forbidden)}")
        for risk in _redis_checks.risks(self._link) if create else ():
            warn_once(f"Redis at {redact(self.path)} {risk}")

    def _has_log(self) -> bool:
        """Refuses keys that are another program's."""
        for key, expected in ((self._chunks, b"hash"), (self._log, b"stream")):
            if (found := self._link.call([b"TYPE", key])) not in (expected, b"none"):
                raise ConfigError(f"the key {key.decode()} holds another program's {found.decode()}")
        return bool(found == b"stream")

    def _newest(self) -> int:
        newest = _headers_in(self._link.call([b"XREVRANGE", self._log, b"+", b"-", b"COUNT", b"1"]))
        return newest[0][0] if newest else 0

    def _range(self, start: int, limit: int) -> Command:
        return [b"XRANGE", self._log, b"0-%d" % start, b"+", b"COUNT", b"%d" % limit]

    def _append(self, header: bytes, chunks: Mapping[str, Chunk], *after: Command) -> Any:
        """The reply to the last command."""
        commands: list[Command] = [[b"XADD", self._log, b"0-*", _FIELD, header], *after]
        if chunks:
            commands.insert(0, [b"HSET", self._chunks, *_pairs(chunks)])
        try:
            replies = self._write([b"MULTI"], *commands, [b"EXEC"])
        except redis.exceptions.OutOfMemoryError:
            if chunks:
                raise
            # Readers must still lease and acknowledge on a full server, since that is what frees memory.
            return self._write([b"EVAL", _ADD_WHEN_FULL, b"1", self._log, _FIELD, header], *after)
        raise_first_error(replies)
        return replies[-1]

    def _append_guarded(
        self, guard: Guard, header: bytes, chunks: Mapping[str, Chunk], limit: int
    ) -> tuple[int, list[tuple[int, bytes]]]:
        """The new position, and the headers before it from the guard's on."""
        known = (b"0-%d" % guard.position, guard.header, b"%d" % guard.may_be_trimmed)
        arguments = [b"2", self._log, self._chunks, *known, b"%d" % max(limit, 1), header]
        pairs = _pairs(chunks)
        if len(chunks) <= _SCRIPT_CHUNKS and sum(map(len, pairs)) <= _SCRIPT_BYTES:
            added = self._write([b"EVAL", _ADD_WITH_CHUNKS if chunks else _ADD_ALONE, *arguments, *pairs])
        else:
            added, *_ = replies = self._write(
                [b"MULTI"],
                [b"EVAL", _ADD_BEFORE_CHUNKS, *arguments, *pairs[::2]],
                [b"HSET", self._chunks, *pairs],
                [b"EVAL", _UNDO_CHUNKS, b"1", self._chunks],
                [b"EXEC"],
            )
            raise_first_error(replies)
        if added is None:
            raise LogChanged
        self._confirmed = int(added[0][2:])
        return self._confirmed, _headers_in(added[1])

    def append_after(
        self, known: tuple[int, bytes], header: bytes, chunks: Mapping[str, Chunk], limit: int
    ) -> Page | None:
        if self._can_guard:
            return super().append_after(known, header, chunks, limit)
        return Backend.append_after(self, known, header, chunks, limit)

    def append(self, header: bytes, chunks: Mapping[str, Chunk]) -> int:
        if self._guard:
            return self._append_guarded(self._guard, header, chunks, 1)[0]
        return int(self._append(header, chunks)[2:])

    def append_and_read(
        self, header: bytes, chunks: Mapping[str, Chunk], start: int, limit: int
    ) -> list[tuple[int, bytes]]:
        if self._guard:
            position, page = self._append_guarded(self._guard, header, chunks, limit)
            return [*page, (position, header)][:limit]
        return _headers_in(self._append(header, chunks, self._range(start, limit)))

    def headers(self, start: int, limit: int) -> list[tuple[int, bytes]]:
        while True:
            page = _headers_in(self._link.call(self._range(start, limit)) or [])
            if not (self._confirms_reads and page) or self._is_replicated(page[-1]):
                return page

    def _is_replicated(self, entry: tuple[int, bytes]) -> bool:
        """Waits for the replicas, so that no handle acts on an entry that a failover can still undo."""
        if entry[0] > self._confirmed:
            empty_write = [b"EVAL", _EMPTY_WRITE, b"1", self._chunks + b":none"]
            if _headers_in(self._write(empty_write, self._range(entry[0], 1))) != [entry]:
                return False
            self._confirmed = entry[0]
        return True

    def load(self, keys: Sequence[str]) -> list[Chunk | None]:
        found = self._link.call([b"HMGET", self._chunks, *map(str.encode, keys)]) if keys else []
        return [
            None if data is None else Chunk.from_bytes(key, data)
            for key, data in zip(keys, found, strict=True)
        ]

    def trim(self, position: int) -> None:
        self._link.call([b"XTRIM", self._log, b"MINID", b"0-%d" % min(position, self._newest())])

    def drop(self, keys: Sequence[str]) -> None:
        if keys:
            self._link.call([b"HDEL", self._chunks, *map(str.encode, keys)])

    def wait(self, position: int, timeout: float) -> None:
        block = max(math.floor(1000 * min(timeout, self._timeout / 2)), 1)  # 0 would mean for ever
        command = [b"XREAD", b"COUNT", b"1", b"BLOCK", b"%d" % block, b"STREAMS", self._log]
        if self._waiter is None or self._waiter.url != self._link.url:
            self._close_waiter()
            self._waiter = self._link_to(self._link.url)
        self._waiter.call([*command, b"0-%d" % position])

    def names(self) -> list[str]:
        keys = _log_keys(self._link)
        for url in self._directory.other_primaries():
            with contextlib.closing(self._link_to(url)) as link:
                keys |= _log_keys(link)
        return [unquote(key[len("rollstore:{") : -len("}:log")]) for key in keys]

    def chunk_keys(self) -> list[str]:
        return [key.decode() for key in self._link.call([b"HKEYS", self._chunks])]

    def destroy(self) -> None:
        self._write([b"UNLINK", self._log, self._chunks])
        self._confirmed = 0

    def close(self) -> None:
        self._link.close()
        self._close_waiter()

    def _close_waiter(self) -> None:
        if self._waiter:
            self._waiter.close()


def _log_keys(link: Link | PrimaryLink) -> set[bytes]:
    keys, cursor = set(), b"0"
    while True:
        cursor, page = link.call([b"SCAN", cursor, *b"MATCH rollstore:{*}:log COUNT 1000".split()])
        keys.update(page)
        if cursor == b"0":
            return keys


def _pairs(chunks: Mapping[str, Chunk]) -> list[bytes]:
    return [part for key, chunk in chunks.items() for part in (key.encode(), chunk.to_bytes(key))]


def _headers_in(entries: Sequence[Any]) -> list[tuple[int, bytes]]:
    for entry_id, (field, *_) in entries:
        if field[:1] == b"v" and field[1:].isdigit() and field != _FIELD:
            raise ConfigError(f"the stream has layout {field.decode()}: upgrade Rollstore to open it")
        if field != _FIELD or not entry_id.startswith(b"0-"):
            raise CorruptionError(f"entry {entry_id.decode()} of the stream was not written by Rollstore")
    return [(int(entry_id[2:]), fields[1]) for entry_id, fields in entries]
