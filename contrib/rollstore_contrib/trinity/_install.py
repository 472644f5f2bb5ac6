"""Puts the wrappers in the place of Trinity's own."""

import importlib

from rollstore import ConfigError
from rollstore_contrib.trinity._queue import QueueWrapper
from rollstore_contrib.trinity._stored import DBWrapper, FileWrapper

# Trinity has no registry for them, and each of these modules imports its wrapper by name.
_USERS = {
    DBWrapper: ["ray_wrapper", "reader.sql_reader", "writer.sql_writer"],
    QueueWrapper: ["ray_wrapper", "reader.queue_reader", "writer.queue_writer"],
    FileWrapper: ["ray_wrapper", "writer.file_writer"],
}


def install() -> None:
    """Make the readers and writers that Trinity-RFT 0.2.1 creates in this process use these wrappers."""
    try:
        places = [
            (importlib.import_module(f"trinity.buffer.{name}"), wrapper)
            for wrapper, names in _USERS.items()
            for name in names
        ]
    except ImportError as error:
        raise ConfigError(f"install() needs Trinity-RFT 0.2.1 and what it imports: {error}") from error
    for module, wrapper in places:
        setattr(module, wrapper.__name__, wrapper)
