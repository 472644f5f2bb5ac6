import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import rollstore
from rollstore._sharding import snapshots
from rollstore.strategies import HighestPriority, Prioritized
from rollstore.units import Episodes, Groups, NStep
from tests.ray_adapter.tools import PATIENCE, numbered, numbers_of
from tests.support.helpers import with_a_flipped_bit

pytestmark = pytest.mark.xdist_group("ray")


@pytest.fixture(scope="module")
def shared(cluster):
    with rollstore.open(name="sharded", wrap_in_ray=True, shards=2, seed=0) as buffer:
        yield buffer
        rollstore.shutdown(buffer)


@pytest.fixture
def buffer(shared):
    """Empty, with the default settings and an open stream."""
    shared.reconfigure(**dict.fromkeys(shared.stats()["settings"]))
    shared.delete([number for batch in shared.scan(1000) for number in batch.ids])
    shared.acquire()
    with pickle.loads(pickle.dumps(shared)) as handle:
        yield handle
    if shared.stats()["writers"]:
        shared.release()


def write_singly(buffer, count, priorities=None):
    """To the shards in turn."""
    return [
        int(buffer.write({"number": n}, priority=None if priorities is None else priorities[n])[0])
        for n in range(count)
    ]


def sizes(buffer):
    return [shard["size"] for shard in buffer.stats()["shards"]]


def test_shards_land_on_both_nodes_and_ids_name_one_record_each(buffer):
    ids = [*buffer.write(numbered(range(300))).tolist(), *buffer.write(numbered([300, 301])).tolist()]
    assert len({shard["node"] for shard in buffer.stats()["shards"]}) == 2
    assert sorted(sizes(buffer)) == [150, 152]
    scanned = [pair for b in buffer.scan(64, shuffle=True) for pair in zip(b.ids, numbers_of(b), strict=True)]
    assert sorted(scanned) == sorted(zip(ids, range(302), strict=True))
    assert [number for batch in buffer.scan(64) for number in batch.ids] == sorted(ids)
    assert buffer.delete(ids[:11]) == 11
    assert len(buffer) == buffer.stats()["size"] == 291


@pytest.mark.parametrize("strategy", ["uniform", Prioritized(alpha=0.7, beta=0.5, eps=0)])
def test_draws_have_the_distribution_and_weights_of_one_buffer(buffer, strategy):
    priorities = np.array([1.0, 50, 2, 30, 3, 20, 4])
    ids = write_singly(buffer, 7)
    buffer.update_priorities(ids, priorities)
    masses = np.ones(7) if strategy == "uniform" else priorities**0.7
    odds, draws = masses / masses.sum(), 40_000
    batch = buffer.sample(draws, strategy=strategy)
    numbers = batch["number"]
    np.testing.assert_allclose(batch.probabilities, odds[numbers])
    np.testing.assert_allclose(batch.weights, (odds.min() / odds[numbers]) ** 0.5)
    np.testing.assert_equal(*(buffer.sample(50, strategy=strategy, seed=1).ids for _ in range(2)))
    for part in (numbers, numbers[:4000]):  # the order is random too
        expected = odds * len(part)
        assert ((np.bincount(part) - expected) ** 2 / expected).sum() < 40  # chi-square, 6 degrees: p < 1e-6


def test_a_prioritized_lease_draws_without_replacement_as_one_buffer_does(buffer):
    masses, rounds = np.array([8.0, 1, 1, 2]), 100
    write_singly(buffer, 4, masses)
    seen = Counter()
    for _ in range(rounds):
        lease = buffer.lease(2, strategy=Prioritized(alpha=1, eps=0), timeout=0)
        np.testing.assert_allclose(lease.batch.probabilities, masses[lease.batch["number"]] / 12)
        assert len(set(numbers_of(lease.batch))) == 2
        seen.update(numbers_of(lease.batch))
        lease.requeue()
    for n, mass in enumerate(masses):
        chance = mass / 12 + sum(other / 12 * mass / (12 - other) for other in np.delete(masses, n))
        assert abs(seen[n] - rounds * chance) < 5 * np.sqrt(rounds * chance * (1 - chance))


def test_ranked_strategies_pick_across_shards(buffer):
    ids = write_singly(buffer, 6, [6, 1, 5, 2, 4, 3])
    assert numbers_of(buffer.sample(4, strategy="highest_priority")) == [0, 2, 4, 5]
    assert sorted(numbers_of(buffer.sample(2, strategy="least_used"))) == [1, 3]
    assert buffer.sample(6, strategy="lifo").ids.tolist() == sorted(ids, reverse=True)
    assert numbers_of(buffer.take(2, strategy=HighestPriority(decay=1))) == [0, 2]


def test_a_group_or_an_episode_lives_in_one_shard(buffer, shared):
    for writer in (buffer, shared):
        writer.write(numbered(range(8)), group=[f"g{n}" for n in range(8)], group_size=2)
    assert min(sizes(buffer)) > 0
    batch = buffer.take(8, unit=Groups(), timeout=0)
    assert batch.offsets.tolist() == list(range(0, 17, 2))
    assert sorted(batch["number"].reshape(8, 2).tolist()) == [[n, n] for n in range(8)]

    for step in range(6):
        steps = [{"reward": 10.0**env, "terminated": step % 3 == 2} for env in range(3)]
        buffer.write(steps, episode=[0, 1, 2])
    assert sizes(buffer) == [9, 9]
    assert set(buffer.sample(400, unit=NStep(3, 1))["reward"]) == {
        k * r for k in (1, 2, 3) for r in (1, 10, 100)
    }
    batch = buffer.take(6, unit=Episodes(), timeout=0)
    assert sorted(Counter(batch.episodes.tolist()).values()) == [3] * 6
    assert sorted(batch["reward"].reshape(6, 3).sum(axis=1)) == [3, 3, 30, 30, 300, 300]


def test_a_timeout_takes_nothing_and_the_end_gives_what_is_left(buffer, shared):
    write_singly(buffer, 5)
    with pytest.raises(rollstore.WaitTimeoutError, match=r"5 of 6 records after 0\.1 s"):
        buffer.take(6, timeout=0.1)
    assert buffer.stats()["subscriptions"]["default"]["ready"] == 5
    assert shared.release() == 0
    assert [len(buffer.take(4, timeout=0)) for _ in range(2)] == [4, 1]
    with pytest.raises(rollstore.EndOfStream):
        buffer.take(4, timeout=0)
    with pytest.raises(rollstore.EndedError):
        buffer.write(numbered(range(300)))


def test_racing_readers_get_whole_batches_and_every_record_once(buffer, shared):
    buffer.reconfigure(capacity=16)

    def read():
        batches = []
        with pickle.loads(pickle.dumps(buffer)) as reader, pytest.raises(rollstore.EndOfStream):
            while True:
                batches.append(numbers_of(reader.take(6, timeout=PATIENCE)))
        return batches

    with ThreadPoolExecutor() as threads:
        readers = [threads.submit(read) for _ in range(3)]
        try:
            for start in range(0, 120, 4):
                buffer.write(numbered([start]), timeout=PATIENCE)
                buffer.write(numbered(range(start + 1, start + 4)), timeout=PATIENCE)
        finally:
            shared.release()
        batches = [batch for reader in readers for batch in reader.result(PATIENCE)]
    assert sorted(number for batch in batches for number in batch) == list(range(120))
    assert {len(batch) for batch in batches} == {6}


def test_bounds_hold_for_the_whole_and_a_write_that_times_out_stores_nothing(buffer):
    buffer.reconfigure(capacity=10, min_size=10)
    assert buffer.stats()["settings"]["capacity"] == 10
    ids = buffer.write(numbered(range(9)), key="nine")
    assert buffer.write(numbered(range(9)), key="nine", timeout=0).tolist() == ids.tolist()
    with pytest.raises(rollstore.WaitTimeoutError, match="9 of min_size=10"):
        buffer.sample(1, timeout=0)
    with pytest.raises(rollstore.WaitTimeoutError, match="Nothing was written"):
        buffer.write(numbered([9, 10]), timeout=0.05)
    assert len(buffer) == 9
    for _ in range(2):  # whichever shard's turn it is
        buffer.delete(buffer.write({"number": 9}, timeout=0))
    buffer.write({"number": 9}, timeout=0)
    assert len(buffer.sample(3, timeout=0)) == 3
    with pytest.raises(rollstore.WaitTimeoutError, match="no room"):
        buffer.write({"number": 10}, timeout=0.05)
    with pytest.raises(rollstore.ConfigError, match=r"capacity=10 .*capacity=20"):
        rollstore.open(name="sharded", wrap_in_ray=True, capacity=20)


def test_stale_records_are_dropped_in_every_shard(buffer):
    for version in range(6):
        buffer.write({"number": version}, version=version)
    assert sorted(numbers_of(buffer.take(3, min_version=4, partial=True, timeout=0))) == [4, 5]
    assert len(buffer) == 0


def test_max_uses_holds_across_shards(buffer):
    buffer.reconfigure(max_uses=2)
    write_singly(buffer, 6)
    drawn = [n for _ in range(3) for n in numbers_of(buffer.sample(4, timeout=0))]
    assert (Counter(drawn), len(buffer)) == (dict.fromkeys(range(6), 2), 0)


def test_a_snapshot_of_shards_on_two_nodes_restores_as_the_same_buffer(buffer, in_ray, tmp_path):
    saved = tmp_path / "saved"
    buffer.reconfigure(capacity=1000)
    ids = buffer.write(numbered(range(300)), priority=np.arange(300), key="first")
    buffer.write(numbered([300]), group="g", group_size=2)
    taken, leased = buffer.take(10), buffer.lease(10)
    for _ in range(2):  # the second replaces the first
        buffer.snapshot(saved)
    leased.ack()
    settings = {"name": in_ray.name, "wrap_in_ray": True, "shards": 2}
    with (
        mock.patch.object(snapshots, "send", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        rollstore.restore(saved, tmp_path / "restored.db", **settings)
    with rollstore.restore(saved, tmp_path / "restored.db", **settings) as restored:
        assert restored.stats()["settings"]["capacity"] == 1000
        assert restored.write(numbered(range(300)), key="first").tolist() == ids.tolist()
        found = restored.get(ids)
        assert numbers_of(found) == found.priorities.tolist() == sorted({*range(300)} - {*numbers_of(taken)})
        restored.write(numbered([301]), group="g", group_size=2)
        rest = restored.take(291, unit=Groups(), timeout=0).units()
        assert [300, 301] in map(numbers_of, rest)
        with pytest.raises(rollstore.ConfigError, match="already exists"):
            rollstore.restore(saved, tmp_path / "restored.db", **settings)
    with pytest.raises(rollstore.ConfigError, match="wrap_in_ray=True and shards=2"):
        rollstore.restore(saved)


def test_a_restore_that_fails_in_a_later_shard_leaves_no_shard_behind(buffer, in_ray, tmp_path):
    buffer.write(numbered(range(300)))
    buffer.snapshot(saved := tmp_path / "saved")
    saved.write_bytes(with_a_flipped_bit(saved.read_bytes(), at=0.75))
    with pytest.raises(rollstore.CorruptionError):
        rollstore.restore(saved, tmp_path / "restored.db", name=in_ray.name, wrap_in_ray=True, shards=2)
    assert not rollstore.shutdown(name=in_ray.name)
    with rollstore.open(
        tmp_path / "restored.db", name=in_ray.name
    ) as unsharded:  # which a shard would forbid
        assert len(unsharded) == 0


def test_what_cannot_hold_with_shards_is_refused(buffer, tmp_path):
    class Mine:
        def pick(self, candidates, n, rng):
            return [0]

    def open_other(target, **settings):
        return lambda: rollstore.open(target, name="other", wrap_in_ray=True, shards=2, **settings)

    for call in (
        open_other("queue://", capacity=1),
        open_other(tmp_path / "buffer.duckdb"),
        lambda: buffer.reconfigure(samples_per_insert=2),
        lambda: buffer.sample(1, strategy=Mine()),
        lambda: buffer.write({"number": 0}, key=1, episode=1),
    ):
        with pytest.raises(rollstore.ConfigError, match="shards"):
            call()
    assert not rollstore.shutdown(name="other")


def test_losing_a_node_is_an_error_on_queue_and_recovery_on_redis(cluster, in_ray, redis_url):
    import ray

    here = ray.get_runtime_context().get_node_id()
    (doomed,) = [node for node in cluster.nodes[1:] if node.node_id != here]
    durable = in_ray(redis_url, shards=2, lease_seconds=3600)
    with rollstore.open(name="volatile", wrap_in_ray=True, shards=2) as volatile:
        try:
            for each in (durable, volatile):
                each.write(numbered(range(300)))
                assert doomed.node_id in {shard["node"] for shard in each.stats()["shards"]}
            lease = durable.lease(30)
            cluster.remove_node(doomed)
            with pytest.raises(rollstore.BackendError, match=r"'volatile \[shard \d of 2\]' are lost"):
                while True:  # an actor outlives its node for a moment
                    len(volatile)
        finally:
            rollstore.shutdown(volatile)
    lease.ack()
    durable.write(numbered(range(300, 600)))
    assert sorted(numbers_of(lease.batch) + numbers_of(durable.take(570, timeout=0))) == list(range(600))
    rollstore.shutdown(durable)
    with pytest.raises(rollstore.ConfigError, match=r"stored with shards=2.*shards=1"):
        in_ray(redis_url)
    cluster.add_node()  # for any test that follows
