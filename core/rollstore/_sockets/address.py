"""The URLs of a server, and the sockets behind them."""

import contextlib
import fcntl
import hashlib
import os
import socket
import stat
import struct
import tempfile
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from rollstore._base.errors import ConfigError
from rollstore._base.secrets import redact

KEY_VARIABLE = "ROLLSTORE_KEY"
_LEAST_KEY_LENGTH = 16
_MOST_PATH_BYTES = 103  # on macOS; Linux allows a few more
_FORMS = "rollstore+unix:///path/to/socket or rollstore://host:port"
_CREDENTIALS = struct.Struct("iII")


class Endpoint(NamedTuple):
    """A file name for a Unix socket, or else a host, a port and a key."""

    file: str = ""
    host: str = ""
    port: int = 0
    key: str = ""
    key_is_in_url: bool = False

    def url(self, with_key: bool = False) -> str:
        if self.file:
            return f"rollstore+unix://{quote(self.file)}"
        key = f":{quote(self.key, safe='')}@" if with_key and self.key_is_in_url else ""
        return f"rollstore://{key}{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    def __repr__(self) -> str:
        return self.url()


def parse(url: str) -> Endpoint:
    scheme, _, rest = url.strip().partition("://")
    if scheme.lower() == "rollstore+unix" and rest:
        return unix_endpoint(unquote(rest))
    key, _, place = rest.rpartition("@")  # people leave any character of a key unescaped
    key = unquote(key.partition(":")[2] or key)
    try:
        parts = urlsplit(f"//{place}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if scheme.lower() != "rollstore" or not host or port is None:
        shown = redact(f"{scheme}://:key@{place}" if key else url)
        raise ConfigError(f"{shown!r} is not the URL of a server: use {_FORMS}")
    if parts.path.strip("/") or parts.query or parts.fragment:
        raise ConfigError("the URL of a server ends at its port: choose a buffer with name=")
    endpoint = Endpoint("", host, port, key or os.environ.get(KEY_VARIABLE, "").strip(), bool(key))
    if len(endpoint.key) < _LEAST_KEY_LENGTH:
        raise ConfigError(
            f"{endpoint} needs a key of at least {_LEAST_KEY_LENGTH} characters: set {KEY_VARIABLE} to the "
            "same one for the server and its clients, such as the output of `openssl rand -hex 32`"
        )
    return endpoint


def unix_endpoint(path: str) -> Endpoint:
    file = os.path.abspath(os.path.expanduser(path))
    if len(os.fsencode(file)) > _MOST_PATH_BYTES or "\0" in file:
        raise ConfigError(f"{file!r} cannot be a socket, whose path has at most {_MOST_PATH_BYTES} bytes")
    return Endpoint(file)


def folder_for_sockets() -> str:
    """The temporary folder, unless its name leaves no room in a socket's path, as a job scheduler's may."""
    return folder if len(os.fsencode(folder := tempfile.gettempdir())) <= 60 else "/tmp"


def usual_endpoint(storage: str) -> Endpoint:
    """The same for each start on one storage, so that clients find a server that has restarted."""
    folder = os.path.join(folder_for_sockets(), f"rollstore-{os.getuid()}")
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    found = os.lstat(folder)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise ConfigError(f"{folder} must be a folder that only you can enter: remove it, or use --listen")
    return unix_endpoint(
        os.path.join(folder, f"{hashlib.sha256(os.fsencode(storage)).hexdigest()[:12]}.sock")
    )


def listen(endpoint: Endpoint) -> socket.socket:
    try:
        if endpoint.file:
            return _listen_at_file(endpoint.file)
        family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
        return socket.create_server((endpoint.host, endpoint.port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise ConfigError(f"cannot listen at {endpoint}: {error.strerror or error}") from None


def _listen_at_file(file: str) -> socket.socket:
    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
        always.callback(os.close, folder := os.open(os.path.dirname(file), os.O_RDONLY))
        with contextlib.suppress(OSError):  # against two servers that start at once; NFS refuses it
            fcntl.flock(folder, fcntl.LOCK_EX)
        if os.path.lexists(file):
            _remove_if_stale(file)
        listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(file)
        os.chmod(file, 0o600)  # nobody can connect before `listen`
        listener.listen(socket.SOMAXCONN)
        on_failure.pop_all()
        return listener


def _remove_if_stale(file: str) -> None:
    if not stat.S_ISSOCK(os.lstat(file).st_mode):
        raise ConfigError(f"{file} exists and is not a socket: choose another path")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(5)
        try:
            probe.connect(file)
        except ConnectionRefusedError:
            os.unlink(file)  # a killed server has left it
        else:
            raise ConfigError(f"a server already listens at {file}: use that one, or choose another --listen")


def peer_user(connection: socket.socket) -> int:
    """Of a Unix socket. Where the system does not tell, the file's permissions are the only check."""
    if not hasattr(socket, "SO_PEERCRED"):
        return os.getuid()
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def tune(connection: socket.socket) -> None:
    """Of a TCP socket. A peer whose machine has gone is noticed within a minute."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
