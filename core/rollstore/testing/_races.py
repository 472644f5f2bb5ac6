"""Threads and processes that use one buffer at once, and processes that are killed."""

import contextlib
import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import rollstore
from rollstore._base.errors import EndOfStream, WriterLostError
from rollstore._config.config import StorageConfig
from rollstore._extensions.registry import find_backend
from rollstore._storage.backend import Backend
from rollstore.testing._examples import Log, chunks_of, expect_log, follow, header_of
from rollstore.testing._expecting import PATIENCE, Broken, expect, expect_equal
from rollstore.testing._scratch import Scratch, open_backend
from rollstore.testing._workers import Process, in_thread

Pause = Callable[[], object]


def _start(scratch: Scratch, job: Callable[..., Iterator[Any]], *args: Any) -> Process:
    process = Process(job, *args)
    scratch.at_end(process.kill)
    return process


def _start_together(processes: list[Process]) -> None:
    for process in processes:
        next(process)
    for process in processes:
        process.resume()


def _race(backend: Backend, writer: int, count: int) -> tuple[Log, Log]:
    """Returns what it appended and what it read."""
    appended: Log = []
    seen: Log = []
    for number in range(count):
        header = header_of(writer, number)
        appended.append((backend.append(header, chunks_of(header)), header))
        follow(backend, seen)
        expect(appended[-1] in seen, f"append returned position {appended[-1][0]}, which is not its header's")
    return appended, seen


def _expect_one_order(backend: Backend, outcomes: list[tuple[Log, Log]]) -> str:
    log = sorted(entry for appended, _ in outcomes for entry in appended)
    expect_equal("the positions given out", [position for position, _ in log], list(range(1, len(log) + 1)))
    expect_log(backend, log)
    for _, seen in outcomes:
        expect_equal("the log that was read during the race", seen, log[: len(seen)])
    return f"{len(log)} appends by {len(outcomes)} writers"


def thread_race(scratch: Scratch) -> str:
    """Appends from several threads fall into one order, each with its chunks."""
    scratch.needs_handles()
    name, count, start = scratch.name(), scratch.amount(12, 150), threading.Barrier(3, timeout=PATIENCE)

    def race(writer: int) -> tuple[Log, Log]:
        start.wait()
        with contextlib.closing(open_backend(scratch.config(name))) as backend:
            return _race(backend, writer, count)

    backend = scratch.backend(name)
    racers = [in_thread("a racing thread", race, writer) for writer in range(start.parties)]
    with contextlib.ExitStack() as all_finished:
        for racer in racers:
            all_finished.callback(racer)
    return _expect_one_order(backend, [racer() for racer in racers])


def _racing(pause: Pause, config: StorageConfig, writer: int, count: int) -> Iterator[Any]:
    find_backend(config.storage_type or "")  # imports are slow, and would stagger the start
    yield "ready"
    pause()
    with contextlib.closing(open_backend(config)) as backend:
        outcome = _race(backend, writer, count)
    yield outcome


def process_race(scratch: Scratch) -> str:
    """Processes that create one buffer and append at once agree on one order."""
    scratch.needs_processes()
    name, count, writers = scratch.name(), scratch.amount(40, 300), scratch.amount(2, 4)
    others = [_start(scratch, _racing, scratch.config(name), writer, count) for writer in range(1, writers)]
    _start_together(others)
    backend = scratch.backend(name)
    return _expect_one_order(backend, [_race(backend, 0, count), *map(next, others)])


def _trade(buffer: rollstore.Buffer, worker: int, count: int) -> list[tuple[int, int]]:
    """Write, read and compact beside others who do the same. Returns the records that it got."""
    got = []
    with buffer:
        buffer.acquire()
        for number in range(count):
            buffer.write({"worker": worker, "number": number})
            if number % 2:
                got += buffer.take(
                    2, strategy="lifo" if worker else "fifo", partial=True, timeout=0
                ).records()
            if number % 10 == 9:
                buffer.compact()
        buffer.release()
        with contextlib.suppress(EndOfStream):
            while True:
                got += buffer.take(1, timeout=PATIENCE).records()
    return [(record["worker"], record["number"]) for record in got]


def _trading(pause: Pause, config: StorageConfig, worker: int, count: int) -> Iterator[Any]:
    buffer = rollstore.open(config)
    yield "ready"
    pause()
    yield _trade(buffer, worker, count)


def exactly_once(scratch: Scratch) -> str:
    """Processes that write, take and compact at once get each record once."""
    scratch.needs_processes()
    workers, count = scratch.amount(2, 4), scratch.amount(30, 600)
    config = scratch.config(scratch.name(), min_writers=workers, lease_seconds=10 * PATIENCE)
    others = [_start(scratch, _trading, config, worker, count) for worker in range(1, workers)]
    buffer = rollstore.open(config)
    scratch.at_end(buffer.close)
    _start_together(others)
    got = _trade(buffer, 0, count) + [record for other in others for record in next(other)]
    expect_equal("the records taken", sorted(got), list(itertools.product(range(workers), range(count))))
    return f"{len(got)} records through {workers} processes"


def _appending(pause: Pause, config: StorageConfig, writer: int) -> Iterator[Any]:
    backend = open_backend(config)
    for number in itertools.count():
        header = header_of(writer, number)
        yield backend.append(header, chunks_of(header)), header


def killed_writer(scratch: Scratch) -> str:
    """An append that has returned survives SIGKILL, and none is left half done."""
    scratch.needs_durability()
    name, rng, kills = scratch.name(), random.Random(scratch.seed), scratch.amount(2, 12)
    promised: Log = []
    for writer in range(kills):
        process = _start(scratch, _appending, scratch.config(name), writer)
        promised += itertools.islice(process, 5)
        time.sleep(rng.uniform(0, 0.02))
        process.kill()
        promised += process
        with scratch:
            backend, header = scratch.backend(name), header_of(kills, writer)
            promised.append((backend.append(header, chunks_of(header)), header))
            log: Log = []
            follow(backend, log)
            expect_equal("the appends lost to the kill", sorted(set(promised) - set(log)), [])
    return f"{len(promised)} appends, {kills} killed"


def _holding(pause: Pause, config: StorageConfig) -> Iterator[Any]:
    buffer = rollstore.open(config)
    buffer.acquire()
    buffer.write([{"number": number} for number in range(5)])
    buffer.take(1)
    yield buffer.lease(2).batch["number"].tolist()
    pause()


def killed_reader(scratch: Scratch) -> None:
    """A killed process's leases are delivered again, and its stream is lost."""
    scratch.needs_processes()
    name = scratch.name()
    buffer = scratch.buffer(name, lease_seconds=0.3)
    process = _start(scratch, _holding, scratch.config(name))
    expect_equal("the other process's lease", next(process), [1, 2])
    process.kill()
    expect_equal("the records left", buffer.take(4, timeout=PATIENCE)["number"].tolist(), [1, 2, 3, 4])
    with contextlib.suppress(WriterLostError):
        buffer.take(1, timeout=PATIENCE)
        raise Broken("a record was delivered after all were taken")


GUARANTEES = [thread_race, process_race, exactly_once, killed_writer, killed_reader]
