import math
import subprocess
import sys

import duckdb
import ml_dtypes
import numpy as np
import pytest

import rollstore


def test_a_plain_client_can_query_scalar_fields(tmp_path):
    file = str(tmp_path / "replay.duckdb")
    with rollstore.open(file, name="é") as buffer, rollstore.open(file, name="other") as other:
        other.write({"reward": 100.0})
        buffer.write(rollstore.Batch({"reward": np.float32([0.5, 1.5]), "obs": np.zeros((2, 3))}))
        buffer.write(
            {"reward": ml_dtypes.bfloat16(2), "info": {"task": "a'\0b", "n": 2**53 + 1}, "raw": b"x"}
        )
        buffer.write({"reward": None, "loss": math.nan, "done": np.True_})
        buffer.compact()
    with duckdb.connect(file, config={"autoinstall_known_extensions": False}) as client:
        query = """
            SELECT count(*), sum(record.reward::DOUBLE), max(record->>'$.info.task'),
                max(record.info.n::BIGINT), bool_or(isnan(record.loss::DOUBLE)), bool_or(record.done::BOOL),
                count(record.obs)
            FROM rollstore_records WHERE name = 'é'
        """
        assert client.execute(query).fetchall() == [(4, 4.0, "a'\0b", 2**53 + 1, True, True, 0)]


def test_a_second_process_is_pointed_to_ray(tmp_path):
    file = str(tmp_path / "replay.duckdb")
    rollstore.open(file).close()
    with rollstore.open(file) as buffer:
        rollstore.open(file).close()  # one handle's close must not give up the other's lock
        second = subprocess.run(
            [sys.executable, "-c", f"import rollstore; rollstore.open({file!r})"],
            capture_output=True,
            text=True,
        )
        assert buffer.write({"x": 1}).tolist() == [0]
    assert "ConfigError" in second.stderr.splitlines()[-1]
    assert "wrap_in_ray=True" in second.stderr.splitlines()[-1]


FORK = """
import os, sys, rollstore
buffer = rollstore.open(sys.argv[1])
buffer.write({"x": 0})
if not (child := os.fork()):
    try:
        buffer.write({"x": -1})
    except rollstore.ConfigError as error:
        print(error)
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
buffer.write({"x": 1})
os._exit(0)
"""


def test_a_forked_child_is_refused_and_does_no_harm(tmp_path):
    file = str(tmp_path / "replay.duckdb")
    assert "wrap_in_ray=True" in subprocess.check_output([sys.executable, "-c", FORK, file], text=True)
    with rollstore.open(file) as buffer:
        assert buffer.take(5, partial=True, timeout=0)["x"].tolist() == [0, 1]


def test_a_damaged_file_is_called_damaged(tmp_path):
    file = tmp_path / "replay.duckdb"
    with rollstore.open(file) as buffer:
        buffer.write({"x": 1})
    data = file.read_bytes()
    file.write_bytes(data[:12288] + bytes(byte ^ 1 for byte in data[12288:]))
    with pytest.raises(rollstore.CorruptionError, match="is damaged"):
        rollstore.open(file)
