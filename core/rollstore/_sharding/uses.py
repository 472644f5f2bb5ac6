"""Samples across shards under `max_uses`. A counted use cannot be taken back, so each shard first only holds
the uses of its part. They are counted once all the parts have reached the client.
"""

import time
import weakref
from typing import NamedTuple

import numpy as np

from rollstore._engine.interface import Command
from rollstore._engine.local import LocalEngine
from rollstore._engine.replica import Replica
from rollstore._format import entries

_HOLD_SECONDS = 2.0  # then the client is taken to have died


class _Hold(NamedTuple):
    ids: np.ndarray
    until: float


# Not in the log: `Spend` checks again if a restart has lost a hold.
_holds: "weakref.WeakKeyDictionary[Replica, dict[int, _Hold]]" = weakref.WeakKeyDictionary()


def _live_holds(replica: Replica) -> dict[int, _Hold]:
    now = time.monotonic()
    holds = _holds[replica] = {key: each for key, each in _holds.get(replica, {}).items() if each.until > now}
    return holds


def _uses_left(replica: Replica, ids: np.ndarray) -> np.ndarray:
    records, max_uses = replica.state.records, replica.state.settings.max_uses
    rows = records.table.find(ids)
    left = max_uses - records.uses[rows].astype(np.int64) if max_uses else np.iinfo(np.int64).max
    return np.where(records.present(rows), np.maximum(left, 0), 0)


def hold(replica: Replica, token: int, ids: np.ndarray) -> bool:
    """Keep a use for each of these ids from other samples. False if they have too few left."""
    holds = _live_holds(replica)
    holds.pop(token, None)
    wanted = np.concatenate([ids, *(other.ids[np.isin(other.ids, ids)] for other in holds.values())])
    unique, times = np.unique(wanted, return_counts=True)
    if (times > _uses_left(replica, unique)).any():
        return False
    holds[token] = _Hold(ids, time.monotonic() + _HOLD_SECONDS)
    return True


class Spend(Command[bool]):
    """Count the uses of a draw. False if its hold has lapsed, and another sample has had them."""

    token: int
    drawn: np.ndarray
    units: int

    def run(self, engine: LocalEngine) -> bool:
        replica = engine.replica
        replica.sync()
        if self.token not in _live_holds(replica) and not hold(replica, self.token, self.drawn):
            return False
        del _holds[replica][self.token]
        # A record may have been evicted, deleted or leased since it was drawn. The sample came first.
        unique, times = np.unique(self.drawn, return_counts=True)
        ids = np.repeat(unique, np.minimum(times, _uses_left(replica, unique)))
        return engine.session.count(entries.Use(self.units, ids)) == 0


class LetGo(Command[None]):
    token: int

    def run(self, engine: LocalEngine) -> None:
        _live_holds(engine.replica).pop(self.token, None)
