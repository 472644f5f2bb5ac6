"""One large case of each kind, since stores and drivers have limits that small examples never meet.

The counts are prime, so that the last page is partial whatever the size of a backend's pages.
"""

import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rollstore._engine.log_reading import PAGE
from rollstore._format.entries import chunk_keys
from rollstore._payloads.packing import CHUNK_RECORDS
from rollstore._storage.backend import Backend
from rollstore._storage.chunk import Chunk
from rollstore.testing._examples import expect_chunks, header_of, read_log
from rollstore.testing._expecting import expect_equal
from rollstore.testing._scratch import Scratch

HEADERS = 1_061
ENTRIES_AT_ONCE = 29
CHUNKS, CHUNKS_BY_OTHER_METHODS, DROPPED = 4_201, 1_031, 4_099
HEADER_BYTES = (4 << 20) + 15
CHUNK_BYTES = (16 << 20) + 43
NAME_BYTES = 1_000

_LARGEST = 2**63 - 1  # of handles and sequences, so that keys are as long as they get
_Append = Callable[[bytes, Mapping[str, Chunk]], object]


def _ways_to_append(scratch: Scratch, backend: Backend) -> Iterator[tuple[str, _Append]]:
    """The method that the core mostly calls, and the others that may have code of their own."""
    newest = backend.append(b"first", {}), b"first"
    ways: dict[str, _Append] = {
        "append_after": lambda header, chunks: backend.append_after(newest, header, chunks, 2),
        "append": backend.append,
        "append_and_read": lambda header, chunks: backend.append_and_read(header, chunks, newest[0] + 1, 1),
        "append_many": lambda header, chunks: backend.append_many(newest, [(header, chunks)], 2),
    }
    overrides = [method for method in ways if method != "append" and scratch.has(method)]
    for method in dict.fromkeys(["append_after", *overrides, *["append"] * bool(overrides)]):
        yield method, ways[method]
        newest = backend.append(b"between", {}), b"between"


def _reader(scratch: Scratch, writer: Backend) -> Backend:
    """Another handle where there can be one, since the writer may answer from its own memory."""
    return scratch.backend(writer.name) if scratch.has_handles else writer


def many_headers(scratch: Scratch) -> str:
    """A page has all the 1,024 small headers that were asked for, and one `trim` frees as many."""
    backend = scratch.backend(scratch.name())
    log = [(position, header_of(1, position)) for position in range(1, HEADERS + 4)]
    backend.append(log[0][1], {})
    for start in range(1, HEADERS, ENTRIES_AT_ONCE):
        entries = log[start : min(start + ENTRIES_AT_ONCE, HEADERS)]
        backend.append_many(log[start - 1], [(header, {}) for _, header in entries], 2)
    reader = _reader(scratch, backend)
    expect_equal("the log, read page by page", read_log(reader), log[:HEADERS])
    pages = {
        "headers": reader.headers(1, PAGE),
        "append_and_read": backend.append_and_read(log[-3][1], {}, 1, PAGE),
        "append_after": backend.append_after(log[0], log[-2][1], {}, PAGE),
        "append_many": backend.append_many(log[0], [(log[-1][1], {})], PAGE),
    }
    for method, page in pages.items():
        expect_equal(f"{method} with limit={PAGE}", [tuple(entry) for entry in page or ()], log[:PAGE])
    backend.trim(HEADERS + 1)
    expect_equal(f"the log after trim({HEADERS + 1})", read_log(reader), log[HEADERS:])
    return f"{len(log):,} headers"


def many_chunks(scratch: Scratch) -> str:
    """One append stores thousands of chunks, and one `load`, `drop` or `destroy` covers as many."""
    backend = scratch.backend(scratch.name())
    reader, stored = _reader(scratch, backend), dict[str, Any]()
    for number, (method, append) in enumerate(_ways_to_append(scratch, backend)):
        keys = chunk_keys(_LARGEST, _LARGEST - number, CHUNKS_BY_OTHER_METHODS if number else CHUNKS)
        chunks = {key: Chunk.from_records([{"key": key}]) for key in keys}
        append(method.encode(), chunks)
        expect_chunks(reader, chunks, f"after {method} of {len(chunks):,} chunks")
        stored |= chunks
    if scratch.has("chunk_keys"):
        expect_equal("chunk_keys()", sorted(reader.chunk_keys()), sorted(stored))
    keys = list(stored)[:CHUNKS]
    dropped = random.Random(scratch.seed).sample(keys, DROPPED)
    if scratch.has("destroy"):
        _expect_all_destroyed(scratch, {key: stored[key] for key in keys[:CHUNKS_BY_OTHER_METHODS]})
    backend.drop(dropped)
    left = {key: stored[key] for key in keys} | dict.fromkeys(dropped)
    expect_chunks(reader, left, f"after a drop of {DROPPED:,} keys")
    return f"{len(stored):,} chunks"


def _expect_all_destroyed(scratch: Scratch, chunks: dict[str, Chunk]) -> None:
    name = scratch.name()
    with scratch:
        backend = scratch.backend(name)
        backend.append(b"doomed", chunks)
        backend.destroy()
    expect_chunks(scratch.backend(name), dict.fromkeys(chunks), "after destroy")


def large_values(scratch: Scratch) -> None:
    """A header of 4 MiB, a chunk of 16 MiB and a chunk of 4,096 records are kept whole."""
    backend = scratch.backend(scratch.name())
    reader, noise = _reader(scratch, backend), random.Random(scratch.seed).randbytes(CHUNK_BYTES)
    header = noise[:HEADER_BYTES]
    for number, (method, append) in enumerate(_ways_to_append(scratch, backend)):
        contents = [Chunk(noise)]
        if not number:
            contents.append(Chunk.from_records([{"image": np.frombuffer(noise, np.uint8)}]))
            contents.append(Chunk.from_records({"number": each} for each in range(CHUNK_RECORDS)))
        chunks = dict(zip(chunk_keys(1, number, len(contents)), contents, strict=True))
        append(header, chunks)
        position = 2 * number + 2  # each follows a small header
        expect_equal(f"the header of {method}", read_log(reader, position), [(position, header)])
        expect_chunks(reader, chunks, f"after {method}")
        for key, data in reader.load_ranges(
            dict.fromkeys(chunks, ([CHUNK_BYTES - 9], [CHUNK_BYTES]))
        ).items():
            expect_equal(
                f"a range of chunk {key}", data, chunks[key].to_bytes(key)[CHUNK_BYTES - 9 : CHUNK_BYTES]
            )
        backend.drop(list(chunks))


def long_names(scratch: Scratch) -> None:
    """Names of 1,000 bytes are kept whole, and stay apart if they differ in one character."""
    stem = scratch.name()
    filler = "é" * ((NAME_BYTES - len(stem) - 3) // 4)
    marks = {"": "aaa", "near its start": "baa", "in its middle": "aba", "at its end": "aab"}
    names = {where: scratch.name(stem + filler.join(each)) for where, each in marks.items()}
    backends = {where: scratch.backend(name) for where, name in names.items()}
    (key,) = chunk_keys(1, 1, 1)
    for where, backend in backends.items():
        what = f"a new buffer whose name of {len(names[where].encode()):,} bytes differs {where} from another"
        expect_equal(f"the log of {what}", read_log(backend), [])
        expect_chunks(backend, {key: None}, f"in {what}")
        backend.append(marks[where].encode(), {key: Chunk.from_records([{"mark": marks[where]}])})
    for where, backend in backends.items():
        reader = _reader(scratch, backend)
        expect_equal("the log under a long name", read_log(reader), [(1, marks[where].encode())])
        expect_chunks(reader, {key: Chunk.from_records([{"mark": marks[where]}])})
    if scratch.has("names"):
        listed = {name for name in backends[""].names() if name.startswith(stem)} - {stem}
        expect_equal("the long names in names()", sorted(listed), sorted(names.values()))


GUARANTEES = [many_headers, many_chunks, large_values, long_names]
