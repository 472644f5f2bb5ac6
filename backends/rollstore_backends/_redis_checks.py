"""What `open` finds out about a Redis server: its version, the commands it allows, and risky settings."""

import re
from collections.abc import Iterator

import redis

from rollstore import ConfigError
from rollstore_backends._redis_directories import SENTINEL_EXAMPLE
from rollstore_backends._redis_failover import PrimaryLink
from rollstore_backends._redis_link import Link

_OLDEST = 7  # for stream ids such as `0-*`, and scripts that may run at maxmemory
TO_READ = {"TYPE", "XRANGE", "HMGET"}
TO_CREATE = {"MULTI", "EXEC", "XADD", "HSET", "SCAN"}
TO_CONFIRM_READS = {"EVAL", "HSET", "HDEL", "WAIT"}
TO_GUARD = {"EVAL", "HDEL"}
_PURPOSES = {
    "write": {"MULTI", "EXEC", "XADD", "HSET"},
    "wait for replicas": {"WAIT"},
    "free memory": {"XREVRANGE", "XTRIM", "HDEL"},
    "wait without polling": {"XREAD"},
    "read from a full server, or check the log in the same step as it appends": {"EVAL"},
    "list buffers": {"SCAN"},
    "salvage": {"HKEYS"},
    "destroy": {"UNLINK"},
}


def check_version(link: Link | PrimaryLink) -> None:
    info, hello = link.replies([[b"INFO", b"server"], [b"HELLO", b"2"]])  # an ACL cannot forbid HELLO
    if isinstance(info, bytes) and b"_mode:sentinel" in info:
        raise ConfigError(f"the server is a sentinel, which needs a URL such as {SENTINEL_EXAMPLE}")
    if isinstance(info, bytes) and (found := re.search(rb"redis_version:([\d.]+)", info)):
        version = found[1].decode()
    elif isinstance(hello, list) and b"version" in hello:
        version = hello[hello.index(b"version") + 1].decode()
    else:
        return
    if int(version.partition(".")[0]) < _OLDEST:
        raise ConfigError(f"the server is Redis {version}, and Rollstore needs {_OLDEST}.0 or later")


def forbidden_commands(link: Link | PrimaryLink, log: bytes, chunks: bytes) -> set[str]:
    """Those that an ACL denies or the server has renamed. Each is tried in a form that changes nothing."""
    unused = chunks + b":none"
    trials = [
        [b"TYPE", log],
        [b"XRANGE", log, b"+", b"-"],
        [b"XREVRANGE", log, b"-", b"+"],
        [b"XREAD", b"STREAMS", log, b"$"],
        [b"XADD", log, b"0-0", b"", b""],  # no entry may have this id
        [b"XTRIM", log, b"MINID", b"0-0"],
        [b"HMGET", chunks, b""],
        [b"HSET", chunks, b"", b"", b""],  # the last field lacks its value
        [b"HDEL", chunks, b""],
        [b"HKEYS", unused],
        [b"UNLINK", unused],
        [b"SCAN", b"0", b"COUNT", b"1"],
        [b"EVAL", b"#!lua flags=no-writes\nreturn 1", b"0"],
        *([[b"WAIT", b"0", b"1"]] if isinstance(link, PrimaryLink) else []),
        [b"MULTI"],
        [b"EXEC"],
    ]
    forbidden = {
        trial[0].decode()
        for trial, reply in zip(trials, link.replies(trials), strict=True)
        if isinstance(reply, redis.exceptions.NoPermissionError)
        or (isinstance(reply, redis.ResponseError) and re.search("NOPERM|unknown command", str(reply)))
    }
    if "EXEC" in forbidden:
        link.close()  # to leave the MULTI
    return forbidden


def describe(forbidden: set[str]) -> str:
    lost = [purpose for purpose, commands in {"read": TO_READ, **_PURPOSES}.items() if commands & forbidden]
    return (
        f"does not let this user run {', '.join(sorted(forbidden))}, so it cannot {'; '.join(lost)}: "
        "allow that on the keys rollstore:*"
    )


def risks(link: Link | PrimaryLink) -> Iterator[str]:
    [reply] = link.replies([b"CONFIG GET appendonly appendfsync maxmemory maxmemory-policy".split()])
    if isinstance(reply, Exception):  # hosted servers often disable CONFIG
        return
    settings = dict(zip(reply[::2], reply[1::2], strict=True))
    if settings.get(b"appendonly") == b"no":
        yield "has appendonly off, so a crash loses all since its last dump: set appendonly yes"
    elif (sync := settings.get(b"appendfsync", b"always")) != b"always":
        yield f"has appendfsync {sync.decode()}, so a crash can lose recent writes: set appendfsync always"
    policy = settings.get(b"maxmemory-policy", b"")
    if policy.startswith(b"allkeys") and settings.get(b"maxmemory") != b"0":
        yield f"has maxmemory-policy {policy.decode()}, so it can delete a whole buffer: set noeviction"
