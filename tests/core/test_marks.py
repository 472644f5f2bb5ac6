"""Going back to a checkpoint."""

import os
import signal

import pytest

import rollstore
from rollstore.units import Episodes, Groups
from tests.support.helpers import in_thread, numbered, numbers, spawn, step, until_waiting


def test_rewind_brings_back_what_was_leased_acknowledged_or_skipped(every_storage, opened):
    queue = opened(rollstore.open(every_storage, capacity=8))
    queue.write(numbered(*range(8)), version=[0, 0, 0, 1, 0, 1, 1, 1])
    queue.take(1)
    open_lease = queue.lease(1)
    queue.mark("a")
    open_lease.ack()
    assert numbers(queue.take(2, min_version=1)) == [3, 5]
    lease = queue.lease(1)
    assert (len(queue), queue.stats()["marks"]) == (
        2,
        {"a": {"subscriptions": ["default"], "records": 5, "bytes": 40}},
    )
    assert len(queue.get([1, 2])) == queue.update([1], {"n": [9]}) == 0
    queue.write(numbered(*range(8, 14)), timeout=0)
    queue.compact()
    for came_back in (6, 13):
        assert queue.rewind("a") == came_back
        batch = queue.lease(5).batch
        assert (numbers(batch), batch.uses.tolist()) == ([1, 2, 3, 4, 5], [1] * 5)
        assert numbers(queue.take(8)) == list(range(6, 14))
    with pytest.raises(rollstore.LeaseLostError):
        lease.ack()
    assert (queue.unmark("a"), queue.unmark("a"), queue.stats()["marks"]) == (True, False, {})
    assert queue.rewind() == 5 and numbers(queue.take(9, partial=True, timeout=0)) == [1, 2, 3, 4, 5]
    assert queue._handle.engine.replica.state.records.table.count == 0


def test_groups_that_completed_out_of_order_come_back_in_the_order_they_were_delivered(open_buffer, tmp_path):
    queue = open_buffer()
    queue.mark("a")
    for key in "abc":
        queue.write({"n": 0}, group=key, group_size=2)
    for key in "cb":
        queue.write({"n": 1}, group=key, group_size=2)
        assert queue.take(1, unit=Groups()).groups[0] == key
    queue.write({"n": 1}, group="a", group_size=2)
    queue.snapshot(tmp_path / "saved")
    for each in (queue, rollstore.restore(tmp_path / "saved")):
        assert each.rewind("a") == 4
        assert [each.take(1, unit=Groups(), timeout=0).groups[0] for _ in range(3)] == ["c", "b", "a"]


def test_what_discarded_weights_made_is_set_aside_wherever_it_is(open_buffer):
    queue = open_buffer(capacity=4)
    queue.mark("a")
    queue.write(numbered(0, 1), version=[1, 2])
    queue.take(2)
    queue.write(numbered(2, 3), version=[1, 2], group="whole")
    queue.write({"n": 4}, version=2, group="open", group_size=2)
    queue.write({"n": 5})
    waiting = in_thread(queue.write, numbered(6, 7), version=[1, 2])
    until_waiting(queue)
    assert queue.rewind("a", max_version=1) == 1
    waiting.result(60)
    assert numbers(queue.set_aside()) == [1, 2, 3, 4, 7]
    assert numbers(queue.take(3, timeout=0)) == [0, 5, 6]
    queue.write(numbered(8, 9), version=1, group="open", group_size=2)
    assert numbers(queue.take(1, unit=Groups(), timeout=0)) == [8, 9]


def test_a_mark_keeps_what_eviction_would_remove_and_eviction_spares_what_came_back(open_buffer):
    queue = open_buffer(capacity=3, on_full="evict", keep_consumed=True)
    queue.mark("a")
    queue.write([step(n, terminated=n == 1) | {"n": n} for n in range(2)], episode=0)
    queue.take(2)
    queue.write(numbered(2, 3, 4))
    assert numbers(next(queue.scan(9))) == [2, 3, 4]
    assert queue.rewind("a") == 2
    queue.write({"n": 5})
    assert numbers(queue.take(1, unit=Episodes(), timeout=0)) == [0, 1]


def test_marks_belong_to_a_subscription_and_later_ones_go_with_a_rewind(open_buffer):
    queue = open_buffer(subscriptions=["default", "log"])
    queue.write(numbered(0, 1))
    for name in "ab":
        queue.mark(name)
        queue.take(1)
    queue.take(2, subscription="log")
    with pytest.raises(rollstore.ConfigError, match="'log' has no mark 'a'"):
        queue.rewind("a", "log")
    assert (queue.rewind("b"), queue.rewind("a"), list(queue.stats()["marks"])) == (1, 1, ["a"])
    assert (
        numbers(queue.take(2)) == [0, 1]
        and len(queue.take(1, subscription="log", partial=True, timeout=0)) == 0
    )
    with pytest.raises(rollstore.ConfigError, match="unknown subscription"):
        queue.mark("c", "trainer")


def train(path, report):
    """Checkpoints at step 3, with a staleness bound of 2. At step 7 it is killed, with a batch in hand."""
    queue = rollstore.open(path)
    for version in range(8):
        if version == 3:
            queue.mark("step-3")
        report.send(version)
        report.recv()  # until the rollouts of these weights are in
        lease = queue.lease(2, unit=Groups(), min_version=version - 2)
        report.send(list(zip(lease.batch.ids.tolist(), lease.batch.versions.tolist(), strict=True)))
        if version == 7:
            os.kill(os.getpid(), signal.SIGKILL)
        lease.ack()


def test_a_trainer_that_is_killed_past_its_checkpoint_gets_the_same_records_at_once(open_sqlite, tmp_path):
    queue = open_sqlite(lease_seconds=3600)
    ours, theirs = spawn.Pipe()
    trainer = spawn.Process(target=train, args=[tmp_path / "buffer.db", theirs])
    trainer.start()
    steps = []
    for version in range(8):
        assert ours.poll(90) and ours.recv() == version
        for key in [0, 1, 2, 3, 2, 1, 0, 3]:  # twice what a step uses, so that some go stale
            queue.write({"n": key}, group=f"{version}-{key}", group_size=2, version=version)
        ours.send(None)
        steps.append(ours.recv())
    trainer.join(60)
    assert trainer.exitcode == -signal.SIGKILL and queue.stats()["totals"]["stale"] > 0
    valid = [batch for batch in steps[3:] if max(version for _, version in batch) <= 3]
    assert 2 <= len(valid) < 5
    resumed = open_sqlite()
    resumed.rewind("step-3", max_version=3)
    for version, batch in enumerate(valid, 3):
        again = resumed.take(2, unit=Groups(), min_version=version - 2, timeout=0)
        assert list(zip(again.ids.tolist(), again.versions.tolist(), strict=True)) == batch
    rest = resumed.take(99, partial=True, timeout=0)
    assert (rest.versions <= 3).all() and (resumed.set_aside().versions > 3).all()
    assert len(resumed.set_aside()) == 4 * 8


def test_an_episode_keeps_its_turn_while_its_first_step_is_set_aside(storage, opened):
    queue = opened(rollstore.open(storage))
    steps = [{"terminated": False}, {"terminated": True}]
    queue.write(steps, episode="a", version=[2, 1])
    queue.write(steps, episode="b", version=1)
    queue.mark("start")
    queue.take(2, unit=Episodes())
    queue.rewind("start", max_version=1)
    queue.requeue([0])
    assert queue.take(2, unit=Episodes()).ids.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("rewind_first", [False, True])
def test_a_rewind_never_gives_half_of_a_group_that_went_stale_before_the_mark(open_buffer, rewind_first):
    queue = open_buffer()
    queue.mark("older")
    queue.write(numbered(0, 1), group="g", group_size=4, version=1)
    queue.take(1, unit=Groups(), min_version=5, partial=True, timeout=0)
    queue.mark("m")
    if rewind_first:
        queue.rewind("m")
    queue.write(numbered(2, 3), group="g", group_size=4, version=6)
    queue.write(numbered(4, 5), group="h", version=6)
    for _ in range(2):
        assert numbers(queue.take(1, unit=Groups(), min_version=5, timeout=0)) == [4, 5]
        queue.rewind("m")
    queue.rewind("older")
    assert numbers(queue.take(1, unit=Groups(), timeout=0)) == [0, 1, 2, 3]


def test_discarded_work_can_be_redone_under_its_key(open_buffer):
    queue = open_buffer(capacity=2)
    queue.mark("m")
    queue.write(numbered(0), version=40, key="kept")
    queue.write(numbered(1), version=42, key="stored")
    blocked = in_thread(queue.write, numbered(2), version=42, key="waiting")
    until_waiting(queue)
    queue.rewind("m", max_version=40)
    blocked.result(60)
    queue.reconfigure(capacity=9)
    for number, key in enumerate(["kept", "stored", "waiting"], 3):
        queue.write(numbered(number), version=40, key=key)
    assert numbers(queue.take(9, partial=True, timeout=0)) == [0, 4, 5]
