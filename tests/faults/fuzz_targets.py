"""Real stored bytes of formats 1 and 2. Each target mutates a piece, and uses the buffer that holds it."""

import contextlib
import struct
from collections import defaultdict
from pathlib import Path
from unittest import mock

import ml_dtypes
import msgspec
import numpy as np

import rollstore
from rollstore._format import envelope
from rollstore._format.headers import decode_header
from rollstore.units import Episodes, Groups, NStep
from tests.compatibility.stores import read_log
from tests.faults.mutations import mutated, mutated_chunk, mutated_records, scramble
from tests.support.helpers import assert_same

FORMAT_2 = Path(__file__).parents[1] / "compatibility" / "format-2"
TITLE = b"Rollstore snapshot\n"
NUMBER = struct.Struct("<Q")
METHODS = [None, "lz4", "zstd"]


class Memory(rollstore.Backend):
    """All handles share the bytes, which a case replaces."""

    log = chunks = None

    def append(self, header, chunks):
        self.chunks.update({key: chunk.to_bytes(key) for key, chunk in chunks.items()})
        self.log[position := max(self.log, default=0) + 1] = header
        return position

    def headers(self, start, limit):
        return [(position, header) for position, header in self.log.items() if position >= start][:limit]

    def load(self, keys):
        read = rollstore.Chunk.from_bytes
        return [read(key, self.chunks[key]) if key in self.chunks else None for key in keys]

    def load_ranges(self, ranges):
        return {
            key: b"".join(self.chunks[key][each] for each in map(slice, *own))
            for key, own in ranges.items()
            if key in self.chunks
        }

    def trim(self, position):
        for old in [old for old in self.log if old < position]:
            del self.log[old]

    def drop(self, keys):
        for key in keys:
            self.chunks.pop(key, None)


STORAGE = {"storage_type": f"{__name__}:Memory", "seed": 0, "label": "fuzz"}


def fill(buffer):
    """Make nearly every kind of entry, and leave some of every kind of state."""
    step = {"obs": np.arange(3, dtype=np.float32), "reward": 1.0, "next_obs": np.ones(3), "action": 1}
    odd = {
        "text": "é",
        "big": 2**70,
        "z": 1j,
        "in": {"list": [None, b"x"], "h": np.ones(2, ml_dtypes.bfloat16)},
    }
    buffer.acquire()
    buffer.write([step, step | odd], priority=[1, 2], version=3, group="whole", key="once")
    buffer.write([step | {"terminated": index == 2} for index in range(4)], episode=7)
    buffer.write([step, step], group="open", group_size=3)
    buffer.write([{"lacks": "reward"}, step, step, step])
    buffer.update_priorities([0, 1], [3.0, 4.0])
    buffer.sample(2)
    buffer.take(1, unit=Groups(), strategy="lifo")
    buffer.lease(1, subscription="other").requeue(delay=1000)
    buffer.lease(1, unit=Groups(), min_version=1)
    buffer.requeue([2])
    buffer.delete([10])
    buffer.reconfigure(max_deliveries=3)


def with_frames(number):
    frames = np.arange(number, number + 3, dtype=np.uint8)[:, None] + np.zeros(200, np.uint8)
    return {"obs": frames, "reward": 1.0, "images": [frames[0], "é" * 99], "tokens": np.arange(number)}


def attempt(calls):
    for call in calls:
        try:
            call()
        except rollstore.RollstoreError as error:
            if isinstance(error.__cause__, MemoryError):
                raise


def use(buffer):
    calls = [
        buffer.stats,
        lambda: [(batch.records(), [batch.get(name) for name in batch]) for batch in buffer.scan(5)],
        buffer.set_aside,
        lambda: buffer.sample(3, strategy="prioritized", timeout=0),
        lambda: buffer.sample(2, unit=NStep(2, 0.5), timeout=0),
        lambda: buffer.sample(1, unit=Episodes(), timeout=0),
        lambda: buffer.write({"reward": 0.0}, group="open", group_size=3, timeout=0),
        lambda: buffer.take(2, unit=Groups(), partial=True, timeout=0),
        lambda: buffer.take(50, partial=True, timeout=0),
        buffer.compact,
    ]
    with buffer:
        attempt(calls)


def use_format_2(buffer):
    steps = {"where": {"reward": [13.0, 14.0]}, "timeout": 0}
    calls = [
        lambda: buffer.get(range(40)).records(),
        lambda: buffer.get([22, 29], fields=["heavy"]).records(),
        lambda: list(buffer.scan(9, where={"tokens": {">": 1}})),
        lambda: buffer.summary("reward"),
        buffer.acquire,
        lambda: buffer.sample(1, unit=NStep(2, 0.5), **steps),
        lambda: buffer.update([2, 21, 23], {"reward": [1.0] * 3, "heavy": np.ones((3, 2))}),
        lambda: buffer.requeue([2, 8]),
        lambda: buffer.write({"reward": 0.0}, group="retried", group_size=2, attempt=3, timeout=0),
        lambda: buffer.reserve(2, timeout=0).write({"reward": 0.0}, timeout=0),
        lambda: buffer.take(3, unit=Groups(varied="reward"), budget={"tokens": 9}, partial=True, timeout=0),
        lambda: buffer.rewind("start", max_version=4),
        lambda: buffer.take(4, partial=True, timeout=0),
        lambda: buffer.mark("later"),
        lambda: buffer.unmark("start"),
        lambda: buffer.reconfigure(indexed=["n"], wait_for=None),
    ]
    attempt(calls)
    use(buffer)


def body(frame):
    return frame[5:]


def resealed(frame, new_body, key=""):
    return envelope.seal([new_body], key, envelope.version_of(frame))


def opened(log, chunks, **settings):
    Memory.log, Memory.chunks = dict(log), dict(chunks)
    return rollstore.open(STORAGE, **settings)


def stored():
    return dict(Memory.log), dict(Memory.chunks)


def new_buffer(**settings):
    buffer = opened({}, {}, **settings)
    buffer._handle.engine.session.handle = 2**40  # so that a seed names the same chunk each time
    return buffer


class Corpus:
    """One buffer as a whole log, as a compacted one and as a snapshot. Each target mutates one piece."""

    def __init__(self, whole, compacted, saved, use, path):
        self.whole, self.compacted, self.saved, self.use, self.path = whole, compacted, saved, use, path
        positions = defaultdict(list)
        for position, data in whole[0].items():
            positions[type(decode_header(data, position).entry)].append(position)
        self._positions_by_kind = list(positions.values())  # so that rare kinds get their share

    def chunk(self, rng, sealed):
        log, chunks = self.whole
        key, data = rng.choice(list(chunks.items()))
        data = resealed(data, mutated_chunk(body(data), rng), key) if sealed else scramble(data, rng)
        self.use(opened(log, chunks | {key: data}, cache_bytes=rng.choice([0, 1 << 20])))
        rollstore.Chunk.from_bytes(key, data).records()

    def log(self, rng, sealed):
        log, chunks = self.whole
        position = rng.choice(rng.choice(self._positions_by_kind))
        data = log[position]
        data = resealed(data, mutated(body(data), rng)) if sealed else scramble(data, rng)
        self.use(opened(log | {position: data}, chunks))

    def checkpoint(self, rng, sealed):
        log, chunks = self.compacted
        [(key, data)] = [(key, data) for key, data in chunks.items() if body(data)[:1] == b"B"]
        if sealed and rng.random() < 0.1:
            position = min(log) + 1  # the entry of the checkpoint
            log = log | {position: resealed(log[position], mutated(body(log[position]), rng))}
        else:
            data = resealed(data, mutated_chunk(body(data), rng), key) if sealed else scramble(data, rng)
        self.use(opened(log, chunks | {key: data}))

    def snapshot(self, rng, sealed):
        self.path.write_bytes(self._resealed_snapshot(rng) if sealed else scramble(self.saved, rng))
        Memory.log, Memory.chunks = {}, {}
        self.use(rollstore.restore(self.path, rng.choice([STORAGE, "queue://"])))

    def _resealed_snapshot(self, rng):
        (closing_at,) = NUMBER.unpack(self.saved[-8:])
        frames = self.saved[len(TITLE) + 8 : closing_at], self.saved[closing_at + 8 : -8]
        part, closing = map(body, frames)
        is_packed, count = divmod(NUMBER.unpack_from(part)[0], 1 << 63)
        ids_end, fields = 8 + 8 * count, msgspec.msgpack.decode(closing)
        match rng.randrange(5):
            case 0:
                part = scramble(part[:ids_end], rng) + part[ids_end:]
            case 1:
                part = part[:ids_end] + (mutated_chunk if is_packed else mutated_records)(part[ids_end:], rng)
            case 2:
                closing = mutated(closing, rng)
            case _:
                closing = msgspec.msgpack.encode(fields | {"state": mutated(fields["state"], rng)})
        first, last = (
            NUMBER.pack(len(data) + 5) + resealed(frame, data)
            for frame, data in zip(frames, (part, closing), strict=True)
        )
        return TITLE + first + last + NUMBER.pack(len(TITLE + first))


def corpus_of_format_1(path):
    settings = {"subscriptions": ["default", "other"], "required_fields": ["reward"], "max_uses": 9}
    with new_buffer(capacity=20, on_full="evict", **settings) as buffer:
        fill(buffer)
        whole = stored()
        buffer.snapshot(path)
        buffer.compact()
        Memory.trim(Memory, max(Memory.log) - 1)
        return Corpus(whole, stored(), path.read_bytes(), use, path)


def corpus_of_format_2(path):
    """The frozen files, which have all that the format can hold."""
    logs = read_log(FORMAT_2), read_log(FORMAT_2, "compacted-log.txt")
    return Corpus(*logs, (FORMAT_2 / "snapshot").read_bytes(), use_format_2, path)


class Rows:
    """Chunks from which single records are read by ranges, without the checksum of the whole."""

    COUNT = 24

    def __init__(self):
        rng = np.random.default_rng(0)
        screens = rng.integers(0, 4, (self.COUNT + 2, 2048), np.uint8)
        plain = [{"obs": rng.random(60), "action": n, "done": False} for n in range(self.COUNT)]
        ragged = [{"tokens": rng.integers(0, 99, 60 + n), "reward": n / 2} for n in range(self.COUNT)]
        framed = [{"obs": screens[n : n + 2], "images": [screens[n], "é" * 50]} for n in range(self.COUNT)]
        self.cases = []
        frames = {"frames": {"obs": 0, "images": None}}
        for records, settings in [
            (plain, {}),
            (ragged, {}),
            *((framed, frames | {"compress": m}) for m in METHODS),
        ]:
            with new_buffer(**settings) as buffer:
                buffer.write(records)
                self.cases.append((records, *stored()))
            with mock.patch.object(Memory, "load", None), opened(*stored(), cache_bytes=0) as buffer:
                assert_same(buffer.get([5]).records(), [records[5]])  # so it reads by ranges alone

    def rows(self, rng, sealed):
        records, log, chunks = rng.choice(self.cases)
        key, data = rng.choice(list(chunks.items()))
        head = rng.choice([400, len(data)])  # or few changes would meet the description
        changed = (
            resealed(data, mutated_chunk(body(data), rng), key)
            if sealed
            else scramble(data[:head], rng) + data[head:]
        )
        with opened(log, chunks | {key: changed}, cache_bytes=0) as buffer:
            for number, record in enumerate(records):
                with contextlib.suppress(rollstore.RollstoreError):
                    found = buffer.get([number]).records()
                    if not sealed:
                        assert_same(found, [record])
        rollstore.Chunk.from_bytes(key, changed).records()


def make_targets(folder):
    path = Path(folder, "snapshot")
    with new_buffer(frames={"obs": 0, "images": None}) as buffer:
        for method in ("lz4", "zstd"):
            buffer.reconfigure(compress=method)
            buffer.write([with_frames(number) for number in range(12)])
    targets = {"frames": Corpus(stored(), None, None, use, path).chunk, "rows": Rows().rows}
    for suffix, corpus in (("", corpus_of_format_1(path)), ("_2", corpus_of_format_2(path))):
        targets |= {name + suffix: getattr(corpus, name) for name in PIECES}
        path.write_bytes(corpus.saved)
        corpus.use(rollstore.restore(path))  # imports what is imported on first use
    return targets


PIECES = ["chunk", "log", "checkpoint", "snapshot"]
TARGETS = [*PIECES, *(f"{name}_2" for name in PIECES), "frames", "rows"]
