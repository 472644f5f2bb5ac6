"""The features for language models in one story, for each way of reaching a buffer."""

import time

import numpy as np
import pytest

import rollstore
from rollstore.strategies import Near, Sorted
from rollstore.units import Groups
from tests.support.helpers import in_thread

SETTINGS = {"indexed": ["tokens", "reward"], "capacity": 64}


def rollouts(length, *rewards):
    return [{"tokens": np.zeros(length, np.int32), "reward": reward} for reward in rewards]


def lengths(batch):
    return batch.lengths("tokens").tolist()


def check_reads_and_attempts(queue):
    waiting = in_thread(
        queue.take,
        99,
        unit=Groups(varied="reward"),
        strategy=Sorted("tokens"),
        budget={"tokens": 15},
        timeout=60,
    )
    queue.write(rollouts(9, 0), group="retried", group_size=2, attempt=1)
    queue.write(rollouts(3, 0, 1), group="retried", group_size=2, attempt=2)
    queue.write(rollouts(9, 1), group="retried", group_size=2, attempt=1)
    queue.write(rollouts(1, 1, 1), group="uniform")
    queue.write(rollouts(4, 0, 1), group="second")
    time.sleep(0.2)
    assert not waiting.done()
    queue.write(rollouts(5, 0, 1), group="too long")
    assert lengths(waiting.result(5)) == [3, 3, 4, 4]
    dropped = queue.stats()["dropped"]["default"]
    assert (dropped["replaced"], dropped["late"], dropped["filtered"]) == (1, 1, 2)
    for length in (7, 6, 8):
        queue.write(rollouts(length, 0))
    assert lengths(queue.sample(3, strategy=Near("tokens", 7.1))) == [7, 8, 6]
    for strategy in ("uniform", "prioritized", Near("tokens", 7, temperature=0.5)):
        assert sorted(lengths(queue.sample(5, strategy=strategy, distinct=True))) == [5, 5, 6, 7, 8]
    queue.lease(5).requeue(update={"reward": [0] * 5}, version=3)
    assert queue.take(5).versions.tolist() == [3] * 5


def check_reserved_room(worker, other):
    with worker.reserve(64) as room:
        with pytest.raises(rollstore.WaitTimeoutError):
            other.reserve(1, timeout=0)
        room.write(rollouts(1, 0, 1), timeout=0)
        assert other.stats()["reserved"] == 62
    worker.reserve(62, timeout=0)
    waiting = in_thread(other.reserve, 62, timeout=60)
    worker.close()
    assert waiting.result(60).left == 62
