import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import rollstore
from tests.ray_adapter.tools import PATIENCE, kill_actor, numbered, numbers_of, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


def test_ten_kills_lose_and_duplicate_no_acknowledged_write(in_ray, tmp_path):
    first = in_ray(f"sqlite:///{tmp_path}/buffer.db", capacity=40, min_writers=2, lease_seconds=3600)
    written, taken, stop = [], [], threading.Event()

    def write(start):
        with pickle.loads(pickle.dumps(first)) as buffer:
            buffer.acquire()
            for number in itertools.count(start, 3):
                buffer.write(numbered(range(number, number + 3)))
                written.extend(range(number, number + 3))
                if stop.is_set():
                    break
            buffer.release()

    def read():
        with pickle.loads(pickle.dumps(first)) as buffer, pytest.raises(rollstore.EndOfStream):
            while True:
                taken.extend(numbers_of(buffer.take(4, timeout=2 * PATIENCE)))

    with ThreadPoolExecutor(4) as threads:
        workers = [
            threads.submit(write, 0),
            threads.submit(write, 10**9),
            *(threads.submit(read) for _ in "ab"),
        ]
        try:
            for _ in range(10):
                goal = len(taken) + 100  # more than can have been on its way at the last kill
                wait_until(lambda goal=goal: len(taken) >= goal or any(w.done() for w in workers))
                kill_actor(in_ray.name)
        finally:
            stop.set()
        for worker in workers:
            worker.result(2 * PATIENCE)
    assert len(written) >= 1000
    assert sorted(taken) == sorted(written)


def test_leases_writers_and_episodes_carry_on_after_a_restart(in_ray, tmp_path):
    buffer = in_ray(f"duckdb:///{tmp_path}/buffer.duckdb")
    buffer.acquire()
    buffer.write(numbered([0, 1]))
    lease = buffer.lease(2)
    buffer.write({"number": 2}, episode="e")
    kill_actor(in_ray.name)
    buffer.write({"number": 3, "terminated": True}, episode="e")
    lease.ack()
    assert buffer.release() == 0
    assert numbers_of(buffer.take(1, unit="episodes", timeout=0)) == [2, 3]
    with pytest.raises(rollstore.EndOfStream):
        buffer.take(1, timeout=0)


def test_a_restarted_queue_reports_lost_records_and_never_looks_empty(in_ray):
    buffer = in_ray()
    buffer.write(numbered([0]))
    kill_actor(in_ray.name)
    for call in (lambda: len(buffer), lambda: buffer.write({"number": 1}), in_ray, in_ray):
        with pytest.raises(rollstore.BackendError, match=r"are lost.*rollstore\.shutdown"):
            call()
    assert rollstore.shutdown(name=in_ray.name)
