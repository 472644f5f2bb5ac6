"""On Oracle's MySQL 9, whose defaults differ from those of MariaDB, where the other tests run."""

import os
import uuid
from urllib.parse import quote

import pymysql
import pytest

import rollstore
from rollstore.testing import check
from rollstore_backends.mysql import MySQLBackend
from tests.backends import test_append_after
from tests.support import servers

pytestmark = pytest.mark.xdist_group("mysql9")


@pytest.fixture(scope="module")
def server():
    try:
        with servers.MySQLServer() as server:
            yield server
    except servers.MissingProgram as missing:
        (pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip)(str(missing))


@pytest.fixture
def admin(server, opened):
    address = {"host": servers.HOST, "port": server.port, "ssl_disabled": True}
    return opened(pymysql.connect(**address, user="root", autocommit=True)).cursor()


@pytest.fixture
def new_url(server, admin):
    """A new database, for root or for a new user who has rights on it alone."""

    def create(password=None):
        name, login = f"t{uuid.uuid4().hex[:16]}", "root"
        admin.execute(f"CREATE DATABASE {name}")
        if password:
            admin.execute(f"CREATE USER {name} IDENTIFIED BY %s", [password])
            admin.execute(f"GRANT ALL ON {name}.* TO {name}")
            login = f"{name}:{quote(password, safe='')}"
        return f"mysql://{login}@{servers.HOST}:{server.port}/{name}?ssl_disabled=true"

    return create


def test_the_kit_passes(server):
    only = ["positions", "chunks_kept", "destroy", "thread_race", "exactly_once", "model_queue"]
    report = check(server.url, only=only)
    assert [result.outcome for result in report.results] == ["passed"] * len(only), report


def test_appends_that_race_a_destroy_leave_nothing(server, opened):
    test_append_after.test_appends_that_race_a_destroy_leave_nothing(
        lambda: opened(MySQLBackend(server.url, "race"))
    )


@pytest.mark.parametrize(
    ("password", "init_command", "copies", "warning"),
    [
        (None, None, 1, "keeps a copy"),
        ("走 p@ss", None, 2, "keeps two copies"),
        (None, "SET SESSION binlog_row_image = 'FULL'", 2, "keeps two copies"),
        (None, "SET sql_log_bin = 0", 0, None),
    ],
)
def test_what_the_binary_log_keeps_is_warned_of_once(
    password, init_command, copies, warning, new_url, admin, caplog
):
    def logged_bytes():
        admin.execute("SHOW BINARY LOGS")
        return sum(row[1] for row in admin.fetchall())

    url, before = new_url(password), logged_bytes()
    for _ in range(2):
        with rollstore.open(url, options={"connect_args": {"init_command": init_command}}) as buffer:
            buffer.write({"x": os.urandom(1_000_000)})
            buffer.take(1, timeout=0)
    assert round((logged_bytes() - before) / 2_000_000) == copies
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])
    assert "40ss" not in caplog.text


@pytest.mark.parametrize("in_url", [False, True])
def test_a_users_init_command_runs_and_cannot_undo_what_the_backend_needs(in_url, new_url, admin, opened):
    url, variable = new_url(), f"v{uuid.uuid4().hex}"
    command = f"SET @{variable} = '100%'; SET autocommit = 0; SET transaction_isolation = 'SERIALIZABLE'"
    if in_url:
        reader = opened(rollstore.open(f"{url}&init_command={quote(command)}"))
    else:
        reader = opened(rollstore.open(url, options={"connect_args": {"init_command": command}}))
    admin.execute(
        "SELECT variable_value FROM performance_schema.user_variables_by_thread WHERE variable_name = %s",
        [variable],
    )
    assert admin.fetchall() == ((b"100%",),)
    assert len(reader) == 0
    opened(rollstore.open(url)).write({"x": 1})
    assert reader.take(1, timeout=0)["x"].tolist() == [1]
