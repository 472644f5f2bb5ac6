"""A long, light run on every backend at once. Memory, open descriptors and stored size must stay flat.

    python -m tests.faults.steady [--minutes 10] [--site redis]

Each site has a queue and a full replay buffer. Logs fill and are compacted in turn, so peaks are compared:
that of the last third of the run against that of the middle third.
"""

import argparse
import contextlib
import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import psutil

import rollstore
from rollstore.units import Groups, NStep
from tests.faults import sites
from tests.faults.crew import processes
from tests.support.ray_cluster import keep_on_loopback

RECORDS, RECORD_BYTES = 8, 2000
# A DuckDB file frees its chunks 2,048 at a time, and each third of the run must see a whole such cycle.
_ROUNDS_PER_SECOND = {"jsonl-s3": 2, "duckdb": 6}
_MB = 1e6


class Sample(NamedTuple):
    memory: int
    descriptors: int
    stored: int


SLACK = Sample(memory=2 * _MB, descriptors=2, stored=_MB / 4)
TOLERANCE = Sample(memory=0.03, descriptors=0, stored=0.1)


def growth(samples):
    """The peaks of the middle and the last third, and the names of the figures that grew between them."""
    middle, last = (Sample(*third.max(axis=0).tolist()) for third in np.array_split(np.array(samples), 3)[1:])
    figures = zip(Sample._fields, middle, last, TOLERANCE, SLACK, strict=True)
    return middle, last, [name for name, old, new, part, slack in figures if new > old * (1 + part) + slack]


def work(settings, pace, connection):
    """Runs rounds until it is told to stop, and then says how many."""
    rng = np.random.default_rng(0)
    # Each actor is a process, and so needs a DuckDB file of its own.
    apart = {"path": f"{settings['path']}.2.duckdb"} if settings.get("wrap_in_ray") else {}
    with (
        rollstore.open(settings, name="queue", capacity=1000) as queue,
        rollstore.open(settings | apart, name="replay", capacity=1000, on_full="evict") as replay,
    ):
        queue.acquire()
        connection.send("ready")
        due = time.monotonic()
        for number in itertools.count():
            obs = rng.integers(256, size=(2, RECORDS, RECORD_BYTES // 2), dtype=np.uint8)
            ends = np.arange(RECORDS) == RECORDS - 1
            steps = {"obs": obs[0], "next_obs": obs[1], "reward": rng.random(RECORDS), "terminated": ends}
            queue.write(rollstore.Batch(steps), group=number, version=number)
            with queue.lease(1, unit=Groups(), min_version=number) as lease:
                replay.write(lease.batch, episode=0)
            batch = replay.sample(RECORDS, strategy="prioritized", unit=NStep(2, 0.9))
            replay.update_priorities(batch.ids, rng.random(RECORDS))
            if number % 200 == 199:
                rollstore.open(settings, name="queue").close()
            due = max(due + 1 / pace, time.monotonic() - 1)
            if connection.poll(max(due - time.monotonic(), 0)):
                connection.send(number + 1)
                return


def stored_bytes(site):
    """Without the lines of JSONL, which are history."""
    if site.folder:
        total = 0
        for file in site.folder.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                total += file.stat().st_size if file.is_file() and file.suffix != ".jsonl" else 0
        return total
    if site.name == "redis":
        import redis

        with redis.Redis.from_url(site.server.url) as client:
            return sum(client.memory_usage(key, samples=0) or 0 for key in client.scan_iter())
    if site.name == "jsonl-s3":
        import s3fs

        system = s3fs.S3FileSystem(**site.server.storage_options, use_listings_cache=False)
        objects = system.find(site.server.bucket, detail=True)
        return sum(info["size"] for name, info in objects.items() if not name.endswith(".jsonl"))
    tables = site.server.folder / "data" / {"postgresql": "base", "mysql": "rollstore"}[site.name]
    return sum(file.stat().st_size for file in tables.rglob("*"))


def steady(site, seconds, looks=90):
    """How many rounds ran, and samples along the way. Through Ray, the actors count too."""
    ours, theirs = processes.Pipe()
    pace = _ROUNDS_PER_SECOND.get(site.name, 12)
    worker = processes.Process(target=work, args=(site.settings, pace, theirs), daemon=True)
    worker.start()
    theirs.close()
    try:
        ours.recv()
        watched = [psutil.Process(worker.pid)]
        watched += [site.actor_process(name) for name in ("queue", "replay") if site.in_ray]
        samples, began = [], time.monotonic()
        for look in range(1, looks + 1):
            time.sleep(max(began + seconds * look / looks - time.monotonic(), 0))
            memory = sum(process.memory_info().rss for process in watched)
            samples.append(Sample(memory, sum(process.num_fds() for process in watched), stored_bytes(site)))
        ours.send("stop")
        rounds = ours.recv()
        ours.poll(60)  # until it has closed its buffers and exited
        return rounds, samples
    finally:
        worker.kill()
        ours.close()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--site", choices=sites.NAMES, action="append")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--samples", action="store_true", help="print each sample too")
    arguments = parser.parse_args()
    keep_on_loopback()

    def run(site):
        rounds, samples = steady(site, 60 * arguments.minutes)
        middle, last, grew = growth(samples)
        lines = [
            f"{site.name}: {5 * rounds:,} entries, "
            f"{2 * rounds * RECORDS * RECORD_BYTES / _MB:.0f} MB written; "
            f"memory {middle.memory / _MB:.1f} -> {last.memory / _MB:.1f} MB, "
            f"descriptors {middle.descriptors} -> {last.descriptors}, "
            f"stored {middle.stored / _MB:.1f} -> {last.stored / _MB:.1f} MB: "
            + (f"{' and '.join(grew)} grew" if grew else "flat")
        ]
        print("\n  ".join(lines + [str(sample) for sample in samples if arguments.samples]), flush=True)
        return grew

    names = arguments.site or sites.NAMES
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(names)) as pool:
        ready = [stack.enter_context(sites.site(name, behind_proxy=False)) for name in names]
        return any(list(pool.map(run, ready)))


if __name__ == "__main__":
    sys.exit(main())
