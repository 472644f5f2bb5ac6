"""Feeds mutations of real stored bytes to the code that reads them.

    python -m tests.faults.fuzz --cases 5000

Half of the mutations keep the old checksum, and must be refused. The others get a valid one, and must end
within bounds of CPU time and memory, with a result or a RollstoreError, and import or run nothing.
"""

import argparse
import contextlib
import json
import logging
import random
import resource
import signal
import struct
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import ml_dtypes
import msgspec
import numpy as np
import psutil

import rollstore
from rollstore._format import envelope
from rollstore.units import Episodes, Groups, NStep

CPU_SECONDS, MEMORY_BYTES = 1, 1 << 30
TITLE = b"Rollstore snapshot\n"
NUMBER, LENGTH = struct.Struct("<Q"), struct.Struct("<I")
ODD_VALUES = [
    *(None, True, 0, 1, 2, -1, 255, 4097, 2**31 - 1, 2**40, 2**63 - 1, -(2**63), 2**64 - 1),
    *(
        0.5,
        -1.0,
        1e308,
        float("inf"),
        float("nan"),
        "",
        "default",
        "<i8",
        "<f8",
        "|b1",
        "|O",
        "<U0",
        "<M8[x]",
    ),
    *(
        "antigravity",
        "antigravity:fly",
        b"",
        b"\xff" * 8,
        b"cantigravity\nfly\n.",
        [],
        [0],
        [[]],
        {},
        {"a": 1},
    ),
]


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


STORAGE = {"storage_type": f"{__name__}:Memory", "seed": 0}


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
        for call in calls:
            with contextlib.suppress(rollstore.RollstoreError):
                call()


def scramble(data, rng):
    changed, place = bytearray(data), rng.randrange(len(data))
    match rng.randrange(5):
        case 0:
            changed[place] ^= 1 << rng.randrange(8)
        case 1:
            changed[place] = rng.choice([byte for byte in b"\x00\x7f\xc6\xdd\xdf\xff" if byte != data[place]])
        case 2:
            del changed[place:]
        case 3:
            del changed[place : place + rng.randint(1, 8)]
        case 4:
            changed[place:place] = rng.choice([rng.randbytes(4), b"\x91" * 5000])
    return bytes(changed)


def repacked(data, rng):
    """MessagePack with one value changed, which gets much further than changed bytes do."""
    root = [msgspec.msgpack.decode(data)]
    places, pending = [], [root]
    while pending:
        holder = pending.pop()
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            pending += [holder[key]] if isinstance(holder[key], list | dict) else []
    holder, key = rng.choice(places)
    value, draw = holder[key], rng.random()
    if draw < 0.1 and holder is not root:
        del holder[key]
    elif draw < 0.7 and isinstance(value, msgspec.msgpack.Ext) and value.code < 2:
        holder[key] = msgspec.msgpack.Ext(value.code, repacked(value.data, rng))
    elif draw < 0.7 and isinstance(value, bytes) and value:
        holder[key] = scramble(value, rng)
    elif draw < 0.4 and type(value) is int and abs(value) < 2**62:
        holder[key] = value + rng.choice([-2, -1, 1, 2])
    else:
        holder[key] = rng.choice([odd for odd in ODD_VALUES if draw > 0.7 or type(odd) is type(value)] or [0])
    return msgspec.msgpack.encode(root[0])


def mutated(data, rng):
    return scramble(data, rng) if rng.random() < 0.3 else repacked(data, rng)


def mutated_records(data, rng):
    end = LENGTH.size + LENGTH.unpack_from(data)[0]
    if rng.random() < 0.3:
        return scramble(data, rng)
    description = repacked(data[LENGTH.size : end], rng)
    return LENGTH.pack(len(description)) + description + data[end:]


def body(frame):
    return frame[5:]


class Corpus:
    """Each target mutates one piece of it and reads the result."""

    def __init__(self, folder):
        self.path = Path(folder, "snapshot")
        Memory.log, Memory.chunks = {}, {}
        settings = {"subscriptions": ["default", "other"], "required_fields": ["reward"], "max_uses": 9}
        with rollstore.open(STORAGE, capacity=20, on_full="evict", **settings) as buffer:
            buffer._handle.engine.session.handle = 2**40  # so that a seed names the same bytes each time
            fill(buffer)
            self.stored = dict(Memory.log), dict(Memory.chunks)
            buffer.snapshot(self.path)
            buffer.compact()
            Memory.trim(Memory, max(Memory.log) - 1)
            self.compacted = dict(Memory.log), dict(Memory.chunks)
        self.saved = self.path.read_bytes()
        Memory.log, Memory.chunks = {}, {}
        with rollstore.open(STORAGE, frames={"obs": 0, "images": None}) as buffer:
            buffer._handle.engine.session.handle = 2**40
            for method in ("lz4", "zstd"):
                buffer.reconfigure(compress=method)
                buffer.write([with_frames(number) for number in range(12)])
                buffer.sample(4)  # imports the library
            self.packed = dict(Memory.log), dict(Memory.chunks)

    def _open(self, log, chunks, **settings):
        Memory.log, Memory.chunks = dict(log), dict(chunks)
        return rollstore.open(STORAGE, **settings)

    def chunk(self, rng, sealed):
        log, chunks = self.stored
        key, data = rng.choice(list(chunks.items()))
        data = (
            envelope.seal([b"R", mutated_records(body(data)[1:], rng)], key)
            if sealed
            else scramble(data, rng)
        )
        rollstore.Chunk.from_bytes(key, data)
        use(self._open(log, chunks | {key: data}))

    def frames(self, rng, sealed):
        log, chunks = self.packed
        key, data = rng.choice(list(chunks.items()))
        rest = body(data)[1:]
        if not sealed:
            data = scramble(data, rng)
        elif rng.random() < 0.4:  # the preamble has a length before it, as a description has
            data = envelope.seal([b"P", mutated_records(rest, rng)], key, 2)
        else:
            end = LENGTH.size + LENGTH.unpack_from(rest)[0]
            data = envelope.seal([b"P", rest[:end], mutated_records(rest[end:], rng)], key, 2)
        use(self._open(log, chunks | {key: data}, cache_bytes=rng.choice([0, 1 << 20])))
        rollstore.Chunk.from_bytes(key, data).records()

    def log(self, rng, sealed):
        log, chunks = self.stored
        position, data = rng.choice(list(log.items()))
        data = envelope.seal([mutated(body(data), rng)]) if sealed else scramble(data, rng)
        use(self._open(log | {position: data}, chunks))

    def checkpoint(self, rng, sealed):
        log, chunks = self.compacted
        key, data = list(chunks.items())[-1]
        if sealed and rng.random() < 0.1:
            log = log | {max(log): envelope.seal([mutated(body(log[max(log)]), rng)])}
        else:
            data = envelope.seal([b"B", mutated(body(data)[1:], rng)], key) if sealed else scramble(data, rng)
        use(self._open(log, chunks | {key: data}))

    def snapshot(self, rng, sealed):
        self.path.write_bytes(self._resealed_snapshot(rng) if sealed else scramble(self.saved, rng))
        Memory.log, Memory.chunks = {}, {}
        use(rollstore.restore(self.path, rng.choice([STORAGE, "queue://"])))

    def _resealed_snapshot(self, rng):
        (closing_at,) = NUMBER.unpack(self.saved[-8:])
        part, closing = body(self.saved[len(TITLE) + 8 : closing_at]), body(self.saved[closing_at + 8 : -8])
        ids_end, fields = 8 + 8 * NUMBER.unpack_from(part)[0], msgspec.msgpack.decode(closing)
        match rng.randrange(5):
            case 0:
                part = scramble(part[:ids_end], rng) + part[ids_end:]
            case 1:
                part = part[:ids_end] + mutated_records(part[ids_end:], rng)
            case 2:
                closing = mutated(closing, rng)
            case _:
                closing = msgspec.msgpack.encode(fields | {"state": mutated(fields["state"], rng)})
        first, last = (NUMBER.pack(len(data) + 5) + envelope.seal([data]) for data in (part, closing))
        return TITLE + first + last + NUMBER.pack(len(TITLE + first))


TARGETS = ["chunk", "frames", "log", "checkpoint", "snapshot"]


class OutOfBounds(BaseException):
    """Not an Exception, so that the code under test cannot turn it into one of its own errors."""


class Guard:
    """Bounds this whole process, for good."""

    def __init__(self):
        self.armed = False
        limit = psutil.Process().memory_info().vms + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        signal.signal(signal.SIGPROF, self._too_slow)
        sys.addaudithook(self._audit)

    def _too_slow(self, *_):
        raise OutOfBounds(f"it took more than {CPU_SECONDS} s of CPU time")

    def _audit(self, event, arguments):
        if self.armed and event in ("import", "exec", "pickle.find_class", "os.system", "subprocess.Popen"):
            raise OutOfBounds(f"it caused {event} of {arguments[0]}")

    def outcome(self, target, rng, sealed):
        self.armed = True
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS, CPU_SECONDS)
        try:
            target(rng, sealed)
        except rollstore.RollstoreError as error:
            if isinstance(error.__cause__, MemoryError):
                raise error.__cause__ from None
            return "refused"
        finally:
            self.armed = False
            signal.setitimer(signal.ITIMER_PROF, 0)
        if not sealed:
            raise OutOfBounds("it was accepted with a wrong checksum")
        return "read"


def fuzz(targets, seeds):
    """How the cases of each target ended, and the finds."""
    logging.disable()
    warnings.simplefilter("ignore")
    counts, finds = {name: Counter() for name in targets}, []
    with tempfile.TemporaryDirectory() as folder:
        corpus = Corpus(folder)
        use(rollstore.restore(corpus.path))  # imports what is imported on first use
        guard = Guard()
        for name in targets:
            for seed in seeds:
                try:
                    counts[name][guard.outcome(getattr(corpus, name), random.Random(seed), seed % 2)] += 1
                except (Exception, OutOfBounds) as error:
                    stack = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
                    where = " < ".join(f"{Path(f.filename).name}:{f.lineno}" for f in stack[:-4:-1])
                    finds.append(f"{name} {seed}: {where}: {error!r:.150}")
    return {"counts": counts, "finds": finds}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", choices=TARGETS, action="append")
    parser.add_argument("--cases", type=int, default=5000, help="for each target")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    arguments = parser.parse_args()
    result = fuzz(arguments.target or TARGETS, range(arguments.seed, arguments.seed + arguments.cases))
    print(json.dumps(result, indent=1))
    return bool(result["finds"])


if __name__ == "__main__":
    sys.exit(main())
