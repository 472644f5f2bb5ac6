"""The envelope of all stored bytes: a checksum, the format version, then the body."""

import struct
import zlib
from collections.abc import Sequence
from typing import Any

from rollstore._base.errors import ConfigError, CorruptionError

NEWEST_FORMAT = 2
_CHECKSUM = struct.Struct("<I")
BODY_AT = _CHECKSUM.size + 1


def seal(parts: Sequence[Any], label: str = "", version: int = 1) -> bytes:
    """Wrap the parts. `version` is the lowest format that can read them.

    The checksum also covers `label`, so bytes that are found under another key do not pass.
    """
    parts = [bytes([version]), *parts]
    checksum = zlib.crc32(label.encode())
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([_CHECKSUM.pack(checksum), *parts])


def unseal(data: bytes, what: str, label: str = "") -> memoryview:
    """The body, if the checksum matches and this release knows the version."""
    rest = memoryview(data)[_CHECKSUM.size :]
    if not rest or _CHECKSUM.unpack_from(data)[0] != zlib.crc32(rest, zlib.crc32(label.encode())):
        raise CorruptionError(f"{what} is damaged: its checksum does not match")
    if not 1 <= rest[0] <= NEWEST_FORMAT:
        raise ConfigError(
            f"{what} has format version {rest[0]}, and this Rollstore reads up to version {NEWEST_FORMAT}: "
            "upgrade Rollstore"
        )
    return rest[1:]


def version_of(data: bytes) -> int:
    """Of bytes that `unseal` has passed."""
    return data[_CHECKSUM.size]
