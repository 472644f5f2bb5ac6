import pytest

import rollstore

SHARED = ["sqlite"]
"""Storages on which several handles can open one buffer."""


def _settings(kind, request, tmp_path):
    if kind == "queue":
        return {"path": "queue://"}
    return {"path": f"sqlite:///{tmp_path}/buffer.db"}


@pytest.fixture
def opened():
    """Closes whatever is passed through it at the end of the test."""
    buffers = []
    yield lambda buffer: buffers.append(buffer) or buffer
    for buffer in buffers:
        buffer.close()


@pytest.fixture(params=["queue", "sqlite"])
def storage(request, tmp_path):
    """Settings for a new buffer, in memory and in a log: the two ways in which the engine runs."""
    return _settings(request.param, request, tmp_path)


@pytest.fixture(params=["queue", *SHARED])
def every_storage(request, tmp_path):
    """Settings for a new buffer on each backend."""
    return _settings(request.param, request, tmp_path)


@pytest.fixture(params=SHARED)
def shared_storage(request, tmp_path):
    """Settings for a new buffer on each backend that allows several handles."""
    return _settings(request.param, request, tmp_path)


@pytest.fixture
def open_buffer(storage, opened):
    return lambda **settings: opened(rollstore.open(storage, **settings))


@pytest.fixture
def open_sqlite(tmp_path, opened):
    """Each call gives another handle on the same file."""
    return lambda **settings: opened(rollstore.open(f"sqlite:///{tmp_path}/buffer.db", **settings))
