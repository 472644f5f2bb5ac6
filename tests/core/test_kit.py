"""The kit's own promises: what it reports, what it leaves alone, and that its model has teeth."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rollstore
from rollstore import Chunk
from rollstore._tables import table, trees
from rollstore.testing import check
from rollstore_backends.queue import QueueBackend
from tests.support import manual

ROOT = Path(__file__).parents[2]
MODELS = ["model_queue", "model_replay", "model_groups", "model_episodes", "model_changes", "model_rollouts"]


class Leaky(QueueBackend):
    def append(self, header, chunks):
        raise OSError(f"cannot reach {self.path}")


class Occupied(QueueBackend):
    destroyed = False

    def unlogged(self):
        yield "line 1", Chunk.from_records([{"mine": 1}])

    def destroy(self):
        Occupied.destroyed = True


def command(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "COLUMNS": "160"}
    line = [sys.executable, "-m", "rollstore", "check", *arguments]
    return subprocess.run(line, cwd=cwd, env=environment, capture_output=True, text=True, check=False)


def test_the_suite_gives_a_test_for_each_guarantee_that_passes_skips_or_fails(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import pytest\n"
        "from rollstore.testing import ConformanceSuite\n"
        "from rollstore_backends.queue import QueueBackend\n"
        "class Hoarder(QueueBackend):\n"
        "    def drop(self, keys): pass\n"
        "class TestMine(ConformanceSuite):\n"
        "    @pytest.fixture\n"
        "    def target(self): return {'storage_type': 'test_mine:Hoarder'}\n"
    )
    line = [sys.executable, "-m", "pytest", "-v", "-k", "positions or drop or reopening"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    output = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    outcomes = dict(re.findall(r"test_guarantee\[(\w+)\] ([A-Z]+)", output))
    assert outcomes == {"positions": "PASSED", "drop": "FAILED", "reopening": "SKIPPED"}
    assert "should not be there" in output


@pytest.mark.parametrize("only", [[], ["killed_writer", "process_race"]])
def test_a_run_that_tested_nothing_fails(only):
    report = check("queue://", only=only)
    assert not report.failures
    assert not report.passed
    assert not report
    assert "nothing was tested" in str(report)


def test_an_unknown_guarantee_or_storage_is_an_error():
    with pytest.raises(rollstore.ConfigError, match="did you mean 'positions'"):
        check("queue://", only=["position"])
    with pytest.raises(rollstore.ConfigError, match="unknown storage_type"):
        check("nowhere://")


def test_a_report_shows_no_password():
    report = check({"storage_type": f"{__name__}:Leaky", "path": "x://me:hunter2@host"}, only=["positions"])
    assert "cannot reach x://me:***@host" in str(report)
    assert "hunter2" not in str(report)


def test_a_place_with_records_of_other_software_is_refused_and_kept():
    with pytest.raises(rollstore.ConfigError, match="already there"):
        check({"storage_type": f"{__name__}:Occupied"})
    assert not Occupied.destroyed


def test_a_seed_repeats_its_calls_and_another_seed_makes_others():
    def calls(seed):
        return [result.detail for result in check("queue://", seed=seed, only=MODELS[:2]).results]

    assert calls(1) == calls(1) != calls(2)


def test_the_engine_matches_the_model_with_tiny_tables_and_deep_trees(monkeypatch, storage):
    monkeypatch.setattr(table, "_MIN_ROWS", 4)
    monkeypatch.setattr(trees, "_MAX_TOP", 2)
    for seed in (3, 4):
        report = check(storage, seed=seed, only=MODELS)
        assert report.passed, report


def test_the_command_prints_a_table_and_leaves_buffers_and_the_folder_alone(tmp_path):
    config = {"path": f"sqlite:///{tmp_path}/mine.db", "name": "mine", "capacity": 1}
    (tmp_path / "buffer.json").write_text(json.dumps(config))
    with rollstore.open(config) as buffer:
        buffer.write({"mine": 1})
        before = buffer.stats()
    files = set(tmp_path.iterdir())
    done = command("buffer.json", "--only", "round_trip", "--only", "model_queue", cwd=tmp_path)
    assert done.returncode == 0, done
    assert re.search(r"round_trip +passed +What one handle writes", done.stdout)
    assert "2 passed, 0 failed" in done.stdout
    assert set(tmp_path.iterdir()) == files
    with rollstore.open(config) as buffer:
        assert buffer.stats() == before | {"clients": []}
        assert buffer.take(1).records() == [{"mine": 1}]
    with pytest.raises(rollstore.ConfigError, match=r"the buffers there are 'mine'$"):
        rollstore.open(config, name="other", create=False)


def test_the_command_fails_with_the_guarantee_in_json(tmp_path):
    (tmp_path / "broken.yaml").write_text("storage_type: tests.core.test_kit_broken:TrimsTheNewest\n")
    done = command("broken.yaml", "--json", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"]) == (1, False)
    assert [each["guarantee"] for each in report["results"] if each["outcome"] == "failed"] == ["newest_kept"]


def test_a_users_jsonl_file_gets_no_lines_and_no_neighbours(tmp_path):
    path = tmp_path / "mine.jsonl"
    path.write_text('{"mine": 1}\n')
    report = check(path, only=["separate_names", "round_trip"])
    assert report.passed, report
    assert path.read_text() == '{"mine": 1}\n'
    assert list(tmp_path.iterdir()) == [path]


def test_the_commands_in_the_manual_run(tmp_path):
    shorter = {"rollstore check": "rollstore check --only positions", "model_groups": "trim"}
    printed = manual.shell("conformance.md", "sh", folder=tmp_path, replace=shorter)
    assert "1 passed, 0 failed" in printed
    assert '"guarantee": "trim"' in printed


def test_the_manual_lists_every_guarantee_with_its_promise():
    page = (ROOT / "docs" / "conformance.md").read_text()
    results = check({"storage_type": f"{__name__}:Leaky"}).results
    assert re.findall(r"^\| `(\w+)` \| (.*) \|$", page.partition("## Guarantees")[2], re.M) == [
        (result.guarantee, result.promise) for result in results
    ]
