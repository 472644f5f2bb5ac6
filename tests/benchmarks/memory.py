"""Peak memory, each figure from a process of its own."""

import numpy as np

import rollstore
from tests.benchmarks import import_memory, replay_peers
from tests.benchmarks.measuring import Row, in_new_process, peak_megabytes
from tests.benchmarks.workloads import S_BYTES, check_columns, small

RECORDS = 450_000


def _growth_while_filling(kind):
    kind(1000, small([0])).write(small(np.arange(1000)))  # loads the code
    before = peak_megabytes()
    buffer = kind(RECORDS, small([0]))
    for start in range(0, 2 * RECORDS, 250):
        buffer.write(small(np.arange(start, start + 250)))
        check_columns(buffer.sample(32), small)
    return peak_megabytes() - before


def _growth_while_sampling(path, cache_bytes):
    # Pages of a mapped file would count, although they are the system's own cache.
    with rollstore.open(path, cache_bytes=cache_bytes, options={"mmap_bytes": 0}) as buffer:
        before = peak_megabytes()
        for _ in range(60):
            check_columns(buffer.sample(256), small)
        return peak_megabytes() - before


def run(folder, rounds):
    ours, cpprb = (
        in_new_process(_growth_while_filling, kind) for kind in (replay_peers.Rollstore, replay_peers.Cpprb)
    )
    work = "Memory for 450,000 S records, full and evicting"
    yield Row(work, "the payload", "MB", [ours], [RECORDS * S_BYTES / 1e6], 1.4, is_cost=True)
    yield Row(work, "cpprb", "MB", [ours], [cpprb], is_cost=True)

    cache, path = 32_000_000, folder / "large.db"
    with rollstore.open(path) as buffer:
        for _ in range(10 * cache // S_BYTES // 10_000 + 1):
            buffer.write(rollstore.Batch(small(np.arange(10_000))))
    growth = in_new_process(_growth_while_sampling, path, cache)
    yield Row("Memory to sample 320 MB on SQLite", "cache_bytes", "MB", [growth], [cache / 1e6], is_cost=True)

    for count, bound in ((RECORDS, 300), (10 * RECORDS, 700)):
        peak = import_memory.measure(count, folder) / 1e6
        yield Row(
            f"Peak memory to import {count:,} S records into SQLite",
            "the bound",
            "MB",
            [peak],
            [bound],
            1,
            True,
        )
