"""`make bench`. docs/performance.md has the method."""

import argparse
import importlib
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


def main():
    parser = argparse.ArgumentParser(description="Measure Rollstore beside its peers.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--update-docs", action="store_true", help="rewrite the table and plot in the manual")
    arguments = parser.parse_args()
    if arguments.update_docs and arguments.only != PARTS:
        parser.error("the manual's figures come from one whole run")
    keep_on_loopback()
    rows = []
    for part in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            found = list(
                importlib.import_module(f"tests.benchmarks.{part}").run(Path(folder), arguments.rounds)
            )
        print(report.table(found), end="\n\n", flush=True)
        rows += found
    print(report.machine())
    if arguments.update_docs:
        report.update_docs(rows)


if __name__ == "__main__":
    main()
