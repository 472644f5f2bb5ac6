import collections

import numpy as np
import pytest

import rollstore
from rollstore import Batch, ConfigError
from rollstore._selection.mass_tree import MassTree
from rollstore._tables import indexes
from rollstore.strategies import HighestPriority, LeastUsed, Prioritized, Uniform
from rollstore.units import Groups, NStep
from tests.support.helpers import numbered, numbers, step

DRAWS = 40_000


def assert_follows(drawn, chances):
    """A chi-square test, with a bar five standard deviations above its mean."""
    counts = collections.Counter(drawn.tolist())
    assert counts.keys() <= chances.keys()
    statistic = sum((counts[key] - len(drawn) * p) ** 2 / (len(drawn) * p) for key, p in chances.items())
    assert statistic < len(chances) - 1 + 5 * np.sqrt(2 * (len(chances) - 1))


def chances_of(priorities, alpha, eps=1e-6):
    total = sum((priority + eps) ** alpha for priority in priorities.values())
    return {key: (priority + eps) ** alpha / total for key, priority in priorities.items()}


def test_the_statistical_check_can_fail():
    with pytest.raises(AssertionError):
        assert_follows(np.random.default_rng(0).choice(2, DRAWS, p=[0.48, 0.52]), {0: 0.5, 1: 0.5})


def test_uniform_draws_are_even_after_eviction_and_deletion(open_buffer):
    buffer = open_buffer(capacity=50, on_full="evict", seed=0)
    for start in range(0, 2000, 25):
        buffer.write(numbered(*range(start, start + 25)))
    assert_follows(buffer.sample(DRAWS)["n"], dict.fromkeys(range(1950, 2000), 1 / 50))
    buffer.delete(range(1960, 1990))
    batch = buffer.sample(DRAWS)
    assert_follows(batch["n"], dict.fromkeys([*range(1950, 1960), *range(1990, 2000)], 1 / 20))
    assert set(batch.probabilities) == {1 / 20} and set(batch.weights) == {1}


@pytest.mark.parametrize("size", [40, 100_000])
def test_prioritized_draws_and_weights_follow_the_formula_through_updates_and_eviction(open_buffer, size):
    buffer, rng = open_buffer(capacity=size, on_full="evict", seed=1), np.random.default_rng(0)
    priorities = np.empty(0)
    for beta in (0.4, 0.7, 1.0, 0.5):
        new = rng.uniform(0.2, 9, size // 2)
        buffer.write(Batch({"n": np.arange(len(new))}), priority=new)
        priorities = np.concatenate([priorities, new])
        for _ in range(2):
            changed = rng.integers(0, len(priorities), 10)
            priorities[changed] = rng.uniform(0.05, 20, 10)
            buffer.update_priorities(changed, priorities[changed])
            first = max(len(priorities) - size, 0)
            chances = (priorities[first:] + 1e-6) ** 0.6 / ((priorities[first:] + 1e-6) ** 0.6).sum()
            batch = buffer.sample(DRAWS, strategy=Prioritized(beta=beta))
            places = batch.ids - first
            bins = np.argsort(np.argsort(chances)) * 20 // len(chances)
            assert_follows(bins[places], dict(enumerate(np.bincount(bins, chances))))
            weights = (len(chances) * chances) ** -beta
            np.testing.assert_allclose(batch.probabilities, chances[places])
            np.testing.assert_allclose(batch.weights, (weights / weights.max())[places])
            priorities[first + chances.argmin()] = 3  # the largest weight must then be found anew
            buffer.update_priorities([first + chances.argmin()], [3])


def test_groups_are_drawn_by_their_largest_priority(open_buffer):
    buffer = open_buffer(seed=2)
    buffer.write(numbered(0, 1, 2, 3, 4), group=["a", "b", "a", "b", "c"], priority=[1, 2, 6, 1, 1])
    batch = buffer.sample(5000, strategy=Prioritized(alpha=1), unit=Groups())
    assert_follows(batch["n"][batch.offsets[:-1]], chances_of({0: 6, 1: 2, 4: 1}, 1))


@pytest.mark.parametrize("strategy", ["uniform", "prioritized"])
def test_random_lease_never_repeats_and_follows_the_distribution(strategy):
    buffer = rollstore.open(seed=3)
    buffer.write(numbered(0, 1, 2), priority=[1, 4, 0 if strategy == "uniform" else 9])
    firsts = []
    for _ in range(600):
        lease = buffer.lease(3, strategy=strategy)
        assert sorted(numbers(lease.batch)) == [0, 1, 2]
        firsts.append(numbers(lease.batch)[0])
        lease.requeue()
    assert_follows(np.array(firsts), chances_of({0: 1, 1: 4, 2: 9}, 0 if strategy == "uniform" else 0.6))


def test_draw_at_the_very_top_of_the_mass_is_a_live_record(every_storage, opened):
    # Compiled code needs a real generator. This state gives only ones as its first 624 words.
    top = np.random.Generator(bits := np.random.MT19937())
    bits.state = bits.state | {"state": {"key": np.full(624, 0x12DD9BB3, np.uint32), "pos": 0}}
    assert top.random() == np.nextafter(1, 0)

    buffer, rng = opened(rollstore.open(every_storage, capacity=500)), np.random.default_rng(0)
    buffer.write(numbered(*range(100)))
    buffer._handle.engine.reading.rng = top
    for _ in range(25):
        buffer.update_priorities(rng.integers(0, 100, 64), 10 ** rng.uniform(-2, 6, 64))
        assert numbers(buffer.sample(1, strategy="prioritized")) == [99]


def test_deep_tree_never_locates_an_empty_leaf():
    tree, rng = MassTree(200_000), np.random.default_rng(0)
    rows = np.unique(rng.integers(0, 150_000, 300))
    tree.leaves[rows] = 10 ** rng.uniform(-8, 8, len(rows))
    tree.rebuild()
    edges = np.cumsum(tree.leaves[rows])
    points = np.concatenate([[0, tree.total], edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf)])
    assert set(tree.locate(points)) <= set(rows)


def test_default_priority_is_the_largest_now_in_the_buffer(every_storage, opened):
    buffer = opened(rollstore.open(every_storage, capacity=2, on_full="evict", seed=0))
    buffer.write({"n": 0}, priority=16)
    buffer.write({"n": 1})
    assert set(buffer.sample(9, strategy=Prioritized(alpha=0.5)).probabilities) == {0.5}
    buffer.write(numbered(2, 3), priority=[2, 3])
    buffer.write({"n": 4})
    assert next(buffer.scan(2)).priorities.tolist() == [3, 3]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_priority_that_is_not_finite_changes_nothing(every_storage, opened, bad):
    buffer = opened(rollstore.open(every_storage))
    buffer.write(numbered(0, 1), priority=2)
    with pytest.raises(rollstore.RecordError, match="record 1"):
        buffer.update_priorities([0, 1], [5, bad])
    with pytest.raises(rollstore.RecordError):
        buffer.write({"n": 2}, priority=bad)
    assert next(buffer.scan(9)).priorities.tolist() == [2, 2]


def test_update_ignores_departed_ids_and_the_last_duplicate_wins(open_buffer):
    buffer = open_buffer()
    buffer.write(numbered(0, 1, 2))
    buffer.take(1)
    buffer.update_priorities([0, 1, 1, 77], [9, 5, 6, 9])
    assert next(buffer.scan(9)).priorities.tolist() == [6, 1]


def test_negative_priority_is_refused_by_prioritized_until_it_is_mended(open_buffer):
    buffer = open_buffer()
    buffer.write(numbered(0, 1), priority=[-1, 0])
    with pytest.raises(rollstore.RecordError, match="at least 0"):
        buffer.sample(1, strategy="prioritized")
    buffer.update_priorities([0], [1])
    assert set(numbers(buffer.sample(50, strategy=Prioritized(eps=0)))) == {0}
    assert numbers(buffer.take(2, strategy=Prioritized(eps=0))) == [0, 1]


@pytest.mark.parametrize("decay", [0, 1.5])
@pytest.mark.parametrize("size", [30, 70_000])
def test_ranked_strategies_match_a_sort(size, decay):
    buffer, rng = rollstore.open(), np.random.default_rng(0)
    priorities, uses = rng.integers(-3, 4, size).astype(float), np.zeros(size, int)
    buffer.write(Batch({"n": np.arange(size)}), priority=priorities)
    for _ in range(4):
        for strategy, order in [
            (HighestPriority(decay), lambda: np.argsort(decay * uses - priorities, kind="stable")),
            (LeastUsed(), lambda: np.argsort(uses, kind="stable")),
            (LeastUsed("newest"), lambda: size - 1 - np.argsort(uses[::-1], kind="stable")),
            ("lifo", lambda: np.arange(size)[::-1]),
        ]:
            expected = order()[:7]
            uses[expected] += 1
            batch = buffer.sample(7, strategy=strategy)
            assert (batch.ids.tolist(), batch.uses.tolist()) == (expected.tolist(), uses[expected].tolist())


def test_min_version_filters_as_it_rises_and_falls(open_buffer):
    buffer = open_buffer(seed=0)
    versions = [3, None, 0, 5, 1, 4, 2]
    buffer.write(numbered(*range(7)), version=versions)
    for floor in (-2, 1, 2, 5, 9, 3):
        expected = {n for n, version in enumerate(versions) if version is None or version >= floor}
        for strategy in ("uniform", "prioritized"):
            assert set(numbers(buffer.sample(300, strategy=strategy, min_version=floor))) == expected


def test_same_seed_and_calls_give_the_same_samples_on_every_backend(every_storage, opened):
    def play(buffer):
        seen = []
        for start in range(0, 2400, 300):
            buffer.write([step(n) for n in range(start, start + 300)], episode=np.arange(300) % 3)
            for strategy in ("uniform", "prioritized"):
                batch = buffer.sample(8, strategy=strategy, unit=NStep(2, 0.9))
                buffer.update_priorities(batch.ids, batch.ids % 5)
                seen += [*batch.ids, *buffer.take(3, strategy=strategy).ids]
            buffer.compact()
        return seen

    settings = {"capacity": 700, "on_full": "evict", "seed": 7}
    assert play(opened(rollstore.open(every_storage, **settings))) == play(rollstore.open(**settings))


def test_shortcut_for_uniform_samples_gives_what_the_general_path_does(open_buffer):
    settings = {"capacity": 700, "on_full": "evict", "seed": 7}
    quick, general = open_buffer(**settings), rollstore.open(**settings)
    for start in range(0, 2400, 300):
        for buffer in (quick, general):
            buffer.write(numbered(*range(start, start + 300)), version=start, priority=start)
            buffer.delete([1000])
            buffer.lease(5).requeue()
        ours, theirs = quick.sample(64), general.sample(64, strategy=Uniform())
        assert numbers(ours) == numbers(theirs)
        for name in ("ids", "priorities", "versions", "uses", "probabilities", "weights"):
            np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))


def test_seed_of_one_sample_decides_it_alone():
    first, second = rollstore.open(seed=0), rollstore.open(seed=0)
    for buffer in (first, second):
        buffer.write(numbered(*range(100)))
    assert (
        numbers(first.sample(9, seed=1))
        == numbers(first.sample(9, seed=1))
        != numbers(first.sample(9, seed=2))
    )
    assert numbers(first.sample(9)) == numbers(second.sample(9))


class Freshest:
    def __init__(self, sign=1):
        self.sign = sign

    def pick(self, candidates, n, rng):
        assert not candidates.versions.flags.writeable
        return np.argsort(-self.sign * candidates.versions, kind="stable")[:n]


def test_own_strategy_is_one_method_and_can_be_named(open_buffer):
    buffer = open_buffer()
    buffer.write(numbered(0, 1, 2), version=[4, 9, 1])
    assert numbers(buffer.sample(2, strategy=Freshest())) == [1, 0]
    assert numbers(buffer.take(1, strategy={"class": f"{__name__}:Freshest", "args": {"sign": -1}})) == [2]
    with pytest.raises(rollstore.WaitTimeoutError, match="2 of 3"):
        buffer.sample(3, strategy=Freshest(), timeout=0)


@pytest.mark.parametrize("picks", [[0, 0], [5, 0], [-1, 0], [0.0, 1.0]])
def test_own_strategy_with_bad_picks_takes_nothing(picks):
    buffer = rollstore.open()
    buffer.write(numbered(0, 1))
    with pytest.raises(ConfigError, match="pick"):
        buffer.take(2, strategy=type("Bad", (), {"pick": lambda *_: picks})())
    assert numbers(buffer.take(2, timeout=0)) == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strategy": "prioritised"}, "did you mean 'prioritized'"),
        ({"strategy": {"class": "prioritized", "args": {"alfa": 1}}}, "did you mean 'alpha'"),
        ({"strategy": {"class": "prioritized", "args": {"alpha": -1}}}, "alpha must be"),
        ({"strategy": 3}, "not a strategy"),
        ({"unit": "group"}, "did you mean 'groups'"),
        ({"unit": "n_step"}, "gamma"),
        ({"unit": NStep(2, 1)}, "overlap"),
    ],
)
def test_bad_strategy_or_unit_is_explained(arguments, message):
    with pytest.raises(ConfigError, match=message):
        rollstore.open().take(1, **arguments)


def test_many_subscriptions_keep_their_indexes_and_the_cache_is_bounded_by_bytes(monkeypatch):
    names, built, build = [f"s{number}" for number in range(40)], [], indexes.Index.__init__
    monkeypatch.setattr(indexes.Index, "__init__", lambda *given: built.append(1) or build(*given))
    buffer = rollstore.open(subscriptions=names)
    buffer.write(rollstore.Batch({"n": np.arange(9000)}), priority=np.arange(9000))

    def builds_in_a_round(expected):
        built.clear()
        for name in names:
            assert buffer.lease(1, strategy="highest_priority", subscription=name).batch.ids == [expected]
        return len(built)

    assert (builds_in_a_round(8999), builds_in_a_round(8998)) == (40, 0)
    cache = buffer._handle.engine.replica.state.records.indexes
    monkeypatch.setattr(indexes, "_MOST_BYTES", 36 * next(iter(cache._by_key.values())).tree.nbytes)
    cache.clear()
    builds_in_a_round(8997)
    assert len(cache._by_key) == 37 and 0 < builds_in_a_round(8996) < 20


def test_a_prepared_prioritized_sample_makes_the_handle_refuse_negative_priorities():
    buffer = rollstore.open()
    buffer.write({"n": 0})
    buffer.sample(1, strategy="prioritized")
    with pytest.raises(rollstore.RecordError, match="negative"):
        buffer.write({"n": 1}, priority=-1)
