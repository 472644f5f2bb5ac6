"""Which buffer is in which slot. Names are stored as data, and never become part of a path."""

import hashlib
import zlib

import msgspec

from rollstore import ConfigError, CorruptionError
from rollstore_backends.jsonl._journal import LABEL, Files

_FORMAT = 1


class Label(msgspec.Struct):
    """Every later format keeps these fields and their checksum, so that newer is told from damaged."""

    format: int
    name: str
    identity: str
    checksum: int = 0

    def expected_checksum(self) -> int:
        return zlib.crc32(f"{self.format} {self.identity} {self.name}".encode())


def slot_for(name: str) -> str:
    """The slot of a buffer that is not the first at its path."""
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def new_label(name: str, identity: str) -> bytes:
    label = Label(_FORMAT, name, identity)
    label.checksum = label.expected_checksum()
    return msgspec.json.encode(label)


def read_label(files: Files, slot: str) -> Label | None:
    file = f"{files.folder}/{slot}/{LABEL}"
    try:
        label = msgspec.json.decode(files.read(file), type=Label)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise CorruptionError(f"{file} is damaged: {error}") from None
    if label.checksum != label.expected_checksum():
        raise CorruptionError(f"{file} is damaged: its checksum does not match")
    if label.format != _FORMAT:
        raise ConfigError(
            f"{file} has format version {label.format}, and this Rollstore reads version {_FORMAT}: "
            "upgrade Rollstore"
        )
    return label
