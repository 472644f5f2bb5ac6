"""Child processes that never outlive the demo. As a program, this module is one of them."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from rollstore import Buffer, RollstoreError


class Crew:
    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, role: str, work: Callable[..., None], *arguments: Any) -> None:
        """Run `work(buffer, *arguments)`. The job goes through a pipe, since it may hold a password."""
        job = pickle.dumps((work, self._buffer, arguments))
        # In a session of its own, so that Ctrl-C reaches only the parent, which then ends them all.
        child = self._children[role] = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            start_new_session=True,
        )
        assert child.stdin
        child.stdin.write(job)
        child.stdin.flush()

    def kill(self, role: str) -> int:
        """Send SIGKILL, wait for the end and return the process id."""
        child = self._children.pop(role)
        child.kill()
        child.communicate()
        return child.pid

    def running(self) -> set[str]:
        """The roles still at work. Raises if one has failed."""
        for role, child in self._children.items():
            if child.poll():
                raise RollstoreError(f"the demo's {role} failed with exit code {child.returncode}")
        return {role for role, child in self._children.items() if child.returncode is None}

    def close(self) -> None:
        for role in list(self._children):
            self.kill(role)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the pipe closes, however the parent ends
    os._exit(1)


def _work() -> None:
    try:
        work, buffer, arguments = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        with buffer:
            work(buffer, *arguments)
    except RollstoreError as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    _work()
