"""Calls to several shards at once, and the joining of what they give."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from rollstore._base.waiting import Pause, Steps, T
from rollstore._engine.commands import Stats
from rollstore._records.column_set import ColumnSet
from rollstore._service.remote import RemoteEngine

_LONGEST_POLL = 0.1


def together(calls: Iterable[Steps[T]]) -> Steps[list[T]]:
    """Sends all the requests before it waits for any. If one fails, the rest are cancelled."""
    results: dict[int, T] = {}
    with contextlib.ExitStack() as stack:
        running = {index: stack.enter_context(contextlib.closing(call)) for index, call in enumerate(calls)}
        pauses: dict[int, Pause] = {}
        while running:
            for index, call in list(running.items()):
                if index in pauses:
                    yield pauses[index]
                try:
                    pauses[index] = next(call)
                except StopIteration as done:
                    results[index] = done.value
                    del running[index]
    return [results[index] for index in sorted(results)]


def polling_pauses() -> Iterator[float]:
    """No shard knows when the whole is ready. At random, so that clients that collided fall out of step."""
    seconds, rng = 0.002, np.random.default_rng()
    while True:
        yield seconds * rng.uniform(0.5, 1)
        seconds = min(seconds * 1.5, _LONGEST_POLL)


def interleaved(parts: list[ColumnSet], owners: np.ndarray) -> ColumnSet:
    """One batch from those of the shards, in the order of shards. Unit `i` comes from `owners[i]`."""
    if len(parts) == 1:
        return parts[0]
    joined, units = ColumnSet.join(parts), np.argsort(np.argsort(owners, kind="stable"))
    starts, lengths = joined.unit_offsets()[units], np.diff(joined.unit_offsets())[units]
    offsets = np.concatenate([[0], lengths.cumsum()])
    batch = joined.take(np.repeat(starts - offsets[:-1], lengths) + np.arange(len(joined)))
    batch.offsets = None if joined.offsets is None else offsets
    return batch


def whole_stats(shards: list[RemoteEngine]) -> Steps[dict[str, Any]]:
    return Stats().merged((yield from together(shard.connection.call(Stats()) for shard in shards)))
