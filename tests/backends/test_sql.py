"""Creating, finding and refusing a database, on each SQL backend."""

import contextlib
import multiprocessing
import sqlite3
import subprocess
import sys
import uuid
from pathlib import Path

import duckdb
import psycopg
import pymysql
import pytest
import sqlalchemy as sa

import rollstore

FILES, SERVERS = ["sqlite", "duckdb"], ["postgresql", "mysql"]


def run_sql(url, statement):
    parts = sa.make_url(url)
    connect = {
        "sqlite": lambda: sqlite3.connect(parts.database, isolation_level=None),
        "duckdb": lambda: duckdb.connect(parts.database, config={"autoinstall_known_extensions": False}),
        "postgresql": lambda: psycopg.connect(url, autocommit=True),
        "mysql": lambda: pymysql.connect(
            **parts.translate_connect_args(username="user"), autocommit=True, ssl_disabled=True
        ),
    }[parts.drivername]
    with contextlib.closing(connect()) as connection:
        cursor = connection.cursor()
        cursor.execute(statement)
        return list(cursor.fetchall()) if cursor.description else None


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.endswith("-shm")}


@pytest.fixture
def new_database(request, tmp_path):
    """Gives the URL of a database that has no tables, or of a file that is not there yet."""

    def create(kind):
        name = f"test_{uuid.uuid4().hex}"
        if kind in FILES:
            return f"{kind}:///{tmp_path}/{name}"
        url = request.getfixturevalue(f"{kind}_url")
        run_sql(url, f"CREATE DATABASE {name}")
        return sa.make_url(url).set(database=name).render_as_string(hide_password=False)

    return create


def _open_and_write(urls, number, barrier):
    for url in urls:
        barrier.wait(60)
        with rollstore.open(url) as buffer:
            buffer.write({"x": number})


@pytest.mark.parametrize(("kind", "rounds"), [("sqlite", 10), ("postgresql", 2), ("mysql", 2)])
def test_six_processes_can_create_one_database_at_once(kind, rounds, new_database):
    rollstore.open(new_database(kind)).close()  # the children then need not import the driver
    urls, context = [new_database(kind) for _ in range(rounds)], multiprocessing.get_context("fork")
    barrier = context.Barrier(6)
    children = [context.Process(target=_open_and_write, args=(urls, n, barrier)) for n in range(6)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 6
    for url in urls:
        with rollstore.open(url) as buffer:
            assert sorted(buffer.take(6, timeout=0)["x"]) == list(range(6))


@pytest.mark.parametrize("kind", FILES + SERVERS)
def test_a_newer_schema_is_refused(kind, new_database):
    url = new_database(kind)
    rollstore.open(url).close()
    run_sql(url, "PRAGMA user_version = 2" if kind == "sqlite" else "UPDATE rollstore_schema SET version = 2")
    with pytest.raises(rollstore.ConfigError, match="schema version 2: upgrade Rollstore"):
        rollstore.open(url)


@pytest.mark.parametrize("kind", SERVERS)
def test_looking_at_an_empty_database_creates_no_table(kind, new_database):
    url = new_database(kind)
    with pytest.raises(rollstore.ConfigError, match="there are no buffers there"):
        rollstore.open(url, create=False)
    here = "current_schema()" if kind == "postgresql" else "DATABASE()"
    assert run_sql(url, f"SELECT * FROM information_schema.tables WHERE table_schema = {here}") == []


@pytest.mark.parametrize("kind", SERVERS)
def test_other_tables_may_share_the_database_but_not_our_names(kind, new_database):
    url = new_database(kind)
    run_sql(url, "CREATE TABLE users (id integer)")
    run_sql(url, "CREATE TABLE rollstore_log (line text)")
    with pytest.raises(rollstore.ConfigError, match="rollstore_log, which is not Rollstore's"):
        rollstore.open(url)
    run_sql(url, "DROP TABLE rollstore_log")
    with rollstore.open(url) as buffer:
        assert buffer.write({"x": 1}).tolist() == [0]


def test_mysql_needs_a_database_in_the_url(mysql_url):
    with pytest.raises(rollstore.ConfigError, match="must name a database"):
        rollstore.open(mysql_url.rpartition("/")[0])


@pytest.mark.parametrize("kind", FILES)
def test_looking_creates_and_changes_no_file(kind, new_database, tmp_path):
    with pytest.raises(rollstore.ConfigError, match="there is no file"):
        rollstore.open(f"{kind}:///{tmp_path}/folder/missing", create=False)
    assert contents(tmp_path) == {}

    url = new_database(kind)
    with rollstore.open(url, name="rollouts") as buffer:
        buffer.write([{"x": 1}, {"x": 2}])
    before = contents(tmp_path)
    with rollstore.open(url, name="rollouts", create=False) as buffer:
        assert [batch["x"].tolist() for batch in buffer.scan(5)] == [[1, 2]]
    with pytest.raises(rollstore.ConfigError, match="the buffers there are 'rollouts'"):
        rollstore.open(url, name="other", create=False)
    assert contents(tmp_path) == before


def _text(path):
    path.write_text("not a database\n" * 2000)


def _left_by_a_crash(module, *statements):
    def make(path):
        program = (
            f"import os, {module}\nconnection = {module}.connect({str(path)!r})\n"
            f"for statement in {statements!r}: connection.execute(statement)\nos._exit(0)"
        )
        subprocess.run([sys.executable, "-c", program], check=True)

    return make


FOREIGN = {
    "text": _text,
    "sqlite": _left_by_a_crash("sqlite3", "CREATE TABLE users (id)"),
    "sqlite with a log": _left_by_a_crash("sqlite3", "PRAGMA journal_mode = WAL", "CREATE TABLE users (id)"),
    "duckdb with a log": _left_by_a_crash("duckdb", "CREATE TABLE users (id integer)"),
}


@pytest.mark.parametrize("foreign", FOREIGN)
def test_a_file_that_is_not_ours_is_refused_untouched(foreign, tmp_path):
    FOREIGN[foreign](tmp_path / "theirs")
    before = contents(tmp_path)
    for kind in FILES:
        with pytest.raises(rollstore.ConfigError, match=r"not (a )?Rollstore"):
            rollstore.open(f"{kind}:///{tmp_path}/theirs")
        assert contents(tmp_path) == before


@pytest.mark.parametrize("kind", FILES)
def test_a_file_may_have_any_name(kind, tmp_path):
    file = tmp_path / "it's 100% é#" / "main.db"
    with rollstore.open(str(file), storage_type=kind) as buffer:
        buffer.write({"x": 1})
    with rollstore.open(f"{kind}:///{file}", create=False) as buffer:
        assert len(buffer) == 1
    assert file.is_file()


@pytest.mark.parametrize(
    ("url", "complaint"),
    [("sqlite:///{}/a.db?timeout=5", "takes no query"), ("duckdb:///{}/a?b", "the '\\?'")],
)
def test_a_question_mark_that_would_be_misread_is_refused(url, complaint, tmp_path):
    with pytest.raises(rollstore.ConfigError, match=complaint):
        rollstore.open(url.format(tmp_path))
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("rest", ["", "/", "/:memory:"])
def test_a_database_in_memory_points_to_the_queue(kind, rest):
    with pytest.raises(rollstore.ConfigError, match="use queue://"):
        rollstore.open(f"{kind}://{rest}")


def test_sqlite_gives_back_the_space_of_consumed_records(new_database):
    url = new_database("sqlite")
    with rollstore.open(url) as buffer:
        buffer.write([{"x": bytes(100_000)}] * 50)
        buffer.take(50)
        buffer.compact()
    assert Path(sa.make_url(url).database).stat().st_size < 500_000
