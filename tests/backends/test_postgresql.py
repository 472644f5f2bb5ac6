import contextlib
import select
import threading
import uuid

import numpy as np
import psycopg
import pytest
import sqlalchemy as sa

import rollstore
from rollstore import Chunk
from rollstore.testing import check
from rollstore_backends.postgresql import PostgreSQLBackend
from tests.support.servers import PgBouncer


@pytest.fixture
def admin(postgresql_url):
    with psycopg.connect(postgresql_url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def new_database(admin, postgresql_url):
    def create(options="", default=None, server=postgresql_url):
        name = f"test_{uuid.uuid4().hex}"
        admin.execute(f"CREATE DATABASE {name} {options}")
        if default:
            admin.execute(f"ALTER DATABASE {name} SET {default}")
        return f"{server.rpartition('/')[0]}/{name}"

    return create


@pytest.fixture
def pooler(start_server, postgresql_url):
    return start_server(PgBouncer(sa.make_url(postgresql_url).port))


@contextlib.contextmanager
def before_each_statement(monkeypatch, action):
    """Calls `action(parameters)`, except for the statements that `action` itself causes."""
    execute, busy = psycopg.Cursor.execute, threading.Lock()

    def watched(cursor, query, parameters=None, **options):
        if busy.acquire(blocking=False):
            try:
                action(parameters)
            finally:
                busy.release()
        return execute(cursor, query, parameters, **options)

    with monkeypatch.context() as patch:
        patch.setattr(psycopg.Cursor, "execute", watched)
        yield


def test_a_large_write_that_pauses_at_any_point_holds_up_nobody(new_storage, opened, monkeypatch):
    settings = new_storage("postgresql")
    large, other = opened(rollstore.open(settings)), opened(rollstore.open(settings))
    small = []
    with before_each_statement(monkeypatch, lambda _: small.extend(other.write({"n": 0}))):
        ids = large.write([{"frame": np.zeros(260_000, np.uint8)}] * 140)
    assert len(small) > 4
    assert sorted([*small, *ids]) == list(range(len(small) + 140))


def test_a_large_write_whose_buffer_is_destroyed_on_the_way_leaves_nothing(new_storage, opened, monkeypatch):
    settings = new_storage("postgresql")
    old, new = (opened(PostgreSQLBackend(settings["path"], settings["name"])) for _ in range(2))
    old.append(b"old", {})

    def replace(parameters):
        if isinstance(parameters, dict) and "key-1" in parameters.get("keys", ()):
            new.destroy()
            new.append(b"new", {})

    chunks = {f"key-{index}": Chunk(bytes(9 << 20)) for index in range(2)}
    with before_each_statement(monkeypatch, replace):
        assert old.append_after((1, b"old"), b"stale", chunks, 9) is None
    assert (new.headers(0, 9), new.chunk_keys()) == ([(1, b"new")], [])


def test_requests_are_bounded_by_bytes(new_storage, opened, monkeypatch):
    buffer, sizes = opened(rollstore.open(new_storage("postgresql"))), []
    records = [{"x": bytes([number]) * 5_000_000} for number in range(8)]

    def measure(parameters):
        if isinstance(parameters, dict):
            sizes.append(sum(map(len, parameters.get("data", ()))))

    with before_each_statement(monkeypatch, measure):
        buffer.write(records)
    assert max(sizes) <= 16 << 20 < 40_000_000 < sum(sizes)
    assert buffer.take(8, timeout=0).records() == records


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1", "EUC_TW"])
def test_a_database_may_have_any_encoding(encoding, new_database):
    url = new_database(f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    with rollstore.open(url, name="走 é") as buffer:
        buffer.write({"text": "走 é"})
    with rollstore.open(url, name="走 é", create=False) as buffer:
        assert buffer.take(1, timeout=0).records() == [{"text": "走 é"}]


@pytest.mark.parametrize("known", [(1, b"first"), (2, b"second")])
def test_an_append_notifies_but_not_in_the_transaction_that_waits_for_the_disk(known, new_database, opened):
    url = new_database()
    backend, listener = opened(PostgreSQLBackend(url, "b")), opened(psycopg.connect(url, autocommit=True))
    backend.append(b"first", {})
    backend.append(b"second", {})
    [(buffer,)] = listener.execute("SELECT buffer FROM rollstore_buffers")
    # A session hears notices in the order of their commits, and those of one transaction as they were made.
    listener.execute(f"""
        CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN NOTIFY committing; RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER tell AFTER INSERT ON rollstore_log INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION tell();
        LISTEN committing; LISTEN rollstore_{buffer % 2**64:x}
    """)
    heard = []
    listener.add_notify_handler(lambda notice: heard.append(notice.channel))
    backend.append_after(known, b"third", {}, 9)
    while len(heard) < 2 and select.select([listener], [], [], 30)[0]:
        listener.execute("SELECT 1")
    assert heard == ["committing", f"rollstore_{buffer % 2**64:x}"]


def test_the_kit_passes_behind_pgbouncer_in_transaction_mode(pooler):
    only = ["positions", "chunks_kept", "destroy", "wait", "thread_race", "exactly_once", "model_queue"]
    report = check(pooler.url, only=only)
    assert [result.outcome for result in report.results] == ["passed"] * len(only), report


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_handles_behind_pgbouncer_keep_nothing_in_its_sessions(isolation, pooler, new_database, opened):
    url = new_database(default=f"default_transaction_isolation = '{isolation}'", server=pooler.url)
    backends = [opened(PostgreSQLBackend(url, "b")) for _ in range(4)]
    backends[0].append(b"first", {})
    failures = []

    def work(number, backend):
        try:  # with no retries, which would hide a collision
            for step in range(25):
                key = f"key-{number}-{step}"
                backend.append_after((1, b"first"), b"next", {key: Chunk(key.encode())}, 1)
                assert backend.load([key])[0].to_bytes(key) == Chunk(key.encode()).to_bytes(key)
                backend.drop([key] if step else [])
                backend.wait(0, 1)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=pair) for pair in enumerate(backends)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []
    assert [position for position, _ in backends[0].headers(0, 200)] == list(range(1, 102))
    assert sorted(backends[0].chunk_keys()) == [f"key-{number}-0" for number in range(4)]
    client = opened(psycopg.connect(url, autocommit=True, prepare_threshold=None))
    query = "SELECT count(*), current_setting('default_transaction_isolation') FROM pg_prepared_statements"
    assert {client.execute(query).fetchone() for _ in range(4)} == {(0, isolation)}
