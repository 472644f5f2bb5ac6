"""Each durable backend, set up on files and servers of its own."""

import contextlib
import dataclasses
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

import rollstore
from tests.faults.failover import PostgreSQLPair, RedisPair
from tests.faults.history import LONGEST_CALL
from tests.faults.proxy import Proxy
from tests.support import servers
from tests.support.ray_cluster import ray_cluster

_FILES = {"sqlite": "buffer.db", "duckdb": "buffer.duckdb", "jsonl": "buffer.jsonl"}
_SERVERS = {
    "redis": servers.RedisServer,
    "postgresql": servers.PostgreSQLServer,
    "mysql": servers.MariaDBServer,
    "jsonl-s3": servers.S3Server,
}
SERVED = ["queue-served", "sqlite-served", "redis-served"]
_CLUSTERS = {"postgresql-failover": PostgreSQLPair, "redis-failover": RedisPair}
NAMES = [*_FILES, *_SERVERS, "duckdb-ray"]
NAMESPACE = "faults"


def runs_in_ray(name):
    return name.endswith("-ray")


class RollstoreServer(servers.Server):
    """`rollstore serve`, by default on a SQLite file."""

    def __init__(self, storage=None):
        super().__init__()
        self._storage = storage

    @property
    def url(self):
        return f"rollstore+unix://{self.folder}/socket"

    def _command(self):
        storage = self._storage or self.folder / "buffer.db"
        return [sys.executable, "-m", "rollstore", "serve", storage, "--listen", self.url]

    def await_clean_exit(self):
        """After a signal to stop. Gives what was wrong with its exit, if anything."""
        status, self._process = self._process.wait(LONGEST_CALL), None
        if status or (self.folder / "socket").exists():
            return str(self._failure(f"the server left its socket or failed, with status {status}"))
        return None

    def _greet(self):
        rollstore.open(self.url, name="greeting", options={"connect_timeout": 0}).close()


@dataclasses.dataclass
class Site:
    name: str
    settings: dict
    folder: Path | None = None
    server: servers.Server | None = None
    proxy: Proxy | None = None
    cluster: Any = None  # a primary and its replica

    @property
    def in_ray(self):
        return runs_in_ray(self.name)

    @property
    def one_process(self):
        return self.name in ("duckdb", "jsonl-s3")

    def in_actor(self, action, *arguments, name="default"):
        """Run a function in the buffer's actor, and give the reference to its result."""
        import ray

        return ray.get_actor(f"rollstore:{name}", NAMESPACE).__ray_call__.remote(action, *arguments)

    def actor_process(self, name="default"):
        import ray

        while True:
            with contextlib.suppress(ray.exceptions.ActorUnavailableError):
                pid = ray.get(self.in_actor(lambda _: os.getpid(), name=name), timeout=LONGEST_CALL)
                return psutil.Process(pid)
            time.sleep(0.1)


@contextlib.contextmanager
def site(name, behind_proxy=True):
    with contextlib.ExitStack() as stack:
        if name in SERVED:
            storage = {"queue-served": "queue://"}.get(name)
            if name == "redis-served":
                storage = stack.enter_context(servers.RedisServer(appendfsync="no")).url
            server = stack.enter_context(RollstoreServer(storage))
            yield Site(name, {"path": server.url}, server=server)
            return
        if name in _CLUSTERS:
            cluster = stack.enter_context(_CLUSTERS[name]())
            yield Site(name, cluster.settings, cluster=cluster)
            return
        if name in _SERVERS:
            server = stack.enter_context(_SERVERS[name]())
            proxy = stack.enter_context(Proxy(server.port)) if behind_proxy else None
            yield Site(name, _settings_for(server, proxy), server=server, proxy=proxy)
            return
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollstore-faults-")))
        found = Site(name, {"path": str(folder / _FILES[name.removesuffix("-ray")])}, folder)
        if found.in_ray:
            stack.enter_context(ray_cluster(num_cpus=1, namespace=NAMESPACE))
            found.settings |= {"wrap_in_ray": True, "ray_namespace": NAMESPACE}
        yield found


def _settings_for(server, proxy):
    url = server.url.replace(f":{server.port}", f":{(proxy or server).port}")
    if not isinstance(server, servers.S3Server):
        return {"path": url, "options": {"timeout": 1} if proxy else {}}
    client = {"config_kwargs": {"read_timeout": 2}} if proxy else {}
    options = {"storage_options": server.storage_options | {"endpoint_url": url} | client}
    return {"path": f"s3://{server.bucket}/buffer.jsonl", "options": options}
