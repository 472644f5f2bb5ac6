"""One logical buffer over several actors. A record's id is its id in the shard, times N, plus the shard."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rollstore._base.errors import ConfigError, LeaseLostError
from rollstore._base.waiting import logger, run
from rollstore._batches.batch import Batch
from rollstore._config import shares
from rollstore._engine.interface import Read, Reason, Steps
from rollstore._format.settings import Settings
from rollstore._payloads.memory import in_order
from rollstore._service.remote import RemoteEngine
from rollstore._sharding.fanout import renumbered, together, whole_ids
from rollstore._sharding.reads import ShardedReading, Tokens
from rollstore._sharding.writes import ShardedWriting
from rollstore._storage.backend import Sharing

NO_SNAPSHOTS = (
    "a buffer with shards has no snapshots, since its shards share no moment in time: copy its records "
    "with scan and write, or use durable storage"
)


class ShardedEngine:
    """See `Engine` for what each method means."""

    does_io = True
    sharing: Sharing = "network"

    def __init__(self, shards: list[RemoteEngine], seed: int | None) -> None:
        self._shards, self._name = shards, shards[0].link.name
        self._reading, self._writing = ShardedReading(shards, seed), ShardedWriting(shards, seed)
        self.shared_path = shards[0].shared_path

    @property
    def settings(self) -> Settings:
        """Those of one shard."""
        return self._shards[0].settings

    def _ask_all(self, method: str, *args: Any) -> list[Any]:
        return run(together(shard.link.call(method, *args) for shard in self._shards))

    def _ask_owners(self, method: str, ids: np.ndarray, *args: Any) -> dict[int, Any]:
        """Arrays among `args` have a value for each id."""
        own_ids, owners = np.divmod(ids, len(self._shards))
        masks = {shard: owners == shard for shard in np.unique(owners).tolist()}
        calls = (
            self._shards[shard].link.call(
                method, *(arg[mask] if isinstance(arg, np.ndarray) else arg for arg in (own_ids, *args))
            )
            for shard, mask in masks.items()
        )
        return dict(zip(masks, run(together(calls)), strict=True))

    def _all_ids(self, method: str) -> np.ndarray:
        found = enumerate(self._ask_all(method))
        return np.sort(np.concatenate([whole_ids(ids, shard, len(self._shards)) for shard, ids in found]))

    def sample_quickly(self, n: int) -> Batch | None:
        return None

    def write_quickly(self, data: Any, version: Any, episode: Any) -> np.ndarray | None:
        return None

    def write(
        self, batch: Batch, sizes: np.ndarray, key: int | str | None, timeout: float
    ) -> Steps[np.ndarray]:
        return self._writing.write(batch, sizes, key, timeout)

    def lease(self, read: Read, timeout: float) -> Steps[tuple[Any, Batch]]:
        return self._reading.lease(read, timeout)

    def sample(self, read: Read, timeout: float) -> Steps[Batch]:
        return self._reading.sample(read, timeout)

    def ack(self, leases: Sequence[Tokens]) -> None:
        by_shard = defaultdict(list)
        for lease in leases:
            for shard, token in lease:
                by_shard[self._shards[shard]].append(token)
        if len(by_shard) > 1:
            self._check_held(leases, by_shard)
        for place, (engine, tokens) in enumerate(by_shard.items()):
            try:
                engine.ack(tokens)
            except LeaseLostError as error:
                if not place:
                    self._let_go(leases)
                    raise
                # Too late to refuse: `take` would drop the batch, with the part that is now acknowledged.
                logger.warning("Part of an acknowledged lease is delivered again: %s", error)

    def _check_held(self, leases: Sequence[Tokens], by_shard: dict[RemoteEngine, list[Any]]) -> None:
        if not all(run(together(engine.link.call("holds", tokens) for engine, tokens in by_shard.items()))):
            self._let_go(leases)
            raise LeaseLostError(
                f"a shard of {self._name!r} has taken back its part of a lease, so all the records are "
                f"delivered again. The handle was silent for lease_seconds={self.settings.lease_seconds:g}"
            )

    def _let_go(self, leases: Sequence[Tokens]) -> None:
        for lease in leases:
            with contextlib.suppress(LeaseLostError):
                self.give_back(lease, "requeued", 0)

    def give_back(self, lease: Tokens, reason: Reason, delay: float) -> None:
        with contextlib.ExitStack() as each:  # which goes on after an error
            for shard, token in lease:
                each.callback(self._shards[shard].give_back, token, reason, delay)

    def change_writers(self, change: int) -> int:
        return [shard.change_writers(change) for shard in self._shards][0]  # noqa: RUF015 (all are called)

    def update_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        self._ask_owners("update_priorities", ids, priorities)

    def delete(self, ids: np.ndarray) -> int:
        return sum(self._ask_owners("delete", ids).values())

    def requeue(self, ids: np.ndarray) -> int:
        return sum(self._ask_owners("requeue", ids).values())

    def set_aside(self) -> Batch:
        parts = enumerate(self._ask_all("set_aside"))
        return Batch._join([renumbered(part, shard, len(self._shards)) for shard, part in parts])

    def ids(self) -> np.ndarray:
        return self._all_ids("ids")

    def fetch(self, ids: np.ndarray, cache: bool) -> Batch:
        found = self._ask_owners("fetch", ids, cache).items()
        parts = [renumbered(part, shard, len(self._shards)) for shard, part in found if len(part)]
        if not parts:
            return Batch._of({}, 0)
        stored = ids[np.isin(ids, np.concatenate([part.ids for part in parts]))]
        order = np.argsort(stored)
        return in_order(parts, [order[stored.searchsorted(part.ids, sorter=order)] for part in parts])

    def evictions(self) -> np.ndarray:
        return self._all_ids("evictions")

    def size(self) -> int:
        return sum(self._ask_all("size"))

    def stats(self) -> dict[str, Any]:
        parts = self._ask_all("stats")
        whole = {name: _total([part[name] for part in parts]) for name in parts[0] if name not in _NOT_ADDED}
        streams = {part["stream"] for part in parts}

        def versions(name: str) -> Iterator[int]:
            return (part[name] for part in parts if part[name] is not None)

        whole |= {
            "name": self._name,
            "stream": next(status for status in ("open", "lost", "ended") if status in streams),
            "min_version": min(versions("min_version"), default=None),
            "max_version": max(versions("max_version"), default=None),
            "settings": shares.whole_of(parts[0]["settings"], len(parts)),
            "shards": [
                {"node": shard.link.welcome.node, "size": part["size"]}
                for shard, part in zip(self._shards, parts, strict=True)
            ],
        }
        return {**parts[0], **whole}

    def reconfigure(self, changes: dict[str, Any]) -> None:
        self._ask_all("reconfigure", shares.share_of(changes, len(self._shards)))

    def compact(self) -> None:
        self._ask_all("compact")

    def snapshot(self, path: str) -> None:
        raise ConfigError(NO_SNAPSHOTS)

    def destroy(self) -> None:
        for shard in self._shards[1:]:
            shard.link.ask("destroy")
        self._shards[0].destroy()  # which stops all the actors
        self.close()

    def close(self) -> None:
        for shard in self._shards:
            shard.close()


_NOT_ADDED = {"name", "writers", "stream", "min_version", "max_version", "settings"}


def _total(values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return {
            name: _total([value.get(name) or type(first)() for value in values])
            for name, first in values[0].items()
        }
    return sum(values)
