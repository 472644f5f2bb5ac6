"""One buffer's history with all that format 2 adds, and what a reader must find after it.

Each record's `n` is its id, and so is its reward unless the history says otherwise.
"""

import contextlib
from unittest import mock

import numpy as np
import pytest

import rollstore
from rollstore._engine.compaction import Compaction
from rollstore._engine.repacking import Repacking
from rollstore.units import Groups, NStep
from tests.support.helpers import Clock, assert_same, eventually, in_thread, numbers

SETTINGS = {"capacity": 60, "subscriptions": ["default", "scorer"], "group_timeout": 100}
SCREENS = np.arange(64 * 40, dtype=np.uint16).reshape(40, 8, 8) // 32


def record(n, **fields):
    return {"n": n, "tokens": np.arange(n % 3 + 1), "reward": float(n)} | fields


def unscored(n):
    return {"n": n, "tokens": np.arange(n % 3 + 1)}


def pixels(n):
    """Stacks that overlap, and blobs that the records of a write share."""
    images = [SCREENS[0], b"blob" * 30, "é" * 50]
    return record(n, obs=SCREENS[n : n + 2], next_obs=SCREENS[n + 1 : n + 3], images=images)


def wide(n, name, size):
    return record(n, **{name: np.arange(size // 8 + 1) // 200 + n})


def step(n):
    return record(n, state=np.float32([n]), terminated=False)


STORED = {
    2: unscored(2),
    **{n: record(n, reward=1.0) for n in (3, 4)},
    **{n: record(n) for n in (5, 6, 7, 8, 9, 10, 11, 12)},
    **{n: step(n) for n in (13, 14, 15)},
    **{n: record(n) for n in (17, 18)},
    **{n: wide(n, "row", 4096) for n in (19, 20)},
    **{n: wide(n, "heavy", 8192) for n in (21, 22)},
    **{n: pixels(n) for n in range(23, 29)},
    29: wide(29, "heavy", 8192),
    31: record(31),
    32: record(32),
}


class DropsBlindSteps:
    def rollstore_before_write(self, batch):
        return batch.select(batch["n"] >= 0)


def play(settings, snapshot, compact):
    clock = Clock()
    with clock.open(settings, seed=0, label="first", **SETTINGS) as buffer:
        buffer.acquire()
        _update(buffer, clock)
        _mark_and_choose(buffer)
        _set_aside(buffer, clock)
        with clock.open(settings, label="second", hooks=[DropsBlindSteps()]) as hooked:
            hooked.write([step(13), step(14), step(-1), step(15)], episode=("env", 0))
        buffer.write(record(16), group="retried", group_size=2, attempt=1)
        with buffer.reserve(3) as room:
            room.write([record(17), record(18)], group="retried", group_size=2, attempt=2)
            _store_large_values(buffer)
            with _discarded_while_parked(buffer):
                if compact:
                    _compact(buffer)
            room.write(record(32, reward=0.0), key="last")
        buffer.update([32], {"reward": [32.0]})
        buffer.snapshot(snapshot)


def _update(buffer, clock):
    """Records 0 to 2 date from format 1. Nobody ever scores 2."""
    buffer.write([unscored(n) for n in range(3)], version=3)
    buffer.reconfigure(indexed=["reward", "tokens"], wait_for={"default": ["reward"]}, min_group_size=2)
    buffer.lease(1, subscription="scorer").requeue(update={"tokens": [[7, 8, 9]]}, version=1)
    buffer.lease(2, subscription="scorer").ack(update={"reward": [0.0, 1.0]})
    buffer.take(1, subscription="scorer")
    buffer.release()
    clock.now += 50
    assert numbers(buffer.set_aside()) == [2]
    buffer.acquire()


def _mark_and_choose(buffer):
    """The mark "start" keeps 0, 1 and 3 to 7, of which 3 and 4 were uniform and 7 was stale."""
    buffer.mark("start")
    buffer.mark("gone", "scorer")
    buffer.unmark("gone")
    buffer.take(2)
    assert buffer.rewind("start") == 2
    assert numbers(buffer.take(2, budget={"tokens": 3})) == [0]
    buffer.write([STORED[3], STORED[4]], group="uniform", version=4)
    buffer.write([record(5), record(6)], group="varied", version=5)
    assert numbers(buffer.take(2, unit=Groups(varied="reward"))) == [1, 5, 6]
    buffer.write(record(7), version=0)
    with pytest.raises(rollstore.WaitTimeoutError):
        buffer.take(1, min_version=4, where={"reward": 7.0}, timeout=0)


def _set_aside(buffer, clock):
    """8 is held for too long, 9 is of discarded weights, and 12 is alone. 10 and 11 make a group."""
    buffer.reconfigure(max_deliveries=1, max_lease_seconds=10)
    with buffer.writer() as writer:  # which makes up a key
        writer.write(record(8))
    held = buffer.lease(1)
    clock.now += 11
    assert numbers(buffer.set_aside()) == [2, *numbers(held.batch)]
    buffer.reconfigure(max_deliveries=None)
    buffer.write(record(9), version=9)
    buffer.rewind(max_version=8)
    buffer.write([record(10), record(11), record(12)], group=["short", "short", "alone"], group_size=3)
    clock.now += 100
    assert numbers(buffer.set_aside()) == [2, 8, 9, 12]


def _store_large_values(buffer):
    buffer.write([STORED[19], STORED[20]])  # with a checksum for each record
    buffer.write([STORED[21], STORED[22]])  # in a chunk of its own, where the backend allows it
    for first, method in ((23, None), (25, "lz4"), (27, "zstd")):
        buffer.reconfigure(frames={"obs": 0, "images": None}, compress=method)
        buffer.write([pixels(first), pixels(first + 1)])
    buffer.write([STORED[29], wide(30, "heavy", 8192)])
    with mock.patch.object(Repacking, "spare_bytes", -(2**40)):
        buffer.delete([30])


@contextlib.contextmanager
def _discarded_while_parked(buffer):
    buffer.reconfigure(capacity=1)
    written = in_thread(buffer.write, record(31), version=9)
    eventually(lambda: buffer.stats()["waiting_writes"])
    buffer.rewind(max_version=8)
    yield
    buffer.reconfigure(capacity=SETTINGS["capacity"])
    assert written.result().tolist() == [31]


def _compact(buffer):
    """Without the usual margin of old entries, so that a reader has to start from the checkpoint."""
    with mock.patch.object(Compaction, "trim", lambda self, covers: self._backend.trim(covers)):
        buffer.compact()


def check(buffer):
    stats, stored = buffer.stats(), buffer.get(range(40))
    settings = stats["settings"]
    assert (settings["indexed"], settings["wait_for"]) == (["reward", "tokens"], {"default": ["reward"]})
    assert (settings["frames"], settings["compress"]) == ({"obs": 0, "images": None}, "zstd")
    assert (settings["min_group_size"], settings["max_lease_seconds"]) == (2, 10)
    assert (stats["reserved"], stats["totals"]["filtered"]) == (0, 2)
    assert stored.ids.tolist() == list(STORED)
    assert_same(stored.records(), list(STORED.values()))
    assert stored.versions.tolist()[:9] == [3, 4, 4, 5, 5, 0, -1, 9, -1]
    assert {name: mark["subscriptions"] for name, mark in stats["marks"].items()} == {"start": ["default"]}
    assert numbers(buffer.set_aside()) == [2, 8, 9, 12, 31]
    assert numbers(next(buffer.scan(9, where={"tokens": 3, "reward": {">": 15}}))) == [17, 20, 23, 26, 29, 32]
    buffer.acquire()
    windows = buffer.sample(1, unit=NStep(2, 0.5), where={"reward": [13.0, 14.0]}, timeout=0)
    assert (numbers(windows), windows["reward"].tolist()) == ([13], [13 + 0.5 * 14])
    with pytest.raises(rollstore.WaitTimeoutError):  # no window spans the gap
        buffer.sample(1, unit=NStep(2, 0.5), where={"reward": 14.0}, timeout=0)

    assert buffer.write(record(32), key="last").tolist() == [32]
    buffer.write(record(33), group="retried", attempt=1)
    assert buffer.stats()["dropped"]["default"]["late"] == 1
    groups = buffer.take(5, unit=Groups(), timeout=0)
    assert (numbers(groups), groups.offsets.tolist()) == ([10, 11, 13, 14, 15, 17, 18], [0, 2, 3, 4, 5, 7])
    assert buffer.rewind("start") == 14
    again = buffer.take(7, timeout=0)
    assert (numbers(again), again.versions.tolist()[:2]) == ([0, 1, 3, 4, 5, 6, 7], [1, 3])
    assert_same(again.records()[:2], [record(0, tokens=[7, 8, 9]), record(1)])
