"""What the client of several shards asks each of them, besides the ordinary calls."""

import contextlib
from typing import NamedTuple

import numpy as np

from rollstore._base.errors import FullError
from rollstore._engine.interface import Command
from rollstore._engine.local import LocalEngine
from rollstore._engine.replica import RecordsRemoved
from rollstore._format.rules import room
from rollstore._format.state.budgets import unit_lengths
from rollstore._records.column_set import ColumnSet
from rollstore._records.numbering import whole_ids
from rollstore._selection.decision import Status, least_units
from rollstore._selection.picking import Picker, Picks, Source
from rollstore._selection.read import Read
from rollstore._sharding import uses


class RankedPicks(NamedTuple):
    """A shard's best units. Across shards the lowest `ranks` win, and among equals the lowest `ties`."""

    ranks: np.ndarray
    ties: np.ndarray
    ids: np.ndarray
    probabilities: np.ndarray | None
    weights: np.ndarray | None
    lengths: np.ndarray | None = None  # with a budget, [units, fields]


class ShardStatus(NamedTuple):
    status: Status
    picks: RankedPicks | None = None
    mass: float = 0.0  # for a random strategy, of all units and of the lightest
    least_mass: float = np.inf
    limits_uses: bool = False


class Chosen(Picker, frozen=True):
    """The first `count` of a shard's ranked picks, if they are still free."""

    picks: RankedPicks
    count: int

    def pick(self, source: Source, n: int) -> Picks:
        first = RankedPicks._make(None if values is None else values[: self.count] for values in self.picks)
        anchors = source.selection.records.table.find_living(first.ids)
        return Picks(anchors[source.selection.eligible(anchors)], first.probabilities, first.weights)


class Survey(Command[ShardStatus]):
    """What a read would find, without taking anything. Like any waiting lease, it skips what is stale."""

    read: Read
    shard: int
    shards: int

    def run(self, engine: LocalEngine) -> ShardStatus:
        read, picker = self.read, self.read.picker
        engine.session.catch_up()
        selection, status = engine.reading.survey(read)
        if not status.available:
            return ShardStatus(status)
        source = engine.reading.source(read, selection, status.available)
        limits_uses = source.allowance is not None
        if read.may_repeat and not limits_uses:
            return ShardStatus(status, None, *picker.masses(source))
        picks = picker.pick(source, read.n if read.may_repeat else min(read.n, status.available))
        ids = selection.records.table.ids[picks.anchors]
        odds = None if picks.probabilities is None else np.broadcast_to(picks.probabilities, len(ids))
        lengths = unit_lengths(selection, picks.anchors, dict(read.budget)) if read.budget else None
        keys = picker.merge_keys(source, picks, whole_ids(ids, self.shard, self.shards))
        ranked = RankedPicks(*keys, ids, odds, picks.weights, lengths)
        return ShardStatus(status, ranked, *picker.masses(source), limits_uses)


class Draw(Command[ColumnSet | None]):
    """A shard's part of a sample, whatever `min_size` is: the client has checked that for the whole."""

    read: Read
    token: int | None = None  # under `max_uses`, that of the hold on its uses

    def run(self, engine: LocalEngine) -> ColumnSet | None:
        read, reading = self.read, engine.reading
        engine.session.catch_up()
        selection, status = reading.survey(read)
        status.min_size = 0
        if (self.token is None) != (engine.settings.max_uses is None):  # reconfigured since the survey
            return None
        if status.available if self.token is not None else least_units(read, status, last_try=False):
            with contextlib.suppress(RecordsRemoved):
                picks = read.picker.pick(reading.source(read, selection, status.available), read.n)
                if len(picks.anchors) < read.n:
                    return None
                if self.token is None:
                    return reading.deliver_sample(read, selection, picks)
                batch = reading.load_sample(read, selection, picks)
                if uses.hold(engine.replica, self.token, batch.metadata("ids").copy()):
                    return batch
        return None


class Holds(Command[bool]):
    """Whether the handle still has all these leases."""

    leases: list[int]

    def run(self, engine: LocalEngine) -> bool:
        engine.replica.sync()
        return engine.session.on_record.leases.keys() >= set(self.leases)


class HasRoom(Command[bool]):
    """Whether a write of this size would now be answered without waiting."""

    usage: room.Usage
    key: int | str | None

    def run(self, engine: LocalEngine) -> bool:
        engine.session.catch_up()
        state, usage = engine.replica.state, self.usage
        records, settings = state.records, state.settings
        if self.key in state.recent_keys or state.stream.status == "ended":
            return True
        if room.excess(settings, usage):
            raise FullError(
                f"{usage.records:,} records of {usage.bytes:,} bytes can never fit in "
                f"{engine.session.name!r}. Nothing was written."
            )
        unread = 1 - records.consumed / max(records.count, 1)  # consumed records make room
        held = (records.count, records.bytes, records.group_count)
        added = (usage.records, usage.bytes, usage.groups)
        after = room.Usage(*(round(unread * now) + more for now, more in zip(held, added, strict=True)))
        return settings.on_full == "evict" or not (state.parked or room.excess(settings, after))
