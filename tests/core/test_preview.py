"""A buffer in memory samples its staged records through compiled code. That must never show."""

import os
import threading
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollstore
from rollstore import Batch
from rollstore._engine.preview import Previews
from rollstore._kernels import compiled
from rollstore.strategies import Prioritized
from rollstore.units import Episodes, NStep, Slices

pytestmark = pytest.mark.skipif(compiled is None and not os.environ.get("CI"), reason="nothing is compiled")
METADATA = ["ids", "priorities", "versions", "episodes", "uses", "probabilities", "weights", "step_ids"]
LAYOUTS = {
    "arrays": lambda n, end: {
        "obs": np.full(3, n, np.float32),
        "reward": np.float32(n / 7),
        "next_obs": np.full(3, -n, np.float32),
        "terminated": np.bool_(end == 1),
        "truncated": np.bool_(end == 2),
    },
    "python": lambda n, end: {
        "obs": {"a": n, "b": np.arange(4)[::2] + n},
        "reward": n % 5,
        "terminated": end > 0,
    },
    "two rewards": lambda n, end: {
        "reward": np.array([n, n / 3]),
        "truncated": float(end > 0),
        "discount": 2.0,
    },
    "another flag": lambda n, end: {
        "reward": 1.0,
        "next_obs": n,
        "terminated": end == 1,
        "timeout": end == 2,
    },
}
READS = [
    {"strategy": strategy, "unit": unit}
    for strategy in ("uniform", Prioritized(), Prioritized(1, 0.9, 0), Prioritized(0.5, 1), "least_used")
    for unit in (None, NStep(1, 0.5), NStep(3, 0.9), Slices(1), Slices(4), Episodes())
] + [{"fields": ["obs"], "unit": unit} for unit in (None, NStep(2, 1), Slices(2))]


def without_shortcuts(**options):
    """Each write is an entry of its own, and each read takes the general path."""
    buffer = rollstore.open(**options)
    buffer._handle.engine.stage = lambda data, options: None
    buffer._handle.engine._previews = None
    return buffer


def outcome(call, buffer):
    try:
        return call(buffer)
    except rollstore.RollstoreError as error:
        return type(error)


def assert_same(ours, expected):
    if not isinstance(expected, Batch):
        np.testing.assert_equal(ours, expected)
        return
    assert list(ours._set.columns) == list(expected._set.columns)
    for path, column in expected._set.columns.items():
        assert ours._set.columns[path].layout() == column.layout()
        np.testing.assert_array_equal(ours._set.columns[path].values, column.values)
    for name in METADATA:
        np.testing.assert_array_equal(getattr(ours, name), getattr(expected, name), name)


def random_calls(rng, make, count):
    """Mostly the training loop, in one of many styles."""
    reads = [READS[index] for index in rng.integers(len(READS), size=3)]
    keys = [[None], [0], [0, 1, "a", np.int64(2)], [None, 5]][rng.integers(4)]
    (with_version, with_priority), rare = rng.choice([0, 0, 0.1, 1], 2), rng.choice([0, 0.02, 0.2])
    for number in range(count):
        options = {"episode": keys[rng.integers(len(keys))], "timeout": None}
        if rng.random() < with_version:
            options["version"] = number
        if rng.random() < with_priority:
            options["priority"] = float(rng.choice([0, 1, 3 * rng.random()]))
        records = [make(number + each, int(rng.choice(3, p=[0.8, 0.1, 0.1]))) for each in range(3)]
        read, n, ids = reads[rng.integers(3)], int(rng.integers(1, 20)), rng.integers(-2, 2 * number + 3, 8)
        if rng.random() < rare:
            yield [
                lambda b, ids=ids: b.delete(ids[:1]),
                lambda b: b.take(2, timeout=0),
                lambda b: b.lease(1, timeout=0).requeue(),
                lambda b: b.stats()["totals"],
                lambda b, ids=ids: b.get(ids),
                lambda b: b.mark("here"),
                lambda b: b.unmark("here"),
                lambda b, ids=ids: b.update_priorities(ids, np.zeros(8)),
                lambda b, n=n: b.reconfigure(capacity=n + 5),
            ][rng.integers(9)]
        data = records[0] if rng.random() < 0.7 else Batch.from_records(records)
        if isinstance(data, Batch) and keys != [None] and rng.random() < 0.5:
            options["episode"] = rng.integers(2, size=3)
        yield lambda b, data=data, options=options: b.write(data, **options)
        if rng.random() < 0.8:
            yield lambda b, n=n, read=read: b.sample(n, timeout=0, **read)
        if rng.random() < 0.5:
            values = rng.random(8) * 4
            yield lambda b, ids=ids, values=values: b.update_priorities(ids, values)
        yield len
    yield lambda b: next(b.scan(10_000), None)


@settings(max_examples=40, deadline=None)
@given(
    st.integers(0, 2**32),
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from([{}, {"capacity": 7}, {"capacity": 40}, {"capacity": 40, "min_size": 9}]),
    st.sampled_from(
        [{"on_full": "evict"}, {"on_full": "error"}, {"on_full": "evict", "keep_consumed": True}]
    ),
)
def test_any_loop_gives_what_the_general_path_gives(seed, layout, bounds, policy):
    options = {"seed": seed, **bounds, **policy}
    with rollstore.open(**options) as ours, without_shortcuts(**options) as general:
        for call in random_calls(np.random.default_rng(seed), LAYOUTS[layout], 80):
            assert_same(outcome(call, ours), outcome(call, general))


@pytest.mark.parametrize("unit", [None, NStep(3, 0.9), Slices(5)])
def test_a_long_loop_stays_compiled_while_rows_move(unit):
    options = {"capacity": 5000, "on_full": "evict", "seed": 1}
    rng, opening = (
        np.random.default_rng(0),
        mock.patch.object(Previews, "_open", autospec=True, side_effect=Previews._open),
    )
    with rollstore.open(**options) as ours, without_shortcuts(**options) as general, opening as opened:
        for step in range(400):
            steps = Batch.from_records([LAYOUTS["arrays"](step + n, rng.random() < 0.05) for n in range(40)])
            batches, priorities = [], rng.random(64)
            for buffer in (ours, general):
                buffer.write(steps, episode=np.arange(40) % 4)
                batches.append(buffer.sample(64, strategy=Prioritized(0.7, step / 400), unit=unit))
                buffer.update_priorities(batches[-1].ids, priorities)
            assert_same(*batches)
        assert 0 < opened.call_count < 40


def test_a_collector_and_a_learner_in_threads_see_whole_records():
    def collect():
        for number in range(20_000):
            buffer.write({"a": np.full(500, number), "b": number}, episode=0)

    with rollstore.open(capacity=300, on_full="evict") as buffer:
        collector = threading.Thread(target=collect)
        collector.start()
        while collector.is_alive():
            batch = buffer.sample(64, strategy="prioritized", unit=Slices(2))
            assert (batch["a"] == batch.step_ids[..., None]).all() and (batch["b"] == batch.step_ids).all()
            buffer.update_priorities(batch.ids, batch.ids % 7)
        assert [*next(buffer.scan(300))["b"]] == [*range(19_700, 20_000)]
