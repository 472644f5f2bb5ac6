"""Budgets, varied groups, distinct samples and curricula."""

import collections
import math

import numpy as np
import pytest

import rollstore
from rollstore import ConfigError, WaitTimeoutError
from rollstore.strategies import Near, Sorted
from rollstore.units import Groups
from tests.support.helpers import in_thread, numbered, numbers


def of_lengths(*lengths):
    return [{"tokens": np.zeros(n, np.int32)} for n in lengths]


def lengths(batch):
    return batch.lengths("tokens").tolist()


def test_a_budget_gives_the_oldest_that_fit_and_waits_while_more_could(every_storage, opened):
    queue = opened(rollstore.open(every_storage, indexed=["tokens"]))
    queue.write(of_lengths(4, 5, 2, 30, 1, 1, 1, 6, 4, 3))
    taken = [lengths(queue.take(3, budget={"tokens": 10}, timeout=0)) for _ in range(5)]
    assert taken == [[4, 5], [2], [30], [1, 1, 1], [6, 4]]
    with pytest.raises(WaitTimeoutError, match="do not use up the budget"):
        queue.take(3, budget={"tokens": 10}, timeout=0)
    waiting = in_thread(queue.take, 3, budget={"tokens": 10}, timeout=60)
    queue.write(of_lengths(8))
    assert lengths(waiting.result(60)) == [3]
    assert lengths(queue.take(3, budget={"tokens": 10}, partial=True, timeout=0)) == [8]


def test_a_budget_counts_whole_groups_in_the_order_of_the_strategy(open_buffer):
    queue = open_buffer(indexed=["tokens"])
    for key, members in enumerate([(1, 1), (2, 2), (3, 3), (4, 4)]):
        queue.write(of_lengths(*members), group=key)
    batch = queue.take(10**9, unit=Groups(), strategy="lifo", budget={"tokens": 15}, timeout=0)
    assert lengths(batch) == [4, 4, 3, 3]


def test_a_budget_may_be_all_that_limits_a_lease(open_buffer):
    queue = open_buffer(indexed=["tokens"], capacity=300)
    queue.write(of_lengths(*[1] * 300))
    assert len(queue.take(10**9, budget={"tokens": 299}, timeout=0)) == 299
    queue.write(of_lengths(*[1] * 299))
    assert len(queue.take(10**9, budget={"tokens": 999}, timeout=0)) == 300  # no more can come


@pytest.mark.parametrize("strategy", ["fifo", Sorted("tokens")])
def test_a_reader_that_loses_a_race_fills_its_budget_with_the_next_units(open_sqlite, monkeypatch, strategy):
    slow, fast = open_sqlite(indexed=["tokens"]), open_sqlite()
    slow.write(of_lengths(1, 2, 3, 4, 5, 6))
    session, claims = slow._handle.engine.session, []

    def overtaken(entry, *others, commit=session.commit):
        claims.append(entry)
        if len(claims) == 1:
            assert lengths(fast.take(2)) == [1, 2]
        return commit(entry, *others)

    monkeypatch.setattr(session, "commit", overtaken)
    assert lengths(slow.lease(9, strategy=strategy, budget={"tokens": 8}, timeout=0).batch) == [3, 4]
    assert len(claims) == 1


def write_groups(queue, *rewards, **fields):
    for key, members in enumerate(rewards):
        queue.write([{"reward": reward, **fields} for reward in members], group=key)


def test_uniform_groups_are_acknowledged_unseen_and_counted(every_storage, opened):
    queue = opened(rollstore.open(every_storage, indexed=["reward"]))
    write_groups(queue, [1, 1.0, np.float32(1)], [0, 1], [None, None], [math.nan] * 2, ["a", "a"], ["a", "b"])
    queue.write({"reward": 0})
    assert set(queue.sample(99, unit=Groups(varied="reward")).groups) == {1, 2, 3, 5, None}
    batch = queue.take(5, unit={"class": "groups", "args": {"varied": "reward"}}, timeout=0)
    assert [unit.groups[0] for unit in batch.units()] == [1, 2, 3, 5, None]
    queue.compact()
    stats = queue.stats()
    assert (stats["size"], stats["totals"]["filtered"], stats["dropped"]["default"]["filtered"]) == (0, 5, 5)


@pytest.mark.parametrize("wrapped", [lambda reward: np.array([reward]), lambda reward: [0, reward]])
def test_rewards_in_arrays_are_not_taken_for_equal_because_their_lengths_are(open_buffer, wrapped):
    queue = open_buffer(indexed=["reward"])
    write_groups(queue, [wrapped(0.0), wrapped(1.0)])
    assert len(queue.take(1, unit=Groups(varied="reward"), where={"reward": {">": 0}}, timeout=0)) == 2


def test_uniform_groups_make_room_while_the_reader_waits(open_buffer):
    queue = open_buffer(indexed=["reward"], capacity=4)
    waiting = in_thread(queue.take, 2, unit=Groups(varied="reward"), timeout=60)
    write_groups(queue, [0, 0], [0, 1], [1, 1], [1, 1], [1, 0])
    assert waiting.result(60).groups.tolist() == [1, 1, 4, 4]


def test_a_group_is_judged_once_it_is_scored_and_again_after_a_rewind(open_buffer):
    queue = open_buffer(indexed=["reward", "task"], wait_for={"default": ["reward"]})
    queue.mark("start")
    write_groups(queue, [None, None], [0, 1], task="math")
    write_groups(queue, [0, 0], task="code")
    read = {"unit": Groups(varied="reward"), "where": {"task": "math"}, "partial": True, "timeout": 0}
    assert queue.take(2, **read).ids.tolist() == [2, 3] and queue.stats()["totals"]["filtered"] == 0
    queue.update([0, 1], {"reward": [1, 1]})
    assert len(queue.take(2, **read)) == 0 and len(queue) == 2
    assert queue.rewind("start") == 4
    assert queue.take(2, **read).ids.tolist() == [2, 3] and queue.stats()["totals"]["filtered"] == 4
    assert queue.stats()["dropped"]["default"]["filtered"] == 2


def test_a_uniform_group_need_not_get_the_fields_of_a_worker_that_drops_it_too(open_buffer):
    waits = {"reference": ["reward"], "default": ["reward", "reference"]}
    queue = open_buffer(indexed=["reward"], subscriptions=list(waits), wait_for=waits)
    write_groups(queue, [1, 1], [0, 1])
    read = {"unit": Groups(varied="reward"), "timeout": 0}
    queue.lease(1, subscription="reference", **read).ack(update={"reference": [0, 0]})
    assert queue.take(1, **read).ids.tolist() == [2, 3] and len(queue) == 0


def test_a_value_that_is_not_waited_for_is_judged_only_when_the_group_is_ready(open_buffer):
    queue = open_buffer(indexed=["reward"], wait_for={"default": ["finished"]})
    write_groups(queue, [0, 0])
    assert not len(queue.take(1, unit=Groups(varied="reward"), partial=True, timeout=0)) and len(queue) == 2


def test_a_rewind_repeats_the_batches_of_a_budget_although_a_short_record_came_late(open_buffer):
    queue = open_buffer(indexed=["tokens"], wait_for={"default": ["reward"]})
    queue.mark("start")
    late, *others = queue.write(of_lengths(1, 4, 4, 9, 9))
    queue.update(others, {"reward": [0] * 4})
    assert lengths(queue.take(9, budget={"tokens": 10})) == [4, 4]
    queue.update([late], {"reward": [0]})
    assert lengths(queue.take(9, budget={"tokens": 10})) == [1, 9]
    for _ in range(2):
        queue.rewind("start")
        queue.compact()
        assert [lengths(queue.take(9, budget={"tokens": 10})) for _ in range(2)] == [[4, 4], [1, 9]]


@pytest.mark.parametrize("settings", [{}, {"max_uses": 99}])
@pytest.mark.parametrize("strategy", ["uniform", "prioritized", Near("n", 0, temperature=0.001)])
def test_a_distinct_sample_has_no_unit_twice_and_waits_for_enough(open_buffer, strategy, settings):
    buffer = open_buffer(indexed=["n"], **settings)
    buffer.write(numbered(*range(8)), priority=[1000, *[1] * 7])
    for reader in (buffer, buffer.view(), rollstore.mix([(buffer, 1)])):
        assert sorted(numbers(reader.sample(8, strategy=strategy, distinct=True))) == list(range(8))
    with pytest.raises(WaitTimeoutError, match="8 of 9"):
        buffer.sample(9, strategy=strategy, distinct=True, timeout=0)


def test_sorted_and_near_follow_updates_and_put_records_without_a_value_last(open_buffer):
    tasks = open_buffer(indexed=["level"])
    tasks.write([{"level": level} for level in (3, None, 1, -math.inf, 1, 7)], version=[5, 4, 3, 2, 1, None])
    assert tasks.sample(6, strategy=Sorted("level")).ids.tolist() == [3, 2, 4, 0, 5, 1]
    assert tasks.sample(6, strategy=Sorted("level", descending=True)).ids.tolist() == [5, 0, 2, 4, 3, 1]
    assert tasks.sample(6, strategy=Sorted("_version")).ids.tolist() == [4, 3, 2, 1, 0, 5]
    tasks.update([1], {"level": [2.5]})
    assert tasks.sample(4, strategy=Sorted("level")).ids.tolist() == [3, 2, 4, 1]
    assert tasks.take(4, strategy=Near("level", 2)).ids.tolist() == [1, 0, 2, 4]


def test_near_with_a_temperature_draws_by_distance(open_buffer):
    tasks = open_buffer(indexed=["n"], seed=0)
    tasks.write(numbered(10, 11, 12))
    odds = np.exp([0, -0.5, -1]) / np.exp([0, -0.5, -1]).sum()
    strategy = Near("n", -5000, temperature=2)
    batch = tasks.sample(20_000, strategy=strategy)
    assert np.allclose(np.bincount(batch.ids) / len(batch), odds, atol=0.015)
    assert np.allclose(batch.probabilities, odds[batch.ids])
    firsts = collections.Counter(tasks.sample(2, strategy=strategy, distinct=True).ids[0] for _ in range(600))
    assert np.allclose([firsts[n] / 600 for n in range(3)], odds, atol=0.07)


def test_a_users_strategy_sees_indexed_fields(open_buffer):
    class HardestMath:
        def pick(self, candidates, n, rng):
            assert list(candidates.fields) == ["level", "task"]
            return np.argsort(-candidates.fields["level"] * candidates.matches({"task": "math"}))[:n]

    tasks = open_buffer(indexed=["level", "task"])
    for key, (task, *levels) in enumerate([("math", 1, 6), ("code", 9, 9), ("math", 4, 4)]):
        tasks.write([{"task": task, "level": level} for level in levels], group=key)
    assert tasks.take(2, strategy=HardestMath(), unit=Groups()).groups.tolist() == [2, 2, 0, 0]


@pytest.mark.parametrize(
    ("read", "message"),
    [
        ({"budget": {"n": 5}}, "budget cannot choose by 'n'"),
        ({"budget": {"_version": 5}}, "budget cannot choose by '_version'"),
        ({"budget": {"text": 5}}, "needs numbers or arrays"),
        ({"budget": 5}, "a budget maps fields"),
        ({"unit": Groups(varied="n")}, "cannot choose by 'n'"),
        ({"strategy": Sorted("n")}, "cannot choose by 'n'"),
        ({"strategy": Near("text", 1)}, "needs numbers or arrays"),
        ({"strategy": "sorted"}, "field"),
        ({"strategy": {"class": "near", "args": {"field": "text", "target": "inf"}}}, "finite number"),
    ],
)
def test_a_read_that_cannot_work_says_why_and_takes_nothing(open_buffer, read, message):
    queue = open_buffer(indexed=["text"])
    queue.write({"n": 1, "text": "a"})
    with pytest.raises(ConfigError, match=message):
        queue.take(1, timeout=0, **read)
    assert queue.stats()["subscriptions"]["default"]["ready"] == 1


def test_a_budget_refuses_text_in_the_records_that_a_strategy_picks(open_buffer):
    queue = open_buffer(indexed=["tokens"])
    queue.write([{"tokens": [1, 2]}, {"tokens": "text"}])
    with pytest.raises(ConfigError, match="not text"):
        queue.take(2, budget={"tokens": 1}, strategy="lifo")


def test_a_lease_says_when_the_capacity_is_too_small_for_its_budget(open_buffer):
    queue = open_buffer(indexed=["tokens"], capacity=2)
    queue.write([{"tokens": [1]}] * 2, group="prompt")
    with pytest.raises(WaitTimeoutError, match="the budget; the buffer is at capacity=2"):
        queue.take(8, unit=Groups(), budget={"tokens": 100}, timeout=0)
