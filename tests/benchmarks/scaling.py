"""How costs grow with the size of a buffer and with its history."""

import itertools
import time

import numpy as np

import rollstore
from rollstore.strategies import HighestPriority
from rollstore.units import Episodes, Groups, NStep, Slices
from tests.benchmarks import replay, replay_peers
from tests.benchmarks.measuring import Row, compare_costs, per_call
from tests.benchmarks.workloads import check_columns, small

_STRATEGIES = ["fifo", "lifo", "uniform", "prioritized", "highest_priority", "least_used"]


class _Stream:
    """A full buffer in which each measured batch follows a write, so that index upkeep is counted."""

    def __init__(self, capacity, linked_by):
        self.buffer = rollstore.open(capacity=capacity, on_full="evict", seed=0)
        self._linked_by, self._written, self._rng = linked_by, 0, np.random.default_rng(0)
        for _ in range(capacity // 10_000):
            self._write(10_000)

    def _write(self, count):
        numbers = np.arange(self._written, self._written + count)
        self._written += count
        links = {"episode": {"episode": 0}, "group": {"group": numbers // 4}, None: {}}[self._linked_by]
        batch = rollstore.Batch(small(numbers % 1_000_000))
        self.buffer.write(batch, priority=self._rng.uniform(0.1, 2, count), **links)

    def step(self, n, strategy, unit):
        self._write(64)
        batch = self.buffer.sample(n, strategy=strategy, unit=unit)
        self.buffer.update_priorities(batch.ids, self._rng.uniform(0.1, 2, len(batch)))
        return batch


def _check_observations(batch):
    assert (batch["obs"][..., 1] == batch["obs"][..., 0] + 1).all()


def _reads(rounds):
    plans = {
        None: [(name, 256, name, None) for name in _STRATEGIES],
        "episode": [
            ("NStep(3)", 256, "prioritized", NStep(3, 0.99)),
            ("Slices(16)", 16, "uniform", Slices(16)),
            ("Episodes", 4, "uniform", Episodes()),
        ],
        "group": [("Groups", 64, HighestPriority(0.1), Groups())],
    }
    for linked_by, reads in plans.items():
        streams = [_Stream(capacity, linked_by) for capacity in (1_000_000, 100_000)]
        for label, *read in reads:
            calls = [per_call(lambda s=s, read=read: s.step(*read), 60, _check_observations) for s in streams]
            work = f"Write, read and update with {label}, 1,000,000 records"
            yield compare_costs(work, "100,000 records", "µs", *calls, 2, rounds)


def _ten_times_s(rounds):
    calls = [
        replay.operations(replay.filled(replay_peers.Rollstore, size * replay.CAPACITY)) for size in (10, 1)
    ]
    for name in ("write 1", "write 256", "sample 256", "prioritized sample 256 and update"):
        work = f"S {name}, 10,000,000 records"
        yield compare_costs(work, "1,000,000 records", "µs", calls[0][name], calls[1][name], 2, rounds)


def _reopening(folder):
    """The time depends on how long ago the last checkpoint was, so it is the mean over a whole cycle."""
    path, batch, written = (
        folder / "history.db",
        rollstore.Batch(small(np.arange(256))),
        itertools.count(0, 256),
    )

    def reopen_after(total):
        while next(written) < total:
            buffer.write(batch)
        start = time.perf_counter()
        with rollstore.open(path) as again:
            assert len(again) == replay.CAPACITY
            elapsed = time.perf_counter() - start
            check_columns(again.sample(8), small)
        return elapsed * 1e3

    with rollstore.open(path, capacity=replay.CAPACITY, on_full="evict") as buffer:
        early, late = (
            np.mean([reopen_after(total + extra) for extra in range(1000, 256_000, 12_800)])
            for total in (1_000_000, 10_000_000)
        )
    work = "Reopening 1,000,000 records on SQLite after 10,000,000 writes"
    return Row(work, "after 1,000,000", "ms", [late], [early], 2, is_cost=True)


def run(folder, rounds):
    yield from _reads(rounds)
    yield from _ten_times_s(rounds)
    yield _reopening(folder)
