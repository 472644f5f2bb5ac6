"""Checks on URLs and options that several backends need."""

import math
import os
import re
from urllib.parse import urlsplit

from rollstore import Backend, ConfigError

TIMEOUT = 4.0
"""The seconds that a server may stay silent, by default."""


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


def check_server_url(url: str, example: str) -> None:
    """Refuse what a driver would misread. It would take a piece of the password for the host, and show it."""
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = None
    if parts is None or "://" not in url:
        raise ConfigError(f"the path must be a URL such as {example}")
    if url.count("@") > min(parts.netloc.count("@"), 1):
        raise ConfigError("in the user, password and query of a URL, write @ / ? # as %40 %2F %3F %23")
    for address in parts.netloc.rpartition("@")[2].split(","):
        port = address.rpartition("]")[2].partition(":")[2]
        if port and not (port.isdecimal() and int(port) < 1 << 16):
            raise ConfigError(f"the port must be a number below 65536, as in {example}")
