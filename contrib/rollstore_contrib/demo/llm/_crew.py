"""Child processes that are forked from one which has imported PyTorch, so that each starts in a moment."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from rollstore import Buffer, RollstoreError


class ForkedCrew:
    def __init__(self, buffer: Buffer, preloaded: list[str]) -> None:
        self._buffer, self._context = buffer, multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(preloaded)
        self._children: dict[str, BaseProcess] = {}

    def start(self, role: str, work: Callable[..., None], *arguments: Any) -> None:
        """Run `work(buffer, *arguments)`."""
        child = self._context.Process(target=_work, args=(work, self._buffer, arguments))
        child.start()
        self._children[role] = child

    def kill(self, role: str) -> None:
        self._children[role].kill()
        self._children.pop(role).join()

    def running(self) -> set[str]:
        """The roles still at work. Raises if one has failed."""
        codes = {role: child.exitcode for role, child in self._children.items()}
        for role in filter(codes.get, codes):
            raise RollstoreError(f"the demo's {role} failed with exit code {codes[role]}")
        return {role for role, code in codes.items() if code is None}

    def close(self) -> None:
        for role in list(self._children):
            self.kill(role)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _work(work: Callable[..., None], buffer: Buffer, arguments: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends them all
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with buffer:
        work(buffer, *arguments)
