"""In the actor: what a read would find, without taking anything."""

import contextlib
from typing import NamedTuple

import numpy as np

from rollstore._batches.batch import Batch
from rollstore._engine.interface import Read
from rollstore._engine.local import LocalEngine
from rollstore._engine.replica import RecordsRemoved
from rollstore._format import entries
from rollstore._format.rules.deliveries import stale_rows
from rollstore._format.state.records import DELAYED, LEASED
from rollstore._format.state.selections import Selection, for_lease, for_sample
from rollstore._selection.picking import BuiltInStrategy, Picks, Source
from rollstore.strategies import Fifo, HighestPriority, LeastUsed, Lifo, Prioritized, Uniform

MERGEABLE = (Fifo, Lifo, Uniform, Prioritized, HighestPriority, LeastUsed)


class Bids(NamedTuple):
    """A shard's best units. Across shards the lowest `ranks` win, and among equals the lowest `ties`."""

    ranks: np.ndarray
    ties: np.ndarray
    ids: np.ndarray
    probabilities: np.ndarray | None = None
    weights: np.ndarray | None = None


class Census(NamedTuple):
    available: int  # units
    size: int
    stream: str
    delayed: int
    leased: int
    holds_some: bool
    mass: float = 0.0  # for a random strategy, of all units and of the lightest
    least_mass: float = np.inf
    bids: Bids | None = None


class Chosen(BuiltInStrategy):
    """The units that won with their bids, if they are still free."""

    def __init__(self, bids: Bids, count: int) -> None:
        self._bids = Bids._make(None if values is None else values[:count] for values in bids)

    def _pick(self, source: Source, n: int) -> Picks:
        anchors = source.selection.records.table.find_living(self._bids.ids)
        return Picks(
            anchors[source.selection.eligible(anchors)], self._bids.probabilities, self._bids.weights
        )


def _select(engine: LocalEngine, read: Read, leasing: bool) -> Selection:
    engine.session.catch_up()
    if leasing and read.min_version is not None:
        subscription = engine.reading._subscription(read.subscription)
        if len(stale_rows(engine.replica.state, subscription, read.min_version)):
            claim = entries.Claim(read.subscription, read.unit._leased_as, 0, 0, read.min_version)
            engine.session.commit(claim)
    records, settings = engine.replica.state.records, engine.settings
    if leasing:
        wanted = for_lease(records, engine.reading._subscription(read.subscription))
    else:
        wanted = for_sample(records, read.min_version, settings.max_uses)
    return read.unit._select(records, wanted)  # type: ignore[no-any-return]


def take_census(engine: LocalEngine, read: Read, leasing: bool, with_bids: bool) -> Census:
    """Like any waiting lease, it drops what is stale."""
    with engine.session:
        selection, state = _select(engine, read, leasing), engine.replica.state
        counts = selection.filter.subscription.counts if selection.filter.subscription else None
        held = engine.session.on_record.leases.values()
        census = Census(
            int(selection.count()),
            state.records.count,
            state.stream.status,
            counts[DELAYED] if counts else 0,
            counts[LEASED] if counts else 0,
            any(lease.subscription == read.subscription for lease in held),
        )
        if with_bids and census.available:
            return _with_bids(census, read, engine.reading._source(selection, census.available, leasing))
        return census


def _with_bids(census: Census, read: Read, source: Source) -> Census:
    strategy = read.strategy
    with_replacement = strategy._random and not source.distinct
    picks = strategy._pick(source, 1 if with_replacement else min(read.n, census.available))
    ids = source.selection.records.table.ids[picks.anchors]
    if not strategy._random:
        newest_first = isinstance(strategy, Lifo) or getattr(strategy, "ties", None) == "newest"
        ranks = np.zeros(len(ids))
        if isinstance(strategy, HighestPriority):
            ranks = strategy.decay * source.uses(picks.anchors) - source.priorities(picks.anchors)
        elif isinstance(strategy, LeastUsed):
            ranks = source.uses(picks.anchors)
        return census._replace(bids=Bids(ranks, -ids if newest_first else ids, ids))

    odds = np.broadcast_to(np.asarray(picks.probabilities), len(ids))
    mass, least = float(census.available), 1.0
    if isinstance(strategy, Prioritized):
        index = strategy._index(source)
        mass, least = index.total, index.least
    # If every unit rings after an exponential time at the rate of its mass, the first n of all shards
    # are a draw without replacement from the whole. These are the times at which this shard's picks ring.
    left = mass * np.maximum(1 - odds.cumsum() + odds, np.maximum(odds, 1e-300))
    with np.errstate(over="ignore", divide="ignore"):
        times = (source.rng.exponential(size=len(ids)) / left).cumsum()
    return census._replace(mass=mass, least_mass=least, bids=Bids(times, ids, ids, odds, picks.weights))


def draw(engine: LocalEngine, read: Read) -> Batch | None:
    """A shard's part of a sample, whatever `min_size` is: the client has checked that for the whole."""
    with engine.session, contextlib.suppress(RecordsRemoved):
        selection = _select(engine, read, leasing=False)
        available = int(selection.count())
        if available >= (1 if read.strategy._random else read.n):
            source = engine.reading._source(selection, available, False, read.seed)
            picks = read.strategy._pick(source, read.n)
            return engine.reading._deliver_sample(read, selection, picks)
    return None
