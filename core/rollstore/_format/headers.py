"""An entry as it lies in the log, and its bytes."""

import functools
import operator
from typing import TYPE_CHECKING, Annotated

import msgspec

from rollstore._base.errors import CorruptionError, RecordError
from rollstore._format import entries, entries_2, envelope
from rollstore._format.entries import Configure, Entry, UnixTime, Write, decoder, pack, require

KINDS = [
    kind
    for module in (entries, entries_2)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Entry) and kind.__module__ == module.__name__
    if isinstance(kind.__struct_config__.tag, int)
]
"""Every kind of entry."""

_Int64 = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
if TYPE_CHECKING:
    _AnyEntry = Entry
else:
    _AnyEntry = functools.reduce(operator.or_, KINDS)


class Header(msgspec.Struct, array_like=True):
    """An entry as it lies in the log, with who appended it."""

    handle: _Int64
    sequence: _Int64  # counts up for each handle; a repeat is void, which makes retries safe
    oldest_open: int  # the handle has seen the outcomes of all its parked writes before this sequence
    entry: _AnyEntry
    # Hints on which no rule depends. Release 0.1.0 ignores them.
    time: UnixTime = 0.0  # by the handle's clock
    label: str = ""  # the handle's, unless the state has it already


_unpack_header = decoder(Header).decode


def read_back(body: bytes) -> Header:
    """Of a packed header. Once stored, an entry that cannot be read would shut everyone out."""
    try:
        header: Header = _unpack_header(body)
        header.entry.check()
    except (msgspec.DecodeError, ValueError) as error:
        raise RecordError(f"this cannot be stored: {error}. Nothing was written.") from None
    return header


def encode_header(header: Header, version: int, from_a_client: bool = False) -> bytes:
    """`version` is the buffer's format, or the entry's if that is higher."""
    body = pack(header)
    if from_a_client or isinstance(header.entry, Write | Configure) or header.entry.needs_format() > 1:
        read_back(body)
    return envelope.seal([body], version=version)


def decode_header(data: bytes, position: int) -> Header:
    """Raises CorruptionError for damage, and ConfigError for a format that this release does not know."""
    what = f"log entry {position}"
    body = envelope.unseal(data, what)
    try:
        header: Header = _unpack_header(body)
        header.entry.check()
        require(not isinstance(header.entry, Write) or header.entry.chunks, "chunks")
        require(header.entry.needs_format() <= envelope.version_of(data), "version and tag")
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise CorruptionError(f"{what} is malformed: {error}") from error
    return header
