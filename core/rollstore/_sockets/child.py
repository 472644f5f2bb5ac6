"""A server in a child process, for `rollstore.serve`."""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from typing import IO, Self, cast

from rollstore._base.errors import BackendError, ConfigError, RollstoreError
from rollstore._config.config import StorageConfig
from rollstore._sockets import address
from rollstore._sockets.address import Endpoint
from rollstore._sockets.host import Host

# Not multiprocessing: a fork would copy the program's threads, and a spawn would run its script again.
# These pickles pass only between a program and its own child.
_PROGRAM = """
import os, pickle, sys
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = pickle.load(sys.stdin.buffer)
from rollstore._sockets.child import main
main(replies)
"""
_STOP_SECONDS = 30.0


def main(replies: IO[bytes]) -> None:
    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.close()

    folder = None
    try:
        config, endpoint, most_bytes, folder = pickle.load(sys.stdin.buffer)
        Host(config, most_bytes, may_return=folder is None).run(endpoint, reply, sys.stdin.fileno())
    except RollstoreError as error:
        reply(error)
    except (ImportError, AttributeError) as error:
        reply(ConfigError(f"the server cannot import one of its hooks or options: {error}"))
    finally:
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)


class ServerProcess:
    """A running server. It stops at `close`, at the end of its `with` block, or when this process ends."""

    def __init__(self, config: StorageConfig, listen: str | None, most_bytes: int) -> None:
        endpoint = None if listen is None else address.parse(listen)
        self._folder = (
            tempfile.mkdtemp("", "rollstore-", address.folder_for_sockets()) if endpoint is None else None
        )
        self._owner = os.getpid()
        # In a session of its own, so that after Ctrl-C the program can still close its handles.
        self._child = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        _running.add(self)
        try:
            endpoint = endpoint or address.unix_endpoint(os.path.join(self._folder or "", "socket"))
            self._endpoint = self._start((config, endpoint, most_bytes, self._folder))
        except BaseException:
            self.close()
            raise

    def _start(self, arguments: object) -> Endpoint:
        requests, replies = cast(IO[bytes], self._child.stdin), cast(IO[bytes], self._child.stdout)
        try:
            requests.write(pickle.dumps(sys.path) + pickle.dumps(arguments))
            requests.flush()
            reply = pickle.load(replies)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ConfigError(f"the hooks and options of a server must be picklable: {error}") from None
        except (EOFError, OSError):
            raise BackendError(f"the server ended at its start, with status {self._child.wait()}") from None
        finally:
            replies.close()
        if isinstance(reply, Exception):
            raise reply
        return cast(Endpoint, reply)

    @property
    def url(self) -> str:
        """For `rollstore.open`."""
        return self._endpoint.url(with_key=True)

    @property
    def pid(self) -> int:
        return self._child.pid

    def close(self) -> None:
        """Stop it and wait. Durable storage keeps its records; those of a `queue` are gone."""
        if os.getpid() != self._owner:
            return
        _running.discard(self)
        self._child.terminate()
        self._child.send_signal(signal.SIGCONT)
        try:
            self._child.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()
        self._cut_lifeline()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _cut_lifeline(self) -> None:
        """The server stops when no process holds the other end of its input."""
        with contextlib.suppress(OSError):
            cast(IO[bytes], self._child.stdin).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ServerProcess at {self._endpoint}>"


_running: set[ServerProcess] = set()  # so that `serve(...).url` alone does not stop the server


def _after_fork() -> None:
    while _running:
        _running.pop()._cut_lifeline()  # noqa: SLF001 (not for users)


os.register_at_fork(after_in_child=_after_fork)
