"""This code beside release 0.1.0 itself, both ways."""

import json
import os
import pickle

import msgspec
import numpy as np
import pytest

import rollstore
from rollstore import Batch
from rollstore._format import checkpoint
from rollstore.strategies import Prioritized
from rollstore.units import NStep
from tests.compatibility import history
from tests.support.helpers import numbered, numbers, step

pytestmark = pytest.mark.xdist_group("release")
each_backend = pytest.mark.parametrize("kind", ["sqlite", "duckdb", "jsonl", "postgresql", "mysql", "redis"])
SETTINGS = "import json\nfrom tests.compatibility import history\nsettings = json.loads(sys.argv[1])\n"


def output_of(process):
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 0
    return output.strip()


def write_across_a_gap(buffer):
    source = rollstore.open()
    source.write([step(n) | {"n": n} for n in (7, 8, 9)], episode=0)
    buffer.write(next(source.scan(3)).select([0, 2]))


def leave_sparse_chunks(buffer):
    ids = buffer.write(Batch({"n": np.arange(4000), "x": np.zeros((4000, 125))}))
    buffer.delete(ids[ids % 200 != 0])


def update(buffer):
    buffer.update([0], {"reward": [1.0]})


def mark(buffer):
    buffer.mark("start")


def index(buffer):
    buffer.reconfigure(indexed=["n"])


UPGRADES = [write_across_a_gap, leave_sparse_chunks, update, mark, index]


@each_backend
def test_what_the_release_stores_opens_here_and_stays_its_own(release, new_storage, tmp_path, kind):
    settings = new_storage(kind)
    output_of(
        release(SETTINGS + "history.play(settings, sys.argv[2], True)", json.dumps(settings), tmp_path / "s")
    )
    with rollstore.restore(tmp_path / "s") as buffer:
        history.check(buffer)
    with rollstore.open(settings, create=False) as buffer:
        history.check(buffer)
        buffer.compact()
        size = len(buffer)
    assert output_of(release(SETTINGS + "print(len(rollstore.open(settings)))", json.dumps(settings))) == str(
        size
    )


@each_backend
def test_a_buffer_that_uses_nothing_new_opens_in_the_release(release, new_storage, tmp_path, kind):
    history.play(settings := new_storage(kind), tmp_path / "s", compact=True)
    program = "history.check(rollstore.open(settings)); history.check(rollstore.restore(sys.argv[2]))"
    output_of(release(SETTINGS + program, json.dumps(settings), tmp_path / "s"))


def test_the_release_reads_chunks_that_have_a_checksum_for_each_record(release, tmp_path):
    with rollstore.open(tmp_path / "a.db") as buffer:
        buffer.write([{"n": n, "obs": np.full(40, n), "tokens": np.full(n, n)} for n in range(100)])
    program = """
for n, record in enumerate(rollstore.open(sys.argv[1]).take(100).records()):
    assert (record["n"], record["obs"].tolist(), record["tokens"].tolist()) == (n, [n] * 40, [n] * n)
print(n)"""
    assert output_of(release(program, tmp_path / "a.db")) == "99"


STILL_OPEN = """
old = rollstore.open(sys.argv[1])
old.write({"n": 1})
print("open")
input()
for call in [
    lambda: old.write({"n": -1}), lambda: old.take(1, timeout=0), lambda: old.delete([0]), old.compact,
    lambda: rollstore.open(sys.argv[1]), lambda: rollstore.restore(sys.argv[2]),
]:
    try:
        call()
    except rollstore.ConfigError as error:
        print(str(error).rpartition(": ")[2])
"""


@pytest.mark.parametrize("compacted", [False, True])
@pytest.mark.parametrize("upgrade", UPGRADES)
def test_what_needs_format_2_makes_the_release_say_upgrade_and_change_nothing(
    release, open_sqlite, tmp_path, upgrade, compacted
):
    buffer = open_sqlite()
    buffer.write({"n": 0})
    old = release(STILL_OPEN, tmp_path / "buffer.db", tmp_path / "saved")
    assert old.stdout.readline() == "open\n"
    upgrade(buffer)
    if compacted:
        buffer.compact()
    buffer.snapshot(tmp_path / "saved")
    before = buffer.stats(), numbers(next(buffer.scan(99)))
    old.stdin.write("\n")
    assert output_of(old).splitlines() == ["upgrade Rollstore"] * 6
    for each in (buffer, open_sqlite()):
        assert (each.stats(), numbers(next(each.scan(99)))) == before


def test_a_handle_that_missed_the_upgrade_still_has_its_effect(open_sqlite):
    first, second = open_sqlite(), open_sqlite()
    write_across_a_gap(first)
    assert second.write({"n": 10}).tolist() == [2]
    assert numbers(first.take(3, timeout=0)) == [7, 9, 10]


def test_reading_does_not_upgrade_and_compacting_repacks_what_the_release_left(release, tmp_path):
    program = """import numpy as np
with rollstore.open(sys.argv[1]) as buffer:
    ids = buffer.write(rollstore.Batch({"n": np.arange(20000), "x": np.zeros((20000, 125))}))
    buffer.delete(ids[ids % 200 != 0])
    buffer.compact()"""
    output_of(release(program, path := tmp_path / "sparse.db"))
    with rollstore.open(path) as buffer:
        assert numbers(buffer.take(2)) == [0, 200] and len(buffer.sample(5)) == 5
    assert output_of(release("print(len(rollstore.open(sys.argv[1])))", path)) == "98"
    assert os.path.getsize(path) > 15 << 20
    with rollstore.open(path) as buffer:
        buffer.compact()
        assert numbers(next(buffer.scan(99))) == list(range(400, 20000, 200))
    assert os.path.getsize(path) < 1 << 20


def test_pickles_of_the_release_load(release, tmp_path):
    program = """import asyncio, pickle
from rollstore import strategies, units
buffer = rollstore.open(sys.argv[1], seed=3)
buffer.write([{"n": 0}, {"n": 1}], episode="a", group="g", version=4, priority=2)
async def opened():
    return await rollstore.open_async(sys.argv[1])
things = [
    buffer, asyncio.run(opened()), buffer.sample(1, unit=units.Groups()), rollstore.mix([(buffer, 1)]),
    rollstore.StorageConfig(capacity=5), strategies.Prioritized(0.5), units.NStep(2, 0.5),
    rollstore.FullError("full"), rollstore.Chunk.from_records([{"n": 5}]),
]
print(pickle.dumps(things).hex())"""
    pickled = bytes.fromhex(output_of(release(program, tmp_path / "a.db")))
    buffer, awaited, batch, mixed, config, strategy, unit, error, chunk = pickle.loads(pickled)
    with buffer:
        assert (len(buffer), awaited.name, numbers(mixed.sample(2, strategy="fifo"))) == (
            2,
            "default",
            [0, 1],
        )
        metadata = (batch.ids, batch.versions, batch.priorities, batch.groups, batch.episodes, batch.offsets)
        assert [each.tolist() for each in metadata] == [[0, 1], [4, 4], [2, 2], ["g", "g"], [0, 0], [0, 2]]
        assert buffer.write(batch).tolist() == [2, 3]
    assert (config, strategy, unit) == (rollstore.StorageConfig(capacity=5), Prioritized(0.5), NStep(2, 0.5))
    assert (type(error), chunk.records()) == (rollstore.FullError, numbered(5))


def test_a_checkpoint_with_an_unknown_field_is_refused_not_trimmed(open_sqlite):
    state = msgspec.msgpack.decode(checkpoint.dump(open_sqlite()._handle.engine.replica.state))
    with pytest.raises(rollstore.CorruptionError, match="unknown field `later`"):
        checkpoint.load(msgspec.msgpack.encode(state | {"later": 1}), "it")
