"""Checks on paths, options and settings that several backends need."""

import logging
import math
import os
import re

from rollstore import Backend, ConfigError

TIMEOUT = 4.0
"""The seconds that a server may stay silent, by default."""
_warned: set[str] = set()


def seconds(option: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigError(f"the option {option} must be a positive number of seconds, got {value!r}")
    return float(value)


def database_file(path: str, example: str, create: bool) -> str:
    """The absolute name of the file. With `create`, its folder is made."""
    if path.rpartition("://")[2].strip("/") in ("", ":memory:"):
        raise ConfigError(f"the path must name a file, as in {example}; for a buffer in memory use queue://")
    file = Backend.file_path(path)
    if re.search(r"\?\w+=", os.path.basename(file)):
        raise ConfigError("the URL of a file takes no query: give such settings in `options`")
    if os.path.isdir(file):
        raise ConfigError(f"{file} is a folder, not a Rollstore database")
    if create:
        os.makedirs(os.path.dirname(file), exist_ok=True)
    elif not os.path.exists(file):
        raise ConfigError(f"there is no file {file}")
    return file


def is_writable(file: str) -> bool:
    """Whether this process may change the file, and put the database's log beside it."""
    return may_change(file) and may_change(os.path.dirname(file))


def may_change(path: str) -> bool:
    return os.access(path, os.W_OK, effective_ids=True) or not os.path.exists(path)


def warn_once(message: str) -> None:
    """For a server's settings, which every handle on that server would find again."""
    if message not in _warned:
        _warned.add(message)
        logging.getLogger("rollstore").warning(message)
