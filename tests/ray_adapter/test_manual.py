import pytest

import rollstore
from tests.support import manual

pytestmark = pytest.mark.xdist_group("ray")


@pytest.mark.usefixtures("cluster")
def test_the_examples_run(tmp_path, opened):
    already_connected = {'"my-run")': '"my-run", ignore_reinit_error=True)'}
    try:
        names = manual.run("ray.md", "py", folder=tmp_path, replace=already_connected)
        _, replay, copy = (opened(names[name]) for name in ("buffer", "replay", "copy"))
        assert len(replay) == len(copy) == 1000
    finally:
        for name in ("rollouts", "replay", "copy"):
            rollstore.shutdown(name=name)
