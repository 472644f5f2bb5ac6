"""Writes across shards: which shard gets each record, and what happens when one is full."""

import itertools
import math
import secrets
import threading
import zlib
from typing import Any

import msgspec
import numpy as np

from rollstore._base.errors import ConfigError, FullError, RecordError, RollstoreError, WaitTimeoutError
from rollstore._base.waiting import Deadline, Steps
from rollstore._engine.stalls import why_write_waits
from rollstore._format.rules.room import Usage
from rollstore._format.state.recent_keys import is_own
from rollstore._records.column_set import ColumnSet
from rollstore._records.flags import episode_ends
from rollstore._records.numbering import whole_ids
from rollstore._records.sizes import total_bytes
from rollstore._service.remote import RemoteEngine
from rollstore._sharding.commands import HasRoom
from rollstore._sharding.fanout import polling_pauses, together, whole_stats

_MOST_RECORDS_UNSPLIT = 256
_PARTS_OF_A_SHARD = 8  # a write that would fill more than one of these is spread
_WAIT_AT_ONE_SHARD = 0.5
_NOTHING_WRITTEN = " Nothing was written."


def _hash(key: int | str) -> int:
    """The same in every process. Stored groups and keys rely on it, so it can never change."""
    return zlib.crc32(repr(key).encode()) * 2654435761 >> 32


class ShardedWriting:
    def __init__(self, shards: list[RemoteEngine], seed: int | None) -> None:
        self._shards, self._name = shards, shards[0].connection.name
        # Short-lived handles must not all start at one shard.
        first = secrets.randbelow(len(shards)) if seed is None else seed
        self._turns, self._episode_turns = itertools.count(first), itertools.count(first)
        self._open_episodes: dict[Any, int] = {}
        self._lock = threading.Lock()

    def write(
        self, batch: ColumnSet, sizes: np.ndarray, key: int | str | None, timeout: float
    ) -> Steps[np.ndarray]:
        has_episodes = batch.meta.episode_keys is not None
        # Only this handle repeats an own key, and it knows where its open episodes are.
        if key is not None and has_episodes and not is_own(key):
            raise ConfigError(
                f"with shards, a write cannot have both key and episode: a repeat might go to another shard."
                f"{_NOTHING_WRITTEN}"
            )
        with self._lock:
            owners = self._owners(batch, sizes, key)
            before = self._route_episodes(batch, owners, key) if has_episodes else {}
        try:
            if (owners != owners[0]).any():
                return (yield from self._write_parts(batch, sizes, key, timeout, owners))
            shard = int(owners[0])
            if key is None and batch.meta.groups is batch.meta.episode_keys is None:
                return (yield from self._write_anywhere(batch, sizes, timeout, shard))
            return (yield from self._write_to(shard, batch, sizes, key, timeout))
        except BaseException:
            with self._lock:  # the step that ends an episode may be written again
                for episode in set(batch.metadata("episode_keys").tolist()) if key and has_episodes else ():
                    self._open_episodes.pop(episode, None)  # so that the repeat goes the same way
                self._open_episodes |= before
            raise

    def _owners(self, batch: ColumnSet, sizes: np.ndarray, key: int | str | None) -> np.ndarray:
        count, settings = len(batch), self._shards[0].settings
        loads = msgspec.structs.astuple(_usage_of(batch, sizes))
        bounds = (settings.capacity, settings.max_bytes, settings.max_groups)
        spread = count > _MOST_RECORDS_UNSPLIT or any(
            bound and load * _PARTS_OF_A_SHARD > bound for load, bound in zip(loads, bounds, strict=True)
        )
        first = next(self._turns) if key is None else _hash(key)
        owners = (first % len(self._shards) + np.arange(count) * spread) % len(self._shards)
        if spread and key is None:
            self._turns = itertools.count(int(owners[-1]) + 1)
        if batch.meta.groups is not None:
            groups = batch.metadata("groups").tolist()
            homes = {group: _hash(group) % len(self._shards) for group in set(groups) - {None}}
            owners = np.array([homes.get(*each) for each in zip(groups, owners.tolist(), strict=True)])
        return owners

    def _route_episodes(self, batch: ColumnSet, owners: np.ndarray, key: int | str | None) -> dict[Any, int]:
        """Send each step where its episode began. Returns the homes of those that were already open."""
        ends = episode_ends(batch).tolist()
        episodes, groups = batch.metadata("episode_keys").tolist(), batch.metadata("groups").tolist()
        before = {each: self._open_episodes[each] for each in set(episodes) & self._open_episodes.keys()}
        homes = dict(before)
        for index, (episode, group, ended) in enumerate(zip(episodes, groups, ends, strict=True)):
            if episode is None:
                continue
            if episode not in homes:
                homes[episode] = self._new_home(key, index) if group is None else int(owners[index])
            if group is not None and homes[episode] != owners[index]:
                raise RecordError(
                    f"record {index}: with shards, the steps of episode {episode!r} must all be in one group "
                    f"or in none.{_NOTHING_WRITTEN}"
                )
            owners[index] = homes.pop(episode) if ended else homes[episode]
        for episode in before:
            del self._open_episodes[episode]
        self._open_episodes |= homes
        return before

    def _new_home(self, key: int | str | None, index: int) -> int:
        return (next(self._episode_turns) if key is None else _hash(f"{key} {index}")) % len(self._shards)

    def _write_to(self, shard: int, *write: Any) -> Steps[np.ndarray]:
        ids = yield from self._shards[shard].write(*write)
        return whole_ids(ids, shard, len(self._shards))

    def _write_anywhere(
        self, batch: ColumnSet, sizes: np.ndarray, timeout: float, first: int
    ) -> Steps[np.ndarray]:
        deadline, shards, tries = Deadline(timeout), len(self._shards), 0
        while True:
            wait = 0 if tries < shards else min(deadline.left, _WAIT_AT_ONE_SHARD)
            try:
                return (yield from self._write_to((first + tries) % shards, batch, sizes, None, wait))
            except (FullError, WaitTimeoutError) as error:
                tries += 1
                if tries >= shards and isinstance(error, FullError):
                    raise
            if tries >= shards:
                yield from self._wait(deadline, 0, len(batch))

    def _wait(self, deadline: Deadline, seconds: float, count: int) -> Steps[None]:
        def describe(waited: float) -> str:
            return f"the shards of {self._name!r} had no room for {count:,} more after {waited:g} s."

        if not deadline.left:
            why = why_write_waits((yield from whole_stats(self._shards)))
            raise WaitTimeoutError(describe(deadline.timeout) + why + _NOTHING_WRITTEN)
        yield deadline.sleep(seconds, describe)

    def _write_parts(
        self, batch: ColumnSet, sizes: np.ndarray, key: int | str | None, timeout: float, owners: np.ndarray
    ) -> Steps[np.ndarray]:
        """The timeout holds until all the shards have room. After that, giving up would leave a part."""
        rows = {shard: np.flatnonzero(owners == shard) for shard in np.unique(owners).tolist()}
        parts = {s: (batch.take(own), sizes[own] if len(sizes) > 1 else sizes) for s, own in rows.items()}
        settings, deadline, pauses = self._shards[0].settings, Deadline(timeout), polling_pauses()
        while settings.bounded:
            calls = (
                self._shards[s].connection.call(HasRoom(_usage_of(*part), key)) for s, part in parts.items()
            )
            if all((yield from together(calls))):
                break
            if settings.on_full == "error":
                raise FullError(f"a shard of {self._name!r} has no room for its part.{_NOTHING_WRITTEN}")
            yield from self._wait(deadline, next(pauses), len(batch))

        def write(shard: int) -> Steps[np.ndarray | RollstoreError]:
            try:
                return (yield from self._write_to(shard, *parts[shard], key, math.inf))
            except RollstoreError as error:
                return error

        outcomes = dict(zip(parts, (yield from together(map(write, parts))), strict=True))
        stored = {shard: ids for shard, ids in outcomes.items() if isinstance(ids, np.ndarray)}
        for error in outcomes.values():
            if isinstance(error, RollstoreError):
                if stored:
                    count = sum(map(len, stored.values()))
                    told = f" The other shards stored {count:,} of the {len(batch):,} records."
                    raise type(error)(str(error).removesuffix(_NOTHING_WRITTEN) + told)
                raise error
        ids = np.concatenate(list(stored.values()))
        # A repeated key gives the ids of the first write, which may have had another length.
        return ids[np.argsort(np.concatenate(list(rows.values())))] if len(ids) == len(batch) else ids


def _usage_of(batch: ColumnSet, sizes: np.ndarray) -> Usage:
    keys = batch.metadata("groups").tolist() if batch.meta.groups is not None else []
    groups = len(set(keys) - {None}) + keys.count(None) if keys else len(batch)
    return Usage(len(batch), total_bytes(sizes, len(batch)), groups)
