import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import rollstore
from rollstore._cli import build_app
from rollstore_contrib.demo._logs import Audit, fingerprints, note

DEMO = [sys.executable, "-m", "rollstore", "demo"]


def run_demo(*arguments, **environment):
    command = [*DEMO, "--json", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def lossless(process, steps):
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert result["written"] == result["delivered"] >= steps
    assert (result["lost"], result["altered"], process.stderr.count("SIGKILL")) == (0, 0, 2)
    assert result["redelivered"] > 0
    return result


def short_run(*arguments):
    return lossless(run_demo("--steps", 10_000, *arguments), 10_000)


def config_file(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings))
    return folder / "config.json"


def test_the_demo_learns_loses_nothing_and_cleans_up(tmp_path):
    process = run_demo(TMPDIR=str(tmp_path))
    result = lossless(process, 100_000)
    assert result["mean_return"] >= 195
    assert result["episodes"] == 20
    assert "\x1b" not in process.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["postgresql", "mysql", "redis", "jsonl"])
def test_a_config_changes_only_the_storage_and_its_buffer_is_untouched(kind, new_storage, tmp_path):
    settings = new_storage(kind) | {"capacity": 3, "on_full": "evict", "fields": {"x": "int8"}}
    with rollstore.open(settings) as own:
        own.write({"x": 1})
        before = own.stats()
        short_run("--storage", config_file(tmp_path, settings))
        assert own.stats() == before
        assert own.take(1).records() == [{"x": 1}]
    with pytest.raises(rollstore.ConfigError, match="no buffer") as listing:
        rollstore.open(settings, name="absent", create=False)
    assert "'demo-" not in str(listing.value)


@pytest.mark.parametrize("kind", ["queue", "duckdb"])
def test_storage_that_processes_cannot_share_is_served(kind, new_storage, tmp_path):
    short_run("--storage", config_file(tmp_path, new_storage(kind)))


def test_with_ray_it_runs_in_memory_and_leaves_no_actor():
    # The cluster has a process of its own, since this one may be connected to another.
    program = """
import subprocess, sys
from tests.support.ray_cluster import ray_cluster
with ray_cluster():
    import ray
    code = subprocess.call(sys.argv[1:])
    assert not ray.util.list_named_actors(all_namespaces=True)
sys.exit(code)
"""
    command = [sys.executable, "-c", program, *DEMO, "--json", "--steps=10000", "--storage=queue://", "--ray"]
    lossless(subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2]), 10_000)


def test_a_plain_jsonl_file_is_refused_and_left_alone(tmp_path):
    file = tmp_path / "own.jsonl"
    file.write_text('{"x": 1}\n')
    assert "choose a new file" in run_demo("--storage", file).stderr
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], '{"x": 1}\n')


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_demo(ending, tmp_path):
    command, environment = [*DEMO, "--steps", "10000000"], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as demo:
        try:
            while not list(tmp_path.glob("*/learner*.log")):
                with pytest.raises(subprocess.TimeoutExpired):
                    demo.wait(0.1)
            assert list(tmp_path.glob("*/collector*.log"))
            demo.send_signal(ending)
            # The children share this pipe, so it ends only when the last of them is gone.
            assert "Traceback" not in demo.communicate(timeout=60)[1]
        finally:
            demo.kill()
    assert demo.returncode != 0
    assert ending == signal.SIGKILL or not list(tmp_path.iterdir())


def test_the_demo_fails_on_storage_that_changes_records(tmp_path):
    (tmp_path / "faulty.py").write_text(
        "from rollstore import Chunk\n"
        "from rollstore_backends.sqlite import SQLiteBackend\n"
        "class Faulty(SQLiteBackend):\n"
        "    def load(self, keys):\n"
        "        return [chunk and self.spoil(chunk) for chunk in super().load(keys)]\n"
        "    def spoil(self, chunk):\n"
        "        records = [r | {'reward': 2.0} if r['serial'] == 7 else r for r in chunk.records()]\n"
        "        return Chunk.from_records(records) if records else chunk\n"
    )
    config = config_file(tmp_path, {"storage_type": "faulty:Faulty", "path": str(tmp_path / "buffer.db")})
    process = run_demo("--steps", 10_000, "--storage", config, PYTHONPATH=str(tmp_path))
    result = json.loads(process.stdout)
    assert (process.returncode, result["lost"], result["altered"]) == (1, 1, 1)


def test_the_audit_allows_either_outcome_of_a_write_that_was_cut_short(tmp_path):
    a, b, c, d = fingerprints(rollstore.Batch({"serial": [0, 1, 2, 3]}))
    note(tmp_path, "collector", "offered", [a, b, c, d])
    note(tmp_path, "collector", "stored", [a, b], episode_return=2)
    note(tmp_path, "learner", "trained", [a, a, c])
    (tmp_path / "killed.log").write_text('{"role": "collector", "ev')
    audit = Audit(tmp_path)
    audit.catch_up()
    counts = {"written": 3, "delivered": 2, "lost": 1, "altered": 0, "redelivered": 0, "trained_twice": 1}
    assert audit.counts() == counts


def test_without_gymnasium_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    assert 'pip install "rollstore[demo]"' in str(CliRunner().invoke(build_app(), ["demo"]).exception)
