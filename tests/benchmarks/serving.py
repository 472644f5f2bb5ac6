"""Buffers behind `rollstore serve`: many clients, large records, durable storage and prioritized replay."""

import contextlib
import functools
import itertools
import statistics
import time

import numpy as np

import rollstore
from tests.benchmarks import queues
from tests.benchmarks.measuring import ROLLSTORE, Row, compare, interleave, processes
from tests.benchmarks.workloads import check_columns, check_long, long, small
from tests.support.ray_cluster import ray_cluster

BATCH = 64
_names = itertools.count()


def cpu_seconds(pid):
    """Of all threads of another process, to the nanosecond."""
    return time.clock_gettime(~pid << 3 | 2)


def _on_paper(work, microseconds):
    """Two cores cannot show scaling, but the one serial process bounds it."""
    rate = f"{float(f'{1e6 / statistics.median(microseconds):.2g}'):,.0f}"
    work = f"{work}: the server's CPU for a record, which allows {rate} a second on paper"
    return functools.partial(Row, work, "all processes", "µs", microseconds, is_cost=True)


def _client(url, name, is_writer, orders):
    with rollstore.open(url, name=name) as buffer:
        while firsts := orders.recv():
            data, read = [rollstore.Batch(small(np.arange(n, n + BATCH))) for n in firsts * is_writer], []
            orders.send("ready")
            orders.recv()
            start = time.process_time()
            for batch in data:
                buffer.write(batch)
            for _ in firsts * (not is_writer):
                with buffer.lease(BATCH) as lease:
                    read.append(lease.batch)
            orders.send(time.process_time() - start)
            orders.recv()  # so that checking takes no time from those still at work
            for batch in read:
                check_columns(batch, small)
            orders.send([int(batch["reward"][0]) for batch in read])


@contextlib.contextmanager
def _crowd(server, clients, batches, server_costs):
    """Half of the processes write and half lease. The contender gives µs of CPU for a record."""
    name, pipes = f"crowd-{next(_names)}", [processes.Pipe() for _ in range(clients)]
    crowd = [
        processes.Process(target=_client, args=(server.url, name, index % 2, theirs), daemon=True)
        for index, (_, theirs) in enumerate(pipes)
    ]

    def ask_all(orders):
        for (own, _), order in zip(pipes, orders, strict=False):
            own.send(order)
        return [own.recv() for own, _ in pipes]

    def run():
        firsts = list(range(0, BATCH * batches, BATCH))
        ask_all(firsts[index // 2 :: clients // 2] for index in range(clients))
        before = cpu_seconds(server.pid)
        in_clients = sum(ask_all(itertools.repeat("go")))
        in_server = cpu_seconds(server.pid) - before
        assert sorted(itertools.chain(*ask_all(itertools.repeat("check")))) == firsts
        server_costs.append(1e6 * in_server / (BATCH * batches))
        return 1e6 * (in_clients + in_server) / (BATCH * batches)

    for process in crowd:
        process.start()
    yield run
    for (own, _), process in zip(pipes, crowd, strict=True):
        own.send(None)
        process.join()


def many_clients(server, storage, rounds, counts=(2, 64, 256)):
    in_server = {count: [] for count in counts}
    with contextlib.ExitStack() as stack:
        crowds = {n: stack.enter_context(_crowd(server, n, 2048, in_server[n])) for n in counts}
        costs = interleave(crowds, rounds)
    for count in counts[1:]:
        work = f"S in 64s, served from {storage}, {count} clients"
        target = 1.5 if count == 64 else None
        yield Row(
            f"{work}: CPU for a record", "2 clients", "µs", costs[count], costs[2], target, is_cost=True
        )
    yield _on_paper(f"S in 64s, served from {storage}, 64 clients", in_server[64][1:])(costs[64])


def _in_turn(write, read, batches, check, depth, server=None, costs=None):
    """One client writes `depth` batches and then reads them, holding one at a time. Gives records/s."""

    def run():
        elapsed = in_client = 0
        before = server and cpu_seconds(server.pid)
        for start in range(0, len(batches), depth):
            some = batches[start : start + depth]
            for action, expected in [
                *((functools.partial(write, b), None) for b in some),
                *((read, b) for b in some),
            ]:
                started, cpu = time.perf_counter(), time.process_time()
                found = action()
                elapsed, in_client = (
                    elapsed + time.perf_counter() - started,
                    in_client + time.process_time() - cpu,
                )
                if expected is not None:
                    check(found if isinstance(found, list) else found.records(), expected)
        records = sum(map(len, batches))
        if server:
            in_server = cpu_seconds(server.pid) - before
            costs.append((1e6 * in_server / records, 1e6 * (in_server + in_client) / records))
        return records / elapsed

    return run


def _lease(buffer, n):
    with buffer.lease(n) as lease:
        return lease.batch


def _check_long(records, expected):
    check_long(records)
    assert [record["reward"] for record in records] == [record["reward"] for record in expected]


def _check_video(records, expected):
    for record, written in zip(records, expected, strict=True):
        assert record["reward"] == written["reward"] and np.array_equal(record["video"], written["video"])


def videos(count):
    return [{"video": np.full((8, 256, 256, 4), n, np.uint8), "reward": float(n)} for n in range(count)]


def beside_ray(server, rounds):
    import ray
    from ray.util.queue import Queue

    queue = Queue()

    def put_references(records):
        queue.put_nowait_batch([ray.put(record) for record in records])

    def get_references(n):
        return ray.get(queue.get_nowait_batch(n))

    of_references = ("Ray queue of references", put_references, get_references, _check_video, 0.1)
    of_values = ("ray.util.queue", queue.put_nowait_batch, queue.get_nowait_batch, _check_long, None)
    for work, records, size, depth, (peer, put, get, check, most_share) in [
        ("L in 64s", [*map(long, range(1024))], BATCH, 16, of_values),
        ("Records of 2 MB in 8s", videos(64), 8, 4, of_references),
        ("Records of 2 MB singly", videos(64), 1, 32, of_references),
    ]:
        batches, costs = [records[start : start + size] for start in range(0, len(records), size)], []
        with rollstore.open(server.url, name=work) as buffer:
            read = functools.partial(_lease, buffer, size)
            contenders = {
                ROLLSTORE: _in_turn(buffer.write, read, batches, check, depth, server, costs),
                peer: _in_turn(put, functools.partial(get, size), batches, check, depth),
            }
            yield from compare(f"{work}, served from memory", "records/s", contenders, {peer: 3}, rounds)
        in_server, in_all = map(list, zip(*costs[1:], strict=True))
        yield _on_paper(f"{work}, served from memory", in_server)(in_all, most_share)


def durable(server, folder, rounds):
    contenders = {
        ROLLSTORE: functools.partial(queues.throughput, queues.RollstoreQueue, server.url, "S", 2400),
        "hand-written table": functools.partial(queues.throughput, queues.TableQueue, folder, "S", 2400),
    }
    work = "S in 64s, 4 writers and 4 readers, served from SQLite"
    return compare(work, "records/s", contenders, {"hand-written table": 0.7}, rounds)


class _ServedReplay:
    def __init__(self, url):
        self._buffer = rollstore.open(url, name=f"replay-{next(_names)}", capacity=100_000, on_full="evict")

    def add(self, columns):
        self._buffer.write(rollstore.Batch(columns))

    def learn(self, priorities):
        batch = self._buffer.sample(len(priorities), strategy="prioritized")
        self._buffer.update_priorities(batch.ids, priorities)
        return batch


class _SharedReplay:
    def __init__(self):
        from cpprb import MPPrioritizedReplayBuffer

        fields = {name: {"shape": v.shape[1:] or 1, "dtype": v.dtype} for name, v in small([0]).items()}
        self._buffer = MPPrioritizedReplayBuffer(100_000, fields, ctx=processes)

    def add(self, columns):
        self._buffer.add(**columns)

    def learn(self, priorities):
        batch = self._buffer.sample(len(priorities))
        self._buffer.update_priorities(batch["indexes"], priorities)
        return batch


def _collect(replay, writes, barrier):
    columns = small(np.arange(BATCH))
    barrier.wait()
    for _ in range(writes):
        replay.add(columns)
    barrier.wait()


def _replay(replay, collectors=4, steps=600):
    """Collectors write 64 records for each step of a learner that samples and reprioritizes 256."""
    barrier, priorities = processes.Barrier(collectors + 1, timeout=300), np.linspace(0.1, 2, 256)
    crew = [
        processes.Process(target=_collect, args=(replay, steps // collectors, barrier))
        for _ in range(collectors)
    ]
    for process in crew:
        process.start()
    replay.add(small(np.arange(BATCH)))
    barrier.wait()
    start = time.perf_counter()
    for _ in range(steps):
        batch = replay.learn(priorities)
    barrier.wait()
    elapsed = time.perf_counter() - start
    check_columns(batch, small)
    for process in crew:
        process.join()
    return steps / elapsed


def prioritized(server, rounds):
    contenders = {
        ROLLSTORE: functools.partial(_replay, _ServedReplay(server.url)),
        "cpprb MPPrioritizedReplayBuffer": functools.partial(_replay, _SharedReplay()),
    }
    return compare(
        "4 collectors and a prioritized learner, served from memory", "steps/s", contenders, {}, rounds
    )


def run(folder, rounds):
    processes.set_forkserver_preload([__name__, "rollstore_backends.sqlite"])
    with rollstore.serve("queue://") as in_memory, rollstore.serve(folder / "served.db") as on_sqlite:
        yield from many_clients(on_sqlite, "SQLite", (rounds + 2) // 3)
        yield from many_clients(in_memory, "memory", (rounds + 2) // 3)
        yield from durable(on_sqlite, folder, (rounds + 1) // 2)
        yield from prioritized(in_memory, (rounds + 1) // 2)
        with ray_cluster(num_cpus=2, object_store_memory=1 << 30):
            yield from beside_ray(in_memory, rounds)
