"""Samples beyond the cache read single records, and notice damage."""

import collections
import os
import sqlite3

import numpy as np
import pytest

import rollstore
from rollstore import Backend, Batch, CorruptionError
from rollstore._format import row_checksums
from rollstore.units import NStep, Slices
from rollstore_backends.sqlite import SQLiteBackend
from tests.support.helpers import assert_same


class Watch:
    """Counts what a handle's backend hands over."""

    def __init__(self, buffer):
        self.loads, self.bytes = collections.Counter(), 0
        backend = buffer._handle.engine.replica.backend
        load, load_ranges = backend.load, backend.load_ranges

        def counted_load(keys):
            self.loads.update(keys)
            chunks = load(keys)
            self.bytes += sum(
                len(chunk.to_bytes(key)) for key, chunk in zip(keys, chunks, strict=True) if chunk
            )
            return chunks

        def counted_ranges(ranges):
            found = load_ranges(ranges)
            self.bytes += sum(map(len, found.values()))
            return found

        backend.load, backend.load_ranges = counted_load, counted_ranges


class WithoutRanges(SQLiteBackend):
    load_ranges = Backend.load_ranges


def noise(n, size):
    return np.random.default_rng(n).integers(0, 256, size, np.uint8)


def flat(n):
    return {"obs": noise(n, 280), "n": n, "reward": np.float32(n), "terminated": False, "none": np.zeros(0)}


def ragged(n):
    extra = {"score": np.float32(n), "big": 2**70} if n % 3 else {}
    return {"n": n, "tokens": noise(n, 1000 + n % 7), "task": f"task {n}", "info": [{"id": n}], **extra}


def pixels(n):
    return {
        "n": n,
        "obs": np.stack([noise(n + k, (30, 30)) for k in range(4)]),
        "images": [noise(n // 8, 99)],
    }


KINDS = {"flat": (flat, {}), "ragged": (ragged, {}), "pixels": (pixels, {"frames": {"obs": 0, "images": 0}})}


def fill(buffer, make, writes=12, length=100):
    for start in range(0, writes * length, length):
        buffer.write([make(n) for n in range(start, start + length)])


def assert_right(batch, make):
    assert_same(batch.records(), [make(n) for n in batch.ids.tolist()])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", ["sqlite", "postgresql", "mysql"])
def test_a_sample_beyond_the_cache_reads_a_small_multiple_of_its_bytes(backend, kind, new_storage, opened):
    make, settings = KINDS[kind]
    buffer = opened(rollstore.open(new_storage(backend), cache_bytes=0, seed=0, **settings))
    fill(buffer, make)
    watch = Watch(buffer)
    assert_right(buffer.sample(48), make)
    assert not watch.loads and watch.bytes < 4 * 48 * buffer.stats()["bytes"] / len(buffer)
    assert_same(buffer.get([700, 3], fields=["n"]).records(), [{"n": 700}, {"n": 3}])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="only Linux counts the bytes")
def test_sqlite_itself_reads_under_ten_times_the_batch(open_sqlite):
    import psutil

    with open_sqlite() as writer:
        for _ in range(60):
            writer.write(Batch({"obs": np.random.default_rng(0).random((1000, 38))}))
    buffer = open_sqlite(cache_bytes=1_800_000)
    buffer.sample(256)
    before = psutil.Process().io_counters().read_chars
    size = buffer.sample(256)["obs"].nbytes
    assert psutil.Process().io_counters().read_chars - before < 10 * size


def test_reading_rows_leaves_the_buffer_in_format_1(open_sqlite):
    fill(buffer := open_sqlite(cache_bytes=0), flat)
    buffer.sample(8)
    assert buffer._handle.engine.replica.state.format == 1


def test_a_cache_with_room_is_filled_and_then_used(open_sqlite):
    fill(buffer := open_sqlite(cache_bytes=200_000, seed=0), flat)  # for 6 of the 12 chunks
    watch = Watch(buffer)
    for _ in range(10):
        assert_right(buffer.sample(20), flat)
    assert list(watch.loads.values()) == [1] * 6


def test_chunks_without_row_checksums_are_loaded_whole(open_sqlite, monkeypatch):
    buffer = open_sqlite(cache_bytes=0, seed=0)
    with monkeypatch.context() as patch:
        patch.setattr(row_checksums, "are_worthwhile", lambda records: False)
        buffer.write([flat(n) for n in range(100)])
    buffer.write([flat(n) for n in range(100, 200)])
    watch = Watch(buffer)
    assert_right(buffer.sample(20), flat)
    assert watch.loads.total() == 1


@pytest.mark.parametrize("backend", ["sqlite", f"{__name__}:WithoutRanges"])
@pytest.mark.parametrize("unit", [NStep(3, 0.9), Slices(5)])
@pytest.mark.parametrize("size", [300, 5000, 300_000])
def test_one_read_loads_no_chunk_twice(backend, unit, size, tmp_path, opened):
    buffer = opened(rollstore.open(tmp_path / "a.db", storage_type=backend, cache_bytes=0, seed=0))
    frames = np.zeros((10, size), np.uint8)
    for _ in range(min(30, 1_000_000 // size)):
        buffer.write(Batch({"obs": frames, "next_obs": frames, "reward": np.ones(10)}), episode=0)
    watch = Watch(buffer)
    buffer.sample(32, unit=unit)
    assert set(watch.loads.values()) == {1}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("knows_the_head", [False, True])
def test_a_flipped_bit_never_gives_a_wrong_record(kind, knows_the_head, tmp_path, opened):
    make, settings = KINDS[kind]
    buffer = opened(rollstore.open(tmp_path / "a.db", cache_bytes=0, **settings))
    buffer.write([make(n) for n in range(32)])
    database = opened(sqlite3.connect(tmp_path / "a.db", isolation_level=None))
    payloads, refusals = buffer._handle.engine.replica.payloads, 0
    chunks = database.execute("SELECT rowid, data FROM rollstore_chunks").fetchall()
    row, data = max(chunks, key=lambda chunk: len(chunk[1]))
    for at in [*range(0, 330, 3), *range(330, len(data), len(data) // 60)]:
        payloads._rows._known.clear()
        for content in [data] * knows_the_head + [
            data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        ]:
            database.execute("UPDATE rollstore_chunks SET data = ? WHERE rowid = ?", (content, row))
            try:
                assert_right(buffer.get([0, 1, 9, 30]), make)
            except CorruptionError:
                assert content != data
                refusals += 1
    assert refusals > 5


def test_records_under_another_key_are_refused(tmp_path, opened):
    fill(buffer := opened(rollstore.open(tmp_path / "a.db", cache_bytes=0)), flat, writes=2)
    assert_right(buffer.get([5, 105]), flat)
    database = opened(sqlite3.connect(tmp_path / "a.db", isolation_level=None))
    database.execute("UPDATE rollstore_chunks SET data = (SELECT data FROM rollstore_chunks WHERE rowid = 1)")
    with pytest.raises(CorruptionError, match="checksum"):
        buffer.get([105])


def test_a_file_that_is_cut_short_under_a_reader_gives_an_error(tmp_path, opened):
    with rollstore.open(tmp_path / "a.db") as writer:
        fill(writer, flat)
    buffer = opened(rollstore.open(tmp_path / "a.db", cache_bytes=0))
    buffer.sample(100)
    os.truncate(tmp_path / "a.db", 100_000)
    with pytest.raises(CorruptionError):
        buffer.sample(100)


def test_rows_follow_updates_evictions_and_new_connections(open_sqlite, monkeypatch):
    monkeypatch.setattr("rollstore_backends._sqlite_connection._BLOBS_PER_CONNECTION", 10)
    reader, writer = open_sqlite(cache_bytes=0, capacity=500, on_full="evict"), open_sqlite()
    for start in range(0, 1500, 100):
        ids = writer.write([flat(n + 1) for n in range(start, start + 100)])
        reader.sample(10)
        writer.update(ids, {name: [flat(n)[name] for n in ids.tolist()] for name in ("obs", "n", "reward")})
        assert_right(reader.sample(20), flat)
