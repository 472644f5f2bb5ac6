"""One SQLite file under several processes."""

import contextlib
import fcntl
import multiprocessing
import os
import pickle
import sqlite3

import numpy as np
import pytest

import rollstore
from rollstore import Batch
from tests.support.helpers import numbered, numbers, spawn

RECORDS = 100_000


def _work(role, url):
    with rollstore.open(url, capacity=5000, min_writers=4) as buffer:
        if role < 4:
            with buffer.writer() as writer:
                for part in np.split(np.arange(role, RECORDS, 4), 500):
                    writer.write(Batch({"n": part, "obs": np.repeat(part[:, None], 8, axis=1)}))
            return []
        acknowledged = []
        with pytest.raises(rollstore.EndOfStream):
            while True:
                with buffer.lease(64, timeout=200) as lease:
                    assert (lease.batch["obs"] == lease.batch["n"][:, None]).all()
                acknowledged += numbers(lease.batch)
        return acknowledged


def test_four_writers_and_four_readers_acknowledge_each_record_once(tmp_path):
    with spawn.Pool(8) as pool:
        results = pool.starmap(
            _work, [(role, f"sqlite:///{tmp_path}/b.db") for role in range(8)], chunksize=1
        )
    assert sorted(n for result in results for n in result) == list(range(RECORDS))


def test_drained_queue_stops_growing(open_sqlite, tmp_path):
    buffer, sizes = open_sqlite(), []
    for turn in range(1, 3001):
        buffer.write(Batch({"x": np.zeros((8, 128))}))
        buffer.take(8)
        if turn % 100 == 0:
            sizes.append(sum(file.stat().st_size for file in tmp_path.iterdir()))
    assert max(sizes[15:]) <= 1.1 * max(sizes[:15])  # the second half alone writes 12 MB


def test_handle_that_slept_through_compactions_catches_up(open_sqlite):
    busy, idle = open_sqlite(capacity=50, on_full="evict"), open_sqlite()
    busy._handle.engine.replica.compaction.least_entries = 8
    busy.write(numbered(*range(40)))
    lease = idle.lease(2)
    idle.sample(38, strategy="lifo")
    for number in range(40, 70):
        busy.write({"n": number})
    lease.ack()
    batch = idle.sample(48, strategy="fifo")
    assert numbers(batch) == list(range(22, 70))
    assert batch.uses.tolist() == [2] * 18 + [1] * 30


def test_buffer_larger_than_its_cache_reads_right(open_sqlite):
    buffer = open_sqlite(cache_bytes=20_000, capacity=400, on_full="evict", seed=0)
    for start in range(0, 1000, 20):
        ids = np.arange(start, start + 20)
        buffer.write(Batch({"x": np.repeat(ids[:, None], 60, axis=1)}))
        batch = buffer.sample(30)
        assert (batch["x"] == batch.ids[:, None]).all()
    held = buffer._handle.engine.replica.payloads.cache().pools.slot.values >= 0
    assert 0 < (held & buffer._handle.engine.replica.state.records.table.alive).sum() * 480 <= 20_000


def test_unpickled_handle_is_a_new_handle_that_finds_a_relative_path(tmp_path, monkeypatch, opened):
    monkeypatch.chdir(tmp_path)
    buffer = opened(rollstore.open("b.db", name="mine"))
    buffer.acquire()
    buffer.write({"n": 0})
    monkeypatch.chdir("/")
    with pickle.loads(pickle.dumps(buffer)) as copy:
        assert numbers(copy.take(1)) == [0]
    assert buffer.stats()["writers"] == 1


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_handle_is_a_new_handle_that_outlives_its_parents(open_sqlite):
    buffer, private, fork = open_sqlite(), rollstore.open(), multiprocessing.get_context("fork")
    buffer.write({"n": 0})
    lease, started, parent_closed = buffer.lease(1), fork.Event(), fork.Event()

    def child():
        with pytest.raises(rollstore.ConfigError, match="forked"):
            private.write({"n": 9})
        buffer.write({"n": 1})
        started.set()
        parent_closed.wait(60)
        buffer.write({"n": 2})
        os._exit(0)

    process = fork.Process(target=child)
    process.start()
    assert started.wait(60)
    lease.ack()
    buffer.close()
    parent_closed.set()
    process.join(60)
    assert numbers(open_sqlite().take(2, timeout=0)) == [1, 2]


def test_destroy_removes_one_buffer_and_tells_its_other_handles(open_sqlite):
    doomed, watcher, kept = (
        open_sqlite(name="a"),
        rollstore.open(open_sqlite(name="a")._handle.config),
        open_sqlite(),
    )
    doomed.write({"n": 0})
    kept.write({"n": 1})
    doomed.destroy()
    with pytest.raises(rollstore.CorruptionError, match="removed"):
        len(watcher)
    watcher.close()
    with pytest.raises(rollstore.ConfigError, match=r"are 'default'$"):
        open_sqlite(name="a", create=False)
    assert numbers(kept.take(1)) == [1]


def _write_and_close(number, path):
    with rollstore.open(path) as buffer:
        buffer.write({"n": number})


@pytest.mark.skipif(not hasattr(fcntl, "F_OFD_SETLK"), reason="the second lock needs Linux")
def test_copying_the_files_of_an_open_buffer_loses_no_later_write(open_sqlite, tmp_path):
    buffer = open_sqlite()
    buffer.write({"n": 0})
    for file in tmp_path.iterdir():
        file.read_bytes()  # costs this process its POSIX locks
    for number in (1, 3):
        other = multiprocessing.get_context("spawn").Process(
            target=_write_and_close, args=(number, tmp_path / "buffer.db")
        )
        other.start()
        other.join()
        buffer.write({"n": number + 1})
    buffer.close()
    assert not (tmp_path / "buffer.db-wal").exists()
    assert numbers(open_sqlite().take(5, timeout=0)) == [0, 1, 2, 3, 4]


@pytest.mark.skipif(not os.path.exists("/proc/locks"), reason="it reads Linux's table of locks")
def test_closing_a_buffer_leaves_the_locks_of_other_connections_in_the_process(open_sqlite, tmp_path):
    buffer = open_sqlite()
    with contextlib.closing(sqlite3.connect(tmp_path / "buffer.db")) as other:
        other.execute("SELECT * FROM rollstore_log").fetchall()
        buffer.close()
        with open("/proc/locks") as table:
            locks = [line for line in table if "POSIX" in line and f" {os.getpid()} " in line]
        for name in ("buffer.db", "buffer.db-shm"):
            assert any(f":{(tmp_path / name).stat().st_ino} " in line for line in locks)
