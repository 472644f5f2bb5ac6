import gzip
import json
import os
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import rollstore
from rollstore._cli import build_app
from tests.contrib.data.samples import (
    COLUMNS,
    ROWS,
    as_text,
    assert_the_sample,
    jsonl,
    npz,
    parquet,
    records,
    sqlite,
    table,
)

PLUGIN = """
from rollstore.plugins import hookimpl
from rollstore_contrib.data import Format, Layout, Steps

class Words(Format):
    suffixes = (".words",)

    def read(self, source):
        for line in source.lines():
            word, count = line.split()
            yield {"word": word, "count": int(count)}

    def write(self, batches, file):
        for batch in batches:
            file.writelines(f"{r['word']} {r['count']}\\n".encode() for r in batch.records())

class Runs(Layout):
    def read_folder(self, folder):
        return self.runs(folder) if "runs.json" in folder else None

    def runs(self, folder):
        for path in folder.json("runs.json"):
            with folder.arrays(path) as arrays:
                for columns in arrays.columns():
                    yield Steps(columns, {"obs": "sensors", "action": "motors"}, episode=path)

@hookimpl
def rollstore_formats():
    return {"words": Words, "runs": Runs}
"""


def run(folder, *arguments, **options):
    command = [sys.executable, "-m", "rollstore", *arguments]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    }
    environment["PYTHONIOENCODING"] = options.get("encoding", "utf-8")
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, **options)


def test_results_go_to_stdout_and_warnings_to_stderr(tmp_path, opened, imported):
    text = (
        jsonl(ROWS).replace('"obs"', '"x"').replace('"terminated"', '"done"').replace('"truncated"', '"cut"')
    )
    result = run(tmp_path, "import", "-", "b.db", "--name", "steps", "--map", "obs=x", input=text)
    assert result.stdout.startswith("Imported 5 records in 2 episodes (1 terminated, 1 truncated).")
    assert "obs        <- x" in result.stdout and "--done-means" in result.stderr
    assert_the_sample(opened(rollstore.open(tmp_path / "b.db", name="steps")))
    result = run(tmp_path, "export", "b.db", "out.jsonl", "--name", "steps", "--json")
    assert json.loads(result.stdout) == {"records": 5}
    assert_the_sample(imported(tmp_path / "out.jsonl")[0])


def test_a_strangers_format_is_found_by_its_suffix(tmp_path, saved, opened):
    saved("words.py", PLUGIN)
    saved("words-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: words\nVersion: 1\n")
    saved("words-1.dist-info/entry_points.txt", "[rollstore.plugins]\nwords = words\n")
    saved("in.words", "left 3\r\nright 4\r\n".encode("utf-16"))
    saved("bad.words", "left 3\nright four\n")
    assert json.loads(run(tmp_path, "import", "in.words", "b.db", "--json").stdout)["records"] == 2
    failed = run(tmp_path, "import", "bad.words", "b.db")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert failed.stderr.startswith("DataError: bad.words, line 2: invalid literal")
    assert len(records(opened(rollstore.open(tmp_path / "b.db")))) == 2
    run(tmp_path, "export", "b.db", "out.words")
    assert (tmp_path / "out.words").read_text() == "left 3\nright 4\n"


def test_a_strangers_layout_is_found_by_its_marks_and_shown_by_a_dry_run(tmp_path, saved):
    saved("words.py", PLUGIN)
    saved("words-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: words\nVersion: 1\n")
    saved("words-1.dist-info/entry_points.txt", "[rollstore.plugins]\nwords = words\n")
    saved("robot/runs.json", '["a.npz", "b.npz"]')
    for name in "ab":
        saved(f"robot/{name}.npz", npz(sensors=[[0.5], [1.5]], motors=[0, 1]))
    shown = run(tmp_path, "import", "robot", "--dry-run").stdout
    assert shown.startswith(
        "Would import 4 records in 2 episodes (0 terminated, 2 truncated).\nLayout: runs."
    )
    assert "obs        <- sensors" in shown and re.search(r"Record 2\n  obs +float64\[1\] +\[1\.5\]", shown)
    report = json.loads(run(tmp_path, "import", "robot", "b.db", "--dry-run", "--json").stdout)
    assert (report["preview"][0]["next_obs"], (tmp_path / "b.db").exists()) == ([1.5], False)


@pytest.mark.parametrize("name", ["steps.csv", "steps.json", "steps.db", "shards", "shards/*.parquet"])
def test_head_previews_a_source_and_leaves_it_alone(tmp_path, saved, name):
    saved("steps.csv", table())
    saved("steps.json", json.dumps(ROWS))
    saved("steps.db", sqlite(steps=as_text(ROWS)))
    saved("shards/0.parquet", parquet(COLUMNS))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    result = CliRunner().invoke(build_app(), ["head", str(tmp_path / name), "-n", "4", "--json"])
    entries = json.loads(result.stdout)
    assert [(entry["episode"], entry["record"]) for entry in entries] == list(
        zip([0, 0, 0, 3], ROWS, strict=False)
    )
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_head_stops_early_and_a_dry_run_prints_any_text(tmp_path, saved):
    saved("long.jsonl.gz", gzip.compress(jsonl([{"caf\xe9\x1b": 1}] * 9000).encode() + b"broken"))
    assert run(tmp_path, "head", "long.jsonl.gz").stdout.count("caf\xe9\\x1b") == 5
    assert "line 9001" in run(tmp_path, "import", "long.jsonl.gz", "--dry-run").stderr
    saved("short.csv", "caf\xe9\x1b,n\nx,1\n")
    assert "caf\\xe9\\x1b" in run(tmp_path, "import", "short.csv", "--dry-run", encoding="ascii").stdout


def test_the_plugin_loads_no_large_library():
    script = "import sys, rollstore_contrib.data._plugin; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"pyarrow", "h5py", "sqlalchemy", "fsspec", "pandas"} & set(loaded.split())
