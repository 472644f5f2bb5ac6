import pytest
import redis

import rollstore
from tests.support.servers import RedisServer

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
