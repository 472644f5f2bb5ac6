"""Examples of what each method of `Backend` promises. A docstring is the promise in the report."""

import contextlib
import random
import time
from typing import Any, NoReturn

import numpy as np

from rollstore._base.errors import ConfigError, RecordError
from rollstore._batches.batch import Batch, columns_of
from rollstore._format.chunk_bytes import FieldValues
from rollstore._format.entries import chunk_keys
from rollstore._storage.chunk import Chunk, content_of
from rollstore.testing._examples import (
    all_chunks,
    append_some,
    awkward_records,
    chunks_of,
    expect_chunks,
    expect_log,
    header_of,
    read_log,
)
from rollstore.testing._expecting import PATIENCE, NotApplicable, expect, expect_equal
from rollstore.testing._scratch import PREFIX, Scratch, open_backend
from rollstore.testing._workers import in_thread


def positions(scratch: Scratch) -> None:
    """Positions count up from 1 without gaps."""
    backend = scratch.backend(scratch.name())
    expect_equal("the log of a new buffer", read_log(backend), [])
    given = [position for position, _ in append_some(backend, 3)]
    given += [backend.append(b"again", {}) for _ in range(2)]
    expect_equal("the positions of five appends", given, [1, 2, 3, 4, 5])


def headers_kept(scratch: Scratch) -> None:
    """Every appended header is kept, byte for byte."""
    backend = scratch.backend(scratch.name())
    large = random.Random(scratch.seed).randbytes(scratch.amount(300_000, 4_000_000))
    headers = [b"\0", bytes(range(256)), b"line\r\nbreak ", b"twice", b"twice", large, b"\xff\0"]
    for header in headers:
        backend.append(header, {})
    kept = [header for _, header in read_log(backend)]
    expect_equal("the types of the headers", {type(header) for header in kept}, {bytes})
    expect_equal("the headers", sorted(kept), sorted(headers))


def header_order(scratch: Scratch) -> None:
    """Headers are read in order, from `start`, up to `limit`."""
    backend = scratch.backend(scratch.name())
    count = scratch.amount(12, 1100)  # past a new digit, where text would sort wrongly
    headers = [header_of(1, count - number) for number in range(count)]
    log = [(backend.append(header, {}), header) for header in headers]
    for start, limit in [
        (0, 2000),
        (1, 1),
        (0, 3),
        (2, 1024),
        (9, 3),
        (count, 5),
        (count + 1, 5),
        (2**40, 1),
    ]:
        expected = [entry for entry in log if entry[0] >= start][:limit]
        expect_equal(f"headers({start}, {limit})", read_log(backend, start, limit), expected)
    expect_equal("the length of headers(1, 2)", len(backend.headers(1, 2)), 2)


def chunks_kept(scratch: Scratch) -> None:
    """Chunks load in the order asked for, with None for a missing one."""
    backend = scratch.backend(scratch.name())
    stored: dict[str, Any] = all_chunks(append_some(backend, 3))
    many = chunk_keys(2**63 - 1, 1, scratch.amount(12, 1200))
    stored |= {key: Chunk.from_records([{"key": key}]) for key in many}
    backend.append(b"many", {key: stored[key] for key in many})
    asked = [*stored.items(), *dict.fromkeys(chunk_keys(9, 9, 2)).items()]
    random.Random(scratch.seed).shuffle(asked)
    expect_chunks(backend, dict(asked))


def exact_values(scratch: Scratch) -> None:
    """Records keep their types, dtypes, shapes and bits."""
    name = scratch.name()
    backend, records = scratch.backend(name), awkward_records()
    noise = random.Random(scratch.seed).randbytes(scratch.amount(100_000, 8 << 20))
    chunks = [
        Chunk.from_records([record]) for record in [*records, {"image": np.frombuffer(noise, np.uint8)}]
    ]
    chunks += [Chunk.from_records(records), Chunk.from_records([{}, {}]), Chunk(noise)]
    keyed = dict(zip(chunk_keys(1, 1, len(chunks)), chunks, strict=True))
    backend.append(b"header", keyed)
    expect_chunks(backend, keyed)
    if scratch.has_handles:
        expect_chunks(scratch.backend(name), keyed)


def field_chunks(scratch: Scratch) -> None:
    """A chunk with the values of one field, which shows no records, is kept byte for byte."""
    name = scratch.name()
    backend, heavy = scratch.backend(name), np.arange(40_000, dtype=np.uint16).reshape(2, -1)
    columns: list[Any] = [
        {"reward": np.array([0.1, np.nan], np.float32)},
        {"image": heavy},
        {"text": ["é", None]},
    ]
    chunks = [Chunk(FieldValues(columns_of(Batch(each)), start)) for start, each in enumerate(columns)]
    # An update has only such chunks. A write has them beside those of its records.
    keyed: dict[str, Any] = dict(zip(chunk_keys(1, 1, 2), chunks, strict=False))
    backend.append(b"update", keyed)
    beside = dict(zip(chunk_keys(1, 2, 2), [Chunk.from_records([{"a": 1}] * 2), chunks[2]], strict=True))
    backend.append(b"write", beside)
    expect_chunks(backend, keyed | beside)
    if scratch.has_handles:
        expect_chunks(scratch.backend(name), keyed | beside)


def ranges(scratch: Scratch) -> None:
    """What `load_ranges` gives is just those bytes of a stored chunk. It may leave any chunk out."""
    backend, (key, other, absent) = scratch.backend(scratch.name()), chunk_keys(1, 1, 3)
    noise = random.Random(scratch.seed).randbytes(1_100_000)
    chunks = {key: Chunk(noise), other: Chunk(noise[:100])}
    backend.append(b"header", chunks)
    wanted = [50, 0, 55, 1_040_000, 1_099_000], [60, 7, 56, 1_050_000, 2**21]
    for found, data in backend.load_ranges(dict.fromkeys([absent, key, other], wanted)).items():
        whole = chunks[found].to_bytes(found) if found in chunks else b""
        expect_equal(
            f"the ranges of chunk {found}", data, b"".join(whole[each] for each in map(slice, *wanted))
        )


def own_copy(scratch: Scratch) -> None:
    """A stored chunk does not change with the writer's arrays."""
    backend, (key,) = scratch.backend(scratch.name()), chunk_keys(1, 1, 1)
    written = np.zeros((1, 4))
    backend.append(b"header", {key: Chunk(Batch({"obs": written}))})
    written[...] = 1
    expect_chunks(backend, {key: Chunk.from_records([{"obs": np.zeros(4)}])})


class _Unstorable(Chunk):
    def _refuse(self, key: str = "") -> NoReturn:
        raise RecordError("this chunk cannot be stored")

    records = to_bytes = _refuse


def atomic_append(scratch: Scratch) -> None:
    """An append whose chunk cannot be stored leaves no header and no gap."""
    backend = scratch.backend(scratch.name())
    log = append_some(backend, 1)
    chunks = chunks_of(header_of(2, 1))
    last = list(chunks)[-1]
    with contextlib.suppress(Exception):
        backend.append(header_of(2, 1), chunks | {last: _Unstorable(content_of(chunks[last]) or b"")})
    expect_equal("the log after an append that failed", read_log(backend), log)
    log += append_some(backend, 1, writer=3)
    expect_equal("the position after an append that failed", log[-1][0], 2)
    expect_log(backend, log)


def repeated_append(scratch: Scratch) -> None:
    """A retry may bring the same chunks again, even after they were dropped."""
    backend = scratch.backend(scratch.name())
    log = append_some(backend, 1) + append_some(backend, 1)
    expect_log(backend, log)
    backend.drop(list(all_chunks(log)))
    expect_log(backend, log + append_some(backend, 1))


def append_and_read(scratch: Scratch) -> None:
    """`append_and_read` equals `append`, then `headers`."""
    backend = scratch.backend(scratch.name())
    log: list[tuple[int, bytes]] = []
    for position, (start, limit) in enumerate([(0, 10), (1, 10), (3, 10), (1, 2), (6, 10)], 1):
        header = header_of(1, position)
        log.append((position, header))
        page = [tuple(entry) for entry in backend.append_and_read(header, chunks_of(header), start, limit)]
        expected = [entry for entry in log if entry[0] >= start][:limit]
        expect_equal(f"append_and_read(..., {start}, {limit})", page, expected[: max(len(page), 2)])
    expect_log(backend, log)


def append_after(scratch: Scratch) -> None:
    """`append_after` appends only to a log that still holds the given header."""
    backend, (key,) = scratch.backend(scratch.name()), chunk_keys(9, 1, 1)
    log, chunks = append_some(backend, 3), {key: Chunk.from_records([{"late": True}])}
    backend.trim(2)
    for known in [log[0], (3, b"another"), (4, log[2][1])]:
        expect_equal(f"append_after({known}, ...)", backend.append_after(known, b"late", chunks, 9), None)
    expect_equal("the log after the refusals", read_log(backend), log[1:])
    expect_chunks(backend, {key: None})
    page = backend.append_after(log[2], b"next", chunks, 9) or []
    expect_equal("the page of append_after", [tuple(each) for each in page], [log[2], (4, b"next")])
    expect_chunks(backend, chunks)


def trim(scratch: Scratch) -> None:
    """`trim` frees just the headers before a position, and no chunks."""
    backend = scratch.backend(scratch.name())
    log = append_some(backend, 6)
    for position, first in [(1, 1), (4, 4), (4, 4), (2, 4)]:
        backend.trim(position)
        expect_equal(f"the log after trim({position})", read_log(backend), log[first - 1 :])
    expect_equal("headers(1, 2) after trim(4)", read_log(backend, 1, 2), log[3:5])
    expect_chunks(backend, all_chunks(log))


def newest_kept(scratch: Scratch) -> None:
    """`trim` keeps the newest header, and no position is given twice."""
    backend = scratch.backend(scratch.name())
    backend.trim(1)
    log = append_some(backend, 3)
    for position in (3, 4, 100):
        backend.trim(position)
        expect_equal(f"the log after trim({position})", read_log(backend), log[-1:])
    expect_equal("the position after a trim", backend.append(b"next", {}), 4)
    expect_equal("the log", read_log(backend), [log[-1], (4, b"next")])


def drop(scratch: Scratch) -> None:
    """`drop` frees just the chunks named, and may be repeated."""
    backend = scratch.backend(scratch.name())
    log = append_some(backend, 2)
    keys = chunk_keys(2, 1, 12)  # one key is then the start of others
    chunks: dict[str, Any] = {key: Chunk.from_records([{"key": key}]) for key in keys}
    log.append((backend.append(b"many", chunks), b"many"))
    chunks |= all_chunks(log[:2])
    dropped = [keys[1], *chunks_of(log[0][1]), *chunk_keys(9, 9, 1)]
    for _ in range(2):
        backend.drop(dropped)
        expect_chunks(backend, chunks | dict.fromkeys(dropped))
    expect_equal("the log after drop", read_log(backend), log)


def _look_alikes(scratch: Scratch) -> list[str]:
    """Names that collations, patterns, separators and file systems confuse."""
    stem = scratch.name()
    return [stem, *(scratch.name(stem + end) for end in ("a", "A", "a ", "á", ":a", "/a", "_", "%", "*'\""))]


def separate_names(scratch: Scratch) -> None:
    """Buffers in one storage are independent, however alike their names."""
    names = _look_alikes(scratch)
    backends = [scratch.backend(name) for name in names]
    (key,) = chunk_keys(1, 1, 1)
    chunks = [Chunk.from_records([{"name": name}]) for name in names]
    for name, backend, chunk in zip(names, backends, chunks, strict=True):
        expect_chunks(backend, {key: None}, f"in the new buffer {name!r}")
        expect_equal(f"the first position in {name!r}", backend.append(name.encode(), {key: chunk}), 1)
    backends[0].append(b"second", {})
    backends[0].trim(2)
    backends[0].drop([key])
    for name, backend, chunk in list(zip(names, backends, chunks, strict=True))[1:]:
        expect_equal(f"the log of {name!r}", read_log(backend), [(1, name.encode())])
        expect_chunks(backend, {key: chunk}, f"in {name!r}, after a drop in {names[0]!r}")


def listed_names(scratch: Scratch) -> None:
    """`names` lists the buffers, and `create=False` adds none."""
    if not scratch.has("names"):
        raise NotApplicable("the backend has no names()")
    present, absent = scratch.name(scratch.name() + " É/:*"), scratch.name()
    backend = scratch.backend(present)
    append_some(backend, 1)
    with contextlib.suppress(ConfigError):
        expect_equal("the log of a missing buffer", read_log(scratch.backend(absent, create=False)), [])
    expect_equal("names()", [name for name in backend.names() if name in (present, absent)], [present])


def listed_keys(scratch: Scratch) -> None:
    """`chunk_keys` lists just this buffer's chunks."""
    if not scratch.has("chunk_keys"):
        raise NotApplicable("the backend has no chunk_keys()")
    append_some(scratch.backend(scratch.name()), 1, writer=2)
    backend = scratch.backend(scratch.name())
    dropped, *kept = all_chunks(append_some(backend, 2))
    backend.drop([dropped])
    expect_equal("chunk_keys()", sorted(backend.chunk_keys()), sorted(kept))


def destroy(scratch: Scratch) -> None:
    """`destroy` removes one buffer and leaves the others."""
    if not scratch.has("destroy"):
        raise NotApplicable(f"the backend has no destroy(), so buffers named {PREFIX}* stay behind")
    stem = scratch.name()
    doomed = [stem, scratch.name(stem + "*"), scratch.name(stem + "%")]
    others = [scratch.backend(scratch.name(stem + end)) for end in ("a", ":a", "/a")]
    logs = [append_some(backend, 1) for backend in others]
    for name in doomed:
        with contextlib.closing(open_backend(scratch.config(name))) as backend:
            keys = all_chunks(append_some(backend, 2))
            backend.destroy()
        expect(name not in others[0].names(), f"names() still lists {name!r}")
        again = scratch.backend(name)
        expect_chunks(again, dict.fromkeys(keys))
        expect_equal("the first position after destroy", again.append(b"new", {}), 1)
    for backend, log in zip(others, logs, strict=True):
        expect_log(backend, log)


def shared_view(scratch: Scratch) -> None:
    """Each handle sees at once what another has done."""
    scratch.needs_handles()
    name = scratch.name()
    first, second = scratch.backend(name), scratch.backend(name)
    log: list[tuple[int, bytes]] = []
    for writer, (one, other) in enumerate([(first, second), (second, first)] * 2):
        log += append_some(one, 1, writer)
        expect_log(other, log)
    first.trim(3)
    first.drop(list(all_chunks(log[:1])))
    expect_log(second, log[2:])
    expect_chunks(second, dict.fromkeys(all_chunks(log[:1])))
    expect_equal("the position after another handle's trim", second.append(b"next", {}), 5)


def wait(scratch: Scratch) -> None:
    """`wait` ends at a new header or its timeout, and blocks no other call."""
    name = scratch.name()
    backend = scratch.backend(name)
    append_some(backend, 1)
    in_thread("wait(1, 0.05) on a still log", backend.wait, 1, 0.05)()
    in_thread("wait(0, ...) on a log with a header", backend.wait, 0, 2 * PATIENCE)()
    writers = [backend, scratch.backend(name)] if scratch.has_handles else [backend]
    for position, writer in enumerate(writers, 1):
        woken = in_thread("a wait, after an append,", backend.wait, position, 2 * PATIENCE)
        time.sleep(0.05)
        in_thread("an append beside a wait", writer.append, b"news", {})()
        woken()


def reopening(scratch: Scratch) -> None:
    """A durable buffer is as it was after closing, and goes on counting."""
    scratch.needs_durability()
    name = scratch.name()
    with scratch:
        backend = scratch.backend(name)
        log, path = append_some(backend, 4), backend.path
        backend.trim(3)
        backend.drop(list(all_chunks(log[:1])))
    with contextlib.closing(open_backend(scratch.config(name, path=path, create=False))) as backend:
        expect_log(backend, log[2:])
        expect_chunks(backend, all_chunks(log) | dict.fromkeys(all_chunks(log[:1])))
        expect_equal("the position after reopening", backend.append(b"next", {}), 5)


GUARANTEES = [
    positions,
    headers_kept,
    header_order,
    chunks_kept,
    exact_values,
    field_chunks,
    ranges,
    own_copy,
    atomic_append,
    repeated_append,
    append_and_read,
    append_after,
    trim,
    newest_kept,
    drop,
    separate_names,
    listed_names,
    listed_keys,
    destroy,
    shared_view,
    wait,
    reopening,
]
