"""Flips bits in the files of a closed buffer, or cuts them short, and sees what a reader then gets.

python -m tests.faults.flips --cases 3000
"""

import argparse
import random
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np

import rollstore
from rollstore._engine.compaction import Compaction

WRITES, PER_WRITE, TAKEN = 12, 3, 6
KEPT = range(TAKEN, WRITES * PER_WRITE)
CAPACITY = len(KEPT) + PER_WRITE
FILES = ["buffer.db", "buffer.jsonl", "buffer.duckdb"]
ACCEPTABLE = {"harmless", "CorruptionError", "ConfigError"}


def write(buffer, number):
    serials = range(number * PER_WRITE, (number + 1) * PER_WRITE)
    records = [{"serial": serial, "obs": np.full(5, serial, np.float32)} for serial in serials]
    buffer.write(records, priority=[s + 0.5 for s in serials], version=number, group=f"group {number}")


def expected(serials):
    return [(s, [float(s)] * 5, s + 0.5, s // PER_WRITE, f"group {s // PER_WRITE}") for s in serials]


def contents(buffer):
    return [
        (record["serial"], record["obs"].tolist(), *metadata)
        for b in buffer.scan(100)
        for record, *metadata in zip(b.records(), b.priorities, b.versions, b.groups, strict=True)
    ]


def read(target):
    with rollstore.open(target, create=False) as buffer:
        return contents(buffer)


def store(target):
    """A trimmed log, a checkpoint after write 7, and acknowledgements before and after that."""
    with (
        mock.patch.object(Compaction, "least_entries", 16),
        rollstore.open(target, capacity=CAPACITY) as buffer,
    ):
        for number in range(WRITES):
            write(buffer, number)
            if number in (2, 9):
                buffer.take(PER_WRITE)
            if number == 7:
                buffer.compact()


def pixels(serial):
    return np.repeat(np.arange(serial, serial + 2, dtype=np.uint8), 64).reshape(2, 64)


def store_format_2(target):
    """The same records, to which updates have added compressed frames and written `obs` again."""
    store(target)
    with mock.patch.object(Compaction, "least_entries", 16), rollstore.open(target) as buffer:
        buffer.reconfigure(indexed=["serial"], frames={"pixels": 0})
        buffer.mark("here")
        for method, serials in (("lz4", KEPT[:15]), ("zstd", KEPT[15:])):
            buffer.compact()
            buffer.reconfigure(compress=method)
            obs = np.repeat(np.float32(serials)[:, None], 5, axis=1)
            buffer.update(serials, {"pixels": np.stack([pixels(s) for s in serials]), "obs": obs})
        buffer.take(PER_WRITE)
        buffer.rewind("here")


def is_right(target, version):
    with rollstore.open(target, create=False) as buffer:
        if contents(buffer) != expected(KEPT):
            return False
        return version == 1 or np.array_equal(buffer.get(KEPT)["pixels"], [pixels(s) for s in KEPT])


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def sweep(file_name, cases, seed=0, version=1):
    """The outcome of each case, by what was done. One in ten is a cut; the others flip a bit."""
    rng, outcomes = random.Random(seed), {}
    with tempfile.TemporaryDirectory() as top:
        original, copy = Path(top, "original"), Path(top, "copy")
        (store if version == 1 else store_format_2)(original / file_name)
        files = {f.relative_to(original): f.read_bytes() for f in sorted(original.rglob("*")) if f.is_file()}
        used = [(name, at) for name, data in files.items() for at in np.flatnonzero(bytearray(data)).tolist()]
        for number, (name, place) in enumerate(rng.sample(used, min(cases, len(used)))):
            shutil.copytree(original, copy)
            bit, cuts = 8 * place + rng.randrange(8), number % 10 == 9
            (copy / name).write_bytes(files[name][: place or 1] if cuts else flipped(files[name], bit))
            outcomes[f"{name}: " + (f"cut at {place}" if cuts else f"bit {bit}")] = _outcome(
                copy / file_name, version
            )
            shutil.rmtree(copy)
    return outcomes


def _outcome(path, version):
    try:
        return "harmless" if is_right(path, version) else "WRONG DATA"
    except Exception as error:
        kind = type(error).__name__
        return kind if kind in ACCEPTABLE and str(path) in str(error) else repr(error)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--file", choices=FILES, action="append")
    parser.add_argument("--cases", type=int, default=3000, help="for each file")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--format", type=int, choices=[1, 2], default=2)
    arguments, failed = parser.parse_args(), False
    for file_name in arguments.file or FILES:
        outcomes = sweep(file_name, arguments.cases, arguments.seed, arguments.format)
        print(file_name, dict(Counter(outcome[:40] for outcome in outcomes.values())), flush=True)
        for case, outcome in outcomes.items():
            if outcome not in ACCEPTABLE:
                print(f"  {case}: {outcome}")
                failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main())
