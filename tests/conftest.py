import contextlib
import multiprocessing
import os
import uuid

import pytest

import rollstore
from tests.support import servers
from tests.support.ray_cluster import keep_on_loopback

keep_on_loopback()

SHARED = ["sqlite", "duckdb", "postgresql", "mysql", "redis", "jsonl", "jsonl-s3"]
"""Storages on which several handles can open one buffer. On duckdb and jsonl-s3, only in one process."""


def _settings(kind, request, tmp_path):
    unique = f"test-{uuid.uuid4().hex[:12]}"
    match kind:
        case "queue":
            return {"path": "queue://"}
        case "sqlite":
            return {"path": f"sqlite:///{tmp_path}/buffer.db"}
        case "duckdb":
            return {"path": f"duckdb:///{tmp_path}/buffer.duckdb"}
        case "jsonl":
            return {"path": f"{tmp_path}/buffer.jsonl"}
        case "jsonl-s3":
            s3 = request.getfixturevalue("s3")
            options = {"storage_options": s3.storage_options}
            return {"path": f"s3://{s3.bucket}/{unique}/buffer.jsonl", "options": options}
    return {"path": request.getfixturevalue(f"{kind}_url"), "name": unique}


@contextlib.contextmanager
def _running(server):
    try:
        server.start()
    except servers.MissingProgram as missing:
        (pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip)(str(missing))
    try:
        yield server
    finally:
        server.stop()


@pytest.fixture
def start_server():
    """Starts a server for this test alone, which may then kill or pause it."""
    with contextlib.ExitStack() as stack:
        yield lambda server: stack.enter_context(_running(server))


@pytest.fixture(scope="session")
def redis_url():
    with _running(servers.RedisServer(appendfsync="no")) as server:
        yield server.url


@pytest.fixture(scope="session")
def postgresql_url():
    with _running(servers.PostgreSQLServer()) as server:
        yield server.url


@pytest.fixture(scope="session")
def mysql_url():
    with _running(servers.MariaDBServer()) as server:
        yield server.url


@pytest.fixture(scope="session")
def s3():
    """The server, with its `url`, `bucket` and `storage_options`."""
    with _running(servers.S3Server()) as server:
        yield server


@pytest.fixture
def opened():
    """Closes whatever is passed through it at the end of the test."""
    buffers = []
    yield lambda buffer: buffers.append(buffer) or buffer
    for buffer in buffers:
        buffer.close()


@pytest.fixture
def new_storage(request, tmp_path):
    """Gives the settings for a new buffer on "queue" or one of SHARED."""
    return lambda kind: _settings(kind, request, tmp_path)


@pytest.fixture(params=["queue", "sqlite"])
def storage(request, new_storage):
    """Settings for a new buffer, in memory and in a log: the two ways in which the engine runs."""
    return new_storage(request.param)


@pytest.fixture(params=["queue", *SHARED])
def every_storage(request, new_storage):
    """Settings for a new buffer on each backend."""
    return new_storage(request.param)


@pytest.fixture(params=SHARED)
def shared_storage(request, new_storage):
    """Settings for a new buffer on each backend that allows several handles."""
    return new_storage(request.param)


@pytest.fixture
def open_buffer(storage, opened):
    return lambda **settings: opened(rollstore.open(storage, **settings))


@pytest.fixture
def open_sqlite(tmp_path, opened):
    """Each call gives another handle on the same file."""
    return lambda **settings: opened(rollstore.open(f"sqlite:///{tmp_path}/buffer.db", **settings))


@pytest.fixture(autouse=True, scope="module")
def _default_start_method():
    """Importing TorchRL makes `spawn` the default, which would change how later tests start workers."""
    yield
    multiprocessing.set_start_method(None, force=True)
