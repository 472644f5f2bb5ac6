"""Calls to several shards at once, and the numbering that makes their records one buffer."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np

from rollstore._batches.batch import Batch
from rollstore._engine.interface import Pause, Steps, T

_LONGEST_POLL = 0.1


def together(calls: Iterable[Steps[T]]) -> Steps[list[T]]:
    """Sends all the requests before it waits for any. If one fails, the rest are cancelled."""
    results: dict[int, T] = {}
    with contextlib.ExitStack() as stack:
        running = {place: stack.enter_context(contextlib.closing(call)) for place, call in enumerate(calls)}
        pauses: dict[int, Pause] = {}
        while running:
            for place, call in list(running.items()):
                if place in pauses:
                    yield pauses[place]
                try:
                    pauses[place] = next(call)
                except StopIteration as done:
                    results[place] = done.value
                    del running[place]
    return [results[place] for place in sorted(results)]


def polling_pauses() -> Iterator[float]:
    """No shard knows when the whole is ready. At random, so that clients that collided fall out of step."""
    seconds, rng = 0.002, np.random.default_rng()
    while True:
        yield seconds * rng.uniform(0.5, 1)
        seconds = min(seconds * 1.5, _LONGEST_POLL)


def whole_ids(ids: np.ndarray, shard: int, shards: int) -> np.ndarray:
    return np.asarray(ids * shards + shard)


def renumbered(batch: Batch, shard: int, shards: int) -> Batch:
    if len(batch):
        batch._meta["ids"] = whole_ids(batch.ids, shard, shards)
    if "episodes" in batch._meta:
        batch._meta["episodes"] = np.where(batch.episodes < 0, -1, whole_ids(batch.episodes, shard, shards))
    return batch


def interleaved(parts: list[Batch], owners: np.ndarray) -> Batch:
    """One batch from those of the shards, in the order of shards. Unit `i` comes from `owners[i]`."""
    if len(parts) == 1:
        return parts[0]
    joined, units = Batch._join(parts), np.argsort(np.argsort(owners, kind="stable"))
    starts, lengths = joined.offsets[units], np.diff(joined.offsets)[units]
    offsets = np.concatenate([[0], lengths.cumsum()])
    batch = joined._take(np.repeat(starts - offsets[:-1], lengths) + np.arange(len(joined)))
    batch._offsets = None if joined._offsets is None else offsets
    return batch
