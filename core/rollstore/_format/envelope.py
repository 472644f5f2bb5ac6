"""The envelope of all stored bytes: a checksum, the format version, then the body."""

import struct
import zlib
from collections.abc import Sequence
from typing import Any

from rollstore._base.errors import ConfigError, CorruptionError

FORMAT_VERSION = 1
_CHECKSUM = struct.Struct("<I")
_VERSION = bytes([FORMAT_VERSION])


def seal(parts: Sequence[Any], label: str = "") -> bytes:
    """Frame the parts. The checksum also covers `label`, so bytes found under another key do not pass."""
    checksum = zlib.crc32(_VERSION, zlib.crc32(label.encode()))
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([_CHECKSUM.pack(checksum), _VERSION, *parts])


def unseal(data: bytes, what: str, label: str = "") -> memoryview:
    rest = memoryview(data)[_CHECKSUM.size :]
    if not rest or _CHECKSUM.unpack_from(data)[0] != zlib.crc32(rest, zlib.crc32(label.encode())):
        raise CorruptionError(f"{what} is damaged: its checksum does not match")
    if rest[0] != FORMAT_VERSION:
        raise ConfigError(
            f"{what} has format version {rest[0]}, and this Rollstore reads version {FORMAT_VERSION}: "
            "upgrade Rollstore"
        )
    return rest[1:]
