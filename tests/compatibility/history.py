"""One buffer's history, with every kind of entry, and what a reader must find after it."""

import ml_dtypes
import numpy as np
import pytest

import rollstore
from rollstore.units import Episodes, Groups, NStep
from tests.support.helpers import Clock, assert_same, numbered, numbers, step

ODD = {
    "n": 0,
    "arrays": {
        "half": np.array([1.5, np.nan], ml_dtypes.bfloat16),
        "grid": np.arange(6, dtype=">i2").reshape(2, 3),
    },
    "values": [
        None,
        True,
        -0.0,
        float("inf"),
        2**70,
        1j,
        "é🙂",
        b"\0\xff",
        np.uint8(7),
        np.array(2.5),
        {3: []},
    ],
}
SETTINGS = {
    "capacity": 12,
    "subscriptions": ["default", "log"],
    "fields": {"tokens": "int32[*]"},
    "max_deliveries": 1,
    "group_timeout": 100,
    "max_uses": 50,
}


def play(settings, snapshot, compact):
    """Leaves records 0 and 2 to 13 stored, of which 3 and 8 are set aside. Each record's `n` is its id."""
    clock = Clock()
    rollstore.open(**SETTINGS, seed=0).snapshot(snapshot)
    rollstore.restore(snapshot, settings).close()
    with clock.open(settings, seed=0) as buffer, clock.open(settings) as silent:
        buffer.acquire()
        buffer.write(ODD, key="odd", priority=2.5, version=7)
        buffer.write(numbered(1, 2, 3, 4))
        buffer.take(2, subscription="log")
        first = buffer.lease(1)
        buffer.take(1)  # both subscriptions are done with 1
        buffer.lease(1).requeue(delay=5)
        silent.lease(2)
        first.requeue()
        buffer.write([{"n": 5, "tokens": [1, 2]}, {"n": 6, "tokens": [3]}], group="whole", version=[3, 4])
        buffer.write({"n": 7}, group="gone", group_size=2)
        buffer.delete([7])
        buffer.write({"n": 8}, group="late", group_size=2)
        buffer._handle.engine.session.beat()
        clock.now = 100
        assert numbers(buffer.set_aside()) == [3, 4, 8]
        if compact:
            buffer.compact()
        buffer.requeue([4])
        steps = [step(n, reward=n - 8.0, terminated=n == 11) | {"n": n} for n in (9, 10, 11, 12)]
        buffer.write(steps, episode=["a", 0, "a", 0])
        buffer.write({"n": 13, "reward": 0.0}, group="open", group_size=2)
        with pytest.raises(rollstore.WaitTimeoutError):
            buffer.write(numbered(90, 91), timeout=0.01)
        buffer.update_priorities([2], [9])
        buffer.sample(1, strategy="fifo")
        buffer.reconfigure(capacity=20, min_writers=2)
        buffer.release()
        buffer.snapshot(snapshot)


def check(buffer):
    stats = buffer.stats()
    assert (stats["settings"]["capacity"], stats["settings"]["max_uses"], stats["writers"]) == (20, 50, 0)
    stored = next(buffer.scan(99))
    assert numbers(stored) == stored.ids.tolist() == [0, 2, 3, 4, 5, 6, 9, 10, 11, 12, 13]
    assert_same(stored.records()[0], ODD)
    assert stored.priorities.tolist() == [2.5, 9] + [2.5] * 9
    assert stored.versions.tolist() == [7, -1, -1, -1, 3, 4, -1, -1, -1, -1, -1]
    assert stored.uses.tolist() == [3, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0]
    assert numbers(buffer.set_aside()) == [3, 8]
    assert numbers(buffer.sample(1, unit=Episodes(), timeout=0)) == [9, 11]
    windows = buffer.sample(3, strategy="lifo", unit=NStep(2, 0.5), min_version=8).select([1, 2])
    assert (numbers(windows), windows["reward"].tolist()) == ([11, 10], [3, 2 + 0.5 * 4])
    assert buffer.write(ODD, key="odd").tolist() == [0]
    assert buffer.write({"n": 14}, group="open", group_size=2).tolist() == [14]
    groups = buffer.take(99, unit=Groups(), partial=True, timeout=0)
    assert numbers(groups) == [0, 2, 4, 5, 6, 9, 10, 11, 12, 13, 14]
    assert groups.offsets.tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 9, 11]
    assert_same(groups.select([3, 4])["tokens"], [np.int32([1, 2]), np.int32([3])])
    assert numbers(buffer.take(2, subscription="log", timeout=0)) == [2, 3]
