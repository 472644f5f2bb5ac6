"""The kit fails backends that go wrong only at some size or at some instant, and says how."""

import contextlib
import fcntl
import itertools
import os
import re
import sqlite3

import numpy as np
import pytest

from rollstore import Backend, Chunk
from rollstore.testing import check
from rollstore.testing._expecting import Broken, expect_equal, expect_identical
from tests.core.test_kit_broken import STORES, Sound, failed
from tests.support import manual


def whole_pages(items, size):
    """All of one page or less, and of more just the pages that are full."""
    items = list(items)
    return items[: max(len(items) // size, 1) * size]


class CapsPagesAt128(Sound):
    def headers(self, start, limit):
        return super().headers(start, min(limit, 128))


class CapsPagesAt64KiB(Sound):
    def headers(self, start, limit):
        page = super().headers(start, limit)
        sizes = np.cumsum([len(header) for _, header in page])
        return page[: max(sizes.searchsorted(64 << 10) + 1, 2)]


class CapsThePageAfterAnAppend(Sound):
    def append_after(self, known, header, chunks, limit):
        return super().append_after(known, header, chunks, min(limit, 1000))


class TrimsOnePage(Sound):
    def trim(self, position):
        super().trim(min(position, min(self.store.log, default=0) + 1000))


class LosesTheLastPartialPage(Sound):
    def put(self, chunks):
        super().put(dict(whole_pages(chunks.items(), 100)))


class LosesItOnlyInAppendMany(Sound):
    def append_many(self, known, entries, limit):
        entries = [(header, dict(whole_pages(chunks.items(), 1000))) for header, chunks in entries]
        return super().append_many(known, entries, limit)


class LoadsOnePage(Sound):
    def load(self, keys):
        return super().load(keys[:999]) + [None] * len(keys[999:])


class DropsOnlyWholePages(Sound):
    def drop(self, keys):
        super().drop(whole_pages(keys, 2048))


class ListsOnePageOfKeys(Sound):
    def chunk_keys(self):
        return list(self.store.chunks)[:1000]


class DestroysOnePage(Sound):
    def destroy(self):
        self.store.log.clear()
        self.drop(list(self.store.chunks)[:1000])


class CutsKeysTo32Bytes(Sound):
    def put(self, chunks):
        self.store.chunks |= {key[:32]: chunk.to_bytes(key) for key, chunk in chunks.items()}


class CutsHeadersTo1MiB(Sound):
    def append(self, header, chunks):
        return super().append(header[: 1 << 20], chunks)


class SkipsChunksOver16MiB(Sound):
    def put(self, chunks):
        super().put({key: chunk for key, chunk in chunks.items() if len(chunk.to_bytes(key)) < 1 << 24})


class KeepsAThousandRecordsOfAChunk(Sound):
    def put(self, chunks):
        cut = {key: Chunk.from_records(c.records()[:1000]) for key, c in chunks.items() if c.records()}
        super().put(chunks | cut)


class CutsNamesTo63Bytes(Sound):
    def place(self):
        return self.path, self.name.encode()[:63]


class KeepsBothEndsOfAName(Sound):
    def place(self):
        return self.path, self.name[:100] + self.name[-100:]


class ListsNamesCutShort(Sound):
    def names(self):
        return [self.name[:255]]


class ReservesAndThenWrites(Sound):
    def append(self, header, chunks):
        self.put(chunks)
        with self.store.lock:
            position = self.store.reserved = getattr(self.store, "reserved", 0) + 1
        with self.store.lock:
            self.store.log[position] = header
        return position


class ShowsTheHeaderBeforeItsChunks(Sound):
    def append(self, header, chunks):
        encoded = {key: chunk.to_bytes(key) for key, chunk in chunks.items()}
        position = super().append(header, {})
        self.store.chunks |= encoded
        return position


class SoundOnDisk(Backend):
    """A file lock keeps others out of an append, so the faults of its subclasses show only at a kill."""

    durable, sharing = True, "host"

    def __init__(self, path, name, *, create=True):
        super().__init__(path, name)
        self.run = sqlite3.connect(f"{path}/{name}", isolation_level=None, check_same_thread=False).execute
        self.run("PRAGMA synchronous = OFF")
        self.run("CREATE TABLE IF NOT EXISTS log (position INTEGER PRIMARY KEY, header)")
        self.run("CREATE TABLE IF NOT EXISTS chunks (key PRIMARY KEY, data)")
        self.run("CREATE TABLE IF NOT EXISTS reserved (position INTEGER PRIMARY KEY)")

    @contextlib.contextmanager
    def locked(self):
        with open(os.path.join(self.path, "lock"), "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def put(self, chunks):
        for key, chunk in chunks.items():
            self.run("REPLACE INTO chunks VALUES (?, ?)", (key, chunk.to_bytes(key)))

    def log(self, header):
        return self.run("INSERT INTO log VALUES (NULL, ?)", (header,)).lastrowid

    def append(self, header, chunks):
        with self.locked():
            self.put(chunks)
            return self.log(header)

    def headers(self, start, limit):
        with self.locked():
            return self.run("SELECT * FROM log WHERE position >= ? LIMIT ?", (start, limit)).fetchall()

    def load(self, keys):
        rows = [self.run("SELECT * FROM chunks WHERE key = ?", (key,)).fetchone() for key in keys]
        return [row and Chunk.from_bytes(*row) for row in rows]

    def trim(self, position):
        self.run("DELETE FROM log WHERE position < MIN(?, (SELECT MAX(position) FROM log))", (position,))

    def drop(self, keys):
        for key in keys:
            self.run("DELETE FROM chunks WHERE key = ?", (key,))


class ReservesInOneCommitAndWritesInAnother(SoundOnDisk):
    def log(self, header):
        position = self.run("INSERT INTO reserved VALUES (NULL)").lastrowid
        return self.run("INSERT INTO log VALUES (?, ?)", (position, header)).lastrowid


class CommitsTheHeaderBeforeItsChunks(SoundOnDisk):
    def append(self, header, chunks):
        with self.locked():
            position = self.log(header)
            self.put(chunks)
            return position


class TrimsByWritingTheLogAgain(SoundOnDisk):
    def trim(self, position):
        kept = self.headers(position, 1000)
        self.run("DELETE FROM log")
        for row in kept:
            self.run("INSERT INTO log VALUES (?, ?)", row)


@pytest.fixture
def of(tmp_path):
    yield lambda kind: {"storage_type": f"{__name__}:{kind.__name__}", "path": str(tmp_path)}
    STORES.clear()


@pytest.mark.parametrize(
    ("kind", "guarantee", "complaint"),
    [
        (CapsPagesAt128, "many_headers", r"expected 1,024 items, got 128; first difference at \[128\]"),
        (CapsThePageAfterAnAppend, "many_headers", "append_after with limit=1024: .* got 1,000"),
        (TrimsOnePage, "many_headers", r"after trim\(1062\): expected 3 items, got 64"),
        (LosesTheLastPartialPage, "many_chunks", r"-4200 is missing after .* \(1 of 4,201 are\)"),
        (LosesItOnlyInAppendMany, "many_chunks", r"-1000 is missing after append_many .* \(31 of"),
        (LoadsOnePage, "many_chunks", "-999 is missing"),
        (DropsOnlyWholePages, "many_chunks", r"after a drop of 4,099 keys \(3 of"),
        (ListsOnePageOfKeys, "many_chunks", "expected 4,201 items, got 1,000"),
        (DestroysOnePage, "many_chunks", "should not be there after destroy"),
        (CutsKeysTo32Bytes, "many_chunks", "is missing"),
        (CutsHeadersTo1MiB, "large_values", "expected 4,194,319 bytes, got 1,048,576"),
        (SkipsChunksOver16MiB, "large_values", r"is missing .* \(2 of 3 are\)"),
        (KeepsAThousandRecordsOfAChunk, "large_values", "expected 4096, got 1000"),
        (CutsNamesTo63Bytes, "long_names", "differs in its middle from another"),
        (KeepsBothEndsOfAName, "long_names", "differs in its middle from another"),
        (ListsNamesCutShort, "long_names", "expected 4 items, got 1"),
        (ReservesAndThenWrites, "stalled_append", r"positions.*\nwhile append was held up at line"),
        (ShowsTheHeaderBeforeItsChunks, "stalled_append", "is missing"),
        (ReservesInOneCommitAndWritesInAnother, "killed_midway", r"positions.*\n.*killed in append, at line"),
        (CommitsTheHeaderBeforeItsChunks, "killed_midway", r"is missing.*\n.*killed in append"),
        (TrimsByWritingTheLogAgain, "killed_midway", "killed in trim"),
    ],
)
def test_a_backend_that_breaks_at_a_size_or_an_instant_fails(of, kind, guarantee, complaint):
    report = check(of(kind), only=[guarantee])
    assert failed(report) == [guarantee]
    assert re.search(complaint, report.failures[0].detail), report
    assert re.search(r"\nin buffers? 'rollstore-check-", report.failures[0].detail)


def test_the_failure_in_the_manual_is_a_real_one(of):
    shown = manual.block("conformance.md", "text").partition("rollstore-check-")[0]
    assert shown in str(check(of(CapsPagesAt128), only=["many_headers"]))


def test_a_page_that_ends_early_for_its_bytes_is_allowed(of):
    report = check(of(CapsPagesAt64KiB), only=["headers_kept", "many_headers", "large_values"])
    assert report.passed, report


def test_the_backend_on_disk_that_the_broken_ones_derive_from_passes(of):
    report = check(of(SoundOnDisk), only=["stalled_append", "killed_midway"])
    assert [result.outcome for result in report.results] == ["passed"] * 2, report
    assert all(int(re.search(r"\d+", result.detail)[0]) >= 10 for result in report.results), report


def changed(items, at, value):
    return items[:at] + value + items[at + 1 :]


@pytest.mark.parametrize(
    ("expected", "got", "complaint"),
    [
        ([1, 2], [1, 3], "it: expected [1, 2], got [1, 3]"),
        ([0] * 99, changed([0] * 99, 70, [5]), "got 99; first difference at [70]: expected 0, got 5"),
        ([7] * 99, [7] * 98, "expected 99 items, got 98; first difference at [98]: 7 is missing"),
        (bytes(900), changed(bytes(900), 500, b"!"), "got 900; first difference at [500]"),
        ([(1, "a" * 900)], [(1, "a" * 901)], "expected 900 characters, got 901"),
        (dict.fromkeys(range(99), 0), {n: int(n == 50) for n in range(99)}, "at [50]: expected 0, got 1"),
        (set(range(99)), set(range(1, 100)), "missing [0], extra [99]"),
        ([1], (1,), "expected [1] (list), got (1,) (tuple)"),
    ],
    ids=itertools.count(),
)
def test_a_failure_shows_the_lengths_and_the_first_difference(expected, got, complaint):
    with pytest.raises(Broken, match=re.escape(complaint)):
        expect_equal("it", got, expected)


def test_arrays_that_print_alike_are_told_apart_by_their_bytes():
    expected = np.full(5000, 0x7FC00000, "<u4")
    got = np.where(np.arange(5000) == 3000, expected + 1, expected)
    with pytest.raises(Broken, match=r"element 3,000 of 5,000: .*0000c07f.* got nan \(bytes 0100c07f\)"):
        expect_identical("it", got.view("<f4"), expected.view("<f4"))
