"""The compiled kernels give exactly what their NumPy twins give."""

import json
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstore._kernels import compiled, twins
from rollstore._selection.mass_tree import MassTree
from rollstore._tables.trees import MaxTree

pytestmark = pytest.mark.skipif(compiled is None and not os.environ.get("CI"), reason="nothing is compiled")
SEEDS, SIZES = st.integers(0, 2**32), st.sampled_from([1, 9, 4096, 4097, 40_000, 300_000])


def masses(rng, count):
    """Over many orders of magnitude, so that the order of additions shows, and often empty."""
    return np.where(rng.random(count) < rng.random(), 0, 10.0 ** rng.uniform(-12, 12, count))


def filled(kind, size, seed):
    tree = kind(size)
    tree.leaves[:size] = masses(np.random.default_rng(seed), size)
    tree.leaves[size // 2] = 1
    tree.rebuild()
    return tree


@given(st.sampled_from([MassTree, MaxTree]), SIZES, SEEDS)
def test_setting_leaves_gives_the_same_bits_as_a_rebuild(kind, size, seed):
    rng, ours, twin = np.random.default_rng(seed), filled(kind, size, seed), filled(kind, size, seed)
    rows, values = rng.integers(-1, size, 50), masses(rng, 50)
    compiled.set_leaves(ours.levels, rows, values, kind.summing)
    twins.set_leaves(twin.levels, rows, values, kind.summing)
    assert all(map(np.array_equal, ours.levels, twin.levels))
    twin.rebuild()
    assert all(map(np.array_equal, ours.levels, twin.levels))


@given(SIZES, SEEDS)
def test_points_of_the_mass_fall_on_the_same_filled_leaves(size, seed):
    tree = filled(MassTree, size, seed)
    running = np.concatenate([[0], tree.levels[-1].cumsum()])
    on_borders = np.concatenate([running[-20:], tree.leaves.cumsum()[:20]])
    points = np.concatenate([np.random.default_rng(seed).random(100) * tree.total, on_borders])
    leaves = compiled.locate(tree.levels, running, points)
    assert np.array_equal(leaves, twins.locate(tree.levels, running, points))
    assert tree.leaves[leaves].all()


@given(SIZES, SEEDS)
def test_the_lightest_leaf_is_the_same(size, seed):
    def found(kernels):
        tree = filled(MassTree, size, seed)
        return kernels.find_lightest(tree.leaves, tree.changed_blocks, tree.block_least)

    leaves = filled(MassTree, size, seed).leaves
    assert found(compiled) == found(twins)
    assert found(compiled)[0] == leaves[leaves > 0].min()


@pytest.mark.parametrize("count", [0, 1, 17, 3000])
def test_a_gather_copies_items_of_any_type_and_shape(count):
    numbers = np.arange(600)
    arrays = [
        *(numbers.astype(dtype) for dtype in (bool, "i2", ">f4", "f8", "c16", "U5", object)),
        numbers.astype(ml_dtypes.bfloat16),
        np.arange(600 * 35, dtype=np.int32).reshape(600, 5, 7),
        np.arange(1200).reshape(2, 600).T,
        np.zeros((600, 0)),
    ]
    slots = np.random.default_rng(0).integers(-1, 600, count).astype(np.int32)
    for ours, array in zip(compiled.gather(arrays, slots), arrays, strict=True):
        assert ours.dtype == array.dtype and np.array_equal(ours, array[slots])


@given(SIZES, SEEDS)
def test_uniform_draws_are_the_same_and_each_counts(size, seed):
    rows = compiled.random_ranks(np.random.default_rng(seed), 99, size, 5)
    assert rows.tolist() == twins.random_ranks(np.random.default_rng(seed), 99, size, 5).tolist()
    for kernels in (compiled, twins):
        kernels.count_uses(uses := np.ones(size + 5, np.int32), rows)
        assert np.array_equal(uses, 1 + np.bincount(rows, minlength=size + 5))


def test_an_index_out_of_bounds_is_an_error():
    with pytest.raises(IndexError):
        compiled.gather([np.zeros(3)], np.array([3]))
    with pytest.raises(IndexError):
        compiled.set_leaves([np.zeros(8)], np.array([-9]), np.ones(1), True)


@pytest.mark.parametrize(("asked", "in_use"), [("", "compiled"), ("numpy", "numpy")])
def test_the_command_says_which_kernels_are_in_use(asked, in_use):
    command = [sys.executable, "-m", "rollstore", "backends", "--json"]
    output = subprocess.check_output(command, env=os.environ | {"ROLLSTORE_KERNELS": asked})
    assert json.loads(output)["kernels"] == in_use


def test_the_kit_passes_on_the_twins():
    command = [sys.executable, "-m", "rollstore", "check", "queue://"]
    subprocess.run(command, env=os.environ | {"ROLLSTORE_KERNELS": "numpy"}, check=True)


TRAINING = """
import hashlib, numpy as np, rollstore
from rollstore.units import NStep, Slices

digest, rng = hashlib.sha256(), np.random.default_rng(0)
with rollstore.open(capacity=40_000, on_full="evict", seed=7) as buffer:
    steps = {"reward": rng.random(39_900), "terminated": rng.random(39_900) < 0.01}
    buffer.write(rollstore.Batch(steps), episode=0, priority=rng.random(39_900))
    for step in range(300):
        buffer.write({"reward": np.float64(step), "terminated": np.bool_(step % 17 == 0)}, episode=0)
        unit = [None, NStep(3, 0.9), Slices(4)][step % 3]
        batch = buffer.sample(64, strategy=["uniform", "prioritized"][step % 2], unit=unit)
        buffer.update_priorities(batch.ids, rng.lognormal(0, 3, 64))
        for array in (batch.ids, batch.probabilities, batch.weights, batch["reward"]):
            digest.update(array.tobytes())
print(digest.hexdigest())
"""


def test_one_seed_gives_the_same_samples_on_both():
    ours, twin = (
        subprocess.check_output(
            [sys.executable, "-c", TRAINING], env=os.environ | {"ROLLSTORE_KERNELS": asked}
        )
        for asked in ("", "numpy")
    )
    assert ours == twin and len(ours) == 65
