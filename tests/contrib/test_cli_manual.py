"""The examples of the page on the command line."""

import json

import pytest

import rollstore
from tests.support import manual


def test_the_commands_that_manage_a_buffer(tmp_path):
    path = tmp_path / "rollouts.db"
    rollstore.open(path, name="last-week").close()
    with rollstore.open(path, label="trainer", max_deliveries=1) as trainer:
        trainer.write([{"n": 0}, {"n": 1}])
        with pytest.raises(ZeroDivisionError), trainer.lease(1):
            raise ZeroDivisionError
        trainer.lease(1)
        printed = manual.shell("cli.md", "sh", "ROLLSTORE_URL", folder=tmp_path)
        settings = trainer.stats()["settings"]
        assert (settings["capacity"], settings["max_bytes"]) == (50_000, 4_000_000_000)
        assert "id 0, reason 'failed'" in printed
        assert trainer.take(1, timeout=0)["n"].tolist() == [0]
        assert trainer.set_aside("failed")["n"].tolist() == [1]  # the lease that was released
    with pytest.raises(rollstore.ConfigError, match="no buffer"):
        rollstore.open(path, name="last-week", create=False)


def test_copy(tmp_path):
    with rollstore.open(tmp_path / "rollouts.db", capacity=2) as source:
        source.write([{"n": 0}, {"n": 1}])
        source.take(1)
    manual.shell("cli.md", "sh", "rollstore copy", folder=tmp_path)
    with rollstore.open(tmp_path / "archive.jsonl", name="run-7", create=False) as copy:
        assert copy.stats()["settings"]["capacity"] is None
        assert copy.take(1, timeout=0).ids.tolist() == [1]


def test_stats_prints_what_the_page_shows(tmp_path):
    with rollstore.open(tmp_path / "replay.db", capacity=100_000) as buffer:
        buffer.write({"x": bytes(3_400_000)}, version=0)
        buffer.write([{"x": b""}] * 59_290, version=29)
    shown = manual.block("cli.md", "console", "rollstore stats").partition("\n")[2]
    assert manual.shell("cli.md", "console", "rollstore stats", folder=tmp_path) == shown


def test_query(tmp_path):
    (tmp_path / "rollouts.yaml").write_text("path: replay.db")
    with rollstore.open(tmp_path / "replay.db") as buffer:
        buffer.write([{"reward": 0.0}] * 2, version=1, group="hard")
        buffer.write([{"reward": 0.0}, {"reward": 1.0}], version=2, group="easy")
    lines = manual.shell("cli.md", "console", "rollstore query", folder=tmp_path).splitlines()
    rows = [line.replace("│", " ").split() for line in lines]
    assert ["1", "2", "0.0"] in rows and ["2", "2", "0.5"] in rows
    assert json.loads(lines[-1]) == [{"_group": "hard"}]


def test_demo(tmp_path):
    shorter = {"rollstore demo": "rollstore demo --steps 10000"}
    printed = manual.shell("cli.md", "console", "$ rollstore demo\n", folder=tmp_path, replace=shorter)
    assert "0 lost, 0 altered" in printed
