"""A buffer that uses nothing new, beside the same in release 0.1.0. Each runs in a process of its own."""

import functools
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import rollstore
from rollstore import Batch
from tests.benchmarks.measuring import compare_costs
from tests.benchmarks.workloads import atari, long, small
from tests.support.release import ROOT, build_release


def cpu_time(action, calls):
    start = time.process_time()
    for _ in range(calls):
        action()
    return (time.process_time() - start) / calls * 1e6


def replay(target, capacity, make):
    buffer = rollstore.open(target, capacity=capacity, on_full="evict", seed=0)
    for numbers in np.split(np.arange(capacity), 20):
        buffer.write(Batch(make(numbers)))
    buffer.sample(capacity // 2)
    return buffer


def memory_of_a_buffer():
    tracemalloc.start()
    buffer = replay("queue://", 100_000, small)
    size = tracemalloc.get_traced_memory()[0] / 1e6
    tracemalloc.stop()
    buffer.close()
    return size


def works(folder):
    """By name, the unit and how to measure it once."""
    in_memory, on_disk = replay("queue://", 1_000_000, small), replay(folder / "replay.db", 200_000, small)
    pixels, queue = replay(folder / "pixels.db", 1000, atari), rollstore.open(folder / "queue.db")
    many, priorities = Batch(small(np.arange(256))), np.random.default_rng(0).uniform(0.1, 2, 256)
    one, rollouts, steps = many.records()[7], [long(n) for n in range(64)], Batch(small(np.arange(64)))
    prioritized, frames = replay("queue://", 1_000_000, small), Batch(atari(np.arange(16)))

    def sample_and_update():
        prioritized.update_priorities(prioritized.sample(256, strategy="prioritized").ids, priorities)

    def timed(action, calls):
        return "µs", functools.partial(cpu_time, action, calls)

    return {
        "S write 1": timed(lambda: in_memory.write(one), 20_000),
        "S write 256": timed(lambda: in_memory.write(many), 2500),
        "S sample 256": timed(lambda: in_memory.sample(256), 1500),
        "S write 1 and sample 32 in turn": timed(lambda: (in_memory.write(one), in_memory.sample(32)), 1000),
        "S prioritized sample 256 and update": timed(sample_and_update, 300),
        "S sample 256 from SQLite, cache warm": timed(lambda: on_disk.sample(256), 1000),
        "S write and take 64, SQLite": timed(lambda: (queue.write(steps), queue.take(64)), 200),
        "L write and take 64, SQLite": timed(lambda: (queue.write(rollouts), queue.take(64)), 20),
        "A write 16 and sample 32, SQLite": timed(lambda: (pixels.write(frames), pixels.sample(32)), 20),
        "Memory for 100,000 S records": ("MB", memory_of_a_buffer),
        "File of 200,000 S records, SQLite": (
            "MB",
            lambda: on_disk.compact() or os.path.getsize(folder / "replay.db") / 1e6,
        ),
    }


def serve():
    with tempfile.TemporaryDirectory() as folder:
        found = works(Path(folder))
        print(*(f"{name}|{unit}" for name, (unit, _) in found.items()), sep=";", flush=True)
        for name in sys.stdin:
            print(found[name.strip()][1](), flush=True)


def start(*packages):
    path = os.pathsep.join(map(str, [*packages, ROOT]))
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **pipes)


def ask(process, name):
    print(name, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def run(folder, rounds):
    ours = start(*(ROOT / name for name in ("core", "backends", "contrib")))
    with ours, start(build_release(folder)[0]) as released:
        released.stdout.readline()
        for name, unit in [each.split("|") for each in ours.stdout.readline().strip().split(";")]:
            calls = (functools.partial(ask, process, name) for process in (ours, released))
            yield compare_costs(
                f"{name}, nothing new in use",
                "release 0.1.0",
                unit,
                *calls,
                None,
                rounds if unit == "µs" else 1,
            )
