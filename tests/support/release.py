"""Builds release 0.1.0 from the history, so that tests and benchmarks can run it beside this code."""

import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RELEASE = "8a3c76c"


class MissingHistory(Exception):
    pass


def build_release(folder):
    """Returns the folder of its installed packages, and that of its source."""
    if subprocess.run(["git", "archive", "-o", folder / "source.tar", RELEASE], cwd=ROOT).returncode:
        raise MissingHistory(f"this checkout lacks the commit {RELEASE}")
    with tarfile.open(folder / "source.tar") as archive:
        archive.extractall(folder / "source", filter="data")
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target"]
    subprocess.run([sys.executable, "-m", "pip", *install, folder / "site", folder / "source"], check=True)
    return folder / "site", folder / "source"
