"""A Rollstore backend on LMDB: `rollstore.open("lmdb:///replay.lmdb")`."""

import hashlib
import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import lmdb

from rollstore import Backend, Chunk, ConfigError

# LMDB allows one environment for each folder in a process, so handles share it. It closes with the last.
_environments: weakref.WeakValueDictionary[str, lmdb.Environment] = weakref.WeakValueDictionary()
_opening = threading.Lock()


def _after_fork() -> None:  # a child must not use the environments that it inherits
    while _environments:
        _environments.popitem()[1].close()
    _opening.release()


os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_after_fork)


def _environment(folder: str, map_size: int) -> lmdb.Environment:
    with _opening:
        environment = _environments.get(folder)
        if environment is None:
            environment = _environments[folder] = lmdb.open(folder, map_size=map_size, max_spare_txns=0)
            environment.reader_check()  # a killed reader would keep freed pages from being used again
        return environment


def _items(transaction: lmdb.Transaction, prefix: bytes, start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
    cursor = transaction.cursor()
    rest: Iterable[Any] = cursor if cursor.set_range(prefix + start) else ()
    return itertools.takewhile(lambda item: item[0].startswith(prefix), rest)


class LMDBBackend(Backend):
    durable = True
    sharing = "host"
    shows = "nothing"

    def __init__(self, path: str, name: str, *, create: bool = True, map_size: int = 1 << 36) -> None:
        folder = self.file_path(path)
        super().__init__(f"lmdb:///{folder}", name)
        if create:
            os.makedirs(folder, exist_ok=True)
        elif not os.path.exists(f"{folder}/data.mdb"):
            raise ConfigError(f"there is no LMDB database in {folder}")
        self._environment = _environment(folder, map_size)
        # A hash has a fixed length, so one buffer's keys never start with another's prefix.
        buffer = hashlib.sha256(name.encode()).digest()[:16]
        self._entry, self._log, self._chunks = b"N" + buffer, b"L" + buffer, b"C" + buffer

    def _newest(self, transaction: lmdb.Transaction) -> int:
        return int.from_bytes(transaction.get(self._entry, b"")[:8])

    def _add(self, transaction: lmdb.Transaction, header: bytes, chunks: Mapping[str, Chunk]) -> int:
        position = self._newest(transaction) + 1
        for key, chunk in chunks.items():
            transaction.put(self._chunks + key.encode(), chunk.to_bytes(key))
        transaction.put(self._log + position.to_bytes(8), header)
        transaction.put(self._entry, position.to_bytes(8) + self.name.encode())
        return position

    def append(self, header: bytes, chunks: Mapping[str, Chunk]) -> int:
        with self._environment.begin(write=True) as transaction:  # LMDB has one writer at a time
            return self._add(transaction, header, chunks)

    def append_after(
        self, known: tuple[int, bytes], header: bytes, chunks: Mapping[str, Chunk], limit: int
    ) -> list[tuple[int, bytes]] | None:
        with self._environment.begin(write=True) as transaction:
            if transaction.get(self._log + known[0].to_bytes(8)) != known[1]:
                return None
            self._add(transaction, header, chunks)
        return self.headers(known[0], limit)

    def headers(self, start: int, limit: int) -> list[tuple[int, bytes]]:
        with self._environment.begin() as transaction:
            page = itertools.islice(_items(transaction, self._log, start.to_bytes(8)), limit)
            return [(int.from_bytes(key[-8:]), header) for key, header in page]

    def load(self, keys: Sequence[str]) -> list[Chunk | None]:
        with self._environment.begin() as transaction:
            found = [(key, transaction.get(self._chunks + key.encode())) for key in keys]
        return [None if data is None else Chunk.from_bytes(key, data) for key, data in found]

    def trim(self, position: int) -> None:
        with self._environment.begin(write=True) as transaction:
            end = self._log + min(position, self._newest(transaction)).to_bytes(8)
            for key in [key for key, _ in _items(transaction, self._log) if key < end]:
                transaction.delete(key)

    def drop(self, keys: Sequence[str]) -> None:
        with self._environment.begin(write=True) as transaction:
            for key in keys:
                transaction.delete(self._chunks + key.encode())

    def names(self) -> list[str]:
        with self._environment.begin() as transaction:
            return [entry[8:].decode() for _, entry in _items(transaction, b"N")]

    def chunk_keys(self) -> list[str]:
        with self._environment.begin() as transaction:
            return [key.removeprefix(self._chunks).decode() for key, _ in _items(transaction, self._chunks)]

    def destroy(self) -> None:
        with self._environment.begin(write=True) as transaction:
            for prefix in (self._entry, self._log, self._chunks):
                for key in [key for key, _ in _items(transaction, prefix)]:
                    transaction.delete(key)

    def close(self) -> None:
        vars(self).pop("_environment", None)
