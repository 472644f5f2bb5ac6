"""Records, headers and chunks to test with."""

from typing import Any

import ml_dtypes
import numpy as np

from rollstore._format.entries import chunk_keys
from rollstore._storage.backend import Backend
from rollstore._storage.chunk import Chunk
from rollstore.testing._expecting import Broken, expect_equal, expect_identical

Log = list[tuple[int, bytes]]

_DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64"


def awkward_records() -> list[dict[str, Any]]:
    """Values that stores and text formats tend to change."""
    arrays = {name: np.arange(6).reshape(2, 3).astype(name) for name in _DTYPES.split()}
    floats = [np.nan, np.inf, -np.inf, -0.0, 5e-324, 0.1, 1.0]
    return [
        arrays,
        {name: array[1, 2] for name, array in arrays.items()},
        {"floats": np.array(floats), "plain": floats, "half": np.array(floats, ml_dtypes.bfloat16)},
        {
            "nan": np.array([0x7FC00123], np.uint32).view(np.float32),
            "large": np.array([2**64 - 1], np.uint64),
        },
        {"value": 2**63 - 1, "text": 'a\0b\n\r"\\\u2028é😀', "bytes": bytes(range(256)), "none": None},
        {"value": 1.0, "text": "", "bytes": b"", "Text": "NaN"},
        {"value": True, "empty": np.zeros((0, 3), np.float32), "list": [], "mapping": {}},
        {
            "obs": {"image": np.ones((2, 2), np.uint8), "goal": {"x": -1}},
            "turns": [{"role": "user"}, [1, "a"]],
        },
    ]


def header_of(writer: int, number: int) -> bytes:
    return b"%d %d" % (writer, number)


def chunks_of(header: bytes) -> dict[str, Chunk]:
    """Whoever sees such a header knows which chunks came with it."""
    writer, number = map(int, header.split())
    return {
        key: Chunk.from_records([{"key": key, "obs": np.full(16, number, np.int32)}])
        for key in chunk_keys(writer, number, 2)
    }


def append_some(backend: Backend, count: int, writer: int = 1) -> Log:
    """Returns the positions that `append` gave, each with its header."""
    headers = [header_of(writer, number) for number in range(1, count + 1)]
    return [(backend.append(header, chunks_of(header)), header) for header in headers]


def read_log(backend: Backend, start: int = 0, limit: int = 100_000) -> Log:
    """Page by page, as the engine does."""
    log: Log = []
    while len(log) < limit and (page := backend.headers(start, limit - len(log))):
        log += [(position, header) for position, header in page]
        if page[-1][0] < start:  # it ignores `start`, and would never end
            break
        start = page[-1][0] + 1
    return log


def expect_chunks(backend: Backend, expected: dict[str, Any], when: str = "") -> None:
    """Each key must load as its chunk, or as None."""
    loaded = backend.load(list(expected))
    expect_equal(f"the length of load() for {len(expected):,} keys", len(loaded), len(expected))
    found = dict(zip(expected, loaded, strict=True))
    for complaint, wanted in (("is missing", True), ("should not be there", False)):
        keys = [key for key, chunk in expected.items() if (chunk is not None) == wanted]
        if wrong := [key for key in keys if (found[key] is not None) != wanted]:
            first = f"chunk {wrong[0]} {complaint} {when}".rstrip()
            raise Broken(f"{first} ({len(wrong):,} of {len(keys):,} are)")
    for key, got in found.items():
        if got is None:
            continue
        if records := expected[key].records():
            expect_identical(f"chunk {key}", got.records(), records)
        else:
            expect_equal(f"the bytes of chunk {key}", got.to_bytes(key), expected[key].to_bytes(key))


def all_chunks(log: Log) -> dict[str, Chunk]:
    return {key: chunk for _, header in log for key, chunk in chunks_of(header).items()}


def expect_log(backend: Backend, log: Log) -> None:
    """The backend must hold just these headers, and their chunks."""
    expect_equal("the log", read_log(backend), log)
    if log:
        expect_chunks(backend, all_chunks(log))


def follow(backend: Backend, seen: Log) -> None:
    """Read on as an engine does, for which a gap or a header without its chunks is fatal."""
    page = read_log(backend, len(seen) + 1)
    expected = list(range(len(seen) + 1, len(seen) + 1 + len(page)))
    expect_equal("the positions read during a race", [position for position, _ in page], expected)
    if page:
        expect_chunks(backend, all_chunks(page))
    seen += page
