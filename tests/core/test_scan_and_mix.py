import numpy as np
import pytest

import rollstore
from rollstore.units import Groups, NStep
from tests.support.helpers import numbered, numbers, step


def scanned(reader, size, **arguments):
    return [numbers(batch) for batch in reader.scan(size, **arguments)]


@pytest.fixture
def ten(open_buffer):
    buffer = open_buffer(seed=0)
    buffer.write(numbered(*range(10)))
    return buffer


def test_scan_goes_oldest_first_and_changes_nothing(ten):
    assert scanned(ten, 4) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert scanned(ten, 4, epochs=2, drop_last=True) == [[0, 1, 2, 3], [4, 5, 6, 7]] * 2
    assert set(ten.take(10).uses) == {1}
    assert scanned(ten, 4, epochs=None) == []


def test_each_shuffled_epoch_is_a_new_permutation(ten):
    first, second = scanned(ten, 10, shuffle=True, epochs=2)
    assert sorted(first) == sorted(second) == list(range(10)) and first != second != sorted(second)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("shard", [None, (1, 2)])
def test_offset_resumes_where_a_scan_stopped(ten, shard, drop_last):
    arguments = {"shuffle": True, "epochs": 3, "shard": shard, "drop_last": drop_last}
    whole = scanned(ten, 3, **arguments)
    for done in range(len(whole) + 1):
        assert scanned(ten, 3, offset=sum(map(len, whole[:done])), **arguments) == whole[done:]


def test_ranks_share_the_records_and_with_drop_last_get_as_many_batches(ten):
    parts = [scanned(ten, 2, shuffle=True, shard=(rank, 3), seed=rank) for rank in range(3)]
    assert sorted(n for part in parts for batch in part for n in batch) == list(range(10))
    assert [len(scanned(ten, 2, shard=(rank, 3), drop_last=True)) for rank in range(3)] == [1, 1, 1]


def test_scan_skips_records_that_leave_and_ignores_new_ones(ten):
    batches = ten.scan(3)
    assert numbers(next(batches)) == [0, 1, 2]
    ten.delete([3, 5])
    ten.write({"n": 10})
    assert [numbers(batch) for batch in batches] == [[4, 6, 7], [8, 9]]


@pytest.mark.parametrize("arguments", [{"shard": (2, 2)}, {"shard": 1}, {"shuffle": True, "offset": 1}])
def test_bad_scan_is_refused_at_the_call(arguments):
    with pytest.raises(rollstore.ConfigError):
        rollstore.open().scan(1, **arguments)


@pytest.fixture
def sources(open_buffer):
    expert, online = open_buffer(name="expert", seed=0), open_buffer(name="online", seed=0)
    plain = {
        "obs": np.float64([0]),
        "action": 1,
        "reward": 1,
        "next_obs": np.float64([0]),
        "terminated": False,
    }
    expert.write([plain | {"n": n} for n in range(4)])
    online.write([step(n) | {"n": 10 + n, "logprob": -1.0} for n in range(12)], episode=0)
    return expert, online


def test_mix_has_exact_shares_and_survives_fields_that_one_source_lacks(sources):
    mixed = rollstore.mix([(sources[0], 0.25), (sources[1], 0.75)])
    batch = mixed.sample(16, strategy="prioritized", unit=NStep(3, 0.5))
    assert batch.sources.tolist() == (batch["n"] >= 10).tolist() == [0] * 4 + [1] * 12
    assert batch["discount"].tolist() == [0.5] * 4 + [0.125] * 12
    assert (batch["obs"].shape, batch["truncated"].any(), batch.present("logprob").sum()) == (
        (16, 1),
        False,
        12,
    )
    assert sum((mixed.sample(10).sources == 0).sum() for _ in range(4)) == 10


def test_mixed_ids_route_priorities_to_their_source(sources):
    mixed = rollstore.mix([(source, 1) for source in sources])
    batch = mixed.sample(4, strategy="fifo", unit=Groups())
    mixed.update_priorities(batch.ids, [2, 3, 4, 5])
    assert [next(source.scan(3)).priorities.tolist() for source in sources] == [[2, 3, 1], [4, 5, 1]]


def test_mixed_scan_keeps_the_shares_until_a_source_runs_out(sources):
    mixed = rollstore.mix([(sources[0], 1), (sources[1], 1)])
    assert scanned(mixed, 4, drop_last=True) == [[0, 1, 10, 11], [2, 3, 12, 13]]
    assert scanned(mixed, 4, drop_last=True, offset=4) == [[2, 3, 12, 13]]


@pytest.mark.parametrize("shares", [[], [0], [-1, 2], [float("nan")]])
def test_bad_shares_are_refused(shares):
    with pytest.raises(rollstore.ConfigError):
        rollstore.mix([(rollstore.open(), share) for share in shares])


@pytest.mark.parametrize("epochs", [1, 3])
def test_ranks_of_a_mix_get_as_many_batches_with_drop_last(epochs):
    few, many = rollstore.open(), rollstore.open()
    few.write(numbered(*range(7)))
    many.write(numbered(*range(100)))
    mixed = rollstore.mix([(few, 1), (many, 1)])
    counts = [len(scanned(mixed, 4, shard=(rank, 2), drop_last=True, epochs=epochs)) for rank in range(2)]
    assert counts == [epochs] * 2


def test_mix_of_a_bare_buffer_is_explained():
    with pytest.raises(rollstore.ConfigError, match="list of"):
        rollstore.mix(rollstore.open())
