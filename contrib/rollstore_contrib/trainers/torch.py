"""Feeds a PyTorch learner. The data sets give whole batches: use `DataLoader(dataset, batch_size=None)`."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from rollstore import Batch, Buffer, ConfigError, EndOfStream, Lease, Queue, Reader, WaitTimeoutError
from rollstore_contrib.trainers._prefetching import Prefetcher
from rollstore_contrib.trainers._torch_place import WITHOUT_PREPARE, Place, check_divisible
from rollstore_contrib.trainers._torch_route import route_to

__all__ = ["QueueDataset", "SampleDataset", "ScanDataset", "prefetch"]

_Transform = Callable[[Batch], Any] | None
_SECONDS_BETWEEN_END_CHECKS = 0.5


def prefetch(
    reader: Reader | Queue, n: int, *, device: Any = None, lease: bool = False, **read: Any
) -> Prefetcher:
    """Endless samples of `n` units that are already on the device, so that `batch.to_torch()` copies nothing.

    `device` defaults to CUDA where there is one. Other keywords go to `sample`, and `seed` decides all draws.

    With `lease=True` or a `subscription` it leases until the stream ends, and acknowledges each batch when
    the loop asks for the next. Stop it with `close()` or `with`.
    """
    return Prefetcher(reader, n, route_to(device), lease, read)


class _Dataset(IterableDataset):  # type: ignore[misc]
    _parents_place = Place()

    def __init__(
        self, reader: Reader, batch_size: int, transform: _Transform, shard: tuple[int, int] | None
    ) -> None:
        if not isinstance(reader, Reader):
            raise ConfigError(
                f"a data set reads what rollstore.open or mix gives, or another Reader, "
                f"not {type(reader).__name__}"
            )
        if shard is not None and not (len(shard) == 2 and 0 <= shard[0] < shard[1]):
            raise ConfigError(f"shard must be (rank, world) with 0 <= rank < world, got {shard!r}")
        self._reader, self._batch_size, self._transform, self._shard = reader, batch_size, transform, shard

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is not in the process group, so it has to be told its rank.
        return vars(self) | {"_parents_place": self._place()}

    def _place(self) -> Place:
        return Place.here(self._parents_place)

    def _rank_and_world(self) -> tuple[int, int]:
        place = self._place()
        return self._shard or ((0, 1) if place.dispatched else (place.rank, place.world))

    def _own_shard(self) -> tuple[int, int]:
        """This worker's part of its rank's part, whatever the number of workers that other ranks have."""
        (rank, world), (worker, workers) = self._rank_and_world(), _worker_and_workers()
        return rank + world * worker, world * workers

    def _seeds(self) -> Iterator[int]:
        """They follow `torch.manual_seed`, and differ between passes, workers and ranks."""
        rng = np.random.default_rng([int(torch.randint(2**62, (), device="cpu")), *self._own_shard()])
        return (int(rng.integers(2**62)) for _ in itertools.count())

    def _converted(self, batch: Batch, place: Place) -> Any:
        item = batch if self._transform is None else self._transform(batch)
        if place.dispatched:
            check_divisible(item, place.world)
        return item


class ScanDataset(_Dataset):
    """Each pass gives every stored record once, across all workers and ranks.

    With `drop_last`, all ranks get the same number of batches. `shard` is (rank, world), and defaults to this
    process's place in `torch.distributed`. `transform` runs in the worker; None gives the `Batch` itself.
    """

    def __init__(
        self,
        reader: Reader,
        batch_size: int,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        transform: _Transform = Batch.to_torch,
        shard: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(reader, batch_size, transform, shard)
        self._shuffle, self._drop_last = shuffle, drop_last

    def __iter__(self) -> Iterator[Any]:
        place = self._place()
        if place.thinned and self._rank_and_world()[1] > 1:
            raise ConfigError(
                f"Accelerate would skip most of each rank's part of the scan: {WITHOUT_PREPARE}"
            )
        if place.dispatched and place.world > 1 and tuple(self._shard or ()) == (place.rank, place.world):
            raise ConfigError(
                f"Accelerate would read only the shard of rank 0: omit shard, or {WITHOUT_PREPARE}"
            )
        if place.unread:
            return iter(())
        batches = self._reader.scan(
            self._batch_size,
            shuffle=self._shuffle,
            drop_last=self._drop_last,
            shard=self._own_shard(),
            seed=next(self._seeds()) if self._shuffle else None,
        )
        return (self._converted(batch, place) for batch in batches)


class SampleDataset(_Dataset):
    """Independent samples in every worker and rank: `batches` of them for each rank and pass, or no end.

    Other keywords go to `sample`: `strategy`, `unit`, `fields`, `where`, `min_version` and `timeout`.
    """

    def __init__(
        self,
        reader: Reader,
        batch_size: int,
        *,
        batches: int | None = None,
        transform: _Transform = Batch.to_torch,
        shard: tuple[int, int] | None = None,
        **read: Any,
    ) -> None:
        super().__init__(reader, batch_size, transform, shard)
        if batches is not None and (not isinstance(batches, int | np.integer) or batches < 0):
            raise ConfigError(f"batches must be None or a whole number of at least 0, got {batches!r}")
        self._batches = batches
        self._read = _known(read, "strategy", "unit", "fields", "where", "min_version", "timeout")

    def __iter__(self) -> Iterator[Any]:
        place, (worker, workers) = self._place(), _worker_and_workers()
        served = place.world if place.dispatched or place.thinned else 1  # Accelerate deals the batches out
        count = None if self._batches is None else len(range(worker, self._batches * served, workers))
        for seed in itertools.islice(self._seeds(), count):
            yield self._converted(self._reader.sample(self._batch_size, seed=seed, **self._read), place)


class QueueDataset(_Dataset):
    """Each record goes to one worker of one rank, until the stream ends.

    With `ack="after_step"` a batch is acknowledged when the loop asks for the next, so a crash loses nothing.
    Workers read ahead of the loop and need `ack="on_read"`. Other keywords go to `lease`: `strategy`, `unit`,
    `fields`, `where`, `subscription` and `min_version`.
    """

    def __init__(
        self,
        buffer: Buffer,
        batch_size: int,
        *,
        ack: Literal["after_step", "on_read"] = "after_step",
        timeout: float | None = None,
        transform: _Transform = Batch.to_torch,
        shard: tuple[int, int] | None = None,
        **read: Any,
    ) -> None:
        if not isinstance(buffer, Buffer):
            raise ConfigError(f"QueueDataset reads what rollstore.open gives, not {type(buffer).__name__}")
        if ack not in ("after_step", "on_read"):
            raise ConfigError(f"ack must be 'after_step' or 'on_read', got {ack!r}")
        super().__init__(buffer, batch_size, transform, shard)
        self._buffer, self._ack, self._timeout = buffer, ack, timeout
        self._read = _known(read, "strategy", "unit", "fields", "where", "subscription", "min_version")

    def __iter__(self) -> Iterator[Any]:
        place = self._place()
        if place.thinned:
            raise ConfigError(f"Accelerate would discard most of what each rank takes: {WITHOUT_PREPARE}")
        if place.prepared and self._ack == "after_step":
            raise ConfigError(
                f"Accelerate reads ahead, so a crash would lose the batch in hand: {WITHOUT_PREPARE}"
            )
        return self._batches(place)

    def _batches(self, place: Place) -> Iterator[Any]:
        if self._ack == "after_step" and get_worker_info() is not None:
            raise ConfigError(
                "a DataLoader's workers cannot tell when a step is done: use num_workers=0, or "
                "ack='on_read' if the batches that they have read ahead may be lost in a crash"
            )
        while not place.unread and (lease := self._next_lease()):
            with lease:
                item = self._converted(lease.batch, place)
                if self._ack == "on_read":
                    lease.ack()
                yield item

    def _next_lease(self) -> Lease | None:
        """None at the end of the stream."""
        # A rank must not wait for the last lease of another, which may be waiting for it in a collective.
        pause = _SECONDS_BETWEEN_END_CHECKS if self._rank_and_world()[1] > 1 else math.inf
        deadline = time.monotonic() + (math.inf if self._timeout is None else self._timeout)
        ended = False
        while True:
            left = max(deadline - time.monotonic(), 0)
            try:
                return self._buffer.lease(self._batch_size, timeout=min(left, pause), **self._read)
            except EndOfStream:
                return None
            except WaitTimeoutError:
                if ended:
                    return None
                if left <= pause:
                    raise
                ended = self._buffer.stats()["stream"] != "open"


def _worker_and_workers() -> tuple[int, int]:
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def _known(keywords: dict[str, Any], *names: str) -> dict[str, Any]:
    for name in sorted(keywords.keys() - names):
        raise ConfigError(f"unknown argument {name!r}: the read takes {', '.join(names)}")
    return keywords
