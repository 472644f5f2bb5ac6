"""The stored form of a journal: a head that says how much is committed, then frames with checksums."""

import struct
import zlib
from collections.abc import Iterable, Iterator

import msgspec

from rollstore_backends.jsonl._ledger import Item

_HEAD = struct.Struct("<QQI")
_FRAME = struct.Struct("<4sQI")
_MARK = b"\xc1RS\xc1"  # by which the next frame is found after a damaged one
_decode = msgspec.msgpack.Decoder(Item).decode
HEAD_BYTES = _HEAD.size


def head(generation: int, size: int) -> bytes:
    return _HEAD.pack(generation, size, zlib.crc32(struct.pack("<QQ", generation, size)))


def read_head(data: bytes) -> tuple[int, int] | None:
    """The generation and the committed size, or None if they are damaged."""
    generation, size, _ = _HEAD.unpack_from(data.ljust(HEAD_BYTES))
    return (generation, size) if data.startswith(head(generation, size)) else None


def frame(item: Item) -> bytes:
    body = msgspec.msgpack.encode(item)
    return _FRAME.pack(_MARK, len(body), zlib.crc32(body)) + body


def whole_journal(generation: int, items: Iterable[Item]) -> bytes:
    frames = b"".join(map(frame, items))
    return head(generation, HEAD_BYTES + len(frames)) + frames


def read_frames(data: bytes) -> Iterator[Item | int]:
    """Each item, or the offset at which one is damaged."""
    view, at = memoryview(data), 0
    while 0 <= at < len(data):
        try:
            mark, length, checksum = _FRAME.unpack_from(view, at)
            body = view[at + _FRAME.size : at + _FRAME.size + length]
            item = _decode(body) if (mark, length, checksum) == (_MARK, len(body), zlib.crc32(body)) else None
        except (struct.error, ValueError):
            item = None
        yield at if item is None else item
        at = data.find(_MARK, at + 1) if item is None else at + _FRAME.size + length
