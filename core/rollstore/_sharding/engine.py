"""One buffer over several servers. A record's id is its id in the shard, times N, plus the shard."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollstore._base import signals
from rollstore._base.errors import LeaseLostError
from rollstore._base.logs import logger
from rollstore._base.waiting import Steps, T, run
from rollstore._engine.commands import SaveSnapshot, Stats, Update
from rollstore._engine.interface import Change, Command, Engine, Found, Reason
from rollstore._format.settings import Settings
from rollstore._records.column_set import ColumnSet
from rollstore._records.numbering import renumbered, whole_ids
from rollstore._selection.read import Read
from rollstore._service.messages import Destroy
from rollstore._service.remote import RemoteEngine
from rollstore._sharding import snapshots
from rollstore._sharding.commands import Holds
from rollstore._sharding.fanout import together
from rollstore._sharding.reads import ShardedReading, ShardLeases
from rollstore._sharding.writes import ShardedWriting


class ShardedEngine(Engine):
    does_io = True
    sharing = "network"

    def __init__(self, shards: list[RemoteEngine], seed: int | None) -> None:
        self._shards, self._name = shards, shards[0].connection.name
        self._reading, self._writing = ShardedReading(shards, seed), ShardedWriting(shards, seed)
        self.shared_path = shards[0].shared_path
        for shard in shards:
            shard.leases_ahead = False  # which of them have the next records is not known yet

    @property
    def settings(self) -> Settings:
        """Those of one shard."""
        return self._shards[0].settings

    def write(
        self, batch: ColumnSet, sizes: np.ndarray, key: int | str | None, timeout: float
    ) -> Steps[np.ndarray]:
        return self._writing.write(batch, sizes, key, timeout)

    def read(self, read: Read, timeout: float) -> Steps[Found]:
        return self._reading.read(read, timeout)

    def execute(self, command: Command[T]) -> T:
        if isinstance(command, SaveSnapshot):
            snapshots.save([shard.connection for shard in self._shards], command.path)
            return None  # type: ignore[return-value]
        parts = command.for_shards(len(self._shards))
        if len(parts) > 1 and (rehearsal := command.rehearsal()) is not None:
            self.execute(rehearsal)
        results = run(together(self._shards[shard].connection.call(part) for shard, part in parts.items()))
        whole: Any = command.merged([self._renumbered(*each) for each in zip(results, parts, strict=True)])
        if isinstance(command, Stats):
            nodes = (shard.connection.welcome.node for shard in self._shards)
            whole["shards"] = [
                {"node": node, "size": part["size"]} for node, part in zip(nodes, results, strict=True)
            ]
        return whole  # type: ignore[no-any-return]

    def _renumbered(self, result: Any, shard: int) -> Any:
        """An array that a command gives holds ids."""
        if isinstance(result, np.ndarray):
            return whole_ids(result, shard, len(self._shards))
        return renumbered(result, shard, len(self._shards)) if isinstance(result, ColumnSet) else result

    def ack(self, leases: Sequence[ShardLeases], change: Change | None = None) -> None:
        changes = self._checked(change)
        by_shard = defaultdict(list)
        for lease in leases:
            for shard, part in lease:
                by_shard[self._shards[shard]].append(part)
        if len(by_shard) > 1:
            self._check_held(leases, by_shard)
        for index, (engine, own) in enumerate(by_shard.items()):
            try:
                engine.ack(own, changes.get(engine))
            except LeaseLostError as error:
                if not index:
                    self._let_go(leases)
                    raise
                # Too late to refuse: `take` would drop the batch, with the part that is now acknowledged.
                logger.warning("Part of an acknowledged lease is delivered again: %s", error)

    def _checked(self, change: Change | None) -> dict[RemoteEngine, Change]:
        """Each shard's part of a change, once all have found theirs good."""
        parts = {} if change is None else change.for_shards(len(self._shards))
        if change is not None and len(parts) > 1:
            self.execute(Update(change, only_check=True))
        return {self._shards[shard]: part for shard, part in parts.items()}

    def _check_held(self, leases: Sequence[ShardLeases], by_shard: dict[RemoteEngine, list[Any]]) -> None:
        if not all(run(together(engine.connection.call(Holds(own)) for engine, own in by_shard.items()))):
            self._let_go(leases)
            raise LeaseLostError(
                f"a shard of {self._name!r} has taken back its part of a lease, so all the records are "
                f"delivered again. The handle was silent for lease_seconds={self.settings.lease_seconds:g}"
            )

    def _let_go(self, leases: Sequence[ShardLeases]) -> None:
        for lease in leases:
            with contextlib.suppress(LeaseLostError):
                self.give_back(lease, "requeued", 0)

    def give_back(
        self, lease: ShardLeases, reason: Reason, delay: float, change: Change | None = None
    ) -> None:
        changes = self._checked(change)
        if changes and len(lease) > 1:
            self._check_held([lease], {self._shards[shard]: [part] for shard, part in lease})
        with contextlib.ExitStack() as each:  # which goes on after an error
            for shard, part in lease:
                each.callback(
                    self._shards[shard].give_back, part, reason, delay, changes.get(self._shards[shard])
                )

    def change_writers(self, change: int) -> int:
        with signals.deferred:
            return [shard.change_writers(change) for shard in self._shards][0]  # noqa: RUF015 (all are called)

    def destroy(self) -> None:
        for shard in self._shards[1:]:
            shard.connection.ask(Destroy())
        self._shards[0].destroy()  # which stops all the servers
        self.close()

    def close(self) -> None:
        with signals.deferred:
            for shard in self._shards:
                shard.close()
