import uuid

import pytest

import rollstore
from tests.support.ray_cluster import ray_cluster


@pytest.fixture(scope="package")
def cluster():
    with ray_cluster(nodes=2) as started:
        yield started


@pytest.fixture
def in_ray(cluster):
    """Opens handles on one buffer, whose actors are stopped after the test."""
    handles, name = [], f"test-{uuid.uuid4().hex[:8]}"

    def open_handle(target="queue://", **settings):
        handles.append(rollstore.open(target, **{"name": name, "wrap_in_ray": True} | settings))
        return handles[-1]

    open_handle.name = name
    yield open_handle
    rollstore.shutdown(name=name)
    for handle in handles:
        handle.close()
