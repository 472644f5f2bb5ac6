"""Redis with replicas, under Sentinel or as a cluster, on loopback. Needs no pytest.

with RedisSentinel() as group:
    buffer = rollstore.open(group.url)
    group.fail_over()  # kills the primary, and returns once the replica has taken over
    group.heal()  # starts it again as a replica, and returns once it is in sync
"""

import contextlib
import re
import time

import redis

from tests.support.servers import HOST, RedisServer, free_port

_SYNC_AT_ONCE = ["--repl-diskless-sync-delay", "0"]
_SLOTS = 16384


def _until(condition, what):
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain until {what}")
        time.sleep(0.05)


def ask(server, *command):
    """The reply as it comes, with text decoded."""
    with redis.Redis.from_url(server.url, protocol=2, decode_responses=True, socket_timeout=30) as client:
        client.response_callbacks.clear()
        return client.execute_command(*command)


def _fields(reply):
    return dict(zip(reply[::2], reply[1::2], strict=True))


class _Sentinel(RedisServer):
    def __init__(self, settings, password):
        super().__init__(appendfsync=None, password=password)
        self._settings = settings

    def _prepare(self):
        (self.folder / "sentinel.conf").write_text("".join(f"sentinel {line}\n" for line in self._settings))

    def _command(self):
        address = ["--bind", HOST, "--port", self.port]
        return [self._program(), "sentinel.conf", "--sentinel", *address, *self._arguments]

    def _greet(self):
        ask(self, "PING")


class _ClusterNode(RedisServer):
    def _greet(self):
        ask(self, "PING")  # it serves no key until the cluster is up


class _Group:
    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        with contextlib.ExitStack() as stack:
            for server in self._all():
                stack.enter_context(server)
            self._join()
            stack.pop_all()
        return self

    def stop(self):
        for server in self._all():
            server.stop()


def _offset_of(server):
    return int(re.search(r"master_repl_offset:(\d+)", ask(server, "INFO", "replication"))[1])


class RedisSentinel(_Group):
    """A primary, a replica and a sentinel, which gives a silent server up after `down_after` seconds."""

    service = "rollouts"

    def __init__(self, appendfsync="always", down_after=1.0, password=None, sentinel_password=None):
        arguments = [*_SYNC_AT_ONCE, *(["--masterauth", password] if password else [])]
        self.servers = [RedisServer(appendfsync, password, arguments) for _ in range(2)]
        settings = [
            f"monitor {self.service} {HOST} {self.servers[0].port} 1",
            f"down-after-milliseconds {self.service} {round(1000 * down_after)}",
            f"failover-timeout {self.service} 5000",
            *([f"auth-pass {self.service} {password}"] if password else []),
        ]
        self.sentinel = _Sentinel(settings, sentinel_password)
        self._login = f":{password}@" if password else ""

    @property
    def url(self):
        return f"redis+sentinel://{self._login}{HOST}:{self.sentinel.port}/{self.service}"

    @property
    def primary(self):
        port = int(_fields(ask(self.sentinel, "SENTINEL", "MASTER", self.service))["port"])
        return next(server for server in self.servers if server.port == port)

    @property
    def replica(self):
        return self.servers[self.primary is self.servers[0]]

    def _all(self):
        return [*self.servers, self.sentinel]

    def _join(self):
        # Otherwise the sentinel looks for new replicas only every ten seconds.
        ask(self.sentinel, "SENTINEL", "DEBUG", "INFO-PERIOD", 200, "PUBLISH-PERIOD", 200)
        self.heal()

    def fail_over(self):
        old = self.primary
        old.kill()
        self.wait_for_another_primary(old)

    def wait_for_another_primary(self, old):
        _until(lambda: self.primary is not old, "the replica was promoted")

    def heal(self):
        """Starts the replica if it was killed, and waits until the sentinel could promote it."""
        replica = self.replica
        try:
            ask(replica, "PING")
        except redis.ConnectionError:
            replica.start()
        ask(replica, "REPLICAOF", HOST, self.primary.port)
        _until(self._is_in_sync, "the replica was in sync")
        # Redis calls it online up to a second before it sends what was written during the copy.
        written = _offset_of(self.primary)
        _until(lambda: _offset_of(replica) >= written, "the replica had caught up")

    def _is_in_sync(self):
        seen = map(_fields, ask(self.sentinel, "SENTINEL", "REPLICAS", self.service))
        known = [(replica["flags"], replica["master-link-status"]) for replica in seen] == [("slave", "ok")]
        return known and "state=online" in ask(self.primary, "INFO", "replication")


class RedisCluster(_Group):
    """Three primaries. With `replica`, the first has one."""

    def __init__(self, appendfsync="always", replica=False):
        self._bus_ports = [free_port() for _ in range(3 + replica)]
        settings = ["--cluster-enabled", "yes", "--cluster-node-timeout", "1500", *_SYNC_AT_ONCE]
        self.servers = [
            _ClusterNode(appendfsync, arguments=[*settings, "--cluster-port", port])
            for port in self._bus_ports
        ]

    @property
    def url(self):
        return f"redis+cluster://{HOST}:{self.servers[0].port}"

    def _all(self):
        return self.servers

    def _join(self):
        first, count = self.servers[0], len(self.servers)
        for index, server in enumerate(self.servers[:3]):
            ask(server, "CLUSTER", "ADDSLOTSRANGE", index * _SLOTS // 3, (index + 1) * _SLOTS // 3 - 1)
            ask(server, "CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for server, bus_port in zip(self.servers[1:], self._bus_ports[1:], strict=True):
            ask(first, "CLUSTER", "MEET", HOST, server.port, bus_port)
        self._until_all(lambda node: ask(node, "CLUSTER", "NODES").count("master") == count, "the nodes met")
        for replica in self.servers[3:]:
            ask(replica, "CLUSTER", "REPLICATE", ask(first, "CLUSTER", "MYID"))
            _until(lambda: "state=online" in ask(first, "INFO", "replication"), "the replica was in sync")
            _until(lambda: "cluster_state:ok" in ask(first, "CLUSTER", "INFO"), "the cluster was up")
            ask(
                first, "EVAL", "redis.call('SET', KEYS[1], '') redis.call('DEL', KEYS[1])", 1, "b"
            )  # slot 3300
            # A replica is listed once it has received something.
            self._until_all(lambda node: len(min(ask(node, "CLUSTER", "SLOTS"))) == 4, "it was listed")
        self._until_all(lambda node: "cluster_state:ok" in ask(node, "CLUSTER", "INFO"), "the cluster was up")

    def _until_all(self, condition, what):
        _until(lambda: all(map(condition, self.servers)), what)

    def primary_of(self, key):
        slot = ask(self.servers[1], "CLUSTER", "KEYSLOT", key)
        shards = ask(self.servers[1], "CLUSTER", "SLOTS")
        [port] = [primary[1] for first, last, primary, *_ in shards if first <= slot <= last]
        return next(server for server in self.servers if server.port == port)
