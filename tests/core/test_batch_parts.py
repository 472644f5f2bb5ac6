import itertools
import pickle

import numpy as np
import pytest

import rollstore
from rollstore import Batch, ConfigError, RecordError
from rollstore.units import Groups


def groups_of(*lengths, **settings):
    """A batch with one group for each list of lengths."""
    with rollstore.open("queue://", **settings) as queue:
        for key, members in enumerate(lengths):
            queue.write([{"tokens": np.arange(n, dtype=np.int32)} for n in members], group=key, version=key)
        return queue.take(len(lengths), unit=Groups())


def lengths_in(batches):
    return [batch.lengths("tokens").tolist() for batch in batches]


def test_units_are_the_groups_with_their_metadata():
    units = groups_of([1, 2], [3], [4, 5, 6]).units()
    assert lengths_in(units) == [[1, 2], [3], [4, 5, 6]]
    assert (units[2].ids.tolist(), units[2].versions.tolist()) == ([3, 4, 5], [2, 2, 2])
    assert units[2].offsets.tolist() == [0, 3] and Batch({}).units() == []


def test_split_keeps_units_whole_and_finds_the_even_split_that_greed_misses():
    parts = groups_of([1, 2], [3], [2], [1, 1], [2]).split(2)
    assert sorted(map(sum, lengths_in(parts))) == [6, 6]
    assert sorted(unit for part in parts for unit in lengths_in(part.units())) == [
        [1, 1],
        [1, 2],
        [2],
        [2],
        [3],
    ]


def test_split_deals_out_single_records_if_units_need_not_stay_whole():
    assert lengths_in(groups_of([5, 1, 4], [2]).split(2, whole_units=False)) == [[5, 1], [4, 2]]


@pytest.mark.parametrize("seed", range(5))
def test_split_of_lognormal_lengths_is_within_a_hundredth_of_the_mean(seed):
    lengths = np.random.default_rng(seed).lognormal(6, 1, 256).astype(int) + 1
    parts = Batch({"n": lengths, "row": np.arange(256)}).split(8, balance="n")
    assert max(part["n"].sum() for part in parts) <= 1.01 * lengths.sum() / 8
    assert sorted(np.concatenate([part["row"] for part in parts])) == list(range(256))


def test_every_rank_gets_a_part_and_only_too_few_units_leave_one_empty():
    assert sorted(map(len, groups_of([0], [0], [9]).split(3))) == [1, 1, 1]
    parts = groups_of([4, 4]).split(3)
    assert list(map(len, parts)) == [2, 0, 0] and parts[1].packed("tokens")[1].tolist() == [0]
    assert (
        parts[1].packed("tokens")[0].dtype == groups_of([1, 2]).split(2)[1].packed("tokens")[0].dtype == "i4"
    )
    assert list(map(len, Batch({"text": list("abcde")}).split(2, balance=None))) == [3, 2]
    assert list(map(len, Batch({}).split(2))) == [0, 0]


def test_microbatches_fit_and_cut_only_a_unit_that_cannot():
    batch = groups_of([3, 3], [2, 2], [4], [5, 5, 5], [20], [1])
    assert lengths_in(batch.microbatches({"tokens": 9})) == [[3, 3], [2, 2, 4], [5], [5], [5], [20], [1]]
    assert Batch({}).microbatches({"tokens": 9}) == []


def test_every_field_of_a_budget_counts():
    batch = Batch.from_records(
        [{"tokens": [1], "images": np.zeros((n, 2))} if n else {"tokens": [1]} for n in (2, 0, 1, 1)]
    )
    assert list(map(len, batch.microbatches({"tokens": 3, "images": 2}))) == [2, 2]


def test_packed_gives_each_record_between_its_offsets():
    values, offsets = groups_of([2, 0], [3]).packed("tokens")
    assert (values.tolist(), offsets.tolist()) == ([0, 1, 0, 1, 2], [0, 2, 2, 5])
    assert values.dtype == offsets.dtype == np.int32


@pytest.mark.parametrize("without", [{}, {"images": None}, {"images": []}])
def test_records_without_images_are_padded_and_packed_as_empty(without):
    images = [np.full((n, 2, 2), n, np.uint8) for n in (2, 1)]
    batch = Batch.from_records(
        [{"n": 1, "images": images[0]}, {"n": 1, **without}, {"n": 1, "images": images[1]}]
    )
    values, offsets = batch.packed("images")
    assert (values.dtype, values[:, 0, 0].tolist(), offsets.tolist()) == (np.uint8, [2, 2, 1], [0, 2, 2, 3])
    assert batch.padded("images", fill=9)[..., 0, 0].tolist() == [[2, 2], [9, 9], [1, 9]]
    for part, count in itertools.chain(
        zip(batch.microbatches({"n": 1}), (2, 0, 1), strict=True), zip(batch.units(), (2, 0, 1), strict=True)
    ):
        assert len(part.packed("images")[0]) == part.padded("images").shape[1] == count


@pytest.mark.parametrize("without", [{}, {"images": None}, {"images": []}])
def test_a_part_without_images_gives_them_in_the_dtype_and_shape_of_the_others(without):
    batch = Batch.from_records([{"n": 1, **without}, {"n": 1, "images": np.ones((2, 3, 4), np.uint8)}])
    first = batch.units()[0]
    copies = [first.select([0]), first.with_columns(n=[2]), pickle.loads(pickle.dumps(first))]
    for part in (first, batch.select([0]), batch.microbatches({"n": 1})[0], batch.split(2, "n")[0], *copies):
        values = part.packed("images")[0]
        assert (values.shape, values.dtype) == ((0, 3, 4), np.uint8)
        assert (part.padded("images").shape, part.mask("images").shape) == ((1, 0, 3, 4), (1, 0))
        assert part.padded("images", by="unit").shape == (1, 1, 0, 3, 4)
    assert batch.padded("images", by="unit")[..., 0, 0].tolist() == [[[0, 0]], [[1, 1]]]


def test_a_part_stacks_a_field_that_only_other_parts_had():
    part = Batch.from_records([{"n": 1}, {"n": 2, "bonus": 1.0}]).units()[0]
    assert part.get("bonus", 0.5).tolist() == part.with_columns(bonus=[0.5])["bonus"].tolist() == [0.5]


def test_a_field_that_no_record_has_is_empty_if_declared_and_else_an_error():
    declared = groups_of([1], fields={"images": "uint8[*,2]"})
    assert declared.packed("images")[1].tolist() == [0, 0] and declared.mask("images").shape == (1, 0)
    with pytest.raises(KeyError, match="tokns"):
        groups_of([1]).packed("tokns")


def test_bad_arguments_are_named():
    batch = Batch({"text": ["a"], "n": [1]})
    for budget in (8, {}, {"n": 0}, {"n": "8"}, {"n": float("nan")}):
        with pytest.raises(ConfigError, match="budget"):
            batch.microbatches(budget)
    with pytest.raises(ConfigError, match="parts"):
        batch.split(0, "n")
    with pytest.raises(RecordError, match="'text' has no length"):
        batch.split(2, "text")
