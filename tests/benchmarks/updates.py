"""Updates, reads of some fields, and filters."""

import itertools

import numpy as np
import psutil

import rollstore
from rollstore import Batch
from tests.benchmarks.measuring import Row, compare_costs, per_call
from tests.benchmarks.workloads import atari, check_columns, long, small

CAPACITY = 1_000_000


def filled(extra, **settings):
    buffer = rollstore.open(capacity=CAPACITY, on_full="evict", seed=0, **settings)
    for numbers in np.split(np.arange(CAPACITY), 20):
        buffer.write(Batch(small(numbers) | extra(numbers)))
    return buffer


def updating(rounds):
    buffer = filled(lambda numbers: {"state": np.zeros((len(numbers), 64), np.float32)})
    draws = itertools.cycle([buffer.sample(256).ids for _ in range(500)])

    def update():
        ids = next(draws)
        buffer.update(ids, {"state": states})
        return ids

    def check(ids):
        assert buffer.get(ids, ["state"])["state"].all()

    states = np.ones((256, 64), np.float32)
    calls = per_call(update, 500, check), per_call(lambda: buffer.sample(256), 500)
    return compare_costs("Update float32[64] in 256 S records", "sample 256", "µs", *calls, 3, rounds)


def filtering(rounds):
    buffer, turns = filled(lambda numbers: {"task": numbers % 10}, indexed=["task"]), itertools.count()

    def write_and_sample(where):
        numbers = np.arange(8) + next(turns) % 1000
        buffer.write(Batch(small(numbers) | {"task": numbers % 10}))
        return buffer.sample(256, where=where)

    def check(batch):
        check_columns(batch, small)
        assert (batch["task"] == 3).all()

    calls = (
        per_call(lambda: write_and_sample({"task": 3}), 300, check),
        per_call(lambda: write_and_sample(None), 300),
    )
    return compare_costs("S write 8, sample 256 where a tenth match", "no filter", "µs", *calls, 3, rounds)


def moved(counter, action):
    """The megabytes that pass through this process's system calls."""
    before = getattr(psutil.Process().io_counters(), counter)
    action()
    return (getattr(psutil.Process().io_counters(), counter) - before) / 1e6


def adding_rewards(folder):
    with rollstore.open(folder / "long.db") as buffer:
        ids = [buffer.write([long(n) for n in range(start, start + 64)]) for start in range(0, 2048, 64)]
        size = buffer.stats()["bytes"] / 1e6
    with rollstore.open(folder / "long.db") as buffer:
        written = moved("write_chars", lambda: [buffer.update(each, {"score": each * 0.5}) for each in ids])
        assert all((batch["score"] == batch["reward"] / 2).all() for batch in buffer.scan(256))
    return Row(
        "Written to add a reward to L records in 64s, SQLite",
        "the records",
        "MB",
        [written],
        [size],
        0.05,
        True,
    )


def scanning_rewards(folder):
    with rollstore.open(folder / "atari.db") as buffer:
        for start in range(0, 2048, 64):
            buffer.write(Batch(atari(np.arange(start, start + 64))))
        size = buffer.stats()["bytes"] / 1e6
    rewards = []
    with rollstore.open(folder / "atari.db") as buffer:
        read = moved(
            "read_chars", lambda: rewards.extend(b["reward"] for b in buffer.scan(256, fields=["reward"]))
        )
    assert np.concatenate(rewards).tolist() == list(range(2048))
    return Row("Read to scan the reward of A records, SQLite", "the records", "MB", [read], [size], 0.1, True)


def run(folder, rounds):
    return [updating(rounds), filtering(rounds), adding_rewards(folder), scanning_rewards(folder)]
