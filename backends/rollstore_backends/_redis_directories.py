"""Finds the server that holds a buffer now, by asking Sentinel or the nodes of a cluster."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import redis
from redis.crc import key_slot

from rollstore import BackendError, ConfigError
from rollstore_backends._redis_link import Command, Link, raise_first_error

SENTINEL_EXAMPLE = "redis+sentinel://host1:26379,host2:26379/service"
CLUSTER_EXAMPLE = "redis+cluster://host1:6379,host2:6379"


class NoPrimary(redis.ConnectionError):
    """A failover is due or under way."""


class Primary(NamedTuple):
    url: str
    replicas: int
    """How many of its replicas could take its place."""


class Directory:
    """This one is for a plain URL, which names the primary itself."""

    follows_failovers = False
    replaces_unannounced = False
    """Whether a primary can be replaced and still take writes."""

    def __init__(self, url: str) -> None:
        self._url = url

    def primary(self) -> Primary:
        return Primary(self._url, 0)

    def other_primaries(self) -> list[str]:
        """The URLs of the further servers that may hold buffers."""
        return []

    def ask_another(self) -> None:
        """The last answer led nowhere, so it may have been out of date."""

    def close(self) -> None:
        pass


class _AskingDirectory(Directory, ABC):
    follows_failovers = True

    def __init__(self, url: str, default_port: int) -> None:
        self._parts = urlsplit(url.strip())
        self._scheme = self._parts.scheme.partition("+")[0]
        login, at, addresses = self._parts.netloc.rpartition("@")
        self._login = login + at
        if not all(addresses.split(",")):
            raise ConfigError(f"the URL lacks a host: write {SENTINEL_EXAMPLE} or {CLUSTER_EXAMPLE}")
        self._addresses = [
            address if re.search(r":\d+$", address) else f"{address}:{default_port}"
            for address in addresses.split(",")
        ]
        self._link: Link | None = None  # to the first address

    @abstractmethod
    def _link_to(self, address: str) -> Link: ...

    def _url_of(self, address: str, database: str = "0") -> str:
        return f"{self._scheme}://{self._login}{address}/{database}?{self._parts.query}"

    def _ask(self, *commands: Command) -> list[Any]:
        """The replies of the first server that knows."""
        failures: dict[str, redis.RedisError] = {}
        for address in list(self._addresses):
            self._link = self._link or self._link_to(address)
            try:
                replies = self._link.replies(commands)
                raise_first_error(replies)
                return replies
            except redis.RedisError as error:
                failures[address] = error
                self.ask_another()
        reasons = "; ".join(f"{address}: {error}" for address, error in failures.items())
        all_refused = all(isinstance(error, redis.ResponseError) for error in failures.values())
        raise (ConfigError if all_refused else BackendError)(f"could not find the primary. {reasons}")

    def ask_another(self) -> None:
        self.close()
        self._addresses.append(self._addresses.pop(0))

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link = None


class SentinelDirectory(_AskingDirectory):
    replaces_unannounced = True

    def __init__(
        self, url: str, timeout: float, connect_args: Mapping[str, Any], sentinel_args: Mapping[str, Any]
    ) -> None:
        super().__init__(url, 26379)
        path = re.fullmatch(r"/([^/]+)(?:/(\d*))?", self._parts.path)
        if not path:
            raise ConfigError(
                "the URL must end in the name under which the sentinels know the primary, and may add "
                f"a database: {SENTINEL_EXAMPLE}/0"
            )
        self._service, self._database = unquote(path[1]), path[2] or "0"
        # Sentinels have their own users, but the certificates are usually those of the servers.
        tls = {name: value for name, value in connect_args.items() if name.startswith("ssl_")}
        self._timeout, self._arguments = timeout, {**tls, **sentinel_args}

    def _link_to(self, address: str) -> Link:
        tls = "&".join(field for field in self._parts.query.split("&") if field.startswith("ssl_"))
        return Link(f"{self._scheme}://{address}?{tls}", self._timeout, self._arguments)

    def primary(self) -> Primary:
        service = self._service.encode()
        primary, replicas = self._ask([b"SENTINEL", b"MASTER", service], [b"SENTINEL", b"REPLICAS", service])
        state = _fields(primary)
        if {"s_down", "o_down", "failover_in_progress"} & set(state["flags"].split(",")):
            raise NoPrimary(f"Sentinel reports the primary of {self._service!r} as {state['flags']}")
        in_sync = sum(
            replica["master-link-status"] == "ok" and not re.search("s_down|disconnected", replica["flags"])
            for replica in map(_fields, replicas)
        )
        return Primary(self._url_of(_address(state["ip"], state["port"]), self._database), in_sync)


class ClusterDirectory(_AskingDirectory):
    def __init__(self, url: str, timeout: float, connect_args: Mapping[str, Any], key: bytes) -> None:
        super().__init__(url, 6379)
        if self._parts.path not in ("", "/", "/0"):
            raise ConfigError(f"a cluster has only database 0, so its URL has no path: {CLUSTER_EXAMPLE}")
        if b"{}" in key:  # Redis ignores an empty tag, and would put the buffer's keys on different nodes
            raise ConfigError("on a cluster, a buffer's name cannot be empty")
        self._timeout, self._arguments, self._slot = timeout, connect_args, key_slot(key)

    def _link_to(self, address: str) -> Link:
        return Link(self._url_of(address), self._timeout, self._arguments)

    def _shards(self) -> list[tuple[range, list[str]]]:
        """Each range of slots, with the addresses of its primary and then of the replicas that are up."""
        [reply] = self._ask([b"CLUSTER", b"SLOTS"])
        asked = self._addresses[0].rpartition(":")[0].strip("[]")  # what an empty host stands for
        shards = [
            (
                range(first, last + 1),
                [_address(host.decode() if host else asked, port) for host, port, *_ in nodes],
            )
            for first, last, *nodes in reply
        ]
        # The nodes in the URL may all be gone one day.
        self._addresses = list(dict.fromkeys([*self._addresses, *(a for _, nodes in shards for a in nodes)]))
        return shards

    def primary(self) -> Primary:
        for slots, (primary, *replicas) in self._shards():
            if self._slot in slots:
                return Primary(self._url_of(primary), len(replicas))
        raise NoPrimary(f"no node of the cluster serves slot {self._slot}")

    def other_primaries(self) -> list[str]:
        return sorted({self._url_of(nodes[0]) for slots, nodes in self._shards() if self._slot not in slots})


def directory_for(
    url: str, key: bytes, timeout: float, connect_args: Mapping[str, Any], sentinel_args: Mapping[str, Any]
) -> Directory:
    kind = url.partition("://")[0].partition("+")[2].lower()
    if kind == "sentinel":
        return SentinelDirectory(url, timeout, connect_args, sentinel_args)
    if sentinel_args:
        raise ConfigError(f"the option sentinel_args needs a URL such as {SENTINEL_EXAMPLE}")
    return ClusterDirectory(url, timeout, connect_args, key) if kind == "cluster" else Directory(url)


def _fields(reply: Sequence[bytes]) -> dict[str, str]:
    return {name.decode(): value.decode() for name, value in zip(reply[::2], reply[1::2], strict=True)}


def _address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
