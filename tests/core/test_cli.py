import json
import os
import select
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from typer.testing import CliRunner

import rollstore
from rollstore._cli import build_app

HOSTILE = "[red]a[/] [/x] :smile: \x1b[2J\x9b31m"
COMMAND = [sys.executable, "-m", "rollstore"]


def run(*arguments):
    result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.db"


def test_stats_shows_depth_leases_and_staleness(open_sqlite, path):
    buffer = open_sqlite(capacity=40)
    buffer.write([{"x": x} for x in range(10)], version=range(10))
    buffer.take(1, min_version=2)
    buffer.lease(3)
    shown = rows(run("stats", path))
    assert {"records 7 of 40 (18%)", "versions 3 to 9, staleness 6", "default 4 3 0 0"} <= set(shown)
    assert "dropped for default: 2 stale" in shown
    figures = strict(run("stats", path, "--json"))
    assert (figures["size"], figures["totals"]["stale"]) == (7, 2)


def test_watch_gives_rates_and_ends_quietly_on_ctrl_c(open_sqlite, path):
    buffer = open_sqlite()
    command = [*COMMAND, "stats", path, "--watch", "--json", "--interval", "0.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watcher:
        try:
            assert strict(watcher.stdout.readline())["rates"] is None
            buffer.write([{"x": 1}] * 50)
            look = next(look for look in map(strict, watcher.stdout) if look["size"])
            assert 0 < look["rates"]["written"] <= 50 / 0.1
            assert strict(watcher.stdout.readline())["rates"]["written"] == 0
            watcher.send_signal(signal.SIGINT)
            assert (watcher.communicate(timeout=60)[1], watcher.returncode) == ("", 0)
        finally:
            watcher.kill()


def test_watch_on_a_terminal_redraws_and_keeps_names_as_text(open_sqlite, path):
    open_sqlite(subscriptions=[HOSTILE])
    screen, terminal = os.openpty()
    command, drawn = [*COMMAND, "stats", path, "--watch", "--interval", "0.1"], b""
    with subprocess.Popen(command, stdout=terminal, env={"TERM": "xterm", "COLUMNS": "120"}) as watcher:
        while drawn.count(b"per second") < 2 and select.select([screen], [], [], 60)[0]:
            drawn += os.read(screen, 4096)
        watcher.kill()
    os.close(screen)
    os.close(terminal)
    assert b"\x1b[2K" in drawn  # erases a line of the last look
    assert ascii(HOSTILE)[1:-1].encode() in drawn


def test_head_gives_the_oldest_records_with_their_metadata(open_sqlite, path):
    buffer = open_sqlite(name="other")
    buffer.write([{"x": x} for x in range(300)], priority=2, version=7, group="g")
    entries = strict(run("head", path, "--name", "other", "-n", 257, "--json"))
    metadata = {"priority": 2, "version": 7, "group": "g", "episode": None, "uses": 0}
    assert entries == [{"id": x, **metadata, "record": {"x": x}} for x in range(257)]


def test_head_json_is_strict_for_every_kind_of_value(open_sqlite, path):
    pairs = {
        "nan": (np.array([np.nan, -np.inf, 0.5], np.float32), ["NaN", "-Infinity", 0.5]),
        "bytes": (b"\xff\0", "/wA="),
        "bfloat16": (np.ones((1, 2), ml_dtypes.bfloat16), [[1, 1]]),
        "complex": (np.array([1j]), ["1j"]),
        "date": (np.array(["2020-01-02"], "M8[D]"), ["2020-01-02"]),
        "nested": ({"a": [None, {1: np.int8(2)}]}, {"a": [None, {"1": 2}]}),
        "large": (2**53 + 1, 2**53 + 1),
        "text": (HOSTILE, HOSTILE),
    }
    open_sqlite().write({name: stored for name, (stored, _) in pairs.items()})
    assert strict(run("head", path, "--json"))[0]["record"] == {name: to for name, (_, to) in pairs.items()}


@pytest.mark.parametrize("command", ["head", "stats"])
def test_stored_text_is_neither_markup_nor_an_escape_sequence(open_sqlite, path, command):
    open_sqlite(name=HOSTILE, subscriptions=[HOSTILE]).write({HOSTILE: HOSTILE}, group=HOSTILE)
    shown = run(command, path, "--name", HOSTILE)
    assert shown.count(ascii(HOSTILE)[1:-1]) == {"head": 3, "stats": 2}[command]
    assert not {"\x1b", "\x9b"} & set(shown + run(command, path, "--name", HOSTILE, "--json"))


def test_head_shortens_large_values(open_sqlite, path):
    open_sqlite().write({"obs": {"image": np.zeros((84, 84, 3), np.uint8)}, "text": "a" * 100_000})
    shown = run("head", path)
    assert "obs.image uint8[84, 84, 3]" in " ".join(shown.split())
    assert len(shown) < 1000


@pytest.mark.parametrize("command", ["head", "stats"])
@pytest.mark.parametrize("file", ["buffer.db", "buffer.jsonl"])
def test_looking_creates_and_changes_nothing(tmp_path, command, file):
    def contents():
        return {found: found.read_bytes() for found in tmp_path.rglob("*") if found.is_file()}

    with pytest.raises(rollstore.ConfigError):
        run(command, tmp_path / file)
    assert not list(tmp_path.iterdir())
    with rollstore.open(tmp_path / file, name="kept") as buffer:
        buffer.write({"x": 1})
    before = contents()
    run(command, tmp_path / file, "--name", "kept")
    with pytest.raises(rollstore.ConfigError, match="kept"):
        run(command, tmp_path / file, "--name", "typo")
    assert contents() == before


def test_looking_at_a_plain_jsonl_file_leaves_no_trace(tmp_path):
    file = tmp_path / "own.jsonl"
    file.write_text('{"x": 1}\n')
    assert strict(run("head", file, "--json"))[0]["record"] == {"x": 1}
    assert list(tmp_path.iterdir()) == [file]


def test_a_config_file_names_the_buffer(open_sqlite, path, tmp_path):
    open_sqlite(name="named").write({"x": 1})
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"path": str(path), "name": "named"}))
    assert strict(run("stats", config, "--json"))["size"] == 1


def test_an_error_is_one_line_without_the_password(redis_url):
    url = redis_url.replace("://", "://nobody:hunter2@")
    result = subprocess.run([*COMMAND, "stats", url], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "nobody:***@" in result.stderr
    assert "hunter2" not in result.stderr


def test_backends_gives_guarantees_and_says_why_the_rest_do_not_load(tmp_path):
    (tmp_path / "stranger-1.dist-info").mkdir()
    (tmp_path / "stranger-1.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: stranger\nVersion: 1"
    )
    (tmp_path / "stranger-1.dist-info/entry_points.txt").write_text(
        "[rollstore.backends]\nqueue = stranger:Other\nbroken = no_such_module:Backend\nwrong = os:getcwd\n"
        "[rollstore.plugins]\ngood = stranger\nbad = explodes\n"
    )
    (tmp_path / "stranger.py").write_text(
        "def rollstore_backends(): return {'hooked': 'rollstore_backends.sqlite:SQLiteBackend'}\n"
        "def rollstore_commands(app): raise ValueError('no commands today')\n"
    )
    (tmp_path / "explodes.py").write_text("raise OSError('\\x1b[2J at redis://me:hunter2@host')")
    (tmp_path / "redis.py").write_text("raise ModuleNotFoundError('absent', name='redis')")
    as_json, as_text = (
        subprocess.check_output([*COMMAND, "backends", *flags], cwd=tmp_path, text=True)
        for flags in (["--json"], [])
    )
    found = {backend["name"]: backend for backend in strict(as_json)["backends"]}
    assert (found["hooked"]["sharing"], found["hooked"]["durable"]) == ("host", True)
    assert "sqlite one host yes rollstore" in rows(as_text)
    reasons = {
        "queue": "offered by both",
        "broken": "no_such_module",
        "wrong": "not a subclass",
        "redis": 'pip install "rollstore[redis]"',
    }
    for name, reason in reasons.items():
        assert reason in found[name]["error"]
        assert reason in as_text
    assert len(strict(as_json)["broken_plugins"]) == 2
    assert "no commands today" in as_text
    assert "\\x1b[2J at redis://me:***@host" in as_text
    assert "hunter2" not in as_json


def test_starting_the_command_line_loads_no_optional_package():
    code = "import sys, rollstore._cli as cli; cli.build_app(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "rollstore_contrib.demo._command" in loaded
    assert not loaded & {"gymnasium", "duckdb", "pyarrow", "ray", "sqlalchemy", "torch"}
