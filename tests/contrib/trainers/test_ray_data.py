import ml_dtypes
import numpy as np
import pytest

import rollstore
from tests.support import manual

pytestmark = pytest.mark.xdist_group("ray")


@pytest.fixture
def read_buffer(cluster):
    from rollstore_contrib.trainers.ray_data import read_buffer

    return read_buffer


@pytest.mark.parametrize("kind", ["queue", "sqlite", "duckdb"])
def test_records_arrive_once_with_their_tensors(kind, new_storage, opened, read_buffer):
    buffer = opened(rollstore.open(new_storage(kind)))
    images = np.arange(10 * 6, dtype=np.uint8).reshape(10, 2, 3)
    buffer.write(
        {"obs": {"image": images[i]}, "tokens": np.arange(i + 1), "text": f"t{i}", "q": ml_dtypes.bfloat16(i)}
        for i in range(10)
    )
    dataset = read_buffer(buffer, tasks=3, transform=lambda batch: batch.with_columns(id=batch.ids))
    rows = sorted(dataset.take_all(), key=lambda row: row["id"])
    assert [(row["id"], row["text"], row["q"]) for row in rows] == [(i, f"t{i}", i) for i in range(10)]
    assert [list(row["tokens"]) for row in rows] == [list(range(i + 1)) for i in range(10)]
    np.testing.assert_array_equal(np.stack([row["obs.image"] for row in rows]), images, strict=True)
    assert len(buffer) == 10


def test_eviction_before_the_tasks_run_neither_repeats_nor_skips(open_sqlite, tmp_path, read_buffer):
    buffer = open_sqlite(capacity=100, on_full="evict")
    buffer.write(rollstore.Batch({"x": np.arange(100)}))
    dataset = read_buffer(f"sqlite:///{tmp_path}/buffer.db", tasks=4)
    buffer.write(rollstore.Batch({"x": np.arange(100, 130)}))
    assert sorted(row["x"] for row in dataset.take_all()) == list(range(30, 130))


def test_an_empty_buffer_is_an_empty_data_set(open_buffer, read_buffer):
    assert read_buffer(open_buffer(), tasks=2).take_all() == []


def test_a_missing_buffer_is_an_error_and_is_not_created(tmp_path, read_buffer):
    with pytest.raises(rollstore.ConfigError):
        read_buffer(tmp_path / "missing.db")
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("cluster")
def test_the_manuals_example_reads_every_reward(tmp_path):
    with rollstore.open(tmp_path / "cartpole.db") as buffer:
        buffer.write(rollstore.Batch({"reward": np.arange(10.0)}))
    assert manual.run("trainers.md", "py", "read_buffer", folder=tmp_path)["total_reward"] == 45
