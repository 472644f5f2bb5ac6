"""Labels, the reasons of set-aside records, metrics and `max_lease_seconds`."""

import asyncio
import concurrent.futures
import contextlib
import pickle
import re
import subprocess
import sys
import tempfile
import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import rollstore
from tests.support import manual, monitoring
from tests.support.helpers import eventually, numbered, numbers
from tests.support.terminal import fails, result_of


@pytest.fixture
def clock(monkeypatch):
    """The wall clock, which stands still until a test adds to its one item."""
    now = [1e9]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


def test_clients_have_labels_and_show_what_they_hold(open_sqlite):
    monitoring.check_clients(open_sqlite)


def test_a_copy_in_another_process_gets_a_label_of_its_own(open_sqlite):
    program = "import os, pickle, sys; pickle.load(sys.stdin.buffer).write({'n': 0}); print(os.getpid())"
    copied = pickle.dumps(buffer := open_sqlite())
    pid = subprocess.run(
        [sys.executable, "-c", program], input=copied, capture_output=True, check=True
    ).stdout
    assert int(pid) in [int(client["label"].rpartition(":")[2]) for client in buffer.stats()["clients"]]


def test_a_handle_that_holds_nothing_is_listed_for_ten_minutes(open_sqlite, clock):
    open_sqlite(label="idle").write(numbered(0))
    open_sqlite(label="holder").lease(1)
    assert [client["label"] for client in open_sqlite().stats()["clients"]] == ["holder", "idle"]
    clock[0] += 601
    assert [client["label"] for client in open_sqlite().stats()["clients"]] == ["holder"]


@pytest.mark.parametrize("label", ["", "x" * 201, "\ud800", ["a"]])
def test_a_bad_label_is_refused(label):
    with pytest.raises(rollstore.ConfigError, match="label"):
        rollstore.open("queue://", label=label)


def test_records_carry_their_reason_and_warn(open_buffer, caplog):
    monitoring.check_reasons(open_buffer, caplog)


def test_each_reason_outlives_a_checkpoint_and_a_snapshot_and_warns_once(open_sqlite, tmp_path, caplog):
    buffer = open_sqlite(required_fields=["n"], max_deliveries=1)
    buffer.write([{"n": 0}, {"m": 1}])
    buffer.write({"m": 2})
    with pytest.raises(ZeroDivisionError), buffer.lease(1):
        raise ZeroDivisionError
    buffer.write({"n": 3}, version=9)
    buffer.rewind(max_version=5)
    buffer.acquire()
    buffer.write({"n": 4}, group="g", group_size=2)
    buffer.release()
    replayed = open_sqlite()  # which does not warn of the past
    buffer.compact()
    buffer.snapshot(tmp_path / "saved")
    reasons = ["failed", "lacking_fields", "lacking_fields", "discarded", "incomplete"]
    with rollstore.restore(tmp_path / "saved", "queue://") as restored:
        for each in (replayed, open_sqlite(), restored):
            assert each.set_aside(fields=[]).reasons.tolist() == reasons
            assert each.stats()["set_aside"] == {name: reasons.count(name) for name in [*reasons, "unknown"]}
    assert sorted(re.findall(r"set aside \d+ records as '(\w+)'", caplog.text)) == sorted(set(reasons))
    with pytest.raises(rollstore.ConfigError, match="did you mean 'failed'"):
        buffer.set_aside("fail")


def test_a_record_that_is_set_aside_again_has_the_new_reason(open_buffer):
    (buffer := open_buffer(required_fields=["n"], max_deliveries=1)).write({"m": 0})
    buffer.requeue([0])
    with pytest.raises(ZeroDivisionError), buffer.lease(1):
        raise ZeroDivisionError
    assert buffer.set_aside().reasons.tolist() == ["failed"]


def test_a_waiting_write_is_shown_and_its_wait_is_counted(open_sqlite, clock):
    (reader := open_sqlite(capacity=2)).write(numbered(0, 1))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(open_sqlite(label="actor").write, numbered(2, 3), version=9, timeout=60)
        eventually(lambda: reader.stats()["waiting_writes"])
        clock[0] += 7
        assert reader.metrics()["longest_write_wait_seconds"] == 7
        assert "1 writes wait for room, by 'actor' for 7 s" in reader.stats()["stalls"][0]["message"]
        reader.rewind(max_version=5)
        reader.take(2)
        waiting.result()
    assert (reader.metrics()["write_wait_seconds_total"], reader.metrics()["longest_write_wait_seconds"]) == (
        7,
        0,
    )
    assert reader.set_aside().reasons.tolist() == ["discarded"] * 2


def test_metrics_are_flat_numbers_with_ages_and_staleness(open_buffer, clock):
    buffer = open_buffer()
    for version in (3, 4, 8):
        buffer.write({"n": 0}, version=version)
        clock[0] += 10
        buffer.stats()  # stores what is staged
    lease = buffer.lease(1)
    clock[0] += 5
    metrics = buffer.metrics()
    assert {type(value) for value in metrics.values()} == {int, float}
    ages = ["oldest_record_seconds", "oldest_ready_seconds/default", "longest_lease_seconds/default"]
    assert [metrics[name] for name in ages] == [35, 25, 5]
    assert (metrics["staleness_mean"], metrics["staleness_max"], metrics["written_total"]) == (3, 5, 3)
    assert (buffer.metrics(10)["staleness_mean"], buffer.metrics(10)["staleness_max"]) == (5, 7)
    lease.ack()
    with pytest.raises(rollstore.WaitTimeoutError):
        buffer.take(3, timeout=0.05)
    assert buffer.metrics()["handle_read_seconds"] >= 0.05


def test_ages_stay_close_over_a_long_run_in_a_small_checkpoint(clock):
    buffer = rollstore.open("queue://", capacity=2000, on_full="evict")
    for n in range(5000):
        buffer.write([{"n": n}])
        clock[0] += 1
    assert 2000 <= buffer.metrics()["oldest_record_seconds"] <= 2040
    assert len(buffer._handle.engine.replica.state.history.write_times.ids) <= 512


def test_coroutines_get_metrics_and_reasons():
    async def look():
        async with rollstore.open_async("queue://", required_fields=["n"]) as buffer:
            await buffer.write({"m": 0})
            return (await buffer.metrics())["set_aside/lacking_fields"], (await buffer.set_aside()).reasons[0]

    assert asyncio.run(look()) == (1, "lacking_fields")


@contextlib.contextmanager
def exporter(target):
    """Gives its port, and a function that scrapes it."""
    command = [sys.executable, "-m", "rollstore", "metrics", target, "--listen", "--port", "0"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape():
        families = text_string_to_metric_families(opener.open(url, timeout=60).read().decode())
        return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            yield re.fullmatch(r"http://127\.0\.0\.1:(\d+)/metrics", url)[1], scrape
        finally:
            server.terminate()


def test_prometheus_scrapes_the_command_on_loopback(open_sqlite, tmp_path):
    buffer, path = open_sqlite(subscriptions=['a/"b"']), tmp_path / "buffer.db"
    with exporter(path) as (port, scrape):
        assert scrape()["rollstore_size", "default"] == 0
        buffer.write(numbered(0, 1, 2))
        buffer.delete([0])
        seen = scrape()
        assert seen["rollstore_written_total", "default"] == 3
        assert seen["rollstore_ready", 'a/"b"', "default"] == 2
        assert seen["rollstore_dropped", 'a/"b"', "default", "deleted"] == 1
        assert len(seen) == 1 + len(result_of(f"rollstore metrics {path}"))
        assert "cannot listen on 127.0.0.1" in fails(f"rollstore metrics {path} --listen --port {port}")
        buffer.destroy()
        assert scrape() == {("rollstore_up", "default"): 0}
        open_sqlite().write(numbered(0))
        assert scrape()["rollstore_size", "default"] == 1


def test_prometheus_sees_a_server_go_and_return():
    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket
        url = f"rollstore+unix://{folder}/socket"
        with rollstore.serve("queue://", listen=url, capacity=5) as first, exporter(url) as (_, scrape):
            assert scrape()["rollstore_up", "default"] == 1
            first.close()
            assert scrape() == {("rollstore_up", "default"): 0}
            with rollstore.serve("queue://", listen=url), rollstore.open(url) as buffer:
                buffer.write(numbered(0, 1))
                assert scrape()["rollstore_size", "default"] == 2


def test_the_commands_of_the_manual_run(open_sqlite, tmp_path):
    open_sqlite().write(numbered(0))
    replace = {"rollouts.db": "buffer.db", " --listen": " --json"}  # the test above listens
    assert '"written_total": 1' in manual.shell("monitoring.md", "sh", folder=tmp_path, replace=replace)


def test_an_overdue_lease_goes_to_another_reader(open_sqlite):
    monitoring.check_max_lease_seconds(open_sqlite)


def test_an_overdue_lease_goes_to_another_thread_and_counts_as_failed(open_buffer):
    (buffer := open_buffer(max_lease_seconds=0.1, max_deliveries=2)).write(numbered(0))
    overdue = buffer.lease(1)
    assert numbers(buffer.lease(1, timeout=20).batch) == [0]
    with pytest.raises(rollstore.LeaseLostError, match=r"max_lease_seconds=0\.1"):
        overdue.ack()
    eventually(lambda: buffer.set_aside().reasons.tolist() == ["failed"])


def test_a_hung_holder_lets_go_when_nobody_else_is_waiting(open_sqlite):
    (hung := open_sqlite(lease_seconds=0.8)).write(numbered(0))
    hung.lease(1)
    open_sqlite().reconfigure(max_lease_seconds=0.1)
    eventually(lambda: hung.stats()["subscriptions"]["default"]["ready"])
    assert hung.stats()["totals"]["failed"] == 1
