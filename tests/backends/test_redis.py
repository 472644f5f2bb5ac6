import pytest
import redis

import rollstore
from rollstore_backends.redis import RedisBackend
from tests.support import manual
from tests.support.servers import Redis6Server, RedisServer

EVICTING = ["--maxmemory", "50mb", "--maxmemory-policy", "allkeys-lru"]


@pytest.fixture
def settings(new_storage):
    return new_storage("redis")


@pytest.fixture
def client(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        yield client


@pytest.mark.parametrize(
    ("server", "advice"),
    [
        ({"appendfsync": "always"}, []),
        ({"appendfsync": None}, ["set appendonly yes"]),
        ({"appendfsync": "everysec"}, ["set appendfsync always"]),
        ({"arguments": EVICTING}, ["set noeviction"]),
        ({"appendfsync": None, "arguments": ["--rename-command", "CONFIG", ""]}, []),
    ],
)
def test_settings_that_can_lose_data_are_warned_of_once(server, advice, start_server, caplog):
    url = start_server(RedisServer(password="hunter2", **server)).url
    for expected_id in range(2):
        with rollstore.open(url) as buffer:
            assert buffer.write({"x": 1}).tolist() == [expected_id]
    assert [message.rpartition(": ")[2] for message in caplog.messages] == advice
    assert "hunter2" not in caplog.text


def test_the_settings_and_the_password_in_the_manual_work(start_server, tmp_path, opened, caplog):
    settings = manual.block("backends.md", "ini", "appendonly").splitlines()
    arguments = [word for line in settings for word in f"--{line}".split()]
    server = start_server(RedisServer(appendfsync=None, password="hunter2", arguments=arguments))
    names = {"rollstore": rollstore, "password": "hunter2"}
    manual.run(
        "backends.md", "py", "connect_args", folder=tmp_path, names=names, replace={"6379": server.port}
    )
    assert len(opened(rollstore.open(server.url, create=False))) == 0
    assert caplog.messages == []


def test_a_full_server_refuses_writes_whole_and_can_be_drained(start_server, opened):
    url = start_server(RedisServer()).url
    buffer = opened(rollstore.open(url))
    buffer.write([{"x": number, "filler": bytes(300_000)} for number in range(20)])
    with redis.Redis.from_url(url) as client:
        client.config_set("maxmemory", "5mb")
    with pytest.raises(rollstore.BackendError, match="maxmemory"):
        buffer.write({"x": -1})
    assert buffer.take(21, partial=True, timeout=0)["x"].tolist() == list(range(20))
    buffer.compact()
    buffer.write({"x": 20})
    assert buffer.take(1, timeout=0)["x"].tolist() == [20]


def test_looking_creates_no_key(settings, client):
    with pytest.raises(rollstore.ConfigError, match="there is no buffer"):
        rollstore.open(settings, create=False)
    assert client.keys(f"*{settings['name']}*") == []


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("SET rollstore:{%s}:log theirs", "another program's string"),
        ("LPUSH rollstore:{%s}:chunks theirs", "another program's list"),
        ("XADD rollstore:{%s}:log * field theirs", "not written by Rollstore"),
        ("XADD rollstore:{%s}:log 0-1 v2 header", "layout v2: upgrade Rollstore"),
    ],
)
def test_foreign_or_newer_keys_are_refused_untouched(command, complaint, settings, client):
    def stored():
        return {key: client.dump(key) for key in client.keys(f"*{settings['name']}*")}

    client.execute_command(*(command % settings["name"]).split())
    before = stored()
    with pytest.raises(rollstore.RollstoreError, match=complaint):
        rollstore.open(settings)
    assert stored() == before


def test_a_unix_socket_and_a_password_among_the_options_work(start_server):
    server = start_server(RedisServer(password="hunter2", arguments=["--unixsocket", "socket"]))
    url = f"redis+unix://{server.folder}/socket?db=1"
    with pytest.raises(rollstore.BackendError, match=r"(?i)auth"):
        rollstore.open(url)
    with rollstore.open(url, options={"connect_args": {"password": "hunter2"}}) as buffer:
        buffer.write({"x": 1})
        assert buffer.take(1, timeout=0)["x"].tolist() == [1]


def test_every_call_survives_a_connection_that_the_server_has_closed(start_server, opened):
    url = start_server(RedisServer()).url
    backend, client = opened(RedisBackend(url, "b")), opened(redis.Redis.from_url(url))
    backend.wait(0, 0.001)
    for call, expected in [
        (lambda: backend.append(b"a", {"key": rollstore.Chunk(bytes(1 << 20))}), 1),
        (lambda: backend.append_after((1, b"a"), b"b", {}, 9), [(1, b"a"), (2, b"b")]),
        (lambda: backend.wait(0, 1), None),
        (lambda: backend.trim(2), None),
        (lambda: backend.headers(0, 9), [(2, b"b")]),
        (backend.chunk_keys, ["key"]),
        (lambda: backend.drop(["key"]), None),
        (lambda: backend.load(["key"]), [None]),
        (backend.names, ["b"]),
        (backend.destroy, None),
    ]:
        assert client.client_kill_filter(_type="normal", skipme=True)
        assert call() == expected
    assert client.keys() == []


@pytest.mark.parametrize("arguments", [[], ["--rename-command", "INFO", ""]])
def test_a_server_that_is_too_old_is_named_at_open(arguments, start_server):
    with pytest.raises(rollstore.ConfigError, match=r"Redis 6\.2\.\d+, and Rollstore needs 7\.0"):
        rollstore.open(start_server(Redis6Server(arguments=arguments)).url)


@pytest.fixture
def as_user(settings, client):
    """The settings for a user who has these ACL rules."""

    def create(rules):
        client.execute_command("ACL", "SETUSER", settings["name"], "on", ">hunter2", *rules.split())
        return settings | {"path": settings["path"].replace("://", f"://{settings['name']}:hunter2@")}

    return create


@pytest.mark.parametrize("command", ["TYPE", "XRANGE", "HMGET", "MULTI", "EXEC", "XADD", "HSET", "SCAN"])
def test_a_forbidden_command_without_which_no_buffer_can_be_made_is_refused(command, as_user, client):
    settings = as_user(f"~rollstore:* +@all -{command}")
    with pytest.raises(rollstore.ConfigError, match=f"run {command}, so"):
        rollstore.open(settings)
    assert client.keys(f"*{settings['name']}*") == []


@pytest.mark.parametrize("command", ["XREVRANGE", "XTRIM", "HDEL", "XREAD", "EVAL", "HKEYS", "UNLINK"])
def test_any_other_forbidden_command_is_warned_of_at_open(command, as_user, caplog):
    with rollstore.open(as_user(f"~rollstore:* +@all -@dangerous -{command}")) as buffer:
        assert [f"run {command}, so" in message for message in caplog.messages] == [True]
        buffer.write({"x": 1})
        assert buffer.take(1, timeout=0)["x"].tolist() == [1]


def test_the_commands_in_the_manual_are_enough(as_user, caplog):
    rules = manual.block("backends.md", "redis", "ACL SETUSER").partition(">password")[2]
    buffer = rollstore.open(as_user(rules))
    buffer.write({"x": 1})
    assert buffer.take(1, timeout=0)["x"].tolist() == [1]
    buffer.compact()
    buffer.destroy()
    assert caplog.messages == []


def test_a_user_without_the_keys_or_the_database_is_refused(as_user):
    with pytest.raises(rollstore.ConfigError, match=r"on the keys rollstore:\*"):
        rollstore.open(as_user("~other:* +@all"))
    settings = as_user("~* +@all -select")
    with pytest.raises(rollstore.ConfigError, match="select"):
        rollstore.open(settings, path=settings["path"].removesuffix("0") + "1")


def test_a_user_who_may_only_read_can_scan(settings, as_user):
    with rollstore.open(settings) as buffer:
        buffer.write({"x": 1})
    with rollstore.open(as_user("~rollstore:* +@read")) as buffer:
        assert next(buffer.scan(9))["x"].tolist() == [1]
