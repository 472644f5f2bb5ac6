import threading
import time

import pytest
import redis

import rollstore
from rollstore.testing import check
from rollstore_backends.redis import RedisBackend
from rollstore_contrib.data import import_data
from tests.support import manual
from tests.support.helpers import eventually, in_thread, numbered, numbers, until_waiting
from tests.support.redis_groups import RedisCluster, RedisSentinel, ask
from tests.support.servers import HOST, RedisServer, free_port

QUICK_KIT = [
    *("positions", "chunks_kept", "atomic_append", "append_after", "trim", "drop"),
    *("separate_names", "listed_names", "listed_keys", "destroy", "shared_view", "wait"),
]


def write_until(stop, buffer):
    """Returns how many writes were confirmed."""
    written = 0
    while not stop.is_set():
        buffer.write(numbered(written))
        written += 1
    return written


def assert_no_call_notices(settings, disturb, opened):
    writer, reader = (opened(rollstore.open(settings)) for _ in range(2))
    stop, taken = threading.Event(), []

    def read():
        while -1 not in taken:
            taken.extend(numbers(reader.take(1, timeout=120)))

    writing, reading = in_thread(write_until, stop, writer), in_thread(read)
    try:
        eventually(lambda: len(taken) > 10)
        disturb()
        before = len(taken)
        eventually(lambda: len(taken) > before + 10 or writing.done() or reading.done())
    finally:
        stop.set()
    written = writing.result()
    writer.write(numbered(-1))
    reading.result()
    assert taken == [*range(written), -1]


def test_sentinel_failovers_lose_and_repeat_nothing(start_server, opened):
    group = start_server(RedisSentinel("no"))

    def kill_and_then_switch_back():
        group.fail_over()
        group.heal()
        old = group.primary  # it stays up, and takes writes until it hears of the change
        ask(group.sentinel, "SENTINEL", "FAILOVER", group.service)
        group.wait_for_another_primary(old)

    assert_no_call_notices(group.url, kill_and_then_switch_back, opened)


def test_a_waiting_reader_follows_a_failover_and_the_lack_of_a_replica_is_warned_of(
    start_server, opened, caplog
):
    group = start_server(RedisSentinel(password="hunter2", sentinel_password="other"))
    with pytest.raises(rollstore.BackendError, match=r"(?i)auth"):
        RedisBackend(group.url, "b")
    first_is_down = group.url.replace("@", f"@{HOST}:{free_port()},") + "/3"
    settings = {"path": first_is_down, "options": {"sentinel_args": {"password": "other"}}}
    writer, reader = (opened(rollstore.open(settings)) for _ in range(2))
    waiting = in_thread(reader.take, 1, timeout=120)
    until_waiting(reader)
    assert caplog.messages == []
    group.fail_over()
    writer.write(numbered(7))
    assert numbers(waiting.result()) == [7]
    assert "db3:" in ask(group.primary, "INFO", "keyspace")
    assert "has no replica that is in sync" in caplog.text
    assert "hunter2" not in caplog.text


def test_no_entry_is_confirmed_or_shown_before_the_replica_has_it(start_server, opened):
    group = start_server(RedisSentinel("no", down_after=60))
    patient = opened(RedisBackend(group.url, "b"))
    patient.append(b"safe", {})
    writer, reader = (opened(RedisBackend(group.url, "b", failover_timeout=0.3)) for _ in range(2))
    with group.replica.paused():
        with pytest.raises(rollstore.BackendError, match="only 0 of 1 replicas confirmed"):
            writer.append(b"at risk", {})
        with pytest.raises(rollstore.BackendError, match="only 0 of 1 replicas confirmed"):
            reader.headers(0, 9)
    assert patient.headers(0, 9) == [(1, b"safe"), (2, b"at risk")]


def test_writes_go_on_without_the_replica_and_the_sentinel(start_server, opened):
    group = start_server(RedisSentinel("no"))
    buffer = opened(rollstore.open(group.url))
    group.replica.kill()
    buffer.write(numbered(0))
    group.sentinel.kill()
    time.sleep(1.1)  # until it asks the sentinel again
    buffer.write(numbered(1))
    assert numbers(buffer.take(2, timeout=0)) == [0, 1]


def test_min_replicas_refuses_to_go_on_with_fewer(start_server, opened):
    primary = start_server(RedisServer(arguments=["--repl-diskless-sync-delay", "0"]))
    with pytest.raises(rollstore.BackendError, match="only 0 of 1 replicas confirmed"):
        opened(RedisBackend(primary.url, "a", min_replicas=1, failover_timeout=0.1)).append(b"", {})
    replica = start_server(RedisServer(arguments=["--replicaof", HOST, primary.port]))
    with rollstore.open(primary.url, options={"min_replicas": 1}) as buffer:
        buffer.write(numbered(0))
    primary.kill()
    ask(replica, "REPLICAOF", "NO", "ONE")
    assert numbers(opened(rollstore.open(replica.url)).take(1, timeout=0)) == [0]


def test_the_example_and_the_user_in_the_manual_work(start_server, tmp_path, opened, caplog):
    group = start_server(RedisSentinel(down_after=60))
    ask(group.primary, *manual.block("backends.md", "redis", "ACL SETUSER").split(), "+wait")
    replace = {"26379": group.sentinel.port, "://": "://trainer:password@"}
    names = {"rollstore": rollstore}
    names = manual.run("backends.md", "py", "+sentinel", folder=tmp_path, names=names, replace=replace)
    assert ask(group.replica, "HLEN", "rollstore:{default}:chunks") == 1
    assert opened(names["buffer"]).take(1, timeout=0)["reward"] == [1.0]
    assert caplog.messages == []


def test_the_kit_passes_through_sentinel_and_wrong_urls_are_explained(start_server, opened):
    group = start_server(RedisSentinel("no", down_after=60))
    report = check(group.url, only=QUICK_KIT)
    assert {result.outcome for result in report.results} == {"passed"}, str(report)
    with pytest.raises(rollstore.ConfigError, match="No such master"):
        rollstore.open(group.url + "s")
    with pytest.raises(rollstore.ConfigError, match=r"is a sentinel.*redis\+sentinel://"):
        rollstore.open(group.sentinel.url)
    with pytest.raises(rollstore.ConfigError, match="cluster support disabled"):
        rollstore.open(f"redis+cluster://{HOST}:{group.primary.port}")
    ask(group.primary, "ACL", "SETUSER", "hasty", "on", ">hunter2", "~*", "+@all", "-wait")
    with pytest.raises(rollstore.ConfigError, match="run WAIT, so"):
        rollstore.open(group.url.replace("://", "://hasty:hunter2@"))
    rollstore.open(group.url).close()
    ask(group.primary, "ACL", "SETUSER", "hasty", "-@all", "+@read")
    with rollstore.open(group.url.replace("://", "://hasty:hunter2@")) as read_only:
        assert len(read_only) == 0
    with pytest.raises(redis.exceptions.NoPermissionError):
        opened(RedisBackend(group.url.replace("://", "://hasty:hunter2@"), "default")).append(b"", {})


@pytest.mark.parametrize(
    ("path", "settings", "complaint"),
    [
        ("redis+sentinel://127.0.0.1:1", {}, "must end in the name"),
        ("redis+sentinel://127.0.0.1:1/service/first", {}, "must end in the name"),
        ("redis+sentinel://hunter2@127.0.0.1:1,/service", {}, "lacks a host"),
        ("redis+cluster://127.0.0.1:1/2", {}, "only database 0"),
        ("redis+cluster://127.0.0.1:1", {"name": ""}, "cannot be empty"),
        (
            "redis://127.0.0.1:1",
            {"options": {"sentinel_args": {"password": "hunter2"}}},
            "sentinel_args needs",
        ),
        ("redis://127.0.0.1:1", {"options": {"min_replicas": -1}}, "min_replicas must be"),
    ],
)
def test_a_wrong_url_or_option_is_refused_before_connecting(path, settings, complaint):
    with pytest.raises(rollstore.ConfigError, match=complaint) as raised:
        rollstore.open(path, **settings)
    assert "hunter2" not in str(raised.value)


def test_the_kit_passes_on_a_cluster_whose_nodes_share_the_buffers(start_server, opened):
    cluster = start_server(RedisCluster("no"))
    report = check(cluster.url, only=QUICK_KIT)
    assert {result.outcome for result in report.results} == {"passed"}, str(report)
    for name in "abc":  # the slots 15495, 3300 and 7365
        opened(rollstore.open(cluster.url, name=name)).write(numbered(0))
    assert [ask(node, "DBSIZE") for node in cluster.servers] == [2, 2, 2]
    assert sorted(opened(RedisBackend(cluster.url, "d")).names()) == ["a", "b", "c"]
    for node in cluster.servers:
        ask(node, *manual.block("backends.md", "redis", "ACL SETUSER").split(), "+wait", "+cluster|slots")
    limited = opened(rollstore.open(cluster.url.replace("://", "://trainer:password@"), name="default"))
    limited.write(numbered(5))
    copy = rollstore.open()
    import_data(cluster.url, copy)
    assert numbers(copy.take(1, timeout=0)) == [5]
    with pytest.raises(rollstore.ConfigError, match=r"part of a cluster: write redis\+cluster://"):
        rollstore.open(cluster.servers[0].url, name="a")


def test_a_cluster_failover_and_a_moved_slot_lose_and_repeat_nothing(start_server, opened):
    cluster = start_server(RedisCluster("no", replica=True))
    first, second, third, replica = cluster.servers

    def kill_and_then_move_the_slot():
        first.kill()  # also the only node in the URL
        eventually(lambda: cluster.primary_of("b") is replica)
        for node in (second, replica):
            eventually(lambda node=node: "cluster_state:ok" in ask(node, "CLUSTER", "INFO"))
        source, target = (ask(node, "CLUSTER", "MYID") for node in (replica, second))
        ask(second, "CLUSTER", "SETSLOT", 3300, "IMPORTING", source)
        ask(replica, "CLUSTER", "SETSLOT", 3300, "MIGRATING", target)
        while keys := ask(replica, "CLUSTER", "GETKEYSINSLOT", 3300, 1):
            ask(replica, "MIGRATE", HOST, second.port, keys[0], 0, 30_000)
            time.sleep(0.2)  # the buffer's keys are now on two nodes
        for node in (second, replica, third):
            ask(node, "CLUSTER", "SETSLOT", 3300, "NODE", target)

    assert_no_call_notices({"path": cluster.url, "name": "b"}, kill_and_then_move_the_slot, opened)
