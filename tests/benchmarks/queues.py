"""Processes that write and lease through durable storage, beside queues written by hand for that storage."""

import asyncio
import functools
import itertools
import logging
import pickle
import sqlite3
import time

import numpy as np

import rollstore
from tests.benchmarks.measuring import ROLLSTORE, Row, attempt, compare, interleave, processes
from tests.benchmarks.workloads import check_columns, check_long, long, small
from tests.support.servers import RedisServer

BATCH = 64
_names = itertools.count()


class RollstoreQueue:
    def __init__(self, url, name):
        self._buffer = rollstore.open(url, name=name)

    def write(self, data):
        self._buffer.write(rollstore.Batch(data) if isinstance(data, dict) else data)

    def lease(self):
        with self._buffer.lease(BATCH) as lease:
            return lease.batch

    def close(self):
        self._buffer.close()


class TableQueue:
    """A row for each write, with the journal and sync settings of Rollstore's SQLite backend."""

    def __init__(self, url, name):
        self._db = sqlite3.connect(url.removeprefix("sqlite:///"), timeout=60, isolation_level=None)
        self._db.executescript(
            "PRAGMA page_size = 8192; PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 2048;"
            "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = OFF;"
            "CREATE TABLE IF NOT EXISTS queue (id INTEGER PRIMARY KEY, leased INTEGER DEFAULT 0, data BLOB);"
            "CREATE INDEX IF NOT EXISTS ready ON queue (id) WHERE leased = 0"
        )

    def write(self, data):
        self._db.execute("INSERT INTO queue (data) VALUES (?)", [pickle.dumps(data, 5)])

    def lease(self):
        oldest = "SELECT min(id) FROM queue WHERE leased = 0"
        claim = f"UPDATE queue SET leased = 1 WHERE id = ({oldest}) RETURNING id, data"
        while not (rows := self._db.execute(claim).fetchall()):
            time.sleep(0.002)
        data = pickle.loads(rows[0][1])
        self._db.execute("DELETE FROM queue WHERE id = ?", [rows[0][0]])
        return data

    def close(self):
        self._db.close()


class StreamQueue:
    """An entry for each write, read through a consumer group."""

    def __init__(self, url, name):
        import redis

        self._redis, self._name = redis.Redis.from_url(url), name
        if not self._redis.exists(name):
            self._redis.xgroup_create(name, "readers", mkstream=True)

    def write(self, data):
        self._redis.xadd(self._name, {"data": pickle.dumps(data, 5)})

    def lease(self):
        while not (
            reply := self._redis.xreadgroup("readers", "reader", {self._name: ">"}, count=1, block=1000)
        ):
            pass
        ((entry, fields),) = reply[0][1]
        data = pickle.loads(fields[b"data"])
        self._redis.pipeline().xack(self._name, "readers", entry).xdel(self._name, entry).execute()
        return data

    def close(self):
        self._redis.close()


def _make(workload, first):
    return (
        small(np.arange(first, first + BATCH))
        if workload == "S"
        else [*map(long, range(first, first + BATCH))]
    )


def _work(kind, url, name, workload, firsts, leases, barrier, results):
    queue, data = kind(url, name), [_make(workload, first) for first in firsts]
    barrier.wait()
    start = time.monotonic()
    for each in data:
        queue.write(each)
    read = [queue.lease() for _ in range(leases)]
    end = time.monotonic()
    barrier.wait()  # so that checking takes no time from those still at work
    numbers = []
    for batch in read:
        if workload == "S":
            check_columns(batch, small)
            numbers += batch["reward"].tolist()
        else:
            records = batch if isinstance(batch, list) else batch.records()
            check_long(records)
            numbers += [record["reward"] for record in records]
    queue.close()
    results.put((start, end, numbers))


def throughput(kind, place, workload, writes, writers=4, readers=4):
    """Records a second from the first write to the last acknowledgement. `place` is a folder or a URL."""
    name = f"run-{next(_names)}"
    url = place if isinstance(place, str) else f"sqlite:///{place}/{name}.db"
    kind(url, name).close()
    barrier, results = processes.Barrier(writers + readers, timeout=300), processes.Queue()
    jobs = [(range(BATCH * w, BATCH * writes, BATCH * writers), 0) for w in range(writers)]
    jobs += [((), writes // readers)] * readers
    workers = [
        processes.Process(target=_work, args=(kind, url, name, workload, *job, barrier, results))
        for job in jobs
    ]
    for worker in workers:
        worker.start()
    starts, ends, numbers = zip(*(results.get(timeout=300) for _ in workers), strict=True)
    for worker in workers:
        worker.join()
    for file in [] if isinstance(place, str) else place.glob(f"{name}.db*"):
        file.unlink()
    assert sorted(itertools.chain(*numbers)) == list(range(BATCH * writes))
    return BATCH * writes / (max(ends) - min(starts))


def _beside(work, baseline, kind, place, workload, writes, rounds):
    contenders = {
        ROLLSTORE: functools.partial(throughput, RollstoreQueue, place, workload, writes),
        baseline: functools.partial(throughput, kind, place, workload, writes),
    }
    return compare(
        f"{workload} in 64s, 4 writers and 4 readers, {work}",
        "records/s",
        contenders,
        {baseline: 0.7},
        rounds,
    )


def _rollstore_in_one_process(folder, batches):
    queue = RollstoreQueue(f"sqlite:///{folder}/run-{next(_names)}.db", "default")
    start = time.perf_counter()
    for batch in batches:
        queue.write(batch)
    read = [queue.lease().records() for _ in batches]
    elapsed = time.perf_counter() - start
    queue.close()
    check_long(itertools.chain(*read))
    return BATCH * len(batches) / elapsed


def _trinity(folder, batches):
    import torch
    from trinity.buffer.storage.sql import SQLExperienceStorage
    from trinity.common.config import StorageConfig
    from trinity.common.experience import Experience

    def experience(r):
        tokens, logprobs, mask = (torch.from_numpy(r[name]) for name in ("tokens", "logprobs", "mask"))
        extras = {"reward": r["reward"], "response_text": r["text"], "info": r["info"]}
        return Experience(tokens=tokens, logprobs=logprobs, action_mask=mask, **extras)

    def record(e):
        arrays = {"tokens": e.tokens, "logprobs": e.logprobs, "mask": e.action_mask}
        info = {name: e.info[name] for name in ("task", "source")}  # it adds entries of its own
        return arrays | {"reward": e.reward, "text": e.response_text, "info": info}

    async def measure():
        path = f"sqlite:///{folder}/run-{next(_names)}.db"
        config = StorageConfig(
            name="bench", path=path, schema_type="experience", batch_size=BATCH, max_read_timeout=60
        )
        storage = SQLExperienceStorage(config)
        storage.logger.setLevel(logging.WARNING)
        await storage.prepare()
        start = time.perf_counter()
        for batch in experiences:
            await storage.write(batch)
        read = [await storage.read(BATCH) for _ in batches]
        elapsed = time.perf_counter() - start
        await storage.engine.dispose()
        check_long(map(record, itertools.chain(*read)))
        return BATCH * len(batches) / elapsed

    experiences = [[*map(experience, batch)] for batch in batches]
    return lambda: asyncio.run(measure())


def run(folder, rounds):
    processes.set_forkserver_preload([__name__, "rollstore_backends.sqlite", "rollstore_backends.redis"])
    rounds = (rounds + 1) // 2
    yield from _beside("SQLite", "hand-written table", TableQueue, folder, "S", 2400, rounds)
    yield from _beside("SQLite", "hand-written table", TableQueue, folder, "L", 96, rounds)
    with RedisServer(appendfsync="everysec") as server:
        yield from _beside("Redis", "hand-written stream", StreamQueue, server.url, "L", 160, rounds)

    batches = [_make("L", BATCH * index) for index in range(12)]
    peers, failures = attempt({"Trinity-RFT": lambda: _trinity(folder, batches)})
    contenders = {ROLLSTORE: lambda: _rollstore_in_one_process(folder, batches), **peers}
    yield from compare(
        "L write and read, SQLite", "records/s", contenders, {"Trinity-RFT": 2}, rounds, failures
    )

    def cost(writers):
        return lambda: 1e6 / throughput(RollstoreQueue, folder, "S", 1600, writers, readers=1)

    costs = interleave({writers: cost(writers) for writers in (1, 4, 16)}, 3)
    for writers in (4, 16):
        work = f"S on SQLite, cost of a record with {writers} writer processes"
        yield Row(work, "1 writer", "µs", costs[writers], costs[1], is_cost=True)
