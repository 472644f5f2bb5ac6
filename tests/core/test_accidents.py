"""Ordinary accidents: a buffer that is made again, an outage, a backend with short pages, a mistyped URL."""

import contextlib
import os
import time
import tracemalloc

import numpy as np
import pytest

import rollstore
from rollstore import Batch
from rollstore._engine.compaction import Compaction
from rollstore._repair.verification import Inspector
from rollstore.testing import check
from rollstore_backends.sqlite import SQLiteBackend
from tests.support.helpers import Clock, eventually, numbered, numbers


@pytest.mark.parametrize("written", [0, 3, 30])
def test_a_handle_that_outlives_its_buffer_raises_and_has_no_effect(
    shared_storage, opened, monkeypatch, written
):
    monkeypatch.setattr(Compaction, "least_entries", 8)  # so that 30 writes trim the new log
    old = opened(rollstore.open(shared_storage))
    old.write(numbered(-1, -2, -3))
    old.sample(9)
    lease = old.lease(1)
    rollstore.open(shared_storage).destroy()
    new = opened(rollstore.open(shared_storage))
    for number in range(written):
        new.write({"n": number})
    before = new.stats()
    for call in (
        lambda: old.delete([0, 1]),
        lambda: old.take(1, timeout=0),
        lambda: old.write({"n": -9}),
        lambda: old.sample(2, strategy="fifo", timeout=0),
        lambda: next(old.scan(2)),
        lease.ack,
        old.compact,
        old.destroy,
    ):
        with pytest.raises(rollstore.CorruptionError):
            call()
    old.close()
    assert new.stats() == before
    assert numbers(new.take(99, partial=True, timeout=0)) == list(range(written))


class Faulty(SQLiteBackend):
    down = False
    page = 10**6

    def headers(self, start, limit):
        if self.down:
            raise OSError("down")
        return super().headers(start, min(limit, self.page))

    def append_and_read(self, header, chunks, start, limit):
        if self.down:
            raise OSError("down")
        return super().append_and_read(header, chunks, start, min(limit, self.page))


@pytest.fixture
def faulty(tmp_path):
    return {"storage_type": f"{__name__}:Faulty", "path": str(tmp_path / "faulty.db")}


def test_an_outage_does_not_count_as_silence(faulty, opened, monkeypatch):
    holder, reader = (opened(rollstore.open(faulty, lease_seconds=3, group_timeout=3)) for _ in range(2))
    holder.acquire()
    holder.write({"n": 0})
    holder.write({"n": 1}, group="g", group_size=2)
    lease = holder.lease(2)
    assert len(reader) == 2
    with holder._handle.engine.replica.lock:  # so that the reader is the first to come back
        monkeypatch.setattr(Faulty, "down", True)
        time.sleep(3.5)
        monkeypatch.undo()
        with pytest.raises(rollstore.WaitTimeoutError):
            reader.take(1, timeout=0)
        assert (reader.stats()["writers"], reader.stats()["incomplete_groups"]) == (1, 1)
    lease.ack()


def test_a_reader_that_is_busy_elsewhere_still_watches_a_dead_one(open_sqlite, tmp_path):
    reader = open_sqlite(lease_seconds=0.4)
    reader.write({"n": 0})
    with Clock().open(tmp_path / "buffer.db") as silent:
        silent.lease(1)
        assert len(reader) == 1
        eventually(lambda: reader._handle.engine.replica.timers._watched > 1)
        assert numbers(reader.take(1, timeout=0)) == [0]


def test_a_handle_that_learns_of_its_expiry_warns(tmp_path, caplog):
    clock = Clock()
    with clock.open(tmp_path / "a.db") as paused, clock.open(tmp_path / "a.db") as other:
        paused.acquire()
        len(other)
        clock.now = 100
        with pytest.raises(rollstore.WriterLostError):
            other.take(1, timeout=0)
        assert "declared it dead" not in caplog.text
        paused.write({"n": 0})
        assert caplog.text.count("declared it dead") == 1


@pytest.mark.parametrize("page", [1, 2, 7])
def test_short_pages_of_headers_hide_nothing(faulty, opened, monkeypatch, tmp_path, page):
    monkeypatch.setattr(Faulty, "page", page)
    monkeypatch.setattr(Compaction, "least_entries", 24)
    writer, behind = opened(rollstore.open(faulty)), opened(rollstore.open(faulty))
    for number in range(40):
        writer.write({"n": number})
    assert behind.write({"n": 40}).tolist() == [40]
    opened(rollstore.open(faulty)).snapshot(tmp_path / "saved")
    assert numbers(rollstore.restore(tmp_path / "saved").take(41, timeout=0)) == list(range(41))


@pytest.mark.parametrize("page", [5, 10**6])
def test_a_writer_that_is_always_ahead_keeps_nobody_reading(faulty, opened, monkeypatch, page):
    writer, reader = opened(rollstore.open(faulty["path"])), opened(rollstore.open(faulty))
    writer.write(numbered(0))
    headers = Faulty.headers

    def after_another_write(backend, start, limit):
        assert writer.write(numbered(1))[0] < 200, "it never stops reading"
        return headers(backend, start, limit)

    monkeypatch.setattr(Faulty, "page", page)
    monkeypatch.setattr(Faulty, "headers", after_another_write)
    assert 1 < len(reader) <= len(opened(rollstore.open(faulty))) < 100
    backend = opened(Faulty(faulty["path"], "default"))
    assert len(list(Inspector(backend, reader._handle.engine.replica.caller).headers())) < 150


def test_short_pages_break_no_guarantee_but_that_of_their_size(faulty, monkeypatch):
    monkeypatch.setattr(Faulty, "page", 2)
    report = check(faulty, only=["header_order", "append_and_read", "append_after", "trim", "model_queue"])
    assert report.passed, report


@pytest.mark.parametrize("leaving", ["evicted", "deleted", "taken"])
def test_storage_stays_within_three_times_the_payload(tmp_path, opened, leaving):
    path, rng = tmp_path / "a.db", np.random.default_rng(0)
    evicts = (
        {"capacity": 1000, "on_full": "evict", "evict": "lowest_priority"} if leaving == "evicted" else {}
    )
    buffer, behind = opened(rollstore.open(path, **evicts)), opened(rollstore.open(path))
    for start in range(0, 250 * 200, 250):
        ids = np.arange(start, start + 250)
        buffer.write(Batch({"x": np.repeat(ids[:, None], 125, axis=1)}), priority=rng.random(250))
        if leaving == "deleted":
            buffer.delete(ids[5:])
        elif leaving == "taken":
            buffer.update_priorities(ids[:5], np.zeros(5))
            buffer.take(245, strategy="highest_priority")
        stored = buffer._handle.engine.replica.state.chunks.stored_bytes
        assert stored < 3 * buffer.stats()["bytes"] + (3 << 20)
    buffer.compact()
    assert os.path.getsize(path) < 3 * 1000 * 1000 + (3 << 20)
    for reader in (buffer, behind, opened(rollstore.open(path))):
        (batch,) = reader.scan(10**6)
        assert len(batch) == 1000 and (batch["x"] == batch.ids[:, None]).all()


@pytest.mark.parametrize(
    ("value", "settings"),
    [
        (np.zeros(4 << 20, np.uint8), {}),
        (bytearray(4 << 20), {}),
        ({"nested": np.zeros(4 << 20, np.uint8)}, {}),
        (np.zeros(4 << 20, np.uint8), {"fields": {"x": "float32[*]"}}),
        (np.zeros(1 << 19, np.uint8), {"fields": {"x": "float64[524288]"}}),
    ],
    ids=["array", "bytearray", "nested", "declared", "grows in the cast"],
)
@pytest.mark.parametrize("count", [1, 8])
def test_an_oversized_record_is_refused_before_it_is_copied(value, settings, count):
    buffer = rollstore.open(limits={"record_bytes": 1 << 20}, **settings)
    tracemalloc.start()
    try:
        with pytest.raises(rollstore.RecordError, match="record_bytes"):
            buffer.write([{"x": value}] * count if count > 1 else {"x": value})
        small = getattr(value, "nbytes", 1 << 30) < 1 << 20
        assert tracemalloc.get_traced_memory()[1] < (1 << 20) * (1 + count * small)
    finally:
        tracemalloc.stop()


def test_a_negative_priority_is_refused_once_the_handle_samples_by_prioritized(open_buffer):
    buffer = open_buffer()
    ids = buffer.write(numbered(0, 1), priority=[-1, 1])
    buffer.update_priorities(ids, [1, 3])
    buffer.sample(1, strategy="prioritized")
    with pytest.raises(rollstore.RecordError, match=r"record 1: the priority -0\.1 is negative"):
        buffer.update_priorities(ids, [0.5, -0.1])
    with pytest.raises(rollstore.RecordError, match="negative"):
        buffer.write({"n": 2}, priority=-1)
    assert next(buffer.scan(9)).priorities.tolist() == [1, 3]


@pytest.mark.parametrize(
    "password", ["S3CRET", "a b S3CRET", "it's\"S3CRET", "S3CRET@x/y", "a#?&S3CRET:b", "a\nS3CRET"]
)
@pytest.mark.parametrize(
    "url",
    [
        "redis://u:{}@127.0.0.1:1/0",
        "redis://:{}@127.0.0.1:1",
        " postgresql://u:{}@127.0.0.1:1/db",
        "postgresql:/u:{}@127.0.0.1:1/db",
        "postgresql//u:{}@127.0.0.1:1/db",
        "postgresql:u:{}@127.0.0.1:1/db",
        "u:{}@127.0.0.1:1/db",
        "u:{}@postgresql://127.0.0.1:1/db",
        "postgress://u:{}@127.0.0.1:1/db",
        "postgresql://127.0.0.1:1/db?password={}",
        "postgresql://127.0.0.1:1/db?sslmode=disable&PASSWORD={}&user=u",
        "host=127.0.0.1 password={}",
    ],
)
def test_no_password_shows_however_the_url_is_typed(url, password):
    """With a backend that quotes what it was given, so that nothing is dialled."""
    path, shown = url.format(password), []
    for storage_type in ({"storage_type": f"{__name__}:Quoting"}, {"name": 1.5}):
        with pytest.raises(rollstore.RollstoreError) as raised:
            rollstore.open(path, **storage_type)
        shown += [str(raised.value), repr(raised.value.__cause__)]
    if not path.strip().startswith(("redis://", "postgresql://")):
        with pytest.raises(rollstore.ConfigError) as raised:
            rollstore.open(path)
        shown.append(str(raised.value))
    with contextlib.suppress(rollstore.ConfigError):
        shown.append(repr(rollstore.StorageConfig(path=path)))
    assert not [text for text in shown if "s3cret" in text.lower()]


class Quoting(SQLiteBackend):
    def __init__(self, path, name, *, create=True):
        raise OSError(f"cannot reach {path} or {path!r} or {path.lower()}")
