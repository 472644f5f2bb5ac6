"""The example backend, as its author and its users meet it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import indent

import pytest

from tests.support import manual

REPOSITORY = Path(__file__).resolve().parents[2]
EXAMPLE = REPOSITORY / "contrib/example-backend"


def run(*command, folder):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=inherited, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_guide_quotes_the_example_as_it_is():
    files = "".join(path.read_text() for path in EXAMPLE.rglob("*") if path.suffix in (".py", ".toml"))
    quotes = manual.blocks("writing-a-backend.md", "py") + manual.blocks("writing-a-backend.md", "toml")
    assert len(quotes) >= 5
    assert [quote for quote in quotes if quote not in files and indent(quote, "    ") not in files] == []


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_it_installs_beside_the_wheel_and_passes_the_kit_by_name(tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", REPOSITORY, folder=tmp_path)
    run(sys.executable, "-m", "venv", "clean", folder=tmp_path)
    [wheel], programs = tmp_path.glob("dist/*.whl"), tmp_path / "clean/bin"
    run(programs / "pip", "install", "--no-compile", f"{wheel}[testing]", EXAMPLE, folder=tmp_path)
    program, *arguments = manual.block("writing-a-backend.md", "sh").splitlines()[-1].split()

    report = json.loads(run(programs / program, *arguments, "--json", folder=tmp_path))

    assert {result["outcome"] for result in report["results"]} == {"passed"}
    assert (tmp_path / "scratch.lmdb/data.mdb").exists()
    run(programs / "pytest", "-p", "no:cacheprovider", "-k", "positions", EXAMPLE, folder=tmp_path)
