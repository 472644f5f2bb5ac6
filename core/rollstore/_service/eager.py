"""Starts a coroutine at once, and makes a task of it only if it has to wait. Most calls never do."""

import asyncio
from collections.abc import Coroutine, Generator
from typing import Any

Work = Coroutine[Any, Any, None]
_tasks: "set[asyncio.Future[None]]" = set()  # the loop itself keeps only weak references


class _Started:
    def __init__(self, work: Work, awaited: Any) -> None:
        self._work, self._awaited = work, awaited

    def __await__(self) -> Generator[Any, None, None]:
        awaited = self._awaited
        try:
            while True:
                try:
                    yield awaited
                except BaseException as error:
                    awaited = self._work.throw(error)
                else:
                    awaited = self._work.send(None)
        except StopIteration:
            return


def start(work: Work) -> None:
    try:
        awaited = work.send(None)
    except StopIteration:
        return
    _tasks.add(task := asyncio.ensure_future(_Started(work, awaited)))
    task.add_done_callback(_tasks.discard)
