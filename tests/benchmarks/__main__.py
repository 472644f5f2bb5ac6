"""`make bench`. docs/performance.md has the method."""

import argparse
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks import report
from tests.support.ray_cluster import keep_on_loopback

PARTS = [
    "loops",
    "replay",
    "queues",
    "through_ray",
    "pipelines",
    "serving",
    "memory",
    "importing",
    "scaling",
    "updates",
    "sequences",
    "pixels",
    "splitting",
    "release",
]


def measure(part, rounds, update_docs):
    keep_on_loopback()
    with tempfile.TemporaryDirectory() as folder:
        rows = list(importlib.import_module(f"tests.benchmarks.{part}").run(Path(folder), rounds))
    print(report.table(rows), end="\n\n", flush=True)
    if update_docs:
        report.update_docs(part, rows)


def main():
    parser = argparse.ArgumentParser(description="Measure Rollstore beside its peers.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--update-docs", action="store_true", help="rewrite those tables in the manual")
    arguments = parser.parse_args()
    if len(arguments.only) == 1:
        measure(arguments.only[0], arguments.rounds, arguments.update_docs)
        return
    # A process for each part, so that none inherits another's memory or threads, or ends with its failure.
    command = [sys.executable, "-m", "tests.benchmarks", f"--rounds={arguments.rounds}"]
    command += ["--update-docs"] * arguments.update_docs
    failed = [part for part in arguments.only if subprocess.run([*command, "--only", part]).returncode]
    print(report.machine())
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
