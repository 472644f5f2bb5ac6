"""Handles that cross a process boundary."""

import subprocess
import sys

import pytest

import rollstore

# A bare fork with an ordinary exit, so that the child finalises the connections that it has inherited.
FORK_AND_PICKLE = """
import os, pickle, sys, rollstore
with rollstore.open(sys.argv[1], name=sys.argv[2]) as buffer:
    buffer.write({"x": 0})
    if not (child := os.fork()):
        buffer.write({"x": 1})
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    buffer.write({"x": 2})
    with pickle.loads(pickle.dumps(buffer)) as copy:
        copy.write({"x": 3})
"""


@pytest.mark.parametrize("kind", ["sqlite", "redis", "postgresql", "mysql"])
def test_a_forked_or_unpickled_handle_works_beside_the_first(kind, new_storage, opened):
    settings = {"name": "default"} | new_storage(kind)
    subprocess.run([sys.executable, "-c", FORK_AND_PICKLE, settings["path"], settings["name"]], check=True)
    assert opened(rollstore.open(settings)).take(4, timeout=0)["x"].tolist() == [0, 1, 2, 3]
