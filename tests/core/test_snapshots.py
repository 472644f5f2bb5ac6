import numpy as np
import pytest

import rollstore
from rollstore import Batch
from rollstore._engine import snapshots
from rollstore.units import Episodes, Groups
from tests.support.helpers import assert_same, in_thread, numbered, numbers, step, with_a_flipped_bit


def everything(buffer):
    batch = next(buffer.scan(10_000))
    names = ("ids", "priorities", "versions", "groups", "episodes", "uses")
    return [batch.records(), *(getattr(batch, name).tolist() for name in names)]


def test_snapshot_moves_between_backends_with_the_same_records_and_next_sample(
    every_storage, opened, tmp_path
):
    original = rollstore.open(capacity=50, on_full="evict", seed=5)
    for start in range(0, 80, 4):
        steps = [step(n, terminated=n % 8 == 7) | {"tokens": np.arange(n)} for n in range(start, start + 4)]
        original.write(steps, episode=0, group=start, version=start, priority=np.arange(4.0) + start)
    original.delete([41, 60])
    original.sample(30)
    original.snapshot(tmp_path / "first")
    there = opened(rollstore.restore(tmp_path / "first", every_storage))
    there.snapshot(tmp_path / "second")
    back = rollstore.restore(tmp_path / "second")

    def future(buffer):
        draws = [
            buffer.sample(9, strategy="prioritized", unit=unit).ids.tolist() for unit in (None, Episodes())
        ]
        return [everything(buffer), draws, buffer.write(numbered(*range(9))).tolist(), len(buffer)]

    expected = future(original)
    assert_same(future(there), expected)
    assert_same(future(back), expected)


def test_restore_keeps_acknowledgements_and_makes_leased_records_unread(open_buffer, opened, tmp_path):
    buffer = open_buffer(subscriptions=["a", "b"])
    buffer.acquire()
    buffer.write(numbered(0, 1, 2, 3), key="once")
    buffer.write({"n": 4}, group="g", group_size=2)
    buffer.take(1, subscription="a")
    buffer.lease(1, subscription="a")
    buffer.lease(1, subscription="a").requeue(delay=0.01)
    buffer.snapshot(tmp_path / "saved")
    rollstore.restore(tmp_path / "saved", tmp_path / "new.db").close()
    restored = opened(rollstore.open(tmp_path / "new.db"))
    restored.write(numbered(7), key="once")
    restored.write({"n": 5}, group="g", group_size=2)
    assert numbers(restored.take(4, subscription="a", unit=Groups(), timeout=60)) == [1, 2, 3, 4, 5]
    assert numbers(restored.take(6, subscription="b", timeout=0)) == [0, 1, 2, 3, 4, 5]


def test_writers_go_on_during_a_snapshot_and_it_shows_one_moment(open_buffer, tmp_path, monkeypatch):
    buffer, write_frame, turns = open_buffer(capacity=30, on_full="evict"), snapshots.write_records, [0]
    buffer.write(numbered(*range(30)))

    def write_meanwhile(*arguments):
        if turns[0] < 3:
            in_thread(buffer.write, numbered(*range(30 + 12 * turns[0], 42 + 12 * turns[0]))).result(60)
            turns[0] += 1
        write_frame(*arguments)

    monkeypatch.setattr(snapshots, "_PART_RECORDS", 5)
    monkeypatch.setattr(snapshots, "write_records", write_meanwhile)
    buffer.snapshot(tmp_path / "saved")
    assert numbers(next(rollstore.restore(tmp_path / "saved").scan(99))) == list(range(36, 66))


def test_restore_refuses_an_existing_buffer_and_other_files(open_sqlite, tmp_path):
    buffer = open_sqlite()
    buffer.snapshot(tmp_path / "empty")
    assert len(rollstore.restore(tmp_path / "empty")) == 0
    buffer.write({"n": 0})
    for path, message in [("empty", "already exists"), ("missing", "no such file")]:
        with pytest.raises(rollstore.ConfigError, match=message):
            rollstore.restore(tmp_path / path, tmp_path / "buffer.db")
    with pytest.raises(rollstore.ConfigError, match="not a Rollstore snapshot"):
        rollstore.restore(__file__)
    assert len(buffer) == 1


def test_failed_restore_can_be_run_again(tmp_path, opened, monkeypatch):
    monkeypatch.setattr(snapshots, "_PART_RECORDS", 100)
    buffer = rollstore.open()
    buffer.write(Batch({"n": np.arange(1000)}))
    buffer.snapshot(tmp_path / "good")
    (tmp_path / "bad").write_bytes(with_a_flipped_bit((tmp_path / "good").read_bytes()))
    with pytest.raises(rollstore.CorruptionError):
        rollstore.restore(tmp_path / "bad", tmp_path / "new.db")
    assert numbers(opened(rollstore.restore(tmp_path / "good", tmp_path / "new.db")).take(1000)) == list(
        range(1000)
    )


def test_snapshot_replaces_only_a_snapshot(open_sqlite, tmp_path):
    buffer = open_sqlite()
    for number in range(2):
        buffer.write({"n": number})
        buffer.snapshot(tmp_path / "saved")
    with pytest.raises(rollstore.ConfigError, match="is not a snapshot"):
        buffer.snapshot(tmp_path / "buffer.db")
    assert len(open_sqlite()) == len(rollstore.restore(tmp_path / "saved")) == 2
