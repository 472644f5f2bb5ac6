"""Iterates over stored records, or over their windows, episodes or groups."""

import itertools
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rollstore._api.cursor import Cursor, Pass, parse_cursor
from rollstore._api.reads import field_names
from rollstore._api.unit_plans import PlannedUnit
from rollstore._base.arguments import whole_number
from rollstore._base.errors import ConfigError
from rollstore._engine.commands import Fetch, FetchUnits, ListAnchors, ListIds
from rollstore._engine.interface import Command, Engine
from rollstore._records.column_set import ColumnSet
from rollstore._selection.read import Read
from rollstore._selection.where import parse_where


class ScanPlan:
    """Holds the ids, 8 bytes a record or unit, and loads one batch at a time."""

    def __init__(
        self,
        batch_size: int,
        shuffle: bool,
        epochs: int | None,
        offset: int,
        shard: Any,
        drop_last: bool,
        seed: Any,
        fields: Any,
        where: Any,
        unit: PlannedUnit | None = None,
        after: Any = None,
    ) -> None:
        self._unit, self._units = unit, "records" if unit is None else unit.unit.leased_as or "windows"
        self._fields, self._where = field_names(fields), parse_where(where)
        self._batch_size = whole_number("batch_size", batch_size)
        self._epochs = None if epochs is None else whole_number("epochs", epochs, least=0)
        self._offset = whole_number("offset", offset, least=0)
        seed = None if seed is None else whole_number("seed", seed, least=0)
        self._shuffle, self._drop_last = shuffle, drop_last
        if shard is not None and (not isinstance(shard, tuple | list) or len(shard) != 2):
            raise ConfigError(f"shard must be (rank, world), got {shard!r}")
        rank, world = shard or (0, 1)
        self._rank, self._world = whole_number("rank", rank, least=0), whole_number("world", world)
        if self._rank >= self._world:
            raise ConfigError(f"shard={shard}: the rank must be below the size of the world")
        if shuffle and offset and seed is None:
            raise ConfigError("resuming a shuffled scan needs the seed of the first one: pass seed=")
        self._after = None if after is None else parse_cursor(after)
        if self._after is not None:
            first, given = self._after.of, (self._units, bool(shuffle), (self._rank, self._world))
            if offset or (first.units, first.shuffle, first.shard) != given:
                raise ConfigError(
                    f"this cursor resumes a scan of {first.units} with shuffle={first.shuffle} and "
                    f"shard={first.shard}: pass the same, and no offset"
                )
        own_seed = secrets.randbits(62) if seed is None else seed
        self._seed: int = own_seed if self._after is None else self._after.of.seed

    def _read(self, seed: int | None) -> Read:
        assert self._unit is not None
        return Read(1, unit=self._unit.unit, seed=seed, fields=self._fields, where=self._where)

    def _fetch(self, ids: np.ndarray, epoch: int) -> Command[ColumnSet]:
        if self._unit is None:
            return Fetch(ids, self._shuffle, self._fields, self._where)
        # What a unit draws follows from the batch's place in the scan, so a resumed scan draws the same.
        rng = np.random.default_rng([self._seed, epoch, ids.item(0)])
        return FetchUnits(ids, self._shuffle, self._read(int(rng.integers(2**62))))

    def _begin(self, engine: Engine) -> Pass:
        ids = engine.execute(ListIds(self._where) if self._unit is None else ListAnchors(self._read(None)))
        return Pass(ids, self._seed, bool(self._shuffle), (self._rank, self._world), self._units)

    def batches(self, engine: Callable[[], Engine]) -> Iterator[tuple[ColumnSet, Cursor]]:
        """It asks for the engine each time, since a fork brings a new one."""
        whole = self._begin(engine()) if self._after is None else self._after.of
        stored = whole.ids
        own, size = stored[self._rank :: self._world], self._batch_size
        # With drop_last every rank gets as many batches, or a collective step would hang.
        per_epoch = len(stored) // self._world // size * size if self._drop_last else len(own)
        if not per_epoch:
            return
        first_epoch, start = divmod(self._offset, per_epoch)
        _, first_epoch, start, given = self._after or Cursor(whole, first_epoch, start, start)
        for epoch in (
            itertools.count(first_epoch) if self._epochs is None else range(first_epoch, self._epochs)
        ):
            seed = [self._seed, epoch, self._rank]
            order = np.random.default_rng(seed).permutation(own) if self._shuffle else own
            found, left, budget = False, order[start:], per_epoch - given
            while len(left) and budget >= (size if self._drop_last else 1):
                parts, lacking = [], size
                while lacking and len(left):  # more than once if some have left meanwhile
                    parts.append(engine().execute(self._fetch(left[:lacking], epoch)))
                    left, lacking = left[lacking:], lacking - parts[-1].unit_count
                batch = parts[0] if len(parts) == 1 else ColumnSet.join(parts)
                budget -= size
                if not lacking or (len(batch) and not self._drop_last):
                    found = True
                    batch = self._unit.finish(batch) if self._unit and self._unit.finish else batch
                    yield batch, Cursor(whole, epoch, len(order) - len(left), per_epoch - budget)
            if not found and not start:
                return
            start = given = 0
