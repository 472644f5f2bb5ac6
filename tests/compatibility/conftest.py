import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
RELEASE = "8a3c76c"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Builds release 0.1.0 from the history. Gives a function that starts a program on it."""
    folder = tmp_path_factory.mktemp("release")
    if subprocess.run(["git", "archive", "-o", folder / "source.tar", RELEASE], cwd=ROOT).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this checkout lacks the commit {RELEASE}")
    with tarfile.open(folder / "source.tar") as archive:
        archive.extractall(folder / "source", filter="data")
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target"]
    subprocess.run([sys.executable, "-m", "pip", *install, folder / "site", folder / "source"], check=True)
    prelude = f"import sys, rollstore\nassert rollstore.__file__.startswith({str(folder)!r})\n"

    def start(program, *arguments):
        return subprocess.Popen(
            [sys.executable, "-u", "-c", prelude + program, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": f"{folder / 'site'}{os.pathsep}{folder / 'source'}"},
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    return start
