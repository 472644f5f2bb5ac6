"""The plug-ins under the real frameworks, which `make test-frameworks` installs."""

import importlib.util
import os
import sys

import pytest

from tests.support.ray_cluster import ray_cluster

# TRL reports each trainer to the Hugging Face Hub, and nothing here needs the Hub.
if importlib.util.find_spec("trl"):
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
else:
    collect_ignore_glob = ["test_*.py"]

if checkout := os.environ.get("SLIME_CHECKOUT"):
    sys.path.append(checkout)
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [*os.environ.get("PYTHONPATH", ".").split(os.pathsep), checkout]
    )


@pytest.fixture(scope="session")
def cluster():
    # The CPUs are only Ray's bookkeeping: TransferQueue reserves one for each of its actors.
    with ray_cluster(num_cpus=4) as started:
        yield started
