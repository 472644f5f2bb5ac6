"""Shared frames through a server."""

import pytest

from tests.core.test_frames import steps
from tests.support.helpers import assert_same


@pytest.mark.parametrize(("axis", "compress"), [(0, "zstd"), (-1, None)])
def test_clients_get_back_the_frames_that_were_written(client, axis, compress):
    writer, reader = client(frames={"obs": axis}, compress=compress), client()
    written = [step | {"images": [step["obs"][:50]]} for step in steps(40, axis=axis)]
    writer.write(written)
    batch = reader.sample(32)
    assert_same(batch.records(), [written[n] for n in batch.ids])
    assert_same(reader.take(40).records(), written)
