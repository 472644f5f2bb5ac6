"""Handles that cross a process boundary."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "contrib/example-backend"

# A bare fork with an ordinary exit, so that the child finalises the connections that it has inherited.
FORK_AND_PICKLE = """
import json, os, pickle, sys, rollstore
with rollstore.open(json.loads(sys.argv[1])) as buffer:
    buffer.write({"x": 0})
    if not (child := os.fork()):
        buffer.write({"x": 1})
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    buffer.write({"x": 2})
    with pickle.loads(pickle.dumps(buffer)) as copy:
        copy.write({"x": 3})
    print(buffer.take(4, timeout=0)["x"].tolist())
"""


@pytest.mark.parametrize("kind", ["sqlite", "redis", "postgresql", "mysql", "lmdb"])
def test_a_forked_or_unpickled_handle_works_beside_the_first(kind, new_storage, tmp_path):
    example = {"storage_type": "rollstore_lmdb:LMDBBackend", "path": str(tmp_path)}
    command = [
        sys.executable,
        "-c",
        FORK_AND_PICKLE,
        json.dumps(example if kind == "lmdb" else new_storage(kind)),
    ]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(EXAMPLE)}, text=True)
    assert printed == "[0, 1, 2, 3]\n"
