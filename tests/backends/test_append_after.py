"""An append goes only to the log that its handle has read."""

import contextlib
import importlib.metadata
import threading
from pathlib import Path
from urllib.parse import urlsplit

import pymysql
import pytest
import redis

import rollstore
from rollstore import Chunk
from tests.support.helpers import eventually, in_thread

KINDS = ["sqlite", "duckdb", "postgresql", "mysql", "redis"]
SIZES = {"no chunks": (0, 0), "small": (3, 10), "many": (70, 10), "large": (2, 9 << 20)}


@pytest.fixture(params=[*KINDS, "lmdb"])
def open_backend(request, new_storage, tmp_path, monkeypatch):
    """Takes a function that makes a subclass."""
    if request.param == "lmdb":
        monkeypatch.syspath_prepend(Path(__file__).parents[2] / "contrib/example-backend")
        factory, settings = pytest.importorskip("rollstore_lmdb").LMDBBackend, {"path": str(tmp_path)}
    else:
        [entry] = importlib.metadata.entry_points(group="rollstore.backends", name=request.param)
        factory, settings = entry.load(), new_storage(request.param)
    with contextlib.ExitStack() as stack:
        yield lambda subclass=lambda base: base: stack.enter_context(
            contextlib.closing(subclass(factory)(settings["path"], settings.get("name", "buffer")))
        )


built_in = pytest.mark.parametrize("open_backend", KINDS, indirect=True)


def chunks(size, prefix="key"):
    count, length = SIZES[size]
    return {f"{prefix}-{index}": Chunk(bytes(length)) for index in range(count)}


def fill(backend, count, label=b"old"):
    return [(backend.append(header := label + b"%d" % n, {}), header) for n in range(count)]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("behind", [0, 2, 70])
def test_it_appends_and_reads_from_the_known_header(open_backend, size, behind):
    backend = open_backend()
    log = fill(backend, 2 + behind)
    assert backend.append_after(log[1], b"next", chunks(size), 100) == [*log[1:], (3 + behind, b"next")]
    assert backend.append_after((3 + behind, b"next"), b"last", {}, 1) == [(3 + behind, b"next")]
    assert backend.headers(3 + behind, 9) == [(3 + behind, b"next"), (4 + behind, b"last")]
    assert sorted(backend.chunk_keys()) == sorted(chunks(size))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("length", "trimmed"), [(0, False), (2, False), (5, False), (5, True)])
def test_another_buffers_log_is_left_as_it_was(open_backend, size, length, trimmed):
    old, new = open_backend(), open_backend()
    known = fill(old, 3)[-1]
    new.destroy()
    log = fill(new, length, b"new")
    if trimmed:
        new.trim(5)
        log = log[4:]
    for _ in range(2):
        assert old.append_after(known, b"stale", chunks(size), 100) is None
    assert (new.headers(0, 100), new.chunk_keys()) == (log, [])
    assert (new.name in new.names()) == bool(length)
    assert new.append(b"next", {}) == length + 1


@pytest.mark.parametrize("size", ["small", "large"])
def test_a_refused_retry_keeps_the_chunks_of_the_attempt_that_landed(open_backend, size):
    backend = open_backend()
    [known] = fill(backend, 1)
    backend.append_after(known, b"write", chunks(size), 9)
    backend.trim(2)
    backend.drop(["key-0"])
    assert backend.append_after(known, b"write", chunks(size), 9) is None
    assert sorted(backend.chunk_keys()) == sorted(chunks(size))[1:]


def meanwhile(action):
    """Runs `action` after any first look at the log, and before the append."""

    def subclass(base):
        class Slow(base):
            def append_and_read(self, *arguments):
                action()
                return super().append_and_read(*arguments)

        return Slow

    return subclass


@built_in
@pytest.mark.parametrize("size", SIZES)
def test_a_destroy_between_the_look_and_the_append_is_seen(open_backend, size):
    new = open_backend()
    known = fill(new, 2)[-1]
    old = open_backend(meanwhile(lambda: (new.destroy(), fill(new, 3, b"new"))))
    assert old.append_after(known, b"stale", chunks(size), 9) is None
    assert (new.headers(0, 9), new.chunk_keys()) == ([(1, b"new0"), (2, b"new1"), (3, b"new2")], [])


@built_in
@pytest.mark.parametrize(("size", "attempts"), [("no chunks", 2), ("large", 2), ("many", 1)])
def test_a_write_gets_through_though_the_log_is_trimmed_during_each_attempt(open_backend, size, attempts):
    other = open_backend()
    fill(other, 1)
    slow = open_backend(meanwhile(lambda: other.trim(fill(other, 2)[-1][0])))
    pages = [slow.append_after(other.headers(0, 1)[0], b"slow", chunks(size), 9) for _ in range(attempts)]
    assert pages == [None] * (attempts - 1) + [[(2 * attempts + 1, b"old1"), (2 * attempts + 2, b"slow")]]


@built_in
def test_a_subclass_may_store_headers_in_another_form(open_backend):
    def subclass(base):
        class Reversing(base):
            def append(self, header, chunks):
                return super().append(header[::-1], chunks)

            def headers(self, start, limit):
                return [(position, header[::-1]) for position, header in super().headers(start, limit)]

            append_and_read = rollstore.Backend.append_and_read

        return Reversing

    backend = open_backend(subclass)
    [known] = fill(backend, 1)
    assert backend.append_after(known, b"next", {}, 9) == [known, (2, b"next")]


def test_appends_that_race_a_destroy_leave_nothing(open_backend):
    writers, other = [open_backend() for _ in range(2)], open_backend()

    def write(backend, known, prefix, started):
        for number in range(10_000):
            with contextlib.suppress(pymysql.OperationalError):  # a deadlock, which the engine would retry
                if backend.append_after(known, b"stale", chunks("small", f"{prefix}-{number}"), 1) is None:
                    return "refused"
                started.set()
        return "never refused"

    for round_number in range(15):
        [known], started = fill(other, 1, b"%d-" % round_number), threading.Event()
        calls = [in_thread(write, writer, known, number, started) for number, writer in enumerate(writers)]
        assert started.wait(60)
        other.destroy()
        log = fill(other, 2, b"new")
        assert [call.result(60) for call in calls] == ["refused"] * 2
        assert (other.headers(0, 9), other.chunk_keys()) == (log, [])
        other.destroy()


@pytest.mark.parametrize("open_backend", ["mysql"], indirect=True)
def test_an_append_that_waited_for_the_lock_sees_that_the_log_was_replaced(open_backend, opened):
    backend = open_backend()
    [known], url = fill(backend, 1), urlsplit(backend.path)
    address = {"host": url.hostname, "port": url.port, "database": url.path[1:], "ssl_disabled": True}
    rival = opened(pymysql.connect(**address, user=url.username)).cursor()

    def is_waiting():
        rival.execute("SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_current_waits'")
        return int(rival.fetchone()[1])

    rival.execute("SELECT buffer FROM rollstore_buffers WHERE name = %s", [backend.name])
    buffer = rival.fetchone()
    rival.execute("SELECT * FROM rollstore_buffers WHERE buffer = %s FOR UPDATE", buffer)
    rival.execute("UPDATE rollstore_log SET header = 'new' WHERE buffer = %s", buffer)
    call = in_thread(backend.append_after, known, b"stale", chunks("small"), 9)
    eventually(is_waiting)
    rival.execute("COMMIT")
    assert call.result(60) is None
    assert (backend.headers(0, 9), backend.chunk_keys()) == ([(1, b"new")], [])
    assert backend.append(b"next", {}) == 2


@pytest.mark.parametrize("kind", [*KINDS, "flushed redis"])
@pytest.mark.parametrize("records", [0, 5])
def test_a_handle_that_outlives_its_buffer_raises_and_changes_nothing(kind, records, new_storage, opened):
    settings = new_storage(kind.split()[-1])
    old = rollstore.open(settings)
    old.write([{"n": -1}] * 5)
    if kind in KINDS:
        rollstore.open(settings).destroy()
    else:
        with redis.Redis.from_url(settings["path"]) as client:
            client.flushdb()
    new = opened(rollstore.open(settings))
    for number in range(records):
        new.write({"n": number})
    for call in (lambda: old.write({"n": -2}), lambda: old.delete([0, 1]), lambda: old.take(2, timeout=0)):
        with pytest.raises(rollstore.CorruptionError):
            call()
    with contextlib.suppress(rollstore.CorruptionError):
        old.close()
    new.write({"n": records})
    assert new.take(9, partial=True, timeout=0)["n"].tolist() == list(range(records + 1))
