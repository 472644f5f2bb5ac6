"""Buffers under names that nobody else uses, which are removed afterwards."""

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Callable
from typing import Any, Self

from rollstore._api.buffer import Buffer
from rollstore._api.opening import open, restore, shutdown
from rollstore._base.errors import ConfigError
from rollstore._base.from_text import arguments_from_text
from rollstore._base.names import check_arguments
from rollstore._config.config import StorageConfig
from rollstore._extensions.hooks import Hooks
from rollstore._extensions.registry import find_backend
from rollstore._sockets.connecting import is_served
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Caller
from rollstore.testing._expecting import NotApplicable

PREFIX = "rollstore-check-"


def _new_name() -> str:
    return PREFIX + secrets.token_hex(6)


def open_backend(config: StorageConfig) -> Backend:
    factory = find_backend(config.storage_type or "")
    options = arguments_from_text(factory, config.options)
    return factory(config.path or "", config.name, create=config.create, **options)


def _only_the_storage(config: StorageConfig) -> StorageConfig:
    """A user's bounds would change what the tests mean, and their hooks must not see scratch records."""
    storage_type, path = config.storage_type or "", config.path or ""
    if is_served(config):
        return StorageConfig(storage_type=storage_type, path=path, options=config.options)
    factory = find_backend(storage_type, Hooks(config.hooks, config.name).manager if config.hooks else None)
    check_arguments(factory, config.options, f"{storage_type} option")
    if config.hooks:  # one of them may be what registers the backend
        storage_type = f"{factory.__module__}:{factory.__qualname__}"
    stem, suffix = os.path.splitext(path)
    if config.storage_type == "jsonl" or suffix.lower() in (".jsonl", ".json"):
        path = f"{stem}.{_new_name()}{suffix}"  # the lines of such a file are the user's, whatever the name
    kept = {name: getattr(config, name) for name in ("options", "wrap_in_ray", "ray_namespace", "shards")}
    return StorageConfig(storage_type=storage_type, path=path, **kept)


class Scratch:
    """What a guarantee works with. Each `with` block closes and destroys all that was opened in it."""

    def __init__(self, config: StorageConfig, deep: bool, seed: int) -> None:
        self.deep, self.seed = deep, seed
        self.is_served = is_served(config)
        self.is_remote = config.wrap_in_ray or self.is_served
        self._config = _only_the_storage(config)
        self._caller = Caller(self._config.path or "", PREFIX + "*", config.options)
        self._blocks: list[tuple[contextlib.ExitStack, list[str]]] = []
        self.names_used: list[str] = []
        if self.is_served:  # its storage is the server's business
            open(self.config(_new_name())).destroy()
            self.kind: Any = Backend
            self.sharing, self.durable = "host", False
            return
        with self:
            probe = self._caller.call_once(self.backend, self.name())
            self.kind, self.sharing, self.durable = type(probe), probe.sharing, probe.durable
            if self._caller.call_once(lambda: next(probe.unlogged(), None)):
                self._blocks[-1][1].clear()  # `destroy` might take those records with it
                raise ConfigError(
                    f"{self._caller.label} would take in records that are already there: "
                    "check an empty place on the same storage"
                )

    @property
    def shards(self) -> int:
        return self._config.shards

    def amount(self, quick: int, deep: int) -> int:
        return deep if self.deep else quick

    def has(self, method: str) -> bool:
        """Whether the backend overrides an optional method."""
        return getattr(self.kind, method) is not getattr(Backend, method)

    @property
    def has_handles(self) -> bool:
        """Whether several can open one buffer."""
        return self.is_remote or self.sharing != "private"

    def needs_handles(self) -> None:
        if not self.has_handles:
            raise NotApplicable("a private backend has one handle")

    def needs_processes(self) -> None:
        if self.sharing not in ("host", "network"):
            raise NotApplicable(f"the backend says sharing={self.sharing!r}")

    def needs_durability(self) -> None:
        if not self.durable:
            raise NotApplicable("the backend says durable=False")

    def name(self, name: str | None = None) -> str:
        """A new name, or one made from a new name, for a buffer that is destroyed when the block ends."""
        self._blocks[-1][1].append(name := name or _new_name())
        self.names_used.append(name)
        return name

    def config(self, name: str, **settings: Any) -> StorageConfig:
        return dataclasses.replace(self._config, name=name, **settings)

    def backend(self, name: str, create: bool = True) -> Backend:
        backend = open_backend(self.config(name, create=create))
        self.at_end(backend.close)
        return backend

    def buffer(self, name: str, snapshot: str | None = None, **settings: Any) -> Buffer:
        config, names = self.config(name, **settings), self._blocks[-1][1]
        buffer = restore(snapshot, config) if snapshot else open(config)
        if self.is_remote and name in names:  # only the actors know all that they have stored
            names.remove(name)
            last = open(self.config(name))
            self.at_end(last.destroy if self.is_served or self.has("destroy") else lambda: shutdown(last))
        self.at_end(buffer.close)
        return buffer

    def at_end(self, action: Callable[[], object]) -> None:
        self._blocks[-1][0].callback(action)

    def __enter__(self) -> Self:
        self._blocks.append((contextlib.ExitStack(), []))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        opened, names = self._blocks.pop()
        # A storage that has just failed may fail here too, which must not hide the first cause.
        with contextlib.suppress(*[Exception] if error else []), contextlib.ExitStack() as cleaning:
            for name in names:
                cleaning.callback(self._destroy, name)
            opened.close()

    def _destroy(self, name: str) -> None:
        if self.is_served:
            open(self.config(name)).destroy()
            return
        backend = self._caller.call_once(open_backend, self.config(name))
        with contextlib.closing(backend), contextlib.suppress(NotImplementedError):
            backend.destroy()
