"""A backend's own errors show no piece of a password, even before the core has hidden those it knows."""

import logging
import traceback
from urllib.parse import quote

import pytest
import redis
import sqlalchemy as sa

import rollstore
from rollstore_backends.mysql import MySQLBackend
from rollstore_backends.postgresql import PostgreSQLBackend
from rollstore_backends.redis import RedisBackend
from tests.support.servers import RedisServer, free_port

BACKENDS = {"redis": RedisBackend, "postgresql": PostgreSQLBackend, "mysql": MySQLBackend}
MIDDLES = [*"@/#?: &=%[]'\",;\\\n\té走\udc80", "%zz", "%00", "%ff", "://", "&x=", "?x=", "@@", "\uff0f"]
# Each keeps the server's address in its place, so that nothing else is looked up.
SHAPES = [
    "{kind}://user:{password}@{address}/missing",
    "{kind}://:{password}@{address}/missing",
    "{kind}://user;{password}@{address}/missing",
    "{kind}://user%3A{password}@{address}/missing",
    "{kind}:/user:{password}@{address}/missing",
    "{kind}:///user:{password}@{address}/missing",
    "{kind}://{kind}://user:{password}@{address}/missing",
    "{kind}://user@{address}/missing?password={password}",
    "{kind}://{address}/missing?password={password}",
    "{kind}://{address}/missing&password={password}",
    "{kind}://{address}/missing;password={password}",
    "{kind}://{address}/missing password={password}",
    "{kind}://{address}/missing?user=u?password={password}",
    "{kind}://{address}/missing?password:{password}",
    "{kind}://{address}/user:{password}",
]


@pytest.mark.parametrize("kind", BACKENDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_no_piece_of_a_password_shows(kind, shape, request, caplog):
    caplog.set_level(logging.DEBUG)
    server = sa.make_url(request.getfixturevalue(f"{kind}_url"))
    shown = {}
    for middle in MIDDLES:
        url = shape.format(kind=kind, address=f"{server.host}:{server.port}", password=f"Zq1{middle}Zq2")
        options = {"connect_args": {"ssl_disabled": True}} if kind == "mysql" else {}
        try:
            BACKENDS[kind](url, "name", create=False, **options).close()
        except Exception as error:
            if "zq" in (text := "".join(traceback.format_exception(error))).lower():
                shown[middle] = text.splitlines()[-3:]
    assert shown == {}
    assert "zq" not in caplog.text.lower()


def test_a_password_of_any_characters_works_once_escaped(start_server):
    server, password = start_server(RedisServer()), "a@/#?: &=%[]'é走password=b"
    with redis.Redis.from_url(server.url) as client:
        client.config_set("requirepass", password)
    with rollstore.open(server.url.replace("://", f"://:{quote(password, safe='')}@")) as buffer:
        assert buffer.write({"x": 1}).tolist() == [0]


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_mistake_is_quoted_where_there_is_no_password(kind):
    with pytest.raises(rollstore.ConfigError, match="sslmod"):
        rollstore.open(f"{kind}://127.0.0.1:{free_port()}/database?sslmod=require")
