"""Reads across shards: ask each what it has, pick as one buffer would, then fetch the picks."""

import contextlib
import functools
import secrets
from typing import Any

import msgspec
import numpy as np

from rollstore._base.errors import ConfigError, EndOfStream, RollstoreError, WaitTimeoutError, WriterLostError
from rollstore._base.waiting import Deadline, Steps, run
from rollstore._engine.interface import Found
from rollstore._engine.stalls import why_read_waits
from rollstore._format.state.budgets import fitting
from rollstore._records.column_set import ColumnSet, no_records
from rollstore._records.numbering import renumbered
from rollstore._selection.decision import combined, explain, gives_up, least_units
from rollstore._selection.picking import Picker
from rollstore._selection.read import Read
from rollstore._service.remote import RemoteEngine
from rollstore._sharding.commands import Chosen, Draw, ShardStatus, Survey
from rollstore._sharding.fanout import interleaved, polling_pauses, together, whole_stats
from rollstore._sharding.uses import LetGo, Spend

ShardLeases = tuple[tuple[int, Any], ...]
"""A lease: the shards that it has records from, each with its own lease."""


class ShardedReading:
    def __init__(self, shards: list[RemoteEngine], seed: int | None) -> None:
        self._shards, self._name = shards, shards[0].connection.name
        self._rng = np.random.default_rng(None if seed is None else [seed, len(shards)])

    def read(self, read: Read, timeout: float) -> Steps[Found]:
        if read.picker.sees_all:
            raise ConfigError(
                "a strategy of your own must see all candidates, so it cannot be used with shards: "
                "use one of rollstore.strategies, or shards=1"
            )
        deadline, pauses = Deadline(timeout), polling_pauses()
        while True:
            last_try = not deadline.left
            shards = yield from together(
                shard.connection.call(Survey(read, index, len(self._shards)))
                for index, shard in enumerate(self._shards)
            )
            status = combined([shard.status for shard in shards])
            if read.budget and status.available:
                status.fills_budget = _winners(shards, read)[1]
            describe = functools.partial(explain, read, status, self._name)
            if least_units(read, status, last_try) and _has_enough_uses(shards, read):
                found = yield from (self._claim if read.leasing else self._draw)(read, shards)
                if found is not None:  # or else another reader was faster
                    return found
            else:
                try:
                    if gives_up(read, status, self._name, timeout if last_try else None, describe):
                        return Found(None, no_records())
                except WaitTimeoutError as error:
                    figures = yield from whole_stats(self._shards)
                    raise WaitTimeoutError(f"{error}{why_read_waits(figures, read)}") from None
            yield deadline.sleep(next(pauses), describe)

    def _draw(self, read: Read, shards: list[ShardStatus]) -> Steps[Found | None]:
        rng = self._rng if read.seed is None else np.random.default_rng(read.seed)
        token = secrets.randbits(63) if any(shard.limits_uses for shard in shards) else None
        if read.may_repeat and token is None:
            masses = np.array([shard.mass for shard in shards])
            owners = rng.choice(len(shards), read.n, p=masses / masses.sum())
        else:
            owners = _winners(shards, read)[0]
        counts, seeds = _counts(owners), rng.integers(2**62, size=len(shards)).tolist()

        def draw(shard: int, count: int) -> Steps[ColumnSet | None]:
            picker = _picker(read, shards[shard], count)
            part = msgspec.structs.replace(read, n=count, seed=seeds[shard], picker=picker)
            return self._shards[shard].connection.call(Draw(part, token))

        is_held = token is not None
        try:
            drawn = yield from together(draw(shard, count) for shard, count in counts.items())
            parts = {shard: part for shard, part in zip(counts, drawn, strict=True) if part is not None}
            if len(parts) < len(counts):
                return None
            if token is not None:
                spent = yield from together(
                    self._shards[shard].connection.call(Spend(token, part.metadata("ids"), counts[shard]))
                    for shard, part in parts.items()
                )
                is_held = False
                if not all(spent):
                    return None
            return Found(None, _merged(parts, owners, shards, read))
        finally:
            if token is not None and is_held:
                with contextlib.suppress(RollstoreError):
                    run(together(self._shards[shard].connection.call(LetGo(token)) for shard in counts))

    def _claim(self, read: Read, shards: list[ShardStatus]) -> Steps[Found | None]:
        """All the units, or none."""
        leases: dict[int, Any] = {}

        def claim(shard: int, count: int) -> Steps[ColumnSet | None]:
            picker = _picker(read, shards[shard], count)
            part = msgspec.structs.replace(read, n=count, partial=False, picker=picker)
            with contextlib.suppress(WaitTimeoutError, EndOfStream, WriterLostError):
                leases[shard], batch = yield from self._shards[shard].read(part, 0)
                return batch if len(batch.unit_offsets()) - 1 == count else None
            return None

        owners = _winners(shards, read)[0]
        counts = _counts(owners)
        try:
            batches = yield from together(claim(shard, count) for shard, count in counts.items())
            parts = {shard: part for shard, part in zip(counts, batches, strict=True) if part is not None}
            if len(parts) < len(counts):
                return None
            found = Found(tuple(leases.items()), _merged(parts, owners, shards, read))
            leases.clear()
            return found
        finally:
            for shard, lease in leases.items():
                with contextlib.suppress(RollstoreError):
                    self._shards[shard].give_back(lease, "unseen", 0)


def _has_enough_uses(shards: list[ShardStatus], read: Read) -> bool:
    if not any(shard.limits_uses for shard in shards):
        return True
    return sum(len(shard.picks.ids) for shard in shards if shard.picks is not None) >= read.n


def _counts(owners: np.ndarray) -> dict[int, int]:
    return {shard: count for shard, count in enumerate(np.bincount(owners).tolist()) if count}


def _picker(read: Read, shard: ShardStatus, count: int) -> Picker:
    """The shard's own picks where new ones would skew the odds, or might not fit the budget."""
    picks = shard.picks
    if picks and (picks.weights is not None or shard.limits_uses or read.budget):
        return Chosen(picks, count)
    return read.picker


def _winners(shards: list[ShardStatus], read: Read) -> tuple[np.ndarray, bool]:
    """The shard of each of the best picks that the read has room for, and whether they use up its budget."""
    picks = {index: shard.picks for index, shard in enumerate(shards) if shard.picks is not None}
    owners = np.concatenate([np.full(len(each.ids), shard) for shard, each in picks.items()])
    ranks, ties = (np.concatenate([each[field] for each in picks.values()]) for field in (0, 1))
    best = np.lexsort((ties, ranks))[: read.n]
    if not read.budget:
        return owners[best], False
    lengths = np.concatenate([each.lengths for each in picks.values() if each.lengths is not None])
    count, used_up = fitting(lengths[best], dict(read.budget))
    return owners[best[:count]], used_up


def _merged(
    parts: dict[int, ColumnSet], owners: np.ndarray, shards: list[ShardStatus], read: Read
) -> ColumnSet:
    total, least = sum(shard.mass for shard in shards), min(shard.least_mass for shard in shards)
    for index, part in parts.items():
        renumbered(part, index, len(shards))
        if read.picker.random:
            part.meta.probabilities = part.metadata("probabilities") * (shards[index].mass / total)
        if (exponent := read.picker.weight_exponent()) and shards[index].least_mass < np.inf:
            part.meta.weights = part.metadata("weights") * (least / shards[index].least_mass) ** exponent
    return interleaved(list(parts.values()), owners)
