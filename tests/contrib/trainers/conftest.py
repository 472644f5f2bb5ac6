import pytest

from tests.support.ray_cluster import keep_on_loopback, ray_cluster

keep_on_loopback()


@pytest.fixture(scope="module")
def cluster():
    # RLlib's offline pipeline reserves CPUs for its actors, however few the machine has.
    with ray_cluster(num_cpus=4) as started:
        yield started


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.set_num_threads(1)
    return torch
