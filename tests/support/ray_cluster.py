"""Ray clusters that stay on loopback, for tests, examples and benchmarks. Needs no pytest.

Left to itself, a head node binds the routable address and asks cloud metadata addresses, even with usage
statistics off.
"""

import contextlib
import os
import secrets
import socket
import sys
import tempfile
from pathlib import Path

_READ_AT_IMPORT = {
    # Despite its name, this is what stops Ray from rewriting 127.0.0.1 to the routable address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def keep_on_loopback():
    """Set what Ray reads when it is imported. Call it before that; it does not import Ray itself."""
    if "ray" in sys.modules and any(os.environ.get(name) != value for name, value in _READ_AT_IMPORT.items()):
        raise RuntimeError("Ray was imported before keep_on_loopback(), so a cluster would leave loopback")
    os.environ.update(_READ_AT_IMPORT, AWS_EC2_METADATA_DISABLED="true")
    os.environ.setdefault("RAY_worker_niceness", "0")  # at Ray's 15, actors starve beside other tests
    # One token for the process and its children, since Ray remembers the first that it sees.
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


@contextlib.contextmanager
def _environment(**values):
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class LoopbackCluster:
    """`nodes` starts with the head. `address` is also in RAY_ADDRESS, for child processes."""

    def __init__(self, cluster, home, node_settings):
        self._cluster, self._home, self._node_settings = cluster, home, node_settings
        self.nodes = []

    @property
    def address(self):
        return self._cluster.address

    def add_node(self):
        # The head asks the metadata addresses unless its home holds ray_bootstrap_config.yaml.
        with _environment(HOME=self._home):
            node = self._cluster.add_node(
                node_ip_address="127.0.0.1", include_dashboard=False, **self._node_settings
            )
        self.nodes.append(node)
        return node

    def remove_node(self, node):
        """Kill its processes, as a power cut would."""
        self.nodes.remove(node)
        self._cluster.remove_node(node, allow_graceful=False)


@contextlib.contextmanager
def ray_cluster(nodes=1, *, num_cpus=2, object_store_memory=200 * 2**20, namespace="rollstore"):
    """Start a cluster, connect this process to it, and give a `LoopbackCluster`. Sizes are per node."""
    keep_on_loopback()
    import ray
    from ray.cluster_utils import Cluster

    with contextlib.ExitStack() as stack:
        # Under /tmp, because the paths of Ray's sockets may not pass 107 bytes.
        home = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
        )
        Path(home, "ray").mkdir()
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        # Cluster posts one usage report regardless. It goes to a port that is ours and does not listen.
        nowhere = stack.enter_context(socket.socket())
        nowhere.bind(("127.0.0.1", 0))
        report_url = f"http://127.0.0.1:{nowhere.getsockname()[1]}/"
        stack.enter_context(_environment(RAY_TMPDIR=home, RAY_USAGE_STATS_REPORT_URL=report_url))

        cluster = Cluster()
        stack.callback(cluster.shutdown)
        started = LoopbackCluster(
            cluster, home, {"num_cpus": num_cpus, "object_store_memory": object_store_memory}
        )
        started.add_node()
        stack.enter_context(_environment(RAY_ADDRESS=started.address))
        stack.callback(ray.shutdown)
        ray.init(address=started.address, namespace=namespace, logging_level="warning")
        for _ in range(nodes - 1):  # only now, or Ray 2.48 may attach this process to one of them
            started.add_node()
        yield started
