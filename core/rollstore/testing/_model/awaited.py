"""Lets the same actions drive an `AsyncBuffer`."""

import asyncio
import inspect
import threading
from collections.abc import AsyncIterator, Awaitable
from typing import Any

from rollstore._api.batch_writer import AsyncBatchWriter
from rollstore._api.lease import AsyncLease
from rollstore._api.reservation import AsyncReservation


class Loop:
    """In a thread of its own, since the kit's caller may be inside a loop already."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollstore-check", daemon=True)
        self._thread.start()

    def finish(self, work: Awaitable[Any] | AsyncIterator[Any]) -> Any:
        async def result() -> Any:
            return [each async for each in work] if isinstance(work, AsyncIterator) else await work

        return asyncio.run_coroutine_threadsafe(result(), self._loop).result()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Awaited:
    """An async buffer, lease or writer that looks like the blocking one: each call runs to its end."""

    def __init__(self, subject: Any, loop: Loop) -> None:
        self.subject, self._loop = subject, loop

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.subject, name)

        def call(*args: Any, **keywords: Any) -> Any:
            result = member(*(arg.subject if isinstance(arg, Awaited) else arg for arg in args), **keywords)
            if inspect.iscoroutinefunction(member) or name in ("lease", "reserve", "scan"):
                result = self._loop.finish(result)
            has_coroutines = isinstance(result, AsyncLease | AsyncBatchWriter | AsyncReservation)
            return Awaited(result, self._loop) if has_coroutines else result

        return call if callable(member) else member

    def __len__(self) -> int:
        return int(self.size())

    def __enter__(self) -> Any:
        return self.__aenter__()

    def __exit__(self, *error: object) -> None:
        self.__aexit__(*error)
