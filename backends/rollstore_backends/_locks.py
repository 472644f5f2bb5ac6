"""The file lock by which the processes of one machine take turns."""

import fcntl
import time

from rollstore import BackendError


def lock_file(descriptor: int, timeout: float, what: str) -> None:
    """Polls, since a blocking lock could not time out. The system frees the lock of a process that dies."""
    began = None
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            began = began or time.monotonic()
        waited = time.monotonic() - began
        if waited > timeout:
            raise BackendError(f"{what} has been locked by another process for {timeout:g} s")
        time.sleep(min(waited + 0.00005, 0.004))
