"""Reads across shards: ask each what it has, pick as one buffer would, then fetch the picks."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from rollstore._base.errors import (
    ConfigError,
    EndOfStream,
    RollstoreError,
    WaitTimeoutError,
    WriterLostError,
)
from rollstore._base.waiting import Deadline
from rollstore._batches.batch import Batch
from rollstore._engine.interface import Read, Steps, T
from rollstore._service.connection import sleep
from rollstore._service.remote import RemoteEngine
from rollstore._service.shard import MERGEABLE, Census, Chosen
from rollstore._sharding.fanout import interleaved, polling_pauses, renumbered, together
from rollstore.strategies import Prioritized

Tokens = tuple[tuple[int, Any], ...]
"""A lease: the shards that it has records from, each with its own token."""


class ShardedReading:
    def __init__(self, shards: list[RemoteEngine], seed: int | None) -> None:
        self._shards, self._name = shards, shards[0].link.name
        self._rng = np.random.default_rng(None if seed is None else [seed, len(shards)])

    def lease(self, read: Read, timeout: float) -> Steps[tuple[Tokens | None, Batch]]:
        return self._until(self._try_lease, read, timeout, leasing=True)

    def sample(self, read: Read, timeout: float) -> Steps[Batch]:
        return self._until(self._try_sample, read, timeout, leasing=False)

    def _until(
        self,
        attempt: Callable[[Read, list[Census], bool], Steps[T | bool]],
        read: Read,
        timeout: float,
        leasing: bool,
    ) -> Steps[T]:
        """An attempt gives the result, or else whether another reader was faster."""
        if not isinstance(read.strategy, MERGEABLE):
            raise ConfigError(
                "a strategy of your own must see all candidates, so it cannot be used with shards: "
                "use one of rollstore.strategies, or shards=1"
            )
        deadline, pauses = Deadline(timeout), polling_pauses()
        while True:
            last_try = not deadline.left
            censuses = yield from together(shard.link.call("census", read, leasing) for shard in self._shards)
            found = yield from attempt(read, censuses, last_try)
            if not isinstance(found, bool):
                return found

            def describe(waited: float, censuses: list[Census] = censuses) -> str:
                return self._shortfall(read, censuses, leasing, waited)

            if not found:
                self._refuse_hopeless(read, leasing)
                if last_try:
                    raise WaitTimeoutError(describe(timeout))
            yield sleep(deadline, next(pauses), describe)

    def _whole(self, setting: str) -> int:
        return (getattr(self._shards[0].settings, setting) or 0) * len(self._shards)

    def _refuse_hopeless(self, read: Read, leasing: bool) -> None:
        bounds = [self._whole("capacity"), self._whole("max_groups") * (read.unit._noun == "groups")]
        most = min(filter(None, bounds), default=read.n)
        if read.n > most and not read.partial and (leasing or not read.strategy._random):
            raise ConfigError(
                f"the shards of {self._name!r} hold {most} {read.unit._noun} in all, too few for {read.n}"
            )

    def _shortfall(self, read: Read, censuses: list[Census], leasing: bool, waited: float) -> str:
        size, min_size = sum(census.size for census in censuses), self._whole("min_size")
        if not leasing and size < min_size:
            found = f"{size} of min_size={min_size} records"
        else:
            found = f"{sum(census.available for census in censuses)} of {read.n} {read.unit._noun}"
        return f"{self._name!r} had {found} after {waited:g} s, in {len(censuses)} shards."

    def _end(self, censuses: list[Census]) -> RollstoreError:
        if any(census.stream == "lost" for census in censuses):
            return WriterLostError(f"the shards of {self._name!r} are spent, and its last writer has died")
        return EndOfStream(f"the shards of {self._name!r} are spent, and its stream has ended")

    def _try_sample(self, read: Read, censuses: list[Census], last_try: bool) -> Steps[Batch | bool]:
        available, size = sum(c.available for c in censuses), sum(c.size for c in censuses)
        if size < self._whole("min_size") or available < (1 if read.strategy._random else read.n):
            if _over(censuses):
                raise self._end(censuses)
            return False
        rng = self._rng if read.seed is None else np.random.default_rng(read.seed)
        if read.strategy._random:
            masses = np.array([census.mass for census in censuses])
            owners = rng.choice(len(censuses), read.n, p=masses / masses.sum())
        else:
            owners = _winners(censuses, read.n)
        counts = _counts(owners)
        seeds = rng.integers(2**62, size=len(censuses)).tolist()
        parts = yield from together(
            self._shards[shard].link.call("draw", read._replace(n=count, seed=seeds[shard]))
            for shard, count in counts.items()
        )
        if any(part is None for part in parts):
            return True
        return _merged(dict(zip(counts, parts, strict=True)), owners, censuses, read)

    def _try_lease(
        self, read: Read, censuses: list[Census], last_try: bool
    ) -> Steps[tuple[Tokens | None, Batch] | bool]:
        available, over = sum(census.available for census in censuses), _over(censuses)
        if available >= (1 if over or (read.partial and last_try) else read.n):
            return (yield from self._claim(read, censuses, _winners(censuses, read.n)))
        others_hold = any(c.leased for c in censuses) and not any(c.holds_some for c in censuses)
        if over and not others_hold and not any(census.delayed for census in censuses):
            raise self._end(censuses)
        return (None, Batch._of({}, 0)) if read.partial and last_try else False

    def _claim(
        self, read: Read, censuses: list[Census], owners: np.ndarray
    ) -> Steps[tuple[Tokens, Batch] | bool]:
        """All the units, or none."""
        tokens: dict[int, Any] = {}

        def claim(shard: int, count: int) -> Steps[Batch | None]:
            part, bids = read._replace(n=count, partial=False), censuses[shard].bids
            if isinstance(read.strategy, Prioritized) and bids is not None:
                part = part._replace(strategy=Chosen(bids, count))  # a new draw would skew the odds
            with contextlib.suppress(WaitTimeoutError, EndOfStream, WriterLostError):
                tokens[shard], batch = yield from self._shards[shard].lease(part, 0)
                return batch if len(batch.offsets) - 1 == count else None
            return None

        counts = _counts(owners)
        try:
            found = yield from together(claim(shard, count) for shard, count in counts.items())
            parts = {shard: part for shard, part in zip(counts, found, strict=True) if part is not None}
            if len(parts) < len(counts):
                return True
            leased = tuple(tokens.items()), _merged(parts, owners, censuses, read)
            tokens.clear()
            return leased
        finally:
            for shard, token in tokens.items():
                with contextlib.suppress(RollstoreError):
                    self._shards[shard].give_back(token, "unseen", 0)


def _over(censuses: list[Census]) -> bool:
    return all(census.stream != "open" for census in censuses)


def _counts(owners: np.ndarray) -> dict[int, int]:
    return {shard: count for shard, count in enumerate(np.bincount(owners).tolist()) if count}


def _winners(censuses: list[Census], n: int) -> np.ndarray:
    """The shard of each of the best `n` bids."""
    bids = {shard: census.bids for shard, census in enumerate(censuses) if census.bids is not None}
    owners = np.concatenate([np.full(len(each.ids), shard) for shard, each in bids.items()])
    ranks, ties = (np.concatenate([each[field] for each in bids.values()]) for field in (0, 1))
    return owners[np.lexsort((ties, ranks))[:n]]


def _merged(parts: dict[int, Batch], owners: np.ndarray, censuses: list[Census], read: Read) -> Batch:
    total, least = sum(census.mass for census in censuses), min(census.least_mass for census in censuses)
    for shard, part in parts.items():
        renumbered(part, shard, len(censuses))
        if read.strategy._random:
            part._meta["probabilities"] = part.probabilities * (censuses[shard].mass / total)
        if isinstance(read.strategy, Prioritized) and censuses[shard].least_mass < np.inf:
            part._meta["weights"] = part.weights * (least / censuses[shard].least_mass) ** read.strategy.beta
    return interleaved(list(parts.values()), owners)
