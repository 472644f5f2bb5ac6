import asyncio
import json
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rollstore
from rollstore.testing import check
from rollstore_backends.queue import QueueBackend
from tests.ray_adapter.tools import PATIENCE, driver, numbered, numbers_of, wait_until

pytestmark = pytest.mark.xdist_group("ray")


def test_every_listening_socket_of_the_cluster_is_on_loopback(in_ray):
    import psutil  # the copy that Ray brings

    in_ray(shards=2).write(numbered([0]))
    listening = {}
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            for connection in process.net_connections("inet"):
                if connection.status == psutil.CONN_LISTEN:
                    listening.setdefault(process.name(), set()).add(connection.laddr.ip)
        except (psutil.NoSuchProcess, psutil.AccessDenied):
            continue
    assert {"gcs_server", "raylet"} <= listening.keys()
    assert set().union(*listening.values()) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, listening


def run_alone(program, **environment):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return subprocess.run(
        [sys.executable, "-c", program], env=kept | environment, capture_output=True, text=True
    )


def test_the_set_up_refuses_if_ray_was_imported_before_it():
    program = """
import sys
sys.modules["ray"] = sys
from tests.support.ray_cluster import keep_on_loopback
keep_on_loopback()
"""
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    assert "imported before keep_on_loopback" in run_alone(program, PYTHONPATH=root).stderr


def test_without_a_cluster_it_says_what_to_do_and_starts_none(tmp_path):
    program = """
import functools, os, sys, rollstore
assert "ray" not in sys.modules
import ray
from ray._private import node, services
services.find_gcs_addresses = functools.cache(frozenset)  # other clusters here are not ours to join
node.Node = None  # starting a cluster would fail here, before it could leave loopback
for address in ("", "local"):
    os.environ["RAY_ADDRESS"] = address
    try:
        rollstore.open(wrap_in_ray=True)
    except rollstore.ConfigError as error:
        print(error)
assert not ray.is_initialized()
"""
    done = run_alone(
        program, RAY_TMPDIR=str(tmp_path), HOME=str(tmp_path), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("ray start --head") == 2


@pytest.mark.parametrize("kind", ["queue", "sqlite", "duckdb", "jsonl"])
def test_the_conformance_kit_passes_through_the_adapter(cluster, new_storage, kind):
    # Each example of the model needs new actors, so the backends share its four parts out among them.
    model = {"queue": "groups", "sqlite": "queue", "duckdb": "replay", "jsonl": "episodes"}[kind]
    only = ["round_trip", f"model_{model}", *(["waiting", "real_time"] if kind == "queue" else [])]
    report = check(new_storage(kind) | {"wrap_in_ray": True}, only=only)
    assert [result.outcome for result in report.results] == ["passed"] * len(only), str(report)


def test_other_drivers_and_tasks_find_the_buffer_and_it_outlives_its_maker(in_ray, tmp_path):
    import ray

    program = """
import os, sys, rollstore
os.chdir(sys.argv[2])
with rollstore.open("duckdb:///relative.duckdb", name=sys.argv[1], wrap_in_ray=True, capacity=9) as buffer:
    buffer.write([{"number": 0}, {"number": 1}])
"""
    with driver(program, in_ray.name, tmp_path) as maker:
        assert maker.wait(PATIENCE) == 0
    by_name = in_ray(None)
    assert by_name.stats()["settings"]["capacity"] == 9
    by_path = in_ray(f"duckdb:///{tmp_path}/relative.duckdb")

    @ray.remote
    def produce(buffer, number):
        buffer.write({"number": number})

    ray.get(produce.remote(by_name, 2))
    ray.get(produce.remote(by_path, 3))
    assert numbers_of(by_name.take(4, timeout=0)) == [0, 1, 2, 3]


def test_another_config_under_the_same_name_is_an_error_that_names_both(in_ray, tmp_path):
    buffer = in_ray(f"sqlite:///{tmp_path}/first.db", capacity=5)
    with pytest.raises(rollstore.ConfigError, match=r"first\.db.*second\.db"):
        in_ray(f"sqlite:///{tmp_path}/second.db")
    with pytest.raises(rollstore.ConfigError, match=r"first\.db.*queue://"):
        rollstore.shutdown("queue://", name=in_ray.name)
    with pytest.raises(rollstore.ConfigError, match=r"capacity=5.*capacity=6"):
        in_ray(tmp_path / "first.db", capacity=6)
    with pytest.raises(rollstore.ConfigError, match=r"shards=1.*shards=2"):
        in_ray(tmp_path / "first.db", shards=2)
    with pytest.raises(rollstore.ConfigError, match=f"no buffer 'absent'.*{in_ray.name}"):
        in_ray(name="absent", create=False)
    assert not (tmp_path / "second.db").exists()
    assert len(buffer) == 0


def test_shutdown_stops_the_handles_keeps_the_records_and_destroy_removes_them(in_ray, tmp_path):
    url = f"sqlite:///{tmp_path}/buffer.db"
    with pytest.raises(rollstore.ConfigError, match="no file"):
        in_ray(f"sqlite:///{tmp_path}/absent.db", create=False)  # and it must not keep the name
    buffer = in_ray(url)
    buffer.write(numbered(range(3)))
    buffer.lease(2)
    assert rollstore.shutdown(buffer) is True
    assert rollstore.shutdown(url, name=in_ray.name) is False
    with pytest.raises(rollstore.BackendError, match="shut down"):
        len(buffer)
    again = in_ray(url)
    assert numbers_of(again.take(3, timeout=0)) == [0, 1, 2]
    again.destroy()
    assert rollstore.shutdown(name=in_ray.name) is False
    with pytest.raises(rollstore.ConfigError, match="no buffer"):
        rollstore.open(url, name=in_ray.name, create=False)


def test_a_stranger_s_backend_strategy_and_hooks_work_in_a_namespace(in_ray, tmp_path):
    class Mine(QueueBackend):
        sharing = "process"

    class Odd:
        def pick(self, candidates, n, rng):
            return np.flatnonzero(candidates.ids % 2)[:n]

    class Plugin:
        def __init__(self):
            self.evicted = []

        def rollstore_backends(self):
            return {"mine": Mine}

        def rollstore_after_evict(self, ids):
            self.evicted += ids.tolist()

    plugin, where = Plugin(), {"name": "a name/with:\0 anything", "ray_namespace": "elsewhere"}
    with rollstore.open(
        "mine://", wrap_in_ray=True, hooks=[plugin], capacity=4, on_full="evict", **where
    ) as buffer:
        try:
            for number in range(6):
                buffer.write({"number": number})
            assert plugin.evicted == [0, 1]
            assert numbers_of(buffer.take(2, strategy=Odd())) == [3, 5]
            assert rollstore.shutdown(name=where["name"]) is False
            buffer.snapshot(tmp_path / "saved")
        finally:
            assert rollstore.shutdown(**where) is True
    with rollstore.restore(tmp_path / "saved", name=in_ray.name, wrap_in_ray=True) as restored:
        assert numbers_of(restored.take(2, timeout=0)) == [2, 4]


@pytest.fixture(scope="class")
def buffer(cluster):
    with rollstore.open(name="waiting", wrap_in_ray=True, capacity=8, lease_seconds=3600) as buffer:
        yield buffer
        rollstore.shutdown(buffer)


class TestWaiting:
    """They share one actor, and each leaves it empty."""

    def test_vectors_come_back_as_written_and_share_no_memory(self, buffer):
        records = [
            {"tokens": np.arange(n, dtype=np.int32), "flipped": np.arange(n + 2.0)[::-1], "text": "é" * n}
            for n in (3, 0, 40_000)
        ]
        buffer.write(records)
        for record in buffer.sample(3, strategy="fifo").records():
            record["tokens"][:] = -1
        for read, written in zip(buffer.take(3).records(), records, strict=True):
            assert list(read) == list(written)
            np.testing.assert_array_equal(read["tokens"], written["tokens"], strict=True)
            np.testing.assert_array_equal(read["flipped"], written["flipped"], strict=True)

    def test_a_timeout_takes_nothing(self, buffer):
        buffer.write(numbered(range(3)))
        with pytest.raises(rollstore.WaitTimeoutError, match=r"3 of 4 records after 0\.2 s"):
            buffer.take(4, timeout=0.2)
        assert numbers_of(buffer.take(4, partial=True, timeout=0.05)) == [0, 1, 2]

    def test_a_killed_reader_takes_nothing(self, buffer):
        program = """
import rollstore, threading
buffer = rollstore.open(name="waiting", wrap_in_ray=True)
threading.Timer(0.5, print, ["waiting"], {"flush": True}).start()
buffer.take(4)
"""
        buffer.write(numbered([0, 1]))
        with driver(program) as reader:
            assert reader.stdout.readline() == "waiting\n"
        buffer.write(numbered([2, 3]))
        time.sleep(0.2)  # for the dead reader's call to wake
        batch = buffer.take(4, timeout=0)
        assert (numbers_of(batch), batch.uses.tolist()) == ([0, 1, 2, 3], [1] * 4)

    def test_cancelled_calls_take_and_store_nothing(self, buffer):
        async def cancel(call, delay):
            task = asyncio.ensure_future(call)
            await asyncio.sleep(delay)
            task.cancel()
            return (await asyncio.gather(task, return_exceptions=True))[0]

        async def main():
            async with rollstore.open_async(name="waiting", wrap_in_ray=True) as handle:
                await cancel(handle.take(8), 0.1)
                await handle.write(numbered(range(8)))
                await cancel(handle.write({"number": 8}), 0.1)
                assert (await handle.stats())["waiting_writes"] == 0
                for delay in np.linspace(0, 0.004, 20):  # before, while and after the lease is granted
                    if isinstance(lease := await cancel(handle.lease(8), delay), rollstore.AsyncLease):
                        await lease.requeue()
                    assert (await handle.stats())["subscriptions"]["default"]["ready"] == 8
                return await handle.take(9, partial=True, timeout=0)

        assert numbers_of(asyncio.run(main())) == list(range(8))

    def test_waiting_readers_never_block_a_writer(self, buffer):
        async def main():
            async with rollstore.open_async(name="waiting", wrap_in_ray=True) as handle:
                readers = [asyncio.ensure_future(handle.take(1, timeout=PATIENCE)) for _ in range(24)]
                await asyncio.sleep(0.1)
                for number in range(24):
                    await handle.write({"number": number}, timeout=PATIENCE)
                return await asyncio.gather(*readers)

        assert sorted(numbers_of(batch)[0] for batch in asyncio.run(main())) == list(range(24))

    def test_closing_wakes_the_handle_s_own_reader(self, buffer):
        other = pickle.loads(pickle.dumps(buffer))
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(other.take, 1)
            time.sleep(0.1)
            other.close()
            with pytest.raises(rollstore.RollstoreError, match="closed"):
                waiting.result(PATIENCE)

    def test_a_live_client_keeps_its_lease_and_a_dead_one_loses_it(self, buffer):
        program = """
import rollstore
buffer = rollstore.open(name="waiting", wrap_in_ray=True)
buffer.acquire()
lease = buffer.lease(2)
buffer.write([{"number": -1}] * 8)
"""
        buffer.reconfigure(lease_seconds=2)
        buffer.write(numbered([0, 1]))
        with driver(program):
            wait_until(lambda: buffer.stats()["waiting_writes"])
            with pytest.raises(rollstore.WaitTimeoutError, match="2 records are leased"):
                buffer.take(1, timeout=3)
        assert numbers_of(buffer.take(2, timeout=PATIENCE)) == [0, 1]
        wait_until(lambda: not buffer.stats()["waiting_writes"])
        with pytest.raises(rollstore.WriterLostError):
            while True:  # the dead writer's last call may have got in
                assert set(numbers_of(buffer.take(8, timeout=PATIENCE))) == {-1}
        buffer.reconfigure(lease_seconds=3600)
        buffer.acquire()


def test_the_demo_runs_on_duckdb_through_ray(cluster, tmp_path):
    pytest.importorskip("gymnasium")
    storage = f"--storage=duckdb:///{tmp_path}/demo.duckdb"
    command = [sys.executable, "-m", "rollstore", "demo", "--json", "--steps=10000", storage, "--ray"]
    result = json.loads(subprocess.check_output(command))
    assert result["written"] == result["delivered"] >= 10_000
    assert (result["lost"], result["altered"]) == (0, 0)
