"""Reads a whole log, and finds the checkpoint to start from."""

from collections.abc import Iterator, Mapping, Sequence

from rollstore._base.errors import RollstoreError
from rollstore._format import envelope
from rollstore._format.entries import Checkpoint
from rollstore._format.headers import Header, decode_header
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Caller

PAGE = 1024


def was_the_end(backend: Backend, caller: Caller, page: Sequence[tuple[int, bytes]]) -> bool:
    """Whether this page reached the end of the log when it was read. Ask after later entries were found.

    A short page is either the end or a limit of the backend. So it is read again: if it is longer now, no
    limit had cut it. Reading until a page is empty would never finish while writers stay ahead.
    """
    if not 0 < len(page) < PAGE:
        return False
    again = caller.call(backend.headers, page[0][0], PAGE)
    return len(again) > len(page) and again[0][0] == page[0][0]


def all_headers(backend: Backend, caller: Caller) -> Iterator[tuple[int, bytes]]:
    """Every header that was in the log when the reading began, and perhaps some later ones."""
    start = 0
    previous: Sequence[tuple[int, bytes]] = ()
    while page := caller.call(backend.headers, start, PAGE):
        yield from page
        if was_the_end(backend, caller, previous):
            return
        start, previous = max(page[-1][0], start) + 1, page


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
