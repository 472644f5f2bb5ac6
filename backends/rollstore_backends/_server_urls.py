"""Checks a server's URL, and keeps the pieces of a mistyped one out of messages: any may be the password."""

import contextlib
import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from rollstore import BackendError, ConfigError

_PASSWORD_KEY = re.compile(r"(password|passwd|pwd)\s*[=:]", re.IGNORECASE)
_PASSWORD_FIELD = re.compile(r"\w*" + _PASSWORD_KEY.pattern, re.IGNORECASE)
_ESCAPE = (
    "in the user, password and query of a URL, write @ / ? # & % [ ] and a space "
    "as %40 %2F %3F %23 %26 %25 %5B %5D and %20"
)


def check_server_url(url: str, example: str) -> None:
    """Refuse what a driver would misread. It would take a piece of the password for the host, and show it."""
    if not re.match(r"[\w+.-]+://", url.lstrip()):
        raise ConfigError(f"the path must be a URL such as {example}")
    try:
        authority = urlsplit(url).netloc
    except ValueError:
        authority = None
    if authority is None or url.count("@") > min(authority.count("@"), 1):
        raise ConfigError(_ESCAPE)
    for address in authority.rpartition("@")[2].split(","):
        port = address.rpartition("]")[2].partition(":")[2]
        if port and not (port.isdecimal() and int(port) < 1 << 16):
            raise ConfigError(f"the port must be a number below 65536, as in {example}")
    location, _, query = url.rpartition("@")[2].partition("?")
    other_fields = [field for field in query.split("&") if not _PASSWORD_FIELD.match(field)]
    if any(_PASSWORD_KEY.search(piece) for piece in (location, *other_fields)):
        raise ConfigError("the query of a URL starts with ?, and its parameters are joined by &")


@contextlib.contextmanager
def reading_url(url: str, *complaints: type[Exception]) -> Iterator[None]:
    """Turns a driver's complaints into a ConfigError, which quotes them only if the URL has no password."""
    try:
        yield
    except complaints as error:
        if re.search(r"@|://[^/]*/.*:", url, re.DOTALL) or _PASSWORD_KEY.search(url):
            raise ConfigError(
                "the driver refuses the URL or connect_args, in words that may quote the password. "
                f"Check the parameters, and {_ESCAPE}"
            ) from None
        raise ConfigError(str(error).strip()) from None


@contextlib.contextmanager
def logging_in(**names: object) -> Iterator[None]:
    """Withholds a server's error if it quotes a name that looks joined to a password, as `user;secret`."""
    try:
        yield
    except Exception as error:
        for what, name in names.items():
            joined = re.match(r"[^:;=,|\s]*[:;=,|\s]", str(name))
            if joined and joined[0] in str(error):
                raise BackendError(
                    f"could not log in with this {what}, which is not shown as it may hold the password. "
                    "A URL has the form scheme://user:password@host:port/database"
                ) from None
        raise
