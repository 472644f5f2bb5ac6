import numpy as np
import pytest

import rollstore
from rollstore.units import Episodes, Groups
from tests.support.helpers import in_thread, numbered, numbers, step


def test_records_are_stored_by_size_at_flush_and_on_exit(open_buffer):
    buffer, sizes = open_buffer(), []
    with buffer.writer(max_records=3, max_age=600) as writer:
        for number in range(4):
            writer.write({"n": number})
            sizes.append(len(buffer))
        writer.flush()
        writer.write({"n": 4})
        assert (sizes, len(buffer), buffer.stats()["writers"]) == ([0, 0, 3, 3], 4, 1)
    assert numbers(buffer.take(9)) == [0, 1, 2, 3, 4]
    with pytest.raises(rollstore.RollstoreError, match="`with` block"):
        writer.write({"n": 5})


def test_records_are_stored_by_age(open_buffer):
    buffer = open_buffer()
    with buffer.writer(max_age=0.01) as writer:
        writer.write({"n": 0})
        assert numbers(buffer.take(1, timeout=60)) == [0]


def test_bad_record_fails_at_once_and_spares_the_others(open_buffer):
    buffer, array = open_buffer(), np.zeros(1)
    with pytest.raises(rollstore.RecordError), buffer.writer(max_age=600) as writer:
        writer.write({"x": array})
        array += 1
        writer.write({"x": object()})
    assert buffer.take(9)["x"].tolist() == [[0]]


def test_joining_keeps_groups_episodes_and_defaults_apart(open_buffer):
    buffer = open_buffer()
    with buffer.writer(max_age=600) as writer:
        writer.write([step(0), step(1)], group="a", priority=5)
        writer.write(step(2), group="a", version=1)
        writer.write(step(3), episode=0)
        writer.write(step(4, terminated=True), episode=0)
    assert buffer.sample(1, unit=Episodes()).ids.tolist() == [3, 4]
    batch = buffer.take(9, unit=Groups())
    assert (batch.offsets.tolist(), batch.versions.tolist()) == ([0, 2, 3, 4, 5], [-1, -1, 1, -1, -1])
    assert batch.priorities.tolist() == [5] * 5


def test_joining_never_blocks_what_single_writes_would_not(open_buffer):
    buffer = open_buffer(capacity=4)

    def write():
        with buffer.writer(max_records=3, max_age=600) as writer:
            for number in range(12):
                writer.write({"n": number})

    writing = in_thread(write)
    assert [n for _ in range(3) for n in numbers(buffer.take(4, timeout=60))] == list(range(12))
    writing.result(60)


def test_flush_that_times_out_keeps_the_records(open_buffer):
    buffer = open_buffer(capacity=1)
    with buffer.writer(max_age=600) as writer:
        writer.write({"n": 0})
        writer.write({"n": 1})
        with pytest.raises(rollstore.WaitTimeoutError):
            writer.flush(timeout=0)
        assert numbers(buffer.take(1)) == [0]
    assert numbers(buffer.take(1)) == [1]


def test_write_that_can_never_fit_is_refused_at_once(open_buffer):
    buffer = open_buffer(capacity=2)
    with buffer.writer(max_age=600) as writer:
        with pytest.raises(rollstore.FullError, match="never fit"):
            writer.write(numbered(0, 1, 2))
        writer.write({"n": 3})
    assert numbers(buffer.take(2)) == [3]


def test_keyed_write_keeps_its_place_and_its_key(open_buffer):
    buffer = open_buffer()
    with buffer.writer(max_age=600) as writer:
        writer.write({"n": 0})
        writer.write({"n": 1}, key="k")
        writer.write({"n": 2}, key="k")
    assert numbers(buffer.take(9)) == [0, 1]
