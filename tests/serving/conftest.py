import contextlib
import shutil
import tempfile

import pytest

import rollstore


@pytest.fixture
def place():
    """The URL of a socket. pytest's own folders are too deep for one."""
    folder = tempfile.mkdtemp(prefix="rs-")
    yield f"rollstore+unix://{folder}/socket"
    shutil.rmtree(folder)


@pytest.fixture
def serve():
    """Starts a server for this test alone, which may then kill or pause it."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **settings: stack.enter_context(rollstore.serve(*args, **settings))


@pytest.fixture(scope="session")
def memory_server():
    with rollstore.serve("queue://") as server:
        yield server


@pytest.fixture(scope="session")
def sqlite_server(tmp_path_factory):
    with rollstore.serve(tmp_path_factory.mktemp("served") / "buffers.db") as server:
        yield server


@pytest.fixture(params=["memory", "sqlite"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def open_at(request):
    """Each call gives another client of this test's own buffer. They close before any server stops."""
    request.getfixturevalue("serve")
    with contextlib.ExitStack() as stack:
        yield lambda url, **settings: stack.enter_context(
            rollstore.open(url, **{"name": request.node.name} | settings)
        )


@pytest.fixture
def client(server, open_at):
    return lambda **settings: open_at(server.url, **settings)
