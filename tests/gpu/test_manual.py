import pytest

from tests.support import manual


@pytest.mark.torch
def test_the_samples_run(torch, tmp_path):
    names = manual.run("gpu.md", "py", folder=tmp_path)
    assert len(names["queue"]) == 0 and names["fields"]["obs"].shape == (256, 17)
