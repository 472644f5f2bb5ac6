import logging
import pickle

import pytest

import rollstore
from rollstore import ConfigError, EndOfStream, FullError, LeaseLostError, WaitTimeoutError
from tests.support.helpers import Clock, eventually, in_thread, numbered, numbers, until_waiting


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def open_timed(clock, tmp_path, opened):
    return lambda **settings: opened(clock.open(tmp_path / "buffer.db", **settings))


def test_ids_count_up_and_are_never_reused(open_buffer):
    buffer = open_buffer()
    assert buffer.write(numbered(0, 1)).tolist() == [0, 1]
    buffer.take(2)
    assert buffer.write({"n": 2}).tolist() == [2]
    assert buffer.write([]).tolist() == []


def test_empty_buffer_is_truthy(open_buffer):
    assert open_buffer() and len(open_buffer()) == 0


def test_leased_records_count_but_go_to_nobody_else(open_buffer):
    buffer = open_buffer()
    buffer.write(numbered(0, 1, 2))
    lease = buffer.lease(2)
    assert (len(buffer), numbers(buffer.take(1))) == (3, [2])
    lease.ack()
    lease.ack()
    assert len(buffer) == 0


def test_exception_in_the_block_gives_the_records_back_in_their_place(open_buffer):
    buffer = open_buffer()
    buffer.write(numbered(0, 1, 2))
    with pytest.raises(ZeroDivisionError), buffer.lease(2):
        raise ZeroDivisionError
    batch = buffer.take(3, timeout=0)
    assert (numbers(batch), batch.uses.tolist()) == ([0, 1, 2], [2, 2, 1])


def test_record_that_keeps_failing_is_set_aside_and_can_be_requeued(open_buffer):
    buffer = open_buffer(max_deliveries=2, capacity=1)
    buffer.write({"n": 0})
    buffer.lease(1).requeue()  # neither this nor an interrupt is a failure
    for error in (KeyboardInterrupt, ValueError, ValueError):
        with pytest.raises(error), buffer.lease(1, timeout=0):
            raise error
    assert (len(buffer), numbers(buffer.set_aside())) == (0, [0])
    buffer.write({"n": 1}, timeout=0)
    assert buffer.requeue([0, 1, 99]) == 1
    assert numbers(buffer.take(2, timeout=0)) == [0, 1]


def test_record_without_a_required_field_is_stored_set_aside(open_buffer):
    buffer = open_buffer(required_fields=["reward"])
    buffer.write([{"n": 0, "reward": None}, {"n": 1, "reward": 0.0}, {"n": 2}])
    assert (numbers(buffer.set_aside()), set(numbers(buffer.sample(20)))) == ([0, 2], {1})


def test_delayed_requeue_comes_back_after_the_delay(open_timed, clock):
    buffer = open_timed()
    buffer.write(numbered(0, 1))
    buffer.lease(1).requeue(delay=5)
    clock.now = 4.9
    assert numbers(buffer.take(2, partial=True, timeout=0)) == [1]
    clock.now = 5
    assert numbers(buffer.take(1, timeout=0)) == [0]


def test_waiting_reader_wakes_when_a_delay_ends(open_buffer):
    buffer = open_buffer()
    buffer.acquire()
    buffer.write({"n": 0})
    buffer.release()
    buffer.lease(1).requeue(delay=0.05)
    assert numbers(buffer.take(1, timeout=60)) == [0]


def test_silent_handle_loses_its_lease_and_cannot_acknowledge(open_timed, clock):
    first, second = open_timed(), open_timed()
    first.write(numbered(0, 1, 2))
    lost, also_lost = first.lease(1), first.lease(1)
    assert len(second) == 3
    clock.now = 29
    with pytest.raises(WaitTimeoutError, match="2 records are leased"):
        second.take(2, timeout=0)
    clock.now = 30
    assert numbers(second.take(1, timeout=0)) == [0]
    held = first.lease(1)
    with pytest.raises(LeaseLostError):
        first.ack(held, lost)
    with pytest.raises(LeaseLostError):
        also_lost.requeue()
    assert len(second) == 2
    held.ack()
    assert numbers(second.take(1, timeout=0)) == [2]


def test_live_handle_keeps_its_lease_for_longer_than_lease_seconds(open_sqlite):
    holder, other = open_sqlite(lease_seconds=2), open_sqlite()
    holder.write({"n": 0})
    lease = holder.lease(1)
    with pytest.raises(WaitTimeoutError):
        other.take(1, timeout=3)
    lease.ack()


def test_closing_gives_leases_back_and_releases(open_sqlite):
    first, second = open_sqlite(), open_sqlite()
    first.acquire()
    first.write({"n": 0})
    first.lease(1)
    first.close()
    assert numbers(second.take(5, timeout=0)) == [0]
    with pytest.raises(rollstore.RollstoreError, match="closed"):
        first.write({"n": 1})


def test_closing_wakes_the_handles_own_waiting_calls(open_buffer):
    buffer = open_buffer()
    reader = in_thread(buffer.take, 1)
    until_waiting(buffer)
    buffer.close()
    assert "closed" in str(reader.exception(60))


def test_lease_belongs_to_its_handle(open_sqlite):
    first, second = open_sqlite(), open_sqlite()
    first.write({"n": 0})
    with pytest.raises(ConfigError, match="handle that took it"):
        second.ack(first.lease(1))


def test_each_subscription_gets_every_record_once(open_buffer):
    buffer = open_buffer(subscriptions=["train", "log"])
    buffer.write(numbered(0, 1))
    assert (numbers(buffer.take(2, subscription="train")), len(buffer)) == ([0, 1], 2)
    assert (numbers(buffer.take(1, subscription="log")), len(buffer)) == ([0], 1)
    with pytest.raises(ConfigError, match="did you mean 'train'"):
        buffer.take(1, subscription="trian")
    buffer.reconfigure(subscriptions=["train"])
    assert len(buffer) == 0


def test_consumed_records_are_kept_and_are_first_to_make_room(open_buffer):
    buffer = open_buffer(keep_consumed=True, capacity=3)
    buffer.write(numbered(0, 1, 2))
    buffer.take(1, strategy="lifo")
    assert numbers(next(buffer.scan(9))) == [0, 1, 2]
    buffer.write({"n": 3}, timeout=0)
    assert numbers(next(buffer.scan(9))) == [0, 1, 3]
    with pytest.raises(WaitTimeoutError):
        buffer.write({"n": 4}, timeout=0)


def test_blocked_writes_are_admitted_in_order(open_buffer):
    buffer = open_buffer(capacity=2)
    buffer.write({"n": 0})
    large = in_thread(buffer.write, numbered(1, 2))
    eventually(lambda: buffer.stats()["waiting_writes"] == 1)
    small = in_thread(buffer.write, {"n": 3})
    eventually(lambda: buffer.stats()["waiting_writes"] == 2)
    assert [numbers(buffer.take(1, timeout=60)) for _ in range(4)] == [[0], [1], [2], [3]]
    assert (large.result(60).tolist(), small.result(60).tolist()) == ([1, 2], [3])


def test_write_that_times_out_stores_nothing(open_buffer):
    buffer = open_buffer(capacity=1)
    buffer.write({"n": 0})
    with pytest.raises(WaitTimeoutError, match="1 of capacity=1"):
        buffer.write({"n": 1}, timeout=0.02)
    buffer.take(1)
    assert len(buffer) == 0


@pytest.mark.parametrize("on_full", ["block", "evict", "error"])
def test_write_larger_than_the_capacity_is_refused(open_buffer, on_full):
    buffer = open_buffer(capacity=2, on_full=on_full)
    buffer.write({"n": 0})
    with pytest.raises(FullError, match="never fit"):
        buffer.write(numbered(1, 2, 3))
    assert len(buffer) == 1


def test_on_full_error_refuses_at_once(open_buffer):
    buffer = open_buffer(capacity=1, on_full="error")
    buffer.write({"n": 0})
    with pytest.raises(FullError):
        buffer.write({"n": 1})


def test_read_larger_than_the_capacity_is_refused_instead_of_waiting(open_buffer):
    with pytest.raises(ConfigError, match="never give 3"):
        open_buffer(capacity=2).take(3)


def test_eviction_spares_leased_records(open_buffer):
    buffer = open_buffer(capacity=3, on_full="evict")
    buffer.write(numbered(0, 1, 2))
    buffer.lease(1)
    buffer.write({"n": 3})
    assert numbers(next(buffer.scan(9))) == [0, 2, 3]


def test_max_bytes_counts_payload(open_buffer):
    buffer = open_buffer(max_bytes=100, on_full="evict")
    for number, size in enumerate([32, 32, 12, 40]):
        buffer.write({"n": number, "data": bytes(size)})
    assert (numbers(next(buffer.scan(9))), buffer.stats()["bytes"]) == ([2, 3], 8 + 12 + 8 + 40)


def test_repeated_key_stores_nothing_even_after_the_records_have_left(open_buffer):
    buffer = open_buffer()
    first = buffer.write(numbered(0, 1), key="a")
    buffer.take(2)
    assert buffer.write(numbered(5, 6), key="a").tolist() == first.tolist()
    assert len(buffer) == 0


def test_partial_timeout_gives_what_there_is(open_buffer):
    buffer = open_buffer()
    buffer.write({"n": 0})
    assert numbers(buffer.take(4, partial=True, timeout=0.01)) == [0]
    assert len(buffer.take(4, partial=True, timeout=0)) == 0


def test_stream_waits_for_min_writers_and_can_start_again(open_buffer):
    buffer = open_buffer(min_writers=2)
    assert (buffer.acquire(), buffer.release()) == (1, 0)
    with pytest.raises(WaitTimeoutError):
        buffer.take(1, timeout=0)
    buffer.acquire(), buffer.release()
    with pytest.raises(EndOfStream):
        buffer.take(1)
    buffer.acquire(), buffer.release()
    buffer.write({"n": 0})  # the new stream waits for two writers again
    assert numbers(buffer.take(1)) == [0]


def test_release_without_acquire_is_refused(open_buffer):
    with pytest.raises(rollstore.RollstoreError, match="not acquired"):
        open_buffer().release()


def test_other_leases_delay_the_end_only_for_a_handle_that_holds_none(open_sqlite):
    first, second, third = open_sqlite(), open_sqlite(), open_sqlite()
    with first.writer() as writer:
        writer.write(numbered(0, 1))
    failing, done = first.lease(1), second.lease(1)
    with pytest.raises(EndOfStream):
        second.take(1)
    waiting = in_thread(third.take, 5)
    until_waiting(third)
    done.ack()
    failing.requeue()
    assert numbers(waiting.result(60)) == [0]


def test_dead_last_writer_is_reported_after_what_is_left(open_timed, clock):
    writer, reader = open_timed(), open_timed()
    writer.acquire()
    writer.write({"n": 0})
    len(reader)
    clock.now = 30
    assert numbers(reader.take(4, timeout=0)) == [0]
    with pytest.raises(rollstore.WriterLostError):
        reader.take(4)
    writer.release()  # it was only paused
    with pytest.raises(EndOfStream):
        reader.take(4)


def test_long_wait_logs_what_it_has_and_needs(open_buffer, caplog, monkeypatch):
    monkeypatch.setattr("rollstore._base.waiting._FIRST_REPORT", 0.01)
    buffer = open_buffer()
    buffer.write({"n": 0})
    with caplog.at_level(logging.WARNING):
        reader = in_thread(buffer.take, 2)
        eventually(lambda: "had 1 of 2 records" in caplog.text)
    buffer.write({"n": 1})
    assert numbers(reader.result(60)) == [0, 1]


def test_delete_removes_leased_records_too(open_buffer):
    buffer = open_buffer()
    buffer.write(numbered(0, 1, 2))
    lease = buffer.lease(2)
    assert buffer.delete([0, 0, 2, 7, -1]) == 2
    lease.requeue()
    assert numbers(buffer.take(5, partial=True, timeout=0)) == [1]


@pytest.mark.parametrize(
    "kind",
    [kind for kind in vars(rollstore).values() if isinstance(kind, type) and issubclass(kind, Exception)],
)
def test_errors_survive_pickling(kind):
    copy = pickle.loads(pickle.dumps(kind("why")))
    assert (type(copy), str(copy)) == (kind, "why") and isinstance(copy, rollstore.RollstoreError)


@pytest.mark.parametrize(
    "arguments", [{"n": 0}, {"n": 1.5}, {"n": True}, {"n": 1, "timeout": -1}, {"n": 1, "min_version": "x"}]
)
def test_bad_read_arguments_are_named(arguments):
    with pytest.raises(ConfigError, match=list(arguments)[-1]):
        rollstore.open().take(**arguments)
