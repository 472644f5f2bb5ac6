"""Updates, filters and marks through an actor, and across shards."""

import pytest

import rollstore
from tests.ray_adapter.tools import PATIENCE, kill_actor, numbered, numbers_of
from tests.support.helpers import in_thread

PIPELINE = {
    "subscriptions": ["scorer", "default"],
    "wait_for": {"default": ["reward"]},
    "indexed": ["reward"],
}


@pytest.mark.parametrize("shards", [1, 2])
def test_a_pipeline_scores_filters_and_rewinds(in_ray, shards):
    queue = in_ray(shards=shards, limits={"record_bytes": 99}, **PIPELINE)
    queue.mark("start")
    ids = [queue.write(record, version=record["number"])[0] for record in numbered(range(6))]
    waiting = in_thread(queue.take, 3, where={"reward": 1}, fields=["number"], timeout=PATIENCE)
    lease = queue.lease(6, subscription="scorer")
    too_large = {"text": ["" if number else "x" * 99 for number in numbers_of(lease.batch)]}
    for call in (lease.ack, lease.requeue, lambda update: queue.update(lease.batch.ids, update)):
        with pytest.raises(rollstore.RecordError, match="record_bytes"):
            call(update=too_large)
    lease.ack(update={"reward": lease.batch["number"] % 2})
    assert sorted(waiting.result(PATIENCE).records(), key=str) == numbered([1, 3, 5])
    assert queue.update(ids, {"reward": [7] * 6}) == 3
    assert queue.get(ids[::-1]).records() == [{"number": n, "reward": 7} for n in (4, 2, 0)]
    assert set(numbers_of(queue.sample(99, where={"_version": {">": 0}}))) == {2, 4}
    assert queue.stats()["marks"] == {"start": {"subscriptions": ["default"], "records": 3, "bytes": 48}}
    with pytest.raises(rollstore.ConfigError, match="no mark"):
        queue.rewind("other")
    assert queue.rewind("start", max_version=4) == 2
    assert sorted(numbers_of(queue.take(2, timeout=0))) == [1, 3]
    assert [numbers_of(batch) for batch in queue.scan(9, where={"reward": 1})] == []
    assert queue.unmark("start") and numbers_of(queue.set_aside()) == [5]


def test_marks_and_updates_outlive_the_actor(in_ray, tmp_path):
    queue = in_ray(f"sqlite:///{tmp_path}/buffer.db")
    queue.mark("start")
    queue.write(numbered([0]))
    lease = queue.lease(1)
    kill_actor(in_ray.name)
    lease.ack(update={"number": [1]})
    assert queue.rewind("start") == 1 and numbers_of(queue.take(1, timeout=0)) == [1]
