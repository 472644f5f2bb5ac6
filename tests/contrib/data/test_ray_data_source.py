import numpy as np
import pytest

from tests.contrib.data.samples import ROWS, assert_the_sample
from tests.support.ray_cluster import ray_cluster

pytestmark = pytest.mark.xdist_group("ray")


def test_a_ray_data_set_and_its_parquet_files_keep_order_and_tensors(imported, tmp_path):
    data = pytest.importorskip("ray.data")
    images = np.arange(30, dtype=np.uint8).reshape(5, 2, 3)
    rows = [
        row | {"image": image, "tokens": np.ones((n + 1, 2))}
        for n, (row, image) in enumerate(zip(ROWS, images, strict=True))
    ]
    with ray_cluster():
        steps = data.from_items(rows, override_num_blocks=1)
        steps.write_parquet(str(tmp_path))
        buffers = [imported(source)[0] for source in (steps, tmp_path)]
    for buffer in buffers:
        assert_the_sample(buffer)
        (batch,) = buffer.scan(9)
        np.testing.assert_array_equal(batch["image"], images, strict=True)
        assert [tokens.shape for tokens in batch["tokens"]] == [(n, 2) for n in range(1, 6)]
