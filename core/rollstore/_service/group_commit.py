"""Joins the appends of the calls that have arrived together into one commit."""

import asyncio
import threading
from collections import deque

from rollstore._engine.logged import Encoded, LoggedReplica
from rollstore._service import eager
from rollstore._service.eager import Work

_MOST_CALLS = 24  # each takes some frames of the stack


class GroupCommit:
    """When a call is about to append, the next calls run inside it, each up to its own append. The last one
    stores all the entries, and then the calls go on, last first.

    To the engine that is nothing new: on shared storage, other handles act during any append.
    """

    def __init__(self, replica: LoggedReplica) -> None:
        self._store, replica.store_together = replica.store, self._store_together
        self._thread = threading.get_ident()
        self._ready: deque[tuple[int, bool, Work]] = deque()
        self._running: list[int] = []  # the handles of the calls on the stack, if those may share a commit
        self._entries: list[Encoded] | None = None  # None when no commit is being put together
        self._failure: list[BaseException] = []

    def run_soon(self, handle: int, may_share: bool, work: Work) -> None:
        if not self._ready:
            asyncio.get_running_loop().call_soon(self._run_ready)
        self._ready.append((handle, may_share, work))

    def _run_ready(self) -> None:
        while self._ready:
            self._entries, self._failure = [] if self._ready[0][1] else None, []
            try:
                self._run_next()
            finally:
                self._entries = None

    def _run_next(self) -> None:
        handle, _, work = self._ready.popleft()
        self._running.append(handle)
        try:
            eager.start(work)
        finally:
            self._running.pop()

    def _next_may_join(self) -> bool:
        if not self._ready or len(self._running) == _MOST_CALLS:
            return False
        handle, may_share, _ = self._ready[0]
        return may_share and handle not in self._running  # the log keeps only a handle's last outcome

    def _store_together(self, entries: list[Encoded]) -> None:
        if self._entries is None or threading.get_ident() != self._thread:
            self._store(entries)
            return
        self._entries += entries
        while self._entries is not None and self._next_may_join():
            self._run_next()
        if self._entries is not None:
            entries, self._entries = self._entries, None
            try:
                self._store(entries)
            except BaseException as error:
                self._failure.append(error)
        if self._failure:
            raise self._failure[0]
