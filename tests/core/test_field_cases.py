"""Faults that users of other buffers have met, on every backend, with threads and with coroutines."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import rollstore
from tests.support.helpers import (
    assert_same,
    eventually,
    in_thread,
    numbered,
    numbers,
    open_as,
    spawn,
    until_waiting,
)


@pytest.fixture(params=["sync", "async"])
def api(request):
    return request.param


@pytest.fixture
def open_any(api, every_storage, opened):
    return lambda **settings: opened(open_as(api, every_storage, **settings))


def test_timeout_says_how_many_there_were_and_takes_nothing(open_any):
    buffer = open_any()
    buffer.write(numbered(0, 1, 2))
    with pytest.raises(rollstore.WaitTimeoutError, match="3 of 4"):
        buffer.take(4, timeout=0.05)
    assert numbers(buffer.take(3, timeout=0)) == [0, 1, 2]


def test_one_of_two_waiting_readers_gets_the_whole_batch(open_any):
    buffer = open_any()
    readers = [in_thread(buffer.take, 4) for _ in range(2)]
    until_waiting(buffer, 2)
    for number in range(4):
        buffer.write({"n": number})
    eventually(lambda: any(reader.done() for reader in readers))
    buffer.write(numbered(4, 5, 6, 7))
    assert sorted(numbers(reader.result(60)) for reader in readers) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_ended_stream_gives_what_is_left_and_then_ends(open_any):
    buffer = open_any()
    buffer.acquire()
    buffer.write(numbered(*range(5)))
    buffer.release()
    assert [numbers(buffer.take(4)), numbers(buffer.take(4))] == [[0, 1, 2, 3], [4]]
    with pytest.raises(rollstore.EndOfStream):
        buffer.take(4)


def test_end_of_stream_wakes_blocked_readers_and_writers(open_any):
    buffer = open_any(capacity=4)
    buffer.acquire()
    buffer.write(numbered(0, 1, 2))
    reader, writer = in_thread(buffer.take, 4), in_thread(buffer.write, numbered(3, 4))
    until_waiting(buffer, 2)
    buffer.release()
    assert numbers(reader.result(60)) == [0, 1, 2]
    assert isinstance(writer.exception(60), rollstore.EndedError)
    assert len(buffer) == 0


def test_failed_write_delivers_nothing(open_any):
    buffer = open_any()
    with pytest.raises(rollstore.RecordError, match="record 1, field 'n'"):
        buffer.write([{"n": 0}, {"n": object()}])
    buffer.acquire()
    buffer.release()
    with pytest.raises(rollstore.EndedError):
        buffer.write({"n": 1})
    with pytest.raises(rollstore.EndOfStream):
        buffer.take(1)


def test_dtypes_and_bits_come_back(open_any):
    buffer = open_any()
    records = [
        {"pixels": np.uint8([0, 255]), "half": np.float16([0.1]), "big": 2**53 + 1, "reward": reward}
        for reward in (0, 0.5)
    ]
    for record in records:
        buffer.write(record)
    batch = buffer.take(2)
    assert_same(batch.records(), records)
    assert batch["reward"].tolist() == [0, 0.5]
    assert batch["big"].tolist() == [2**53 + 1] * 2


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: [{"deep": array}, "ragged"]])
def test_buffer_shares_no_memory_with_the_caller(open_any, wrap):
    def inner(value):
        return value[0]["deep"] if isinstance(value, list) else value

    buffer, array = open_any(), np.zeros(3)
    buffer.write({"x": wrap(array)})
    array += 1
    for _ in range(3):  # from storage, and then from the cache
        read = inner(buffer.sample(1)["x"][0])
        assert read.tolist() == [0, 0, 0]
        read += 2
    assert inner(buffer.take(1)["x"][0]).tolist() == [0, 0, 0]


def test_reader_never_sees_a_half_written_record(open_any):
    buffer, done = open_any(capacity=8, on_full="evict"), threading.Event()

    def write():
        try:
            for k in range(60):
                buffer.write({"a": np.full(500, k), "b": np.full(7, k), "k": k})
        finally:
            done.set()

    writer = in_thread(write)
    while True:
        batch = buffer.sample(16, timeout=60)
        assert (batch["a"] == batch["k"][:, None]).all() and (batch["b"] == batch["k"][:, None]).all()
        if done.is_set():
            break
    writer.result()


def test_buffers_in_one_storage_are_independent(api, shared_storage, opened):
    name = shared_storage.get("name", "a")
    first, second = (opened(open_as(api, shared_storage, name=each)) for each in (name, name.upper() + "'"))
    first.write(numbered(0, 1))
    second.write(numbered(2, 3))
    assert numbers(first.take(2)) == [0, 1]
    first.compact()
    assert numbers(second.take(2, timeout=0)) == [2, 3]


def test_two_writers_and_two_readers_deliver_each_record_once(api, shared_storage, opened):
    def write(buffer, start):
        for first in range(start, start + 200, 10):
            buffer.write(numbered(*range(first, first + 10)))
        buffer.release()

    def read(buffer):
        seen = []
        with pytest.raises(rollstore.EndOfStream):
            while True:
                seen += numbers(buffer.take(8, timeout=120))
        return seen

    handles = [opened(open_as(api, shared_storage)) for _ in range(4)]
    for writer in handles[:2]:
        writer.acquire()
    work = [in_thread(write, handles[0], 0), in_thread(write, handles[1], 200)]
    seen = [in_thread(read, reader) for reader in handles[2:]]
    assert sorted(seen[0].result(200) + seen[1].result(200)) == list(range(400))
    assert [each.result() for each in work] == [None, None]


def _die_holding_a_lease(api, storage):
    buffer = open_as(api, storage)
    buffer.lease(2).ack()
    buffer.lease(2)
    os.kill(os.getpid(), signal.SIGKILL)


def _die_waiting(api, storage):
    buffer = open_as(api, storage)
    in_thread(buffer.take, 4)
    until_waiting(buffer)
    time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


def _run_until_killed(target, *args):
    process = spawn.Process(target=target, args=args)
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL


def _closed_for_another_process(storage, records):
    with rollstore.open(storage, lease_seconds=1) as buffer:
        buffer.write(records)


def test_reader_killed_while_waiting_takes_nothing(api, shared_storage, opened):
    _closed_for_another_process(shared_storage, numbered(0, 1))
    _run_until_killed(_die_waiting, api, shared_storage)
    buffer = opened(open_as(api, shared_storage))
    buffer.write(numbered(2, 3))
    assert numbers(buffer.take(4, timeout=0)) == [0, 1, 2, 3]


def test_killed_readers_lease_is_delivered_again_ahead_of_newer_records(api, shared_storage, opened):
    _closed_for_another_process(shared_storage, numbered(*range(8)))
    _run_until_killed(_die_holding_a_lease, api, shared_storage)
    assert opened(open_as(api, shared_storage)).take(6, timeout=60).ids.tolist() == [2, 3, 4, 5, 6, 7]


def test_reopening_needs_neither_ray_nor_torch(api, tmp_path):
    import ml_dtypes

    url = f"sqlite:///{tmp_path}/buffer.db"
    buffer = open_as(api, url)
    buffer.write({"x": np.array([1.5, -2], ml_dtypes.bfloat16), "text": "é"})
    buffer.close()
    program = (
        "import sys; sys.modules['ray'] = sys.modules['torch'] = None; import rollstore\n"
        f"(record,) = rollstore.open({url!r}).take(1).records()\n"
        "print(record['x'].dtype, record['x'].tolist(), ascii(record['text']))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True)
        == "bfloat16 [1.5, -2.0] '\\xe9'\n"
    )
