"""The kit fails backends that are broken on purpose, and names the guarantee."""

import collections
import threading
import time
import types

import numpy as np
import pytest

from rollstore import Backend, Chunk
from rollstore._format.chunk_bytes import FieldValues
from rollstore._storage.chunk import content_of
from rollstore.testing import _workers, check

STORES = collections.defaultdict(lambda: types.SimpleNamespace(log={}, chunks={}, lock=threading.RLock()))


class Sound(Backend):
    """Right in every way, so that each subclass has just the fault that it adds."""

    def __init__(self, path, name, *, create=True):
        super().__init__(path, name)
        self.store = STORES[self.place()]

    def place(self):
        return self.path, self.name

    def put(self, chunks):
        self.store.chunks |= {key: chunk.to_bytes(key) for key, chunk in chunks.items()}

    def next_position(self):
        return max(self.store.log, default=0) + 1

    def append(self, header, chunks):
        with self.store.lock:
            self.put(chunks)
            position = self.next_position()
            self.store.log[position] = header
            return position

    def headers(self, start, limit):
        with self.store.lock:
            return [entry for entry in sorted(self.store.log.items()) if entry[0] >= start][:limit]

    def load(self, keys):
        found = [self.store.chunks.get(key) for key in keys]
        return [data and Chunk.from_bytes(key, data) for key, data in zip(keys, found, strict=True)]

    def trim(self, position):
        with self.store.lock:
            for old in sorted(self.store.log)[:-1]:
                if old < position:
                    del self.store.log[old]

    def drop(self, keys):
        for key in keys:
            self.store.chunks.pop(key, None)

    def destroy(self):
        STORES.pop(self.place(), None)


class CountsFromZero(Sound):
    def next_position(self):
        return max(self.store.log, default=-1) + 1


class LosesAWrite(Sound):
    def append(self, header, chunks):
        return self.next_position() if header in self.store.log.values() else super().append(header, chunks)


class CutsLongHeaders(Sound):
    def append(self, header, chunks):
        return super().append(header[:65_535], chunks)


class OrdersAsText(Sound):
    def headers(self, start, limit):
        return sorted(super().headers(start, limit), key=lambda entry: str(entry[0]))


class LoadsInItsOwnOrder(Sound):
    def load(self, keys):
        return super().load(sorted(keys))


class ReusesAPosition(Sound):
    def next_position(self):
        return len(self.store.log) + 1


class AppendsTheHeaderFirst(Sound):
    def append(self, header, chunks):
        position = super().append(header, {})
        self.put(chunks)
        return position


class RefusesARetry(Sound):
    def put(self, chunks):
        if chunks.keys() & self.store.chunks.keys():
            raise KeyError("duplicate key")
        super().put(chunks)


class ReadsBeforeItAppends(Sound):
    def append_and_read(self, header, chunks, start, limit):
        page = self.headers(start, limit)
        self.append(header, chunks)
        return page


class AltersADtype(Sound):
    def put(self, chunks):
        def widened(record):
            return {
                k: v.astype(float) if getattr(v, "dtype", 0) == np.float16 else v for k, v in record.items()
            }

        records = {key: [widened(record) for record in chunk.records()] for key, chunk in chunks.items()}
        super().put({key: Chunk.from_records(each) if each else chunks[key] for key, each in records.items()})


class KeepsOnlyWhatItKnows(Sound):
    """Records and checkpoints, but no chunk of a kind that is new to it."""

    def put(self, chunks):
        super().put(
            {key: chunk for key, chunk in chunks.items() if type(content_of(chunk)) is not FieldValues}
        )


class KeepsTheWritersMemory(Sound):
    def put(self, chunks):
        self.store.chunks |= chunks

    def load(self, keys):
        return [self.store.chunks.get(key) for key in keys]


class TrimsOneTooMany(Sound):
    def trim(self, position):
        super().trim(position + 1)


class TrimsTheNewest(Sound):
    def trim(self, position):
        self.store.log = {each: header for each, header in self.store.log.items() if each >= position}


class DropsByPrefix(Sound):
    def drop(self, keys):
        super().drop([key for key in list(self.store.chunks) if key.startswith(tuple(keys))])


class IgnoresTheCaseOfNames(Sound):
    def place(self):
        return self.path, self.name.lower()


class DestroysByPrefix(Sound):
    def destroy(self):
        for (path, name), store in list(STORES.items()):
            if path == self.path and name.startswith(self.name):
                store.log.clear()
                store.chunks.clear()


class ListsOtherChunks(Sound):
    def chunk_keys(self):
        return [key for store in STORES.values() for key in store.chunks]


class CachesChunksForEver(Sound):
    def load(self, keys):
        cache = vars(self).setdefault("cache", {})
        cache |= {key: chunk for key, chunk in zip(keys, super().load(keys), strict=True) if chunk}
        return [cache.get(key) for key in keys]

    def drop(self, keys):
        super().drop(keys)
        self.cache = {}


class ForgetsOnClosing(Sound):
    durable = True

    def close(self):
        self.destroy()


class ClaimsDurabilityFalsely(Sound):
    durable = True


class ClaimsSharingFalsely(Sound):
    sharing = "host"


class AppendsWithoutALock(Sound):
    def append(self, header, chunks):
        self.put(chunks)
        position = self.next_position()
        time.sleep(0.02)
        self.store.log[position] = header
        return position


class ExpiresOldChunks(Sound):
    """As a cache does, and only later than any of the short examples looks."""

    def trim(self, position):
        super().trim(position)
        if position > 8:
            self.drop(list(self.store.chunks)[:1])


class SleepsThroughNews(Sound):
    test_is_over = threading.Event()

    def wait(self, position, timeout):
        self.test_is_over.wait(timeout)


@pytest.fixture
def target(tmp_path):
    yield lambda kind: {"storage_type": f"{__name__}:{kind.__name__}", "path": str(tmp_path)}
    STORES.clear()


def failed(report):
    return [result.guarantee for result in report.failures]


def test_the_backend_that_the_broken_ones_derive_from_passes_and_is_left_empty(target):
    report = check(target(Sound))
    assert report.passed, report
    assert not STORES


@pytest.mark.parametrize(
    ("kind", "guarantee"),
    [
        (CountsFromZero, "positions"),
        (LosesAWrite, "headers_kept"),
        (CutsLongHeaders, "headers_kept"),
        (OrdersAsText, "header_order"),
        (LoadsInItsOwnOrder, "chunks_kept"),
        (AltersADtype, "exact_values"),
        (KeepsOnlyWhatItKnows, "field_chunks"),
        (KeepsTheWritersMemory, "own_copy"),
        (AppendsTheHeaderFirst, "atomic_append"),
        (RefusesARetry, "repeated_append"),
        (ReadsBeforeItAppends, "append_and_read"),
        (TrimsOneTooMany, "trim"),
        (TrimsTheNewest, "newest_kept"),
        (ReusesAPosition, "newest_kept"),
        (DropsByPrefix, "drop"),
        (IgnoresTheCaseOfNames, "separate_names"),
        (ListsOtherChunks, "listed_keys"),
        (DestroysByPrefix, "destroy"),
        (CachesChunksForEver, "shared_view"),
        (ForgetsOnClosing, "reopening"),
    ],
)
def test_a_breach_of_the_contract_is_named_and_stops_what_builds_on_it(target, kind, guarantee):
    report = check(target(kind))
    assert not report.passed
    assert guarantee in failed(report), report
    assert f"\n{guarantee}: " in str(report)
    last = report.results[-1]
    assert (last.outcome, last.detail) == ("skipped", f"it builds on {failed(report)[0]}, which failed")


@pytest.mark.parametrize(
    ("kind", "guarantee", "complaint"),
    [
        (AppendsWithoutALock, "thread_race", "position"),
        (ClaimsSharingFalsely, "process_race", "the positions given out"),
        (ClaimsDurabilityFalsely, "killed_writer", "the appends lost to the kill"),
    ],
)
def test_a_false_claim_is_found_by_a_race_or_a_kill(target, kind, guarantee, complaint):
    report = check(target(kind), only=[guarantee])
    assert failed(report) == [guarantee]
    assert complaint in report.failures[0].detail


def test_the_model_finds_what_the_examples_miss_and_shows_the_calls(target):
    report = check(target(ExpiresOldChunks), only=["trim", "model_queue", "model_replay", "model_groups"])
    assert report.results[0].outcome == "passed"
    assert report.failures
    assert "CorruptionError" in report.failures[0].detail
    assert "after these calls:\n    b0 = open(" in report.failures[0].detail


def test_a_wait_that_never_wakes_fails_instead_of_hanging(target, monkeypatch):
    monkeypatch.setattr(_workers, "PATIENCE", 0.3)
    report = check(target(SleepsThroughNews), only=["wait"])
    SleepsThroughNews.test_is_over.set()
    assert failed(report) == ["wait"]
    assert "did not return" in report.failures[0].detail
