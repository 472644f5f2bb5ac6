"""Seeded mutations of small files. Each is imported whole, or refused with nothing written.

ROLLSTORE_FUZZ_ROUNDS=5000 makes a long run. Containers that libraries read (Parquet, SQLite, LZ4, zip) are
kept valid, so that the mutations reach the code of this project. An exported Parquet file is mutated whole.
"""

import base64
import io
import json
import os
import pickle
import random
import re
import zipfile

import fsspec
import lz4.frame
import numpy as np
import pytest

import rollstore
from rollstore_contrib.data import DataError, export_data, import_data
from tests.contrib.data import samples
from tests.contrib.data.samples import ROWS, jsonl

ROUNDS = int(os.environ.get("ROLLSTORE_FUZZ_ROUNDS", "100"))
SPLICES = [
    *(
        b"null",
        b"[]",
        b"{}",
        b'""',
        b"[[]]",
        b"true",
        b"-1",
        b"1e999",
        b"NaN",
        b"9" * 30,
        b'"\\ud800"',
        b'"x"',
    ),
    *(b'{"a": 1}', b"[1, [2]]", b'"BCJNG"', b'"_episode"', b'"_group"', b'"_types"', b'"env"', b'"obs_0"'),
    *(b'"', b",", b";", b"\n", b"\0", b"\xff\xff\xff\x7f", b"[", b")", b"array("),
]
TOKEN = re.compile(rb'"[^"\n]*"|\[[^\[\]]*\]|[\w.-]+')


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([1, 1, 2, 8, 40])
        tokens = list(TOKEN.finditer(bytes(data)))
        match rng.randrange(7):
            case 0:
                data[start:end] = b""
            case 1:
                data[start:start] = data[rng.randrange(len(data) + 1) :][: end - start]
            case 2:
                data[start:start] = rng.choice(SPLICES)
            case 3 | 4 if tokens:  # whole values, so that the syntax often survives
                data[slice(*rng.choice(tokens).span())] = rng.choice([*SPLICES, rng.choice(tokens)[0]])
            case _:
                data[start : start + 1] = bytes([rng.randrange(256)])
    return bytes(data)


def in_packed_column(data):
    return jsonl([samples.rllib_batch(pack=lambda _: base64.b64encode(lz4.frame.compress(data)).decode())])


def in_npz(data):
    file = io.BytesIO(samples.npz(actions=samples.ACTIONS))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("obs.npy", data)
    return file.getvalue()


def exported():
    with rollstore.open() as buffer:
        record = {"x": np.ones(2, np.float32), "y": [b"a", {1: 1j}], "terminated": False}
        buffer.write([record] * 2, group="g", episode=0, version=1)
        export_data(buffer, "memory://fuzz/seed.jsonl", overwrite=True)
    return fsspec.filesystem("memory").cat("fuzz/seed.jsonl")


def exported_of_format_2(suffix):
    """With updated, ragged and framed fields, and episodes."""
    with rollstore.open(frames={"obs": 0}, compress="lz4", indexed=["tokens"]) as buffer:
        obs = np.zeros((2, 64), np.uint8)
        steps = [{"obs": obs, "tokens": np.arange(n), "images": [b"a"], "terminated": n == 2} for n in (1, 2)]
        buffer.update(buffer.write(steps, episode=["env", 0], group="g", attempt=1), {"reward": [0.5, 1.0]})
        export_data(buffer, f"memory://fuzz/seed{suffix}", overwrite=True)
    return fsspec.filesystem("memory").cat(f"fuzz/seed{suffix}")


def as_is(data):
    return data


NESTED = {"obs": {"x": [1.5], "y": "a"}, "action": "go", "next_obs": {"x": [1.5], "y": "a"}, "eps_id": 1}
WIDE = "title\nobs_0;obs_1;action;reward;done;env\n0,5;1;1;2,5;no;a\n1,5;2;0;1;yes;a\n"
AGENTS = {"type": "MultiAgentBatch", "policy_batches": {"p": samples.rllib_batch(slice(2))}}
TRAJECTORY = {"observations": [[0.5], [1.5], [2.5]], "actions": [0, 1], "rewards": [1, 2], "dones": [0, 1]}
# The file's suffix, the bytes to mutate, and what wraps them.
SEEDS = {
    "lines": (".jsonl", lambda: jsonl(ROWS[1:3]), as_is),
    "one line": (".jsonl", lambda: jsonl([ROWS[2] | {"eps_id": 1}]), as_is),
    "nested": (".jsonl", lambda: jsonl([NESTED] * 2), as_is),
    "array": (".json", lambda: json.dumps(ROWS[1:3], indent=1), as_is),
    "batches": (".json", lambda: jsonl([samples.rllib_batch(slice(2)), AGENTS]), as_is),
    "trajectories": (".jsonl", lambda: jsonl([TRAJECTORY] * 2), as_is),
    "exported": (".jsonl", exported, as_is),
    "exported, format 2": (".jsonl", lambda: exported_of_format_2(".jsonl"), as_is),
    "exported Parquet": (".parquet", lambda: exported_of_format_2(".parquet"), as_is),
    "printed arrays": (".csv", lambda: samples.table(ROWS[1:3], cell=lambda v: repr(np.array(v))), as_is),
    "components": (".csv", lambda: WIDE, as_is),
    "pickle 2": (".json", lambda: pickle.dumps(np.ones((5, 2), "f2"), 2), in_packed_column),
    "pickle 5": (".json", lambda: pickle.dumps(np.ones((5, 2), "f2"), 5), in_packed_column),
    "npy": (".npz", lambda: zipfile.ZipFile(io.BytesIO(samples.npz(x=samples.OBS))).read("x.npy"), in_npz),
    "episode": (
        ".parquet",
        lambda: samples.rllib_episode(slice(2)),
        lambda d: samples.parquet({"item": [d]}),
    ),
    "trinity pickle": (".db", samples.trinity_pickle, lambda d: samples.sqlite(t=[{"serialized_exp": d}])),
    "trinity blob": (".db", samples.trinity_blob, lambda d: samples.sqlite(t=[{"experience_bytes": d}])),
}


def test_the_fuzzer_finds_a_planted_fault(saved, monkeypatch):
    from rollstore_contrib.data import _cells

    monkeypatch.setattr(_cells, "flag", {True: True, False: False}.__getitem__)
    with pytest.raises((KeyError, TypeError)):
        test_a_mutated_file_is_imported_or_refused(saved, "lines")


def is_imported(path):
    with rollstore.open() as buffer:
        try:
            report = import_data(path, buffer, limits={"decompressed_bytes": 1 << 20})
        except DataError as error:
            assert path.name in str(error)
            assert len(buffer) == 0
            return False
        batches = list(buffer.scan(100))
        episodes = {number for batch in batches for number in batch.episodes.tolist()} - {-1}
        assert (sum(map(len, batches)), len(episodes)) == (report.records, report.episodes)
        return True


@pytest.mark.parametrize("name", SEEDS)
def test_a_mutated_file_is_imported_or_refused(saved, name):
    suffix, seed, wrap = SEEDS[name]
    data = seed()
    data = data.encode() if isinstance(data, str) else data
    assert is_imported(saved(f"seed{suffix}", wrap(data)))
    outcomes = set()
    for number in range(ROUNDS):
        mutant = mutated(data, random.Random(f"{name} {number}"))
        try:
            outcomes.add(is_imported(saved(f"mutant{suffix}", wrap(mutant))))
        except Exception as error:
            error.add_note(f"round {number}: {mutant!r}")
            raise
    assert False in outcomes
