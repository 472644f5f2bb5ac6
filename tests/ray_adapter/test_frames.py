"""Shared frames through an actor, and across shards."""

import pytest

from tests.core.test_frames import steps
from tests.support.helpers import assert_same


@pytest.mark.parametrize("shards", [1, 2])
def test_handles_get_back_the_frames_that_were_written(in_ray, shards):
    buffer, written = in_ray(frames={"obs": -1}, compress="lz4", shards=shards), steps(20, axis=-1)
    by_id = {buffer.write(step)[0]: step for step in written}
    batch = buffer.sample(32)
    assert_same(batch.records(), [by_id[each] for each in batch.ids])
