"""Shards without Ray. tests/ray_adapter/test_shards.py has them on real actors."""

import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rollstore
from rollstore._sharding import uses
from rollstore._sharding.commands import Draw
from rollstore.strategies import Prioritized
from rollstore.units import Episodes
from tests.ray_adapter.tools import numbered, numbers_of
from tests.support.local_servers import LocalServers


@pytest.fixture
def servers(storage):
    with contextlib.closing(LocalServers(storage, shards=2)) as started:
        yield started


@pytest.fixture
def buffer(servers):
    return servers.open(seed=0)


def write_singly(buffer, count):
    """To the shards in turn."""
    return [int(buffer.write({"number": n})[0]) for n in range(count)]


def once_before(servers, kind, shard, action):
    def on_call(at, call):
        if isinstance(call, kind) and at == shard:
            servers.on_call = lambda *_: False
            action()

    servers.on_call = on_call


@pytest.mark.parametrize("strategy", ["uniform", "prioritized", "fifo"])
def test_racing_samples_get_every_use_once(servers, buffer, strategy):
    buffer.reconfigure(max_uses=3)
    buffer.write(numbered(range(120)))

    def drain(reader):
        seen = []
        while True:
            try:
                batch = reader.sample(20, strategy=strategy, timeout=0)
            except rollstore.WaitTimeoutError:
                return seen
            assert len(batch) == 20
            seen += numbers_of(batch)

    with ThreadPoolExecutor() as pool:
        seen = Counter(n for part in pool.map(drain, (buffer, servers.open(), buffer)) for n in part)
    assert seen == dict.fromkeys(range(120), 3)
    assert len(buffer) == 0


def test_a_sample_that_finds_too_few_uses_counts_none(buffer):
    buffer.reconfigure(max_uses=2)
    write_singly(buffer, 3)
    with pytest.raises(rollstore.WaitTimeoutError):
        buffer.sample(7, timeout=0)
    batch = buffer.sample(6, timeout=0)
    assert sorted(numbers_of(batch)) == [0, 0, 1, 1, 2, 2]
    assert (batch.uses.tolist(), len(buffer)) == ([2] * 6, 0)


def test_a_writer_keeps_episodes_whole(buffer):
    with buffer.writer(max_records=5) as writer:
        for step in range(3):
            for episode in range(8):
                writer.write({"number": 3 * episode + step, "terminated": step == 2}, episode=episode)
    episodes = buffer.take(8, unit=Episodes(), timeout=0).units()
    assert sorted(map(numbers_of, episodes)) == [[n, n + 1, n + 2] for n in range(0, 24, 3)]


def test_a_part_that_fails_costs_the_other_parts_no_use(servers, buffer):
    buffer.reconfigure(max_uses=1)
    ids, other = write_singly(buffer, 4), servers.open()
    once_before(servers, Draw, 1, lambda: other.delete([each for each in ids if each % 2]))
    with pytest.raises(rollstore.WaitTimeoutError):
        buffer.sample(4, timeout=0)
    assert sorted(other.sample(2, timeout=0).ids) == [each for each in ids if not each % 2]


def test_a_sample_whose_hold_has_lapsed_gives_no_record_a_second_time(servers, buffer, monkeypatch):
    monkeypatch.setattr(uses, "_HOLD_SECONDS", 0)
    buffer.reconfigure(max_uses=1)
    write_singly(buffer, 8)
    other, seen = servers.open(), []
    once_before(servers, uses.Spend, 0, lambda: seen.extend(numbers_of(other.sample(4, strategy="fifo"))))
    seen += numbers_of(buffer.sample(4, strategy="fifo", timeout=0))
    assert sorted(seen) == list(range(8))


@pytest.mark.parametrize("storage", [{"path": "queue://"}])
def test_draws_under_max_uses_have_the_odds_of_one_buffer(buffer):
    buffer.reconfigure(max_uses=2)
    masses, rounds, heavy_twice = np.array([6.0, 1, 1, 1]), 200, 0
    for _ in range(rounds):
        ids = buffer.write(numbered(range(2)), priority=masses[:2]).tolist()
        ids += buffer.write(numbered([2, 3]), priority=masses[2:]).tolist()
        heavy_twice += numbers_of(buffer.sample(2, strategy=Prioritized(alpha=1, eps=0))) == [0, 0]
        buffer.delete(ids)
    chance = (6 / 9) ** 2
    assert abs(heavy_twice - rounds * chance) < 4 * np.sqrt(rounds * chance * (1 - chance))


def test_the_newest_come_first_by_id_also_where_shards_are_level(buffer):
    ids = write_singly(buffer, 6)
    assert buffer.sample(6, strategy="lifo").ids.tolist() == sorted(ids, reverse=True)
