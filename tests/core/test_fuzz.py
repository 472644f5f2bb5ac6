"""Stored bytes that make no sense end in a RollstoreError, even under a valid checksum."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest

import rollstore
from rollstore import Chunk, CorruptionError
from rollstore._format import checkpoint, entries, entries_2, envelope
from rollstore._format.headers import Header, decode_header
from rollstore._format.settings import Settings
from tests.faults import fuzz
from tests.faults.fuzz_targets import NUMBER, TITLE

CASES = 200
IDS, ONE = np.array([0]), np.array([8])


def test_mutations_are_refused_or_read_within_bounds():
    # In a process of its own, since the bounds cannot be lifted.
    command = [sys.executable, "-m", fuzz.__name__, "--cases", str(CASES)]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert run.stdout, run.stderr
    result = json.loads(run.stdout)
    assert result["finds"] == []
    for target in fuzz.TARGETS:
        counts = result["counts"][target]
        assert counts["refused"] >= CASES // 2 and counts["read"] > 0


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("while True: pass", "CPU time"),
        ("import wave", "import of wave"),
        ("bytearray(2**32)", "MemoryError"),
    ],
)
def test_the_guard_notices(code, complaint):
    program = f"from tests.faults import fuzz\nfuzz.CPU_SECONDS = 0.2\ndef target(*_):\n {code}\n"
    command = [sys.executable, "-c", program + "fuzz.Guard().outcome(target, None, True)"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert complaint in run.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "entry",
    [
        entries.Write(2**40, ONE, False, [1]),
        entries.Write(2**40, ONE, False, [2**40]),
        entries.Write(1, ONE[:0], False, [1]),
        entries.Write(2, ONE, False, [2], groups=["a"]),
        entries.Write(1, ONE, False, [1], priorities=np.array([np.inf])),
        entries.Write(1, ONE, False, [1], episodes=[[]], episode_ends=[False]),
        entries.Claim("default", "records", 1, -1),
        entries.Delete(np.array([0.5])),
        entries.Prioritize(IDS, np.array([np.nan])),
        entries.Prioritize(IDS, np.ones(2)),
        entries.Checkpoint(1, 2**40, 1),
        entries.Upload(2**40),
        entries.Write(1, ONE << 59, False, [1]),
        entries.Configure(1, Settings(wait_for={"absent": ("reward",)})),
        entries_2.Update(IDS, [entries_2.FieldChunks("a", ONE, [1])], [ONE << 59], {}),
    ],
)
def test_an_entry_that_replay_cannot_apply_is_refused(entry):
    with pytest.raises(CorruptionError, match="log entry 5 is malformed"):
        decode_header(envelope.seal([entries.pack(Header(1, 1, 1, entry))]), 5)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state["subscriptions"].update(default=[9, 0, 0, 0, 0]),  # a lease looked for ever
        lambda state: state["records"].update(ids=["<i8", np.array([0, 2**40]).tobytes()]),
        lambda state: state["records"]["columns"].update(unknown=["<i8", bytes(16)]),
        lambda state: state["records"]["defaults"].update(priority=float("nan")),
        lambda state: state.update(open_groups=[3]),
        lambda state: state["subscriptions"].update(default=[2, 0, 0, 2**64 - 1, 0]),
        lambda state: state.update(next_id=1),
        lambda state: state.update(revision=0),
        lambda state: state.update(groups={}),
        lambda state: state["groups"][0].__setitem__(1, 2**64 - 1),
        lambda state: state["groups"][0].__setitem__(4, 2**64 - 1),
    ],
)
def test_a_checkpoint_that_contradicts_itself_is_refused(change, open_sqlite):
    buffer = open_sqlite()
    buffer.write([{"a": 1}, {"a": 2}], group="g")
    state = msgspec.msgpack.decode(checkpoint.dump(buffer._handle.engine.replica.state))
    assert checkpoint.load(msgspec.msgpack.encode(state), "it").records.count == 2
    change(state)
    with pytest.raises(CorruptionError, match="it is malformed"):
        checkpoint.load(msgspec.msgpack.encode(state), "it")


def array(dtype, shape):
    return msgspec.msgpack.Ext(0, msgspec.msgpack.encode([dtype, shape, 0]))


@pytest.mark.parametrize(
    "description",
    [
        [2**40, []],
        [1, [[["a"], 0, array("|O", [1])]]],
        [1, [[["a"], 0, array("<i8", [1, 2**40])]]],
        [1, [[["a"], 2, array("<i8", [1, 2**40, 0])]]],
    ],
)
def test_a_chunk_that_claims_too_much_is_refused(description):
    packed = msgspec.msgpack.encode(description)
    with pytest.raises(CorruptionError, match="chunk key is malformed"):
        Chunk.from_bytes(
            "key", envelope.seal([b"R", struct.pack("<I", len(packed)), packed, bytes(8)], "key")
        )


def test_a_snapshot_whose_last_bytes_point_at_another_part_is_refused(tmp_path):
    with rollstore.open() as buffer:
        buffer.write({"a": 1})
        buffer.snapshot(path := tmp_path / "snapshot")
    path.write_bytes(path.read_bytes()[:-8] + NUMBER.pack(len(TITLE)))
    with pytest.raises(CorruptionError, match=f"byte {len(TITLE)} is malformed"):
        rollstore.restore(path)
