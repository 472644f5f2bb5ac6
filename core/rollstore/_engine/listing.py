"""The names of the buffers in a storage."""

import dataclasses

from rollstore._base.errors import ConfigError
from rollstore._config.config import StorageConfig
from rollstore._engine.opening import BackendFactory, open_backend
from rollstore._storage.backend import Backend


def stored_names(config: StorageConfig, factory: BackendFactory) -> list[str]:
    backend, caller = open_backend(dataclasses.replace(config, create=False), factory)
    try:
        if backend.sharing == "private":
            raise ConfigError(
                f"a {config.storage_type!r} buffer lives in the process that opened it: give the URL of its "
                "server, or --ray"
            )
        if type(backend).names is Backend.names:  # an empty list would look like an empty storage
            raise ConfigError(
                f"{config.storage_type} storage cannot list its buffers: its backend lacks `names`"
            )
        names = sorted(caller.call(backend.names))
        if not names and caller.call_once(lambda: next(backend.unlogged(), None)) is not None:
            return [config.name]  # a file of other software, which opens under any name
        return names
    finally:
        caller.call_once(backend.close)
