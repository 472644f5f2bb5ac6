import numpy as np
import pytest

from rollstore_contrib.data import DataError
from tests.contrib.data.samples import assert_equal, episodes, stacked

pytestmark = pytest.mark.libraries
LENGTHS = (2, 5, 4)  # with the row of the last observation


@pytest.fixture
def written(tmp_path):
    import tensorflow_datasets as tfds

    features = tfds.features
    observation = {
        "state": features.Tensor(shape=(2, 2), dtype=np.float64),
        "camera": features.Image(shape=(8, 6, 3), encoding_format="png"),
        "grey": features.Image(shape=(8, 6, 1), encoding_format="png"),
        "depth": features.Tensor(shape=(3,), dtype=np.float32, encoding="zlib"),
    }
    step = dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_) | {"observation": observation}
    step |= {"action": np.int32, "reward": np.float32, "discount": np.float32, "instruction": features.Text()}
    identity = tfds.core.DatasetIdentity("toy", tfds.core.Version("1.0.0"), tmp_path / "toy", "tests")
    episode = features.FeaturesDict({"steps": features.Dataset(step), "about": {"path": features.Text()}})
    writer = tfds.core.SequentialWriter(tfds.core.DatasetInfo(builder=identity, features=episode), 2)
    (tmp_path / "toy").mkdir(exist_ok=True)
    writer.initialize_splits(["train"])
    rng = np.random.default_rng(0)
    for length in LENGTHS:
        steps = [
            {
                "observation": {
                    "state": rng.random((2, 2)),
                    "camera": rng.integers(0, 256, (8, 6, 3), np.uint8),
                    "grey": rng.integers(0, 256, (8, 6, 1), np.uint8),
                    "depth": rng.random(3, np.float32),
                },
                "action": n,
                "reward": (n + 0.5) * (n < length - 1),
                "discount": 1.0,
                "instruction": "go",
                "is_first": n == 0,
                "is_last": n == length - 1,
                "is_terminal": n == length - 1 != 4,
            }
            for n in range(length)
        ]
        writer.add_examples({"train": [{"steps": steps, "about": {"path": f"run {length}"}}]})
    writer.close_all()
    in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    return tmp_path / "toy", tfds.builder_from_directory(tmp_path / "toy").as_dataset(
        "train", read_config=in_order
    )


@pytest.mark.parametrize("form", ["folder", "tf.data", "as_numpy", "flat"])
def test_a_data_set_gives_what_tfds_reads(imported, written, form):
    import tensorflow_datasets as tfds

    folder, dataset = written
    flat = dataset.flat_map(lambda episode: episode["steps"]).as_numpy_iterator()
    buffer, report = imported(
        {"folder": folder, "tf.data": dataset, "as_numpy": tfds.as_numpy(dataset), "flat": flat}[form]
    )
    assert (report.layout, report.records, report.episodes, report.warnings) == ("rlds", 8, 3, [])
    for ours, episode in zip(episodes(buffer), tfds.as_numpy(dataset), strict=True):
        theirs = stacked(list(episode["steps"]))
        assert_equal(ours["obs"], theirs["observation"], slice(-1))
        assert_equal(ours["next_obs"], theirs["observation"], slice(1, None))
        for name in ("action", "reward", "discount"):
            assert_equal(ours[name], theirs[name], slice(-1))
        assert_equal(ours["terminated"], theirs["is_terminal"], slice(1, None))
        assert_equal(ours["truncated"], theirs["is_last"] & ~theirs["is_terminal"], slice(1, None))
        if form != "flat":
            assert (ours["instruction"][0], ours["about"]["path"][0].encode()) == (
                "go",
                episode["about"]["path"],
            )


def test_a_damaged_shard_is_named(imported, written):
    shard = sorted(written[0].glob("*.tfrecord*"))[-1]
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(DataError, match=f"{shard.name} is damaged"):
        imported(written[0])
