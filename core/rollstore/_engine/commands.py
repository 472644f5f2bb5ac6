"""The operations that never wait. Each says what it does on one buffer, and how shards share it."""

from typing import Any, ClassVar, Self

import msgspec
import numpy as np

from rollstore._base.errors import ConfigError
from rollstore._base.names import unknown
from rollstore._base.waiting import T
from rollstore._config import shares
from rollstore._engine import snapshots, updating
from rollstore._engine.describing import describe_all
from rollstore._engine.interface import Change, Command
from rollstore._engine.local import LocalEngine
from rollstore._engine.set_aside import reasons_of
from rollstore._engine.stats import merged_stats, stats_of
from rollstore._format import entries, entries_2
from rollstore._format.state.dropping import AsideReason
from rollstore._format.state.records import Records
from rollstore._format.state.state import Refusal
from rollstore._records.column_set import ColumnSet
from rollstore._records.moments import Moments, merged
from rollstore._records.projection import Fields
from rollstore._selection.read import Read
from rollstore._selection.where import EVERYTHING, Where, matcher
from rollstore._tables.table import NO_ROWS


class _AboutRecords(Command[T]):
    """Goes only to the shards that hold these records."""

    ids: np.ndarray

    def for_shards(self, shards: int) -> dict[int, Command[T]]:
        own_ids, owners = np.divmod(self.ids, shards)
        return {
            shard: msgspec.structs.replace(self.part(owners == shard), ids=own_ids[owners == shard])
            for shard in np.unique(owners).tolist() or [0]
        }

    def part(self, mask: np.ndarray) -> Self:
        """With what else it has for each record cut down to the mask."""
        return self


class UpdatePriorities(_AboutRecords[None]):
    priorities: np.ndarray
    locks_itself: ClassVar[bool] = True

    def run(self, engine: LocalEngine) -> None:
        engine.prioritize(self.ids, self.priorities)

    def part(self, mask: np.ndarray) -> Self:
        return msgspec.structs.replace(self, priorities=self.priorities[mask])


class Delete(_AboutRecords[int]):
    def run(self, engine: LocalEngine) -> int:
        return engine.session.count(entries.Delete(self.ids))

    def merged(self, results: list[int]) -> int:
        return sum(results)


class Requeue(Delete):
    def run(self, engine: LocalEngine) -> int:
        return engine.session.count(entries.Requeue(self.ids))


class Update(Command[int]):
    change: Change
    only_check: bool = False

    def run(self, engine: LocalEngine) -> int:
        if self.only_check:
            return len(updating.plan(engine.replica, engine.limits, self.change)[0].ids)
        return updating.apply(engine.session, engine.limits, self.change)

    def for_shards(self, shards: int) -> dict[int, Command[int]]:
        return {
            shard: Update(part, self.only_check) for shard, part in self.change.for_shards(shards).items()
        }

    def rehearsal(self) -> Command[int] | None:
        return None if self.only_check else Update(self.change, only_check=True)

    def merged(self, results: list[int]) -> int:
        return sum(results)


class Mark(Command[None]):
    name: str
    subscription: str

    def run(self, engine: LocalEngine) -> None:
        _check_mark(engine, self.subscription, None)
        if engine.session.count(entries_2.Mark(self.subscription, self.name)) == Refusal.VOID:
            _check_mark(engine, self.subscription, None)


class Unmark(Command[bool]):
    name: str

    def run(self, engine: LocalEngine) -> bool:
        return (
            engine.current_state().records.has_marks and engine.session.count(entries_2.Unmark(self.name)) > 0
        )

    def merged(self, results: list[bool]) -> bool:
        return any(results)


class Rewind(Command[int]):
    name: str | None
    subscription: str
    max_version: int | None
    only_check: bool = False

    def run(self, engine: LocalEngine) -> int:
        entry = entries_2.Rewind(self.subscription, self.name, self.max_version)
        while True:
            _check_mark(engine, self.subscription, self.name)
            if (count := 0 if self.only_check else engine.session.count(entry)) != Refusal.VOID:
                return count

    def rehearsal(self) -> Command[int] | None:
        return None if self.only_check else msgspec.structs.replace(self, only_check=True)

    def merged(self, results: list[int]) -> int:
        return sum(results)


def _check_mark(engine: LocalEngine, subscription: str, name: str | None) -> None:
    subscriptions = engine.current_state().records.subscriptions
    if subscription not in subscriptions:
        raise ConfigError(unknown("subscription", subscription, subscriptions))
    names = marks.serials if (marks := subscriptions[subscription].marks) else {}
    if name is not None and name not in names:
        known = ", ".join(map(repr, names)) or "none"
        raise ConfigError(f"the subscription {subscription!r} has no mark {name!r}; it has {known}")


def _catch_up_for(engine: LocalEngine, where: Where) -> None:
    engine.replica.sync()
    if where:
        engine.reading.prepare_notes(where)


def _matching(records: Records, rows: np.ndarray, where: Where) -> np.ndarray:
    return rows[matcher(records, where)(rows)] if where else rows


class Fetch(_AboutRecords[ColumnSet]):
    """Those of the records that are still stored, without counting a use."""

    cache: bool
    fields: Fields = None
    where: Where = EVERYTHING

    def run(self, engine: LocalEngine) -> ColumnSet:
        _catch_up_for(engine, self.where)
        return engine.reading.look(self._rows, self.cache, self.fields)

    def _rows(self, records: Records) -> np.ndarray:
        return _matching(records, records.find_present(self.ids), self.where)

    def merged(self, results: list[ColumnSet]) -> ColumnSet:
        joined = ColumnSet.join(results)
        found = joined.metadata("ids")
        order = np.argsort(found)
        return joined.take(order[found.searchsorted(self.ids[np.isin(self.ids, found)], sorter=order)])


class ListSetAside(Command[ColumnSet]):
    reason: AsideReason | None = None
    fields: Fields = None

    def run(self, engine: LocalEngine) -> ColumnSet:
        def find(records: Records) -> np.ndarray:
            rows = records.set_aside_rows()
            return rows if self.reason is None else rows[reasons_of(records, rows) == self.reason]

        engine.session.catch_up()
        batch, records = engine.reading.look(find, False, self.fields), engine.replica.state.records
        if batch.length:
            batch.meta.reasons = reasons_of(records, records.table.find(batch.metadata("ids")))
        return batch

    def merged(self, results: list[ColumnSet]) -> ColumnSet:
        return ColumnSet.join(results)


class ListIds(Command[np.ndarray]):
    """Of the records that a scan sees, oldest first."""

    where: Where = EVERYTHING

    def run(self, engine: LocalEngine) -> np.ndarray:
        _catch_up_for(engine, self.where)
        records = engine.replica.state.records
        rows = records.table.living()
        rows = rows[records.visible(rows)]
        return records.table.ids[_matching(records, rows, self.where)]  # type: ignore[no-any-return]

    def merged(self, results: list[np.ndarray]) -> np.ndarray:
        return np.sort(np.concatenate(results))


class ListAnchors(Command[np.ndarray]):
    """The id of the first record of each unit that a scan sees, oldest first."""

    read: Read

    def run(self, engine: LocalEngine) -> np.ndarray:
        selection = engine.reading.units_to_scan(self.read)
        return selection.records.table.ids[selection.nth(np.arange(selection.count()))]  # type: ignore[no-any-return]

    def merged(self, results: list[np.ndarray]) -> np.ndarray:
        return np.sort(np.concatenate(results))


class FetchUnits(_AboutRecords[ColumnSet]):
    """Those of the units with these anchors that are still whole, without counting a use."""

    cache: bool
    read: Read

    def run(self, engine: LocalEngine) -> ColumnSet:
        return engine.reading.look_at_units(self.read, self.ids, self.cache)

    def merged(self, results: list[ColumnSet]) -> ColumnSet:
        joined, order = ColumnSet.join(results), np.argsort(self.ids)
        firsts = joined.metadata("ids")[joined.unit_offsets()[:-1]]
        asked = order[self.ids.searchsorted(firsts, side="right", sorter=order) - 1]
        return joined.take_units(np.argsort(asked, kind="stable"))


class ListPresent(ListIds):
    """Also of the records that are set aside."""

    def run(self, engine: LocalEngine) -> np.ndarray:
        records = engine.current_state().records
        rows = records.table.living()
        return records.table.ids[rows[records.present(rows)]]  # type: ignore[no-any-return]


class Summarize(Command[Moments | None]):
    field: str
    where: Where = EVERYTHING
    slow: ClassVar[bool] = True

    def run(self, engine: LocalEngine) -> Moments | None:
        return engine.summaries.moments(self.field, self.where)

    def merged(self, results: list[Moments | None]) -> Moments | None:
        return merged(results, self.field)


class ListEvictions(ListIds):
    """What this handle's writes have evicted since it last asked. The first time, it starts the list."""

    def run(self, engine: LocalEngine) -> np.ndarray:
        lists, handle = engine.replica.evicted, engine.session.handle
        evicted, lists[handle] = lists.get(handle, []), []
        return np.concatenate([NO_ROWS, *evicted])


class Size(Command[int]):
    locks_itself: ClassVar[bool] = True

    def run(self, engine: LocalEngine) -> int:
        return engine.size()

    def merged(self, results: list[int]) -> int:
        return sum(results)


class Stats(Command[dict[str, Any]]):
    def run(self, engine: LocalEngine) -> dict[str, Any]:
        engine.replica.sync()
        return stats_of(engine.session)

    def merged(self, results: list[dict[str, Any]]) -> dict[str, Any]:
        return merged_stats(results)


class Reconfigure(Command[None]):
    changes: dict[str, Any]

    def run(self, engine: LocalEngine) -> None:
        state = engine.current_state()
        while engine.session.count(entries.Configure(state.revision, state.settings.changed(self.changes))):
            state = engine.replica.state  # another handle changed the settings first
        describe_all(engine.session)

    def for_shards(self, shards: int) -> dict[int, Command[None]]:
        return dict.fromkeys(range(shards), Reconfigure(shares.share_of(self.changes, shards)))


class Compact(Command[None]):
    def run(self, engine: LocalEngine) -> None:
        engine.replica.sync()
        engine.replica.compact(engine.session.header)


class SaveSnapshot(Command[None]):
    path: str
    slow: ClassVar[bool] = True

    def run(self, engine: LocalEngine) -> None:
        snapshots.save(engine.session, engine.reading, self.path)
