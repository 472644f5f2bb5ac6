"""Attempts, short groups, reserved room, partial rollouts, and the count of what is dropped."""

import asyncio
import time

import pytest

import rollstore
from rollstore import ConfigError, FullError, RecordError, WaitTimeoutError
from rollstore.units import Groups
from tests.support.helpers import Clock, in_thread, numbered, numbers


def dropped(queue, subscription="default"):
    return {reason: count for reason, count in queue.stats()["dropped"][subscription].items() if count}


def write_members(queue, *members, key="prompt", **keywords):
    for record in numbered(*members):
        queue.write(record, group=key, group_size=4, timeout=0, **keywords)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def open_timed(clock, tmp_path, opened):
    return lambda **settings: opened(clock.open(f"sqlite:///{tmp_path}/timed.db", **settings))


def pass_time(clock, seconds, *awake):
    for queue in awake:
        len(queue)
    clock.now += seconds
    for queue in awake:
        queue.set_aside()  # which runs the timers


def test_a_retried_prompt_delivers_just_its_fresh_members(every_storage, opened):
    queue = opened(rollstore.open(every_storage, capacity=4))
    write_members(queue, 0, 1)
    write_members(queue, 10, 11, attempt=1)
    write_members(queue, 2)
    write_members(queue, 12, 13, attempt=1)
    queue.compact()
    write_members(queue, 3, attempt=0)  # into a full buffer
    assert numbers(queue.take(1, unit=Groups(), timeout=0)) == [10, 11, 12, 13]
    assert dropped(queue) == {"replaced": 2, "late": 2} and queue.stats()["incomplete_groups"] == 0


@pytest.mark.parametrize("fate", ["stale", "stale and marked", "evicted", "timed out", "discarded", "leased"])
def test_an_attempt_replaces_the_group_whatever_became_of_it(open_timed, clock, fate):
    queue = open_timed(capacity=4, on_full="evict", group_timeout=5)
    if fate == "stale and marked":
        queue.mark("start")
    write_members(queue, 0, 1, version=1, attempt=1)
    if fate.startswith("stale"):
        queue.take(1, unit=Groups(), min_version=2, partial=True, timeout=0)
    elif fate == "evicted":
        queue.write(numbered(*range(4)))
        queue.take(4)
    elif fate == "timed out":
        pass_time(clock, 6, queue)
    elif fate == "discarded":
        queue.rewind(max_version=0)
    else:
        queue.lease(2)
    queue.compact()
    retrying = open_timed()
    write_members(retrying, 10, 11, 12, 13, version=2, attempt=2)
    assert numbers(queue.take(1, unit=Groups(), min_version=2, timeout=0)) == [10, 11, 12, 13]
    assert len(queue) == len(queue.set_aside()) == 0
    assert fate != "stale and marked" or queue.rewind("start") == 4


def test_attempts_outlive_a_snapshot_and_a_refused_write_replaces_nothing(open_buffer, tmp_path, opened):
    queue = open_buffer(capacity=4)
    write_members(queue, 0, attempt=2)
    with pytest.raises(FullError):
        queue.write(numbered(*range(5)), group="prompt", attempt=3)
    for keywords in ({"attempt": 1}, {"group": 1, "attempt": -1}, {"group": 1, "attempt": 1.5}):
        with pytest.raises(RecordError, match="attempt"):
            queue.write({"n": 0}, **keywords)
    queue.snapshot(tmp_path / "snapshot")
    restored = opened(rollstore.restore(tmp_path / "snapshot", "queue://"))
    restored.write(numbered(7, 1, 2, 3), group="prompt", group_size=4, attempt=[1, 2, 2, 2])
    assert numbers(restored.take(1, unit=Groups(), timeout=0)) == [0, 1, 2, 3]
    assert dropped(restored) == {"late": 1}


def test_the_time_serves_as_an_attempt(open_sqlite):
    queue = open_sqlite()
    write_members(queue, 0, 1, attempt=(now := int(time.time() * 1000)))
    queue.compact()
    write_members(open_sqlite(), 2, 3, 4, 5, attempt=now + 1)
    assert numbers(queue.take(1, unit=Groups(), timeout=0)) == [2, 3, 4, 5]


def test_a_writer_does_not_let_an_attempt_replace_a_complete_group(open_buffer):
    queue = open_buffer()
    with queue.writer(max_age=60) as writer:
        write_members(writer, 0, 1, 2, 3)
        write_members(writer, 4, attempt=1)
        write_members(writer, 5, 6, 7, 8, attempt=2)
    assert numbers(queue.take(2, unit=Groups())) == [0, 1, 2, 3, 5, 6, 7, 8]


@pytest.mark.parametrize("ending", ["timeout", "end of the stream"])
def test_a_group_with_min_group_size_members_is_delivered_short(open_timed, clock, ending):
    queue = open_timed(group_timeout=5, min_group_size=3)
    queue.acquire()
    write_members(queue, 0, 1, key="two")
    write_members(queue, 2, 3, 4, key="three")
    assert not len(queue.take(1, unit=Groups(), partial=True, timeout=0))
    pass_time(clock, 6, queue) if ending == "timeout" else queue.release()
    batch = queue.take(1, unit=Groups(), timeout=0)
    assert (numbers(batch), batch.group_sizes.tolist()) == ([2, 3, 4], [3, 3, 3])
    assert numbers(queue.set_aside()) == [0, 1] and dropped(queue) == {"incomplete": 2}


def test_reserved_room_counts_towards_the_capacity_until_it_is_used_or_returned(every_storage, opened):
    queue = opened(rollstore.open(every_storage, capacity=4))
    with queue.reserve(3) as room:
        queue.write({"n": 0})
        with pytest.raises(WaitTimeoutError, match="3 more are reserved"):
            queue.write({"n": 1}, timeout=0)
        with pytest.raises(WaitTimeoutError, match="3 reserved"):
            queue.reserve(1, timeout=0.01)
        waiting = in_thread(queue.reserve, 1, timeout=60)
        queue.compact()
        assert room.write(numbered(2, 3), timeout=0).tolist() == [1, 2] and room.left == 1
        with pytest.raises(FullError, match="left for 1"):
            room.write(numbered(4, 5))
        assert not waiting.done()
    waiting.result(60).write({"n": 6}, timeout=0)
    assert numbers(queue.take(4)) == [0, 2, 3, 6] and queue.stats()["reserved"] == 0


def test_a_write_that_is_repeated_under_its_key_takes_no_more_reserved_room(open_buffer):
    queue = open_buffer(capacity=4)
    with queue.reserve(3) as room:
        for _ in range(2):
            assert room.write(numbered(0, 1), key="first").tolist() == [0, 1] and room.left == 1
        with pytest.raises(FullError, match="left for 1"):
            room.write(numbered(2, 3), key="second")
        assert room.write({"n": 2}, key="second").tolist() == [2] and room.left == 0
    assert numbers(queue.take(4, partial=True, timeout=0)) == [0, 1, 2]


@pytest.mark.parametrize("ending", ["silence", "close"])
def test_the_room_of_a_handle_that_is_gone_returns(open_timed, clock, ending):
    worker = open_timed(capacity=2, lease_seconds=5)
    room = worker.reserve(2)
    worker.compact()
    other = open_timed()
    assert other.stats()["reserved"] == 2
    pass_time(clock, 6, other) if ending == "silence" else worker.close()
    other.reserve(2, timeout=0)
    if ending == "silence":
        with pytest.raises(WaitTimeoutError):
            room.write({"n": 0}, timeout=0)
    room.release()
    assert other.stats()["reserved"] == 2


def test_reserved_room_holds_when_a_rewind_overfills_the_buffer_but_not_in_a_snapshot(open_buffer, tmp_path):
    queue = open_buffer(capacity=2)
    queue.mark("start")
    queue.write(numbered(0, 1))
    queue.take(2)
    with queue.reserve(2) as room:
        queue.rewind("start")
        queue.snapshot(tmp_path / "snapshot")
        room.write(numbered(2, 3), timeout=0)
    with rollstore.restore(tmp_path / "snapshot", "queue://") as restored:
        assert (len(queue), len(restored), restored.stats()["reserved"]) == (4, 2, 0)


def test_reserve_meets_a_full_buffer_as_a_write_does(open_buffer):
    queue = open_buffer(capacity=3, on_full="evict")
    with queue.reserve(2):
        for record in numbered(0, 1, 2):
            queue.write(record)
        assert numbers(next(queue.scan(9))) == [2]
    queue.reconfigure(on_full="error")
    for count, message in ((3, "no room"), (4, "never fit")):
        with pytest.raises(FullError, match=message):
            queue.reserve(count)
    queue.reconfigure(capacity=None, max_groups=3)
    with pytest.raises(ConfigError, match="capacity"):
        queue.reserve(1)


def test_reserve_says_when_the_members_that_a_dead_worker_left_are_in_its_way(open_buffer):
    queue = open_buffer(capacity=4)
    with queue.reserve(4) as room:
        write_members(room, 0, 1)
        with pytest.raises(WaitTimeoutError) as while_it_works:
            queue.reserve(4, timeout=0)
    assert "group_timeout" not in str(while_it_works.value)
    with pytest.raises(WaitTimeoutError, match=r"1 incomplete groups .* set group_timeout"):
        queue.reserve(4, timeout=0)


def test_a_cancelled_reserve_holds_nothing(storage):
    async def main():
        async with rollstore.open_async(storage, capacity=2) as queue:
            async with queue.reserve(2) as room:
                await room.write({"n": 0}, group="prompt", attempt=1)
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(queue.reserve(1), 0.05)
            return await queue.stats()

    stats = asyncio.run(main())
    assert (stats["size"], stats["reserved"]) == (1, 0)


def test_each_subscription_accounts_for_every_record(open_sqlite):
    queue = open_sqlite(
        subscriptions=["scorer", "default"], max_deliveries=1, required_fields=["n"], max_uses=2
    )
    queue.write([*numbered(*range(6)), {}], version=[0, 1, 1, 1, 1, 1, 1])
    queue.take(1, min_version=1)
    with pytest.raises(ZeroDivisionError), queue.lease(1, subscription="scorer"):
        raise ZeroDivisionError
    queue.delete([1, 2])
    for _ in range(2):
        queue.sample(1, strategy="fifo")
    queue.reconfigure(capacity=1, on_full="evict")
    queue.compact()
    shared = {"lacking_fields": 1, "used_up": 1, "evicted": 1}
    assert dropped(open_sqlite()) == shared | {"stale": 1, "deleted": 1}
    assert dropped(open_sqlite(), "scorer") == shared | {"failed": 1, "deleted": 2}
    assert len(queue) == 1


def test_a_partial_rollout_keeps_its_oldest_version(open_buffer):
    queue = open_buffer(subscriptions=["rollout", "default"], wait_for={"default": ["answer"]})
    queue.write([{"tokens": [1]}] * 2, version=[None, 1])
    assert not len(queue.take(1, min_version=0, partial=True, timeout=0))
    queue.lease(2, subscription="rollout").requeue(update={"tokens": [[1, 2]] * 2}, version=3)
    lease = queue.lease(2, subscription="rollout")
    with pytest.raises(ConfigError, match="needs update"):
        lease.ack(version=5)
    lease.ack(
        update={"tokens": [[*tokens, 3] for tokens in lease.batch["tokens"]], "answer": ["a", "b"]}, version=5
    )
    batch = queue.sample(2, strategy="fifo")
    assert (batch.versions.tolist(), batch["tokens"]) == ([3, 1], [[1, 2, 3]] * 2)
    assert not len(queue.take(1, min_version=4, partial=True, timeout=0)) and dropped(queue) == {"stale": 2}
