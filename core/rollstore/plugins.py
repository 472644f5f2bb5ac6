"""For authors of plugins. Backends need only `rollstore.Backend` and `rollstore.Chunk`."""

from typing import Any

from rollstore._api.buffer import Buffer
from rollstore._api.buffer_argument import argument_config, takes_buffer
from rollstore._api.opening import open as open_buffer
from rollstore._base.names import require
from rollstore._base.secrets import redact
from rollstore._extensions import registry
from rollstore._extensions.hooks import HookSpecs, hookimpl
from rollstore._ray.joining import join_ray
from rollstore._records.targets import gather_into

__all__ = [
    "HookSpecs",
    "file_format",
    "file_formats",
    "gather_into",
    "hookimpl",
    "join_ray",
    "open_argument",
    "redact",
    "require",
    "takes_buffer",
]


def file_formats() -> list[str]:
    """The names that installed plugins register through `rollstore_formats`."""
    return sorted(registry.offered("rollstore_formats", *registry.installed_plugins()))


def file_format(name: str) -> Any:
    """Load one of `file_formats()`."""
    return registry.find("format", name, "rollstore_formats", {}, None)


def open_argument(argument: str, name: str | None, **settings: Any) -> Buffer:
    """Open what a command's user gave as a buffer: a URL, a path or a config file, and `--name`."""
    return open_buffer(argument_config(argument, name, settings))
