"""Peak memory of `rollstore import`, from Parquet into SQLite.

python tests/benchmarks/import_memory.py 450000 4500000
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import rollstore

EPISODE_STEPS = 1000
_ROWS_AT_ONCE = 450_000

# The child reports its own peak: what wait4 gives includes the memory of the parent that forked it.
_CHILD = """
import atexit, resource, runpy, sys

def report_peak():
    if sys.platform == "linux":
        with open("/proc/self/status") as status:
            peak = 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(peak)

atexit.register(report_peak)
runpy.run_module("rollstore", run_name="__main__")
"""


def _write_source(path: Path, count: int) -> float:
    """Write random transitions of 165 bytes, and return the sum of their rewards."""
    import pyarrow.parquet

    rng, total, writer = np.random.default_rng(0), 0.0, None
    for start in range(0, count, _ROWS_AT_ONCE):
        steps = np.arange(start, min(start + _ROWS_AT_ONCE, count))
        observations = rng.standard_normal((len(steps) + 1, 17), np.float32)
        columns = {
            "obs": observations[:-1],
            "action": rng.standard_normal((len(steps), 6), np.float32),
            "reward": rng.integers(0, 100, len(steps)).astype(np.float32),
            "next_obs": observations[1:],
            "terminated": steps % EPISODE_STEPS == EPISODE_STEPS - 1,
        }
        table = rollstore.Batch(columns).to_arrow()
        writer = writer or pyarrow.parquet.ParquetWriter(path, table.schema)
        writer.write_table(table)
        total += columns["reward"].sum(dtype=np.float64)
    writer.close()
    return total


def peak_of_import(source: Path, target: Path) -> tuple[dict, int]:
    """The command's report, and its peak resident bytes."""
    command = [sys.executable, "-c", _CHILD, "import", str(source), str(target), "--json"]
    report, peak = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return json.loads(report), int(peak)


def measure(count: int, folder) -> int:
    """The peak resident bytes of a process that imports `count` transitions, once the result is checked."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source, target = Path(scratch, "transitions.parquet"), Path(scratch, "imported.db")
        rewards = _write_source(source, count)
        report, peak = peak_of_import(source, target)
        assert report["episodes"] == -(-count // EPISODE_STEPS), report
        with rollstore.open(target, create=False, cache_bytes=0) as buffer:
            assert len(buffer) == count
            assert sum(batch["reward"].sum(dtype=np.float64) for batch in buffer.scan(50_000)) == rewards
    return peak


if __name__ == "__main__":
    for argument in sys.argv[1:] or ["450000"]:
        began = time.monotonic()
        peak_bytes = measure(int(argument), None)
        print(f"{int(argument):,} transitions: {peak_bytes / 1e6:.0f} MB, {time.monotonic() - began:.0f} s")
