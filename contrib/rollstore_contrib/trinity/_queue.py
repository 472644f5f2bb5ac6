"""The wrapper that hands groups of experiences from explorers to a trainer."""

import asyncio
import itertools
import time
from collections.abc import Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

import rollstore
from rollstore.plugins import redact
from rollstore_contrib.trinity._config import (
    BufferConfig,
    StorageConfig,
    batch_size_of,
    default_file,
    is_database_url,
    is_json_file,
)
from rollstore_contrib.trinity._experience import items_of, number_in_info, records_of
from rollstore_contrib.trinity._stored import DBWrapper, FileWrapper
from rollstore_contrib.trinity._wrapper import Wrapper

T = TypeVar("T")
_ACTOR_CALLS = 1_000_000  # however many wait, a writer gets in


def _now(call: Coroutine[Any, Any, T]) -> T:
    """For methods that are not coroutines in Trinity, and may yet run on an event loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, call).result()


class _Cooling:
    """The groups that were read and are not back yet. They are stored, but not part of the length."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[int, float]] = {}

    def add(self, batch: rollstore.Batch, seconds: float) -> None:
        until = time.monotonic() + seconds
        self._by_id |= {n: (group, until) for n, group in zip(batch.ids.tolist(), batch.groups, strict=True)}

    def count(self) -> int:
        return len({group for group, until in self._by_id.values() if until > time.monotonic()})

    def rollstore_after_evict(self, ids: np.ndarray) -> None:
        for number in ids.tolist():
            self._by_id.pop(number, None)


class QueueWrapper(Wrapper):
    """A queue in memory, first in first out or by priority, with a copy of all that enters at `path`."""

    def __init__(self, storage_config: Any, config: Any) -> None:
        super().__init__(storage_config, config)
        storage, identity = self._storage, self._identity(*self.configs())
        self._capacity, self._decay = identity["capacity"], identity["decay"]
        self._by_priority = storage.use_priority_queue
        if self._by_priority:
            self._capacity = min(self._capacity, 2 * batch_size_of(None, self._config))
        self._cooling = _Cooling()
        eviction = {"on_full": "evict", "evict": "lowest_priority", "hooks": [self._cooling]}
        settings = eviction if self._by_priority else {}
        self._buffer = _now(rollstore.open_async(settings, name=storage.name, max_groups=self._capacity))
        self._max_groups = self._capacity
        self._awaited: list[int] = []  # the batch sizes of the readers that wait
        self._groups = itertools.count()
        self._writers, self._ended = 0, False
        mirror = FileWrapper if is_json_file(storage.path or "") else DBWrapper
        self._mirror = mirror(storage, self._config) if storage.path else None
        self._mirroring = ThreadPoolExecutor(1)  # in order, and off the event loop

    @classmethod
    def _path(cls, storage: StorageConfig, config: BufferConfig) -> str | None:
        if not storage.path:
            return default_file(storage, config, ".jsonl") if config.cache_dir else None
        if not (is_database_url(storage.path) or is_json_file(storage.path)):
            raise rollstore.ConfigError(
                f"a queue needs a database URL or a .json or .jsonl file, got {redact(storage.path)!r}"
            )
        return storage.path

    @classmethod
    def _identity(cls, storage: StorageConfig, config: BufferConfig) -> dict[str, Any]:
        decay, cooldown = None, None
        if storage.use_priority_queue:
            batch_size_of(None, config)  # needed, but not compared: Trinity's "mix" reads with a smaller one
            decay, cooldown = storage.replay_buffer_kwargs.get("decay", 0.1), storage.reuse_cooldown_time
            if (
                function := storage.replay_buffer_kwargs.get("priority_fn", "linear_decay")
            ) != "linear_decay":
                raise rollstore.ConfigError(f"priority_fn must be 'linear_decay', got {function!r}")
        return {
            "path": storage.path,
            "use_priority_queue": storage.use_priority_queue,
            "capacity": storage.capacity,
            "decay": decay,
            "reuse_cooldown_time": cooldown,
        }

    @classmethod
    def get_wrapper(cls, storage_config: Any, config: Any) -> Any:
        """The named actor, whatever `wrap_in_ray` says. For a plain object, call the class."""
        return cls._actor("queue", storage_config, config, _ACTOR_CALLS)

    async def acquire(self) -> int:
        """Count one more writer, and return the count."""
        self._writers, self._ended = await self._buffer.acquire(), False
        return self._writers

    async def release(self) -> int:
        """Count one writer less, and return the count. At zero the stream ends."""
        if not self._writers:
            await self.acquire()  # in Trinity, a release alone ends the stream too
        self._writers = await self._buffer.release()
        self._ended = not self._writers
        return self._writers

    def length(self) -> int:
        """The number of groups that wait to be read."""
        groups: int = _now(self._buffer.stats())["groups"]
        return groups - self._cooling.count()

    async def put_batch(self, exp_list: Iterable[Any]) -> None:
        """Enqueue one group. When the queue is full, this waits or the lowest priority leaves."""
        records = records_of(exp_list)
        if not records:
            return
        for record in records if self._mirror else ():
            number_in_info(record, "priority")  # what the mirror refuses must not enter the queue
        if self._by_priority:
            version, uses = (number_in_info(records[0], name) for name in ("model_version", "use_count"))
            priority = version - self._decay * uses
            await self._bound(spare=1)  # and back again below, since the lowest may be the newcomer
            try:
                await self._buffer.write(records, group=next(self._groups), priority=priority)
            finally:
                await self._bound()
        else:
            await self._buffer.write(records, group=next(self._groups))
        if self._mirror is not None:
            await asyncio.shield(asyncio.wrap_future(self._mirroring.submit(self._mirror.write, records)))

    async def get_batch(self, batch_size: int, timeout: float | None = None) -> list[Any]:
        """`batch_size` experiences, or fewer after `timeout` seconds or at the end of the stream."""
        self._awaited.append(batch_size)
        try:
            await self._bound()
            lease = await self._buffer.lease(
                batch_size,
                strategy="highest_priority" if self._by_priority else "fifo",
                partial=True,
                timeout=self._storage.max_read_timeout if timeout is None else timeout,
            )
            async with lease:
                items = items_of(lease.batch)
                if self._by_priority and items:
                    await self._count_uses(lease, items)
                return items
        except rollstore.EndOfStream as end:
            raise StopAsyncIteration(str(end)) from None
        finally:
            self._awaited.remove(batch_size)
            await self._bound()

    async def _count_uses(self, lease: rollstore.AsyncLease, items: list[Any]) -> None:
        batch, cooldown = lease.batch, self._storage.reuse_cooldown_time
        for item, uses in zip(items, batch.uses.tolist(), strict=True):
            info = item.setdefault("info", {}) if isinstance(item, dict) else item.info
            info["use_count"] = info.get("use_count", 0) + uses
        if cooldown is not None and not self._ended:
            await self._buffer.update_priorities(batch.ids, batch.priorities - self._decay)
            await lease.requeue(cooldown)
            self._cooling.add(batch, cooldown)

    async def _bound(self, spare: int = 0) -> None:
        """While a reader waits, there must be room for its batch even if each group is one experience."""
        max_groups = max([self._capacity, *self._awaited]) + spare
        if max_groups != self._max_groups:
            await self._buffer.reconfigure(max_groups=max_groups)
            self._max_groups = max_groups

    def close(self) -> None:
        """Drop the queue, and let go of the file or the connection of its copy."""
        self._mirroring.shutdown()
        if self._mirror is not None:
            self._mirror.close()
        _now(self._buffer.close())
