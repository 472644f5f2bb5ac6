"""Reads for one handle: leases, samples, and plain looks at stored records."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from rollstore._base.errors import BackendError, ConfigError, RollstoreError, WaitTimeoutError
from rollstore._base.names import unknown
from rollstore._base.waiting import Deadline
from rollstore._batches.batch import Batch
from rollstore._engine.interface import Read, Steps, T
from rollstore._engine.replica import RecordsRemoved
from rollstore._engine.session import Session
from rollstore._format import entries
from rollstore._format.rules.deliveries import stale_rows
from rollstore._format.state.records import DELAYED, LEASED, READY, Subscription, shown_versions
from rollstore._format.state.selections import Selection, for_lease, for_sample
from rollstore._records.fields import ragged_paths
from rollstore._selection.decision import describe_shortfall, end_of_stream, refuse_hopeless
from rollstore._selection.own_strategy import OwnStrategy
from rollstore._selection.picking import Picks, Source, random_ranks
from rollstore._tables.indexes import USES
from rollstore._tables.table import GONE, NO_ROWS, TableColumn
from rollstore.strategies import Fifo

# Readers that race send spare candidates, so that the slower one does not lose its whole claim.
_CANDIDATES_PER_PICK = 3


class Reading:
    def __init__(self, session: Session, seed: Any) -> None:
        self._session, self._replica = session, session.replica
        self.rng = np.random.default_rng(seed)
        self._uses_column = ("uses", session.handle)

    @property
    def own_uses(self) -> TableColumn:
        """This handle's samples of each record."""
        return self._replica.state.records.table.column(self._uses_column, np.int32)

    def close(self) -> None:
        self._replica.state.records.table.columns.pop(self._uses_column, None)

    def lease(self, read: Read, timeout: float) -> Steps[tuple[Any, Batch]]:
        return self._until(self._try_lease, read, timeout, leasing=True)

    def sample(self, read: Read, timeout: float) -> Steps[Batch]:
        return self._until(self._try_sample, read, timeout, leasing=False)

    def sample_quickly(self, n: int) -> Batch | None:
        """The commonest read in the fewest steps. It gives just what `sample` would."""
        with self._session:
            if self._replica.does_io and not self._rows_are_ranks():  # spares `sample` a round trip
                return None
            self._session.catch_up()
            if not self._rows_are_ranks():
                return None
            table = self._replica.state.records.table
            rows = random_ranks(self.rng, n, table.count) + table.first
            try:
                batch = self._replica.payloads(rows, True)
            except RecordsRemoved:
                return None
            self._count_own_uses(rows)
            self._described(batch, rows, None)._meta["probabilities"] = 1 / table.count
            return batch

    def _rows_are_ranks(self) -> bool:
        """Whether any row from the first to the last may be sampled now, with nobody to tell."""
        records, settings = self._replica.state.records, self._replica.state.settings
        return records.in_a_run and records.count >= (settings.min_size or 1) and not settings.shares_samples

    def _until(
        self, attempt: Callable[[Read, bool], T | int], read: Read, timeout: float, leasing: bool
    ) -> Steps[T]:
        """An attempt gives the result, or else the number of units that there are."""
        deadline, last_try = Deadline(timeout), not timeout
        while True:
            with self._session:
                try:
                    found = attempt(read, last_try)
                except RecordsRemoved:
                    continue
                if not isinstance(found, int):
                    return found
                state, name = self._replica.state, self._session.name
                refuse_hopeless(state, name, read, leasing)

                def describe(waited: float, count: int = found) -> str:
                    return describe_shortfall(
                        self._replica.state, self._session.name, read, count, waited, leasing
                    )

                if last_try:
                    raise WaitTimeoutError(describe(timeout))
                pause = self._session.pause(deadline, describe)
            yield pause
            last_try = not deadline.left

    def _subscription(self, name: str) -> Subscription:
        subscriptions = self._replica.state.records.subscriptions
        if name not in subscriptions:
            raise ConfigError(unknown("subscription", name, subscriptions))
        return subscriptions[name]

    def _try_lease(self, read: Read, last_try: bool) -> tuple[Any, Batch] | int:
        session, unit = self._session, read.unit._leased_as
        if type(read.strategy) is Fifo and unit == "records" and read.min_version is None:
            session.run_timers()
            known = self._replica.state.records.subscriptions.get(read.subscription)
            if known and known.counts[READY] >= read.n:  # the claim catches up anyway: save a round trip
                claim = entries.Claim(read.subscription, unit, read.n, read.n)
                if leased := self._claim(read, claim, None):
                    return leased
        session.catch_up()
        while True:
            state, subscription = self._replica.state, self._subscription(read.subscription)
            if read.min_version is not None and len(stale_rows(state, subscription, read.min_version)):
                session.commit(entries.Claim(read.subscription, unit, 0, 0, read.min_version))
                continue
            selection = read.unit._select(state.records, for_lease(state.records, subscription))
            available, over = selection.count(), state.stream.status != "open"
            least = 1 if over or (read.partial and last_try) else read.n
            if available < least:
                break
            claim, picks = entries.Claim(read.subscription, unit, least, read.n, read.min_version), None
            if type(read.strategy) is not Fifo:
                spare = 1 if isinstance(read.strategy, OwnStrategy) else _CANDIDATES_PER_PICK
                picks = read.strategy._pick(
                    self._source(selection, available, True), min(read.n * spare, available)
                )
                if len(picks.anchors) < least:
                    available = len(picks.anchors)
                    break
                claim.candidates = state.records.table.ids[picks.anchors]
            if leased := self._claim(read, claim, picks):
                return leased
        holds_some = any(held.subscription == read.subscription for held in session.on_record.leases.values())
        if over and not subscription.counts[DELAYED] and (holds_some or not subscription.counts[LEASED]):
            raise end_of_stream(state, session.name)
        return (None, Batch._of({}, 0)) if read.partial and last_try else int(available)

    def _claim(self, read: Read, claim: entries.Claim, picks: Picks | None) -> tuple[int, Batch] | None:
        session = self._session
        number, _ = session.commit(claim)
        held = session.on_record.leases.get(number)
        if held is None:
            return None
        session.leases.add(number)
        session.keep_alive()
        try:
            rows = self._replica.state.records.table.find(held.ids)
            if rows.min() == GONE:
                raise RecordsRemoved
            batch = self._described(self._replica.payloads(rows, cache=False), rows, held.unit_sizes)
        except BaseException as error:
            session.leases.discard(number)
            # Damage counts as a failed delivery, so that max_deliveries can clear it out of the way.
            failed = isinstance(error, RollstoreError) and not isinstance(error, BackendError)
            with contextlib.suppress(BackendError):
                session.commit(entries.GiveBack(number, "failed" if failed else "unseen"))
            raise
        if picks is not None and picks.probabilities is not None and claim.candidates is not None:
            place_of = {record: place for place, record in enumerate(claim.candidates.tolist())}
            places = np.array([place_of.get(record, 0) for record in held.ids[batch.offsets[:-1]].tolist()])
            odds = [
                np.broadcast_to(1.0 if x is None else x, len(place_of))[places]
                for x in (picks.probabilities, picks.weights)
            ]
            _attach_odds(batch, Picks(places, *odds), held.unit_sizes)
        return number, batch

    def _try_sample(self, read: Read, last_try: bool) -> Batch | int:
        session, strategy = self._session, read.strategy
        session.catch_up()
        while True:
            state = self._replica.state
            records, settings = state.records, state.settings
            selection = read.unit._select(records, for_sample(records, read.min_version, settings.max_uses))
            available = selection.count()
            allowed = records.count >= (settings.min_size or 0) and state.ratio_allows_sample()
            if allowed and available >= (1 if strategy._random or type(strategy) is OwnStrategy else read.n):
                picks = strategy._pick(self._source(selection, available, False, read.seed), read.n)
                if len(picks.anchors) == read.n:
                    if (batch := self._deliver_sample(read, selection, picks)) is not None:
                        return batch
                    continue
                available = len(picks.anchors)
            if state.stream.status != "open":
                raise end_of_stream(state, session.name)
            if state.parked and not state.ratio_allows_write():
                # Writers wait for samples that need their next records: let them through.
                session.commit(entries.Use(read.n, NO_ROWS))
                continue
            return int(available)

    def _deliver_sample(self, read: Read, selection: Selection, picks: Picks) -> Batch | None:
        shared = self._replica.state.settings.shares_samples
        rows, unit_sizes = selection.members(picks.anchors)
        batch = read.unit._assemble(selection, rows, self._cached_payloads)
        if not shared:
            self._count_own_uses(rows)
        self._described(batch, rows, unit_sizes)
        _attach_odds(batch, picks, unit_sizes)
        if shared:
            _, places, times = np.unique(rows, return_inverse=True, return_counts=True)
            batch._meta["uses"] = batch.uses + times[places]
            if self._session.commit(entries.Use(read.n, batch.ids.copy()))[1] != 0:
                return None
        return batch  # type: ignore[no-any-return]

    def _count_own_uses(self, rows: np.ndarray) -> None:
        np.add.at(self.own_uses.array(), rows, _ONE)
        self._replica.state.records.indexes.touch(rows, USES)

    def _cached_payloads(self, rows: np.ndarray, only: Any) -> Batch:
        return self._replica.payloads(rows, True, only)

    def _source(self, selection: Selection, available: int, leasing: bool, seed: int | None = None) -> Source:
        max_uses, allowance = self._replica.state.settings.max_uses, None
        if max_uses and not leasing:

            def allowance(anchors: np.ndarray) -> np.ndarray:
                return max_uses - selection.combine(selection.records.uses, anchors, np.maximum).astype(int)  # type: ignore[no-any-return]

        rng = self.rng if seed is None else np.random.default_rng(seed)
        return Source(selection, available, rng, self.own_uses, self._session.handle, leasing, allowance)

    def look(self, find: Callable[[], np.ndarray], cache: bool) -> Batch:
        """The records in the rows that `find` gives, without counting a use."""
        while True:
            rows = find()
            if not len(rows):
                return Batch._of({}, 0)
            with contextlib.suppress(RecordsRemoved):
                return self._described(self._replica.payloads(rows, cache), rows, None)

    def _described(self, batch: Batch, rows: np.ndarray, unit_sizes: np.ndarray | None) -> Batch:
        state = self._replica.state
        records = state.records
        uses = self.own_uses.peek(rows)
        if records.uses.values is not None:
            uses = uses + records.uses.peek(rows)
        meta = batch._meta = {
            "ids": records.table.ids_of(rows),
            "priorities": records.priority.peek(rows),
            "uses": uses,
        }
        if records.version.values is not None:
            meta["versions"] = shown_versions(records.version[rows])
        if records.episodes.number.values is not None:
            meta["episodes"], meta["origins"] = records.episodes.number[rows], self._replica.origin
        if records.groups.in_use:
            groups = records.groups.of(rows)
            meta["groups"] = np.array([group and group.key for group in groups], object)
            meta["group_sizes"] = np.array([group.size if group else 0 for group in groups])
        if unit_sizes is not None:
            batch._offsets = np.concatenate([[0], unit_sizes.cumsum()])
        if state.settings.fields:
            batch._ragged = ragged_paths(batch, state.settings.fields)
        return batch


_ONE = np.int32(1)  # with the column's own dtype, `add.at` takes its fast path


def _attach_odds(batch: Batch, picks: Picks, unit_sizes: np.ndarray | None) -> None:
    for name, values in (("probabilities", picks.probabilities), ("weights", picks.weights)):
        if values is not None:
            spread = unit_sizes is not None and isinstance(values, np.ndarray)
            batch._meta[name] = np.repeat(values, unit_sizes) if spread else values  # type: ignore[arg-type]
