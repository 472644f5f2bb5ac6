"""What Redis, PostgreSQL and MySQL all promise beyond the conformance kit."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
import time
import traceback

import numpy as np
import pytest

import rollstore
from rollstore_backends.mysql import MySQLBackend
from rollstore_backends.postgresql import PostgreSQLBackend
from rollstore_backends.redis import RedisBackend
from tests.support import servers

BACKENDS = {"redis": RedisBackend, "postgresql": PostgreSQLBackend, "mysql": MySQLBackend}
SERVERS = {
    "redis": servers.RedisServer,
    "postgresql": servers.PostgreSQLServer,
    "mysql": servers.MariaDBServer,
}


@pytest.fixture(params=BACKENDS)
def kind(request):
    return request.param


@pytest.fixture
def open_backend(kind, new_storage):
    settings = new_storage(kind)
    return lambda: contextlib.closing(BACKENDS[kind](settings["path"], settings["name"]))


def test_a_paused_server_gives_an_error_and_a_restarted_one_carries_on(kind, start_server, opened):
    server = start_server(SERVERS[kind]())
    buffer = opened(rollstore.open(server.url, options={"timeout": 2}))
    buffer.write([{"x": 0}, {"x": 1}])
    with server.paused(), pytest.raises(rollstore.BackendError, match=str(server.port)):
        len(buffer)

    taken = []
    reader = threading.Thread(target=lambda: taken.extend(buffer.take(3, timeout=60)["x"]))
    server.kill()
    server.start()
    reader.start()
    opened(rollstore.open(server.url)).write({"x": 2})
    reader.join()
    assert taken == [0, 1, 2]


def test_a_handle_whose_connection_was_closed_while_idle_can_compact_and_destroy(kind, start_server):
    server = start_server(SERVERS[kind]())
    buffer = rollstore.open(server.url)
    buffer.write([{"x": 0}, {"x": 1}])
    buffer.take(2)  # leaves a chunk to drop
    for call in (buffer.compact, buffer.destroy):
        server.kill()
        server.start()
        call()
    with pytest.raises(rollstore.ConfigError, match="there are no buffers there"):
        rollstore.open(server.url, create=False)


def test_an_unreachable_server_gives_an_error_without_the_password(kind):
    url = f"{kind}://user:" + f"hunter%32@127.0.0.1:{servers.free_port()}/0"
    with pytest.raises(rollstore.BackendError, match=r"user:\*\*\*@127") as caught:
        rollstore.open(url)
    assert "hunter" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("password", ["left@right", "left/right", "left#right", "left?right"])
def test_a_password_that_needs_escaping_is_refused_and_not_shown(kind, password):
    with pytest.raises(rollstore.ConfigError, match="%40") as caught:
        rollstore.open(f"{kind}://user:{password}@127.0.0.1:{servers.free_port()}/0")
    assert "left" not in str(caught.value)
    assert "right" not in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"path": "{kind}://127.0.0.1:port/0"}, "port must be a number"),
        ({"path": "replay.db"}, "must be a URL"),
        ({"path": "{kind}://127.0.0.1:{port}/0", "options": {"timeout": 0}}, "positive number of seconds"),
    ],
)
def test_a_wrong_address_or_option_is_named(kind, settings, complaint):
    path = settings["path"].format(kind=kind, port=servers.free_port())
    with pytest.raises(rollstore.ConfigError, match=complaint):
        rollstore.open(settings, path=path, storage_type=kind)


def test_a_record_and_a_write_larger_than_one_request_come_back(kind, new_storage, opened):
    settings = new_storage(kind)
    noise = np.random.default_rng(0).integers(0, 256, (70, 270_000), np.uint8)  # 19 MB, or 70 chunks
    writer, reader = opened(rollstore.open(settings)), opened(rollstore.open(settings))
    writer.write({"x": noise})
    writer.write(rollstore.Batch({"x": noise}))
    assert np.array_equal(reader.take(1, timeout=60)["x"][0], noise)
    assert np.array_equal(reader.take(70, timeout=60)["x"], noise)


def _append_for_ever(open_backend):
    with open_backend() as backend:
        for number in itertools.count():
            backend.append(b"stalling", {f"key-{number}": rollstore.Chunk(b"data")})


def test_a_client_that_stalls_holds_up_nobody(open_backend):
    child = multiprocessing.get_context("fork").Process(target=_append_for_ever, args=[open_backend])
    child.start()
    try:
        with open_backend() as backend:
            position = 0
            for _ in range(20):
                while not backend.headers(position + 2, 1):
                    assert child.is_alive()
                    time.sleep(0.001)
                os.kill(child.pid, signal.SIGSTOP)
                position = backend.append(b"other", {})
                os.kill(child.pid, signal.SIGCONT)
            log = backend.headers(1, position)
    finally:
        child.kill()
        child.join()
    assert [at for at, _ in log] == list(range(1, position + 1))
    assert [header for _, header in log].count(b"other") == 20
