"""What a forked child and a second job are told when they cannot reach a buffer."""

import subprocess
import sys

import pytest

from tests.ray_adapter.tools import PATIENCE

FORK = """
import os, sys
import ray
if sys.argv[1] == "before":
    import rollstore
ray.init(address="auto")
if not os.fork():
    import rollstore
    try:
        rollstore.open("queue://", wrap_in_ray=True, name="forked")
    except rollstore.ConfigError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""

SECOND_JOB = """
import sys
import ray, rollstore
ray.init(address="auto")
try:
    rollstore.open(sys.argv[1], wrap_in_ray=True, name=sys.argv[2])
except rollstore.ConfigError as error:
    print(error)
"""


def output_of(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=PATIENCE, check=True).stdout


@pytest.mark.parametrize("imported", ["before", "after"])
def test_a_forked_child_is_refused_and_does_not_hang(cluster, imported):
    assert "does not work in a forked process" in output_of(FORK, imported)


def test_a_job_in_another_namespace_learns_who_holds_its_file(in_ray, tmp_path):
    url = f"duckdb:///{tmp_path}/held.duckdb"
    in_ray(url).write({"number": 1})
    told = output_of(SECOND_JOB, url, in_ray.name)
    assert f"is held by the Ray actor of {in_ray.name!r}" in told and "ray_namespace" in told
