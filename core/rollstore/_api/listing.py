"""Finds the buffers in a storage, in a server or in a Ray cluster."""

import dataclasses
from typing import Any

from rollstore._api.managing import plugins_of, without_stored_settings
from rollstore._config.config import StorageConfig
from rollstore._engine.listing import stored_names
from rollstore._extensions.registry import find_backend
from rollstore._ray.joining import running_buffers
from rollstore._service.by_name import Plugins
from rollstore._service.wire import Wire
from rollstore._sockets import address
from rollstore._sockets.connecting import is_served
from rollstore._sockets.transport import SocketTransport


def buffers_at(config: StorageConfig) -> list[StorageConfig]:
    """A config for each. In Ray they are the running ones, of all namespaces unless the config names one."""
    config = without_stored_settings(config)
    if is_served(config):
        names = SocketTransport(
            address.parse(config.path or ""), config.name, Wire(Plugins(None))
        ).buffer_names()
    elif config.wrap_in_ray:
        by_name: dict[str, Any] = {"storage_type": "queue", "path": "", "options": {}, "shards": 1}
        return [
            dataclasses.replace(config, name=name, ray_namespace=namespace, **by_name)
            for namespace, name in running_buffers()
            if config.ray_namespace in (None, namespace)
        ]
    else:
        names = stored_names(config, find_backend(config.storage_type or "", plugins_of(config)))
    return [dataclasses.replace(config, name=name) for name in names]
