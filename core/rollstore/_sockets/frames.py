"""How messages lie in a stream. The first that a client sends is a `Hello`, and the reply a `Greeting`."""

import struct
from typing import Any

import msgspec

from rollstore._service.record_bytes import Parts

MARK = b"RS01"
HEAD = struct.Struct("<4sIQ")
"""The mark, a number that the reply repeats, and the bytes that follow."""

MOST_HELLO_BYTES = 16 << 10


class Hello(msgspec.Struct):
    name: str  # of the buffer
    lists: bool = False  # the client wants only the names of the buffers


class Storage(msgspec.Struct):
    storage_type: str
    path: str
    options: dict[str, Any]


class Greeting(msgspec.Struct):
    most_bytes: int = 0  # in a request
    in_memory: bool = False
    may_return: bool = True  # whether another server may listen here after this one
    storage: Storage | None = None  # told only on a Unix socket, and so only to the server's own user
    refusal: str = ""
    names: list[str] | None = None  # if the hello asked for them


def frame(number: int, message: Parts) -> bytes:
    return b"".join([HEAD.pack(MARK, number, message.size), *message.pieces])


def plain_frame(message: Hello | Greeting) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEAD.pack(MARK, 0, len(body)) + body
