"""Reads a whole log, and finds the checkpoint to start from."""

from collections.abc import Iterator, Mapping

from rollstore._base.errors import RollstoreError
from rollstore._format import envelope
from rollstore._format.entries import Checkpoint
from rollstore._format.headers import Header, decode_header
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Caller

PAGE = 1024


def all_headers(backend: Backend, caller: Caller) -> Iterator[tuple[int, bytes]]:
    """Only an empty page is the end, since a backend may give short ones."""
    start = 0
    while page := caller.call(backend.headers, start, PAGE):
        yield from page
        start = max(page[-1][0], start) + 1


def decoded(data: bytes, position: int, caller: Caller) -> Header:
    try:
        return decode_header(data, position)
    except RollstoreError as error:
        raise type(error)(f"{caller.label}: {error}") from None


def checkpoints_in(log: Mapping[int, tuple[Header, bytes]]) -> list[tuple[Checkpoint, Header]]:
    """Without those that replay makes void: a restore that was overtaken, or one from before an upgrade."""
    found, newest_format = [], 1
    for position, (header, data) in log.items():
        entry, version = header.entry, envelope.version_of(data)
        if isinstance(entry, Checkpoint) and entry.restores and entry.covers + 1 != position:
            continue
        newest_format = max(newest_format, version)
        if isinstance(entry, Checkpoint) and version == newest_format:
            found.append((entry, header))
    return found
