"""The bookkeeping of one buffer, the changes to it, and their stored form."""

import struct
import zlib
from collections.abc import Iterator

import msgspec

from rollstore import CorruptionError

Span = tuple[int, int]
"""From one byte of a file up to another."""

_FRAME = struct.Struct("<QI")
_ITEM_BYTES = 32  # about what a header, a chunk or a span takes besides its content


class Lines(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Where the records of a chunk are."""

    start: int
    stop: int
    checksum: int
    hints: bytes | None = None  # None for the lines of other software
    part: str = ""  # on an object store, the object that holds them


class Append(msgspec.Struct, array_like=True, tag="append"):
    header: bytes
    chunks: dict[str, Lines | bytes]
    written: Span | None = None  # what it added to the file
    own_checksum: int = 0  # of all that the buffer has added so far


class Trim(msgspec.Struct, array_like=True, tag="trim"):
    position: int


class Drop(msgspec.Struct, array_like=True, tag="drop"):
    keys: list[str]


class Offer(msgspec.Struct, array_like=True, tag="offer"):
    """Other software's lines before `span` are in the log, and those in it go in next, as one chunk.

    Stored first, so that all who open the file at once, or after a crash, cut it at the same places.
    """

    span: Span


Change = Append | Trim | Drop | Offer


class Ledger(msgspec.Struct, array_like=True, tag="ledger"):
    identity: str  # tells the buffer from one that is made in its place
    first: int = 1
    headers: list[bytes] = []
    chunks: dict[str, Lines | bytes] = {}
    end: int = 0  # the file is accounted for up to here
    foreign: list[Span] = []
    offer: Span = (0, 0)
    own_checksum: int = 0
    last: Lines | None = None  # the newest chunk in the file, by which the file is known
    weight: int = 0  # about its stored size

    @property
    def newest(self) -> int:
        return self.first + len(self.headers) - 1

    def apply(self, change: Change) -> None:
        if isinstance(change, Append):
            self.headers.append(change.header)
            self.chunks.update(change.chunks)
            self.weight += len(change.header) + _ITEM_BYTES + sum(map(_weight, change.chunks.items()))
            if change.written:
                self._foreign_until(change.written[0])
                self.end, self.own_checksum = change.written[1], change.own_checksum
            for chunk in change.chunks.values():
                if isinstance(chunk, Lines) and not chunk.part:
                    self.last = chunk
        elif isinstance(change, Trim):
            count = change.position - self.first
            self.weight -= sum(map(len, self.headers[:count])) + count * _ITEM_BYTES
            del self.headers[:count]
            self.first = change.position
        elif isinstance(change, Drop):
            self.weight -= sum(_weight((key, self.chunks.pop(key))) for key in change.keys)
        else:
            self._foreign_until(change.span[1])
            self.offer = change.span

    def foreign_after(self, offset: int, size: int) -> list[Span]:
        """What other software wrote, in a file that now has this size."""
        spans = [*self.foreign, (self.end, size)]
        return [(max(start, offset), stop) for start, stop in spans if stop > max(start, offset)]

    def _foreign_until(self, offset: int) -> None:
        if offset <= self.end:
            return
        if self.foreign and self.foreign[-1][1] == self.end:
            self.foreign[-1] = (self.foreign[-1][0], offset)
        else:
            self.foreign.append((self.end, offset))
            self.weight += _ITEM_BYTES
        self.end = offset


def _weight(item: tuple[str, Lines | bytes]) -> int:
    key, chunk = item
    content = len(chunk) if isinstance(chunk, bytes) else len(chunk.hints or b"") + len(chunk.part)
    return len(key) + content + _ITEM_BYTES


_decode = msgspec.msgpack.Decoder(Change | Ledger).decode


def framed(item: Change | Ledger) -> bytes:
    body = msgspec.msgpack.encode(item)
    return _FRAME.pack(len(body), zlib.crc32(body)) + body


def unframed(data: bytes, file: str, offset: int = 0) -> Iterator[Change | Ledger]:
    """The items in `data`, which starts at `offset` of the file."""
    view, at = memoryview(data), 0
    while True:
        try:
            length, checksum = _FRAME.unpack_from(view, at)
            body = view[at + _FRAME.size : at + _FRAME.size + length]
            if len(body) != length or zlib.crc32(body) != checksum:
                raise ValueError("its checksum does not match")
            item = _decode(body)
        except (struct.error, ValueError) as error:
            raise CorruptionError(f"{file} is damaged at byte {offset + at}: {error}") from None
        yield item
        at += _FRAME.size + length
        if at == len(view):
            return
