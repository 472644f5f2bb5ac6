"""Reads for one handle: leases, samples, and plain looks at stored records."""

import contextlib
import functools
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from rollstore._base.errors import BackendError, ConfigError, RollstoreError
from rollstore._base.names import unknown
from rollstore._base.waiting import Deadline, Steps
from rollstore._engine.claims import (
    CANDIDATES_PER_PICK,
    check_fields,
    check_lengths,
    claim_of,
    cut_to_budget,
    plain_claim_of,
)
from rollstore._engine.describing import describe_all
from rollstore._engine.interface import Found
from rollstore._engine.replica import RecordsRemoved
from rollstore._engine.session import Session
from rollstore._engine.stalls import why_read_waits
from rollstore._engine.stats import figures_of
from rollstore._format import entries
from rollstore._format.entries_2 import Skip
from rollstore._format.rules.deliveries import stale_rows
from rollstore._format.state import budgets
from rollstore._format.state.records import Records, shown_versions
from rollstore._format.state.selections import Filter, GroupSelection, Selection, for_lease
from rollstore._format.state.subscriptions import READY
from rollstore._format.state.variety import for_judging, uniform_groups
from rollstore._kernels import kernels
from rollstore._records.column_set import ColumnSet, Metadata, no_records
from rollstore._records.fields import ragged_paths
from rollstore._records.projection import Fields, projected, top_level
from rollstore._selection.decision import Status, explain, gives_up, least_units, needs_episodes, status_of
from rollstore._selection.picking import Picks, Source, random_ranks
from rollstore._selection.read import Read
from rollstore._selection.sampling import for_sample, usable
from rollstore._selection.units import Unit, WholeGroups
from rollstore._selection.where import Condition, Where, check_indexed, matcher, narrowed
from rollstore._tables.indexes import USES
from rollstore._tables.table import GONE, NO_ROWS, TableColumn


class Reading:
    """But for `read` and `plain_sample`, the caller is inside the session."""

    def __init__(self, session: Session, seed: Any) -> None:
        self._session, self._replica = session, session.replica
        self.rng = np.random.default_rng(seed)
        self._uses_column = ("uses", session.handle)

    @property
    def own_uses(self) -> TableColumn:
        """This handle's samples of each record."""
        return self._replica.state.records.table.local_column(self._uses_column, np.int32)

    def close(self) -> None:
        self._replica.state.records.table.local_columns.pop(self._uses_column, None)

    def read(self, read: Read, timeout: float) -> Steps[Found]:
        session, deadline, last_try = self._session, None, not timeout
        while True:
            with session:
                found = self.attempt(read, last_try)
                if isinstance(found, Found):
                    return found
                describe = functools.partial(self.why_it_waits, read, found)
                if gives_up(read, found, session.name, timeout if last_try else None, describe):
                    return Found(None, no_records())
                deadline = deadline or Deadline(timeout)
                pause = session.pause(deadline, describe)
            yield pause
            last_try = not deadline.left

    def why_it_waits(self, read: Read, status: Status, waited: float) -> str:
        figures = figures_of(self._session, with_episodes=needs_episodes(read))
        return explain(read, status, self._session.name, waited) + why_read_waits(figures, read)

    def attempt(self, read: Read, last_try: bool) -> Found | Status:
        """Serve the read if that is possible now. Otherwise say what there is."""
        while True:
            try:
                return self._try_lease(read, last_try) if read.leasing else self._try_sample(read)
            except RecordsRemoved:
                continue

    def survey(self, read: Read) -> tuple[Selection, Status]:
        """What the read may pick from now. For a lease, it first skips what is stale or uniform."""
        while True:
            if read.where or read.leasing or self._replica.state.undescribed:
                self.prepare_notes(read.where)
            name = read.subscription
            wanted = self._for_sample(read) if name is None else self._for_lease(read, name)
            state = self._replica.state
            check_fields(read, state.settings.indexed)
            if name is None or read.varied is None or not self._drop_uniform(read, name, read.varied):
                break
        selection = read.unit.select(state.records, wanted, usable(state.records, read.min_version))
        status = status_of(state, self._session.handle, read, int(selection.count()))
        if budget := dict(read.budget):
            if read.where or not read.picker.oldest_first:  # a claim that names its candidates ignores them
                selection.filter.budget_ends = None
            anchors, status.fills_budget = budgets.oldest_within(selection, budget, read.n)
            check_lengths(selection, anchors, budget)
        return selection, status

    def _drop_uniform(self, read: Read, subscription: str, field: str) -> bool:
        """Even while the read waits, or they would fill the buffer. Returns whether there were any."""
        records = self._replica.state.records
        judged = for_judging(records, records.subscriptions[subscription], field)
        judged = narrowed(judged, records, read.where) if read.where else judged
        if not len(anchors := uniform_groups(GroupSelection(records, judged), field)):
            return False
        claim = claim_of(read, 0, 0)
        claim.candidates = records.table.ids[anchors] if read.where else None
        self._session.commit(claim)
        return True

    def prepare_notes(self, where: Where) -> None:
        """Make sure that every record can be tested by these conditions."""
        describe_all(self._session)
        check_indexed(where, self._replica.state.settings.indexed)

    def _for_sample(self, read: Read) -> Filter:
        state = self._replica.state
        wanted = for_sample(state.records, read.min_version, state.settings.max_uses)
        return narrowed(wanted, state.records, read.where) if read.where else wanted

    def _for_lease(self, read: Read, name: str) -> Filter:
        while True:
            state, records = self._replica.state, self._replica.state.records
            if (subscription := records.subscriptions.get(name)) is None:
                raise ConfigError(unknown("subscription", name, records.subscriptions))
            check_indexed(read.where, state.settings.indexed)
            stale = (
                NO_ROWS if read.min_version is None else stale_rows(records, subscription, read.min_version)
            )
            if not read.where:
                if not len(stale):
                    return for_lease(records, subscription)
                self._session.commit(plain_claim_of(read, 0, 0))
            elif state.format > 1 and len(stale := stale[matcher(records, read.where)(stale)]):
                self._session.commit(Skip(name, records.table.ids[stale]))
            else:  # format 1 can skip only all stale records or none, and a read must not upgrade it
                fresh = (
                    ()
                    if state.format > 1 or read.min_version is None
                    else [Condition("_version", "fresh", (read.min_version,))]
                )
                return narrowed(for_lease(records, subscription), records, Where((*read.where, *fresh)))

    def source(self, read: Read, selection: Selection, available: int) -> Source:
        max_uses, allowance = self._replica.state.settings.max_uses, None
        if max_uses and not read.leasing:

            def allowance(anchors: np.ndarray) -> np.ndarray:
                return max_uses - selection.combine(selection.records.uses, anchors, np.maximum).astype(int)  # type: ignore[no-any-return]

        rng = self.rng if read.seed is None else np.random.default_rng(read.seed)
        distinct, indexed = read.leasing or read.distinct, self._replica.state.settings.indexed
        return Source(
            selection, available, rng, self.own_uses, self._session.handle, distinct, allowance, indexed
        )

    def _try_lease(self, read: Read, last_try: bool) -> Found | Status:
        session, picker = self._session, read.picker
        plain = Read(read.n, picker, read.unit, None, read.subscription, read.partial, fields=read.fields)
        if read == plain and picker.oldest_first:
            session.run_timers()
            # The claim catches up anyway, so save a round trip.
            if self._has_enough(read) and (found := self._claim(read, claim_of(read, read.n, read.n), None)):
                return found
        session.catch_up()
        while True:
            selection, status = self.survey(read)
            if not (least := least_units(read, status, last_try)):
                return status
            claim, picks = claim_of(read, least, read.n), None
            if read.where or not picker.oldest_first:
                most = min(read.n * (1 if picker.sees_all else CANDIDATES_PER_PICK), status.available)
                picks = picker.pick(self.source(read, selection, status.available), most)
                if read.budget:
                    picks, status.fills_budget = cut_to_budget(selection, picks, dict(read.budget))
                if len(picks.anchors) < least and not status.fills_budget:
                    status.available = len(picks.anchors)
                    return status
                claim.candidates = selection.records.table.ids[picks.anchors]
            if found := self._claim(read, claim, picks):
                return found

    def _has_enough(self, read: Read) -> bool:
        """For a plain lease of the oldest, if that is quick to tell."""
        records = self._replica.state.records
        if (subscription := records.subscriptions.get(read.subscription or "")) is None:
            return False
        if read.unit == WholeGroups():
            groups = GroupSelection(records, for_lease(records, subscription))
            return (
                subscription.counts[READY] >= read.n and groups.first_ready(subscription, read.n) is not None
            )
        return read.unit == Unit() and subscription.counts[READY] >= read.n

    def _claim(self, read: Read, claim: entries.Claim, picks: Picks | None) -> Found | None:
        session = self._session
        lease, _ = session.commit(claim)
        held = session.on_record.leases.get(lease)
        if held is None:
            return None
        session.leases.add(lease)
        session.keep_alive()
        try:
            rows = self._replica.state.records.table.find(held.ids)
            if rows.min() == GONE or (read.where and not self._still_match(read.where, rows)):
                raise RecordsRemoved
            batch = self._described(self._gather(rows, read.fields, cache=False), rows, held.unit_sizes)
        except BaseException as error:
            session.leases.discard(lease)
            # Damage counts as a failed delivery, so that max_deliveries can clear it out of the way.
            failed = isinstance(error, RollstoreError) and not isinstance(error, BackendError)
            with contextlib.suppress(BackendError):
                session.commit(entries.GiveBack(lease, "failed" if failed else "unseen"))
            raise
        if picks is not None and picks.probabilities is not None and claim.candidates is not None:
            index_of = {record: index for index, record in enumerate(claim.candidates.tolist())}
            won = np.array([index_of.get(first, 0) for first in held.ids[batch.unit_offsets()[:-1]].tolist()])
            odds = [
                np.broadcast_to(1.0 if x is None else x, len(index_of))[won]
                for x in (picks.probabilities, picks.weights)
            ]
            _attach_odds(batch, Picks(won, *odds), held.unit_sizes)
        return Found(lease, batch)

    def _still_match(self, where: Where, rows: np.ndarray) -> bool:
        """An update may have landed between the pick and the claim."""
        check_indexed(where, self._replica.state.settings.indexed)
        return bool(matcher(self._replica.state.records, where)(rows).all())

    def _gather(self, rows: np.ndarray, fields: Fields, cache: bool) -> ColumnSet:
        return projected(self._replica.gather(rows, top_level(fields), cache), fields)

    def _try_sample(self, read: Read) -> Found | Status:
        session = self._session
        session.catch_up()
        while True:
            selection, status = self.survey(read)
            if least_units(read, status, last_try=False):
                picks = read.picker.pick(self.source(read, selection, status.available), read.n)
                if len(picks.anchors) == read.n:
                    return Found(None, self.deliver_sample(read, selection, picks))
                status.available = len(picks.anchors)
            state = self._replica.state
            if status.stream != "open" or not state.parked or state.ratio_allows_write():
                return status
            # Writers wait for samples that need their next records, so let them through.
            session.commit(entries.Use(read.n, NO_ROWS))

    def plain_sample(self, n: int) -> ColumnSet | None:
        """The commonest read in the fewest steps. It gives just what `read` would, or else None."""
        session, replica = self._session, self._replica
        if replica.does_io or replica.flush_stage or session.closed or session.timers_are_due():
            with session:
                if replica.does_io and not self._rows_are_ranks():  # spares `read` a round trip
                    return None
                session.catch_up()
                return self._draw_any_rows(n)
        # Nothing here changes the buffer, so signals need not wait, which would cost a tenth of the time.
        # If a
        # handler changes it meanwhile, the result is thrown away.
        with replica.lock:
            changes = replica.changes.count
            try:
                replica.sync()
                batch = None if replica.flush_stage else self._draw_any_rows(n)
            except Exception:
                if replica.changes.count == changes:
                    raise
            return batch if replica.changes.count == changes else None

    def _draw_any_rows(self, n: int) -> ColumnSet | None:
        if not self._rows_are_ranks():
            return None
        table = self._replica.state.records.table
        rows = random_ranks(self.rng, n, table.count, table.first)
        try:
            batch = self._replica.gather(rows, None, True)
        except RecordsRemoved:
            return None
        self._count_own_uses(rows)
        self._described(batch, rows, None).meta.probabilities = 1 / table.count
        return batch

    def _rows_are_ranks(self) -> bool:
        """Whether any row from the first to the last may be sampled now, with nobody to tell."""
        records, settings = self._replica.state.records, self._replica.state.settings
        return records.in_a_run and records.count >= (settings.min_size or 1) and not settings.shares_samples

    def deliver_sample(self, read: Read, selection: Selection, picks: Picks) -> ColumnSet:
        """Load the picks and count their use. May raise RecordsRemoved."""
        batch = self.load_sample(read, selection, picks)
        shared = self._replica.state.settings.shares_samples
        if shared and self._session.count(entries.Use(read.n, batch.metadata("ids").copy())) != 0:
            raise RecordsRemoved
        return batch

    def load_sample(self, read: Read, selection: Selection, picks: Picks) -> ColumnSet:
        """As `deliver_sample`, but it leaves to the caller the uses that count for all handles."""
        shared = self._replica.state.settings.shares_samples
        rows, unit_sizes = selection.members(picks.anchors)
        rng = self.rng if read.seed is None else np.random.default_rng([read.seed, 1])
        batch = self._assembled(read, selection, rows, True, rng)
        if not shared:
            self._count_own_uses(rows)
        self._described(batch, rows, unit_sizes)
        _attach_odds(batch, picks, unit_sizes)
        if shared:
            _, indices, times = np.unique(rows, return_inverse=True, return_counts=True)
            batch.meta.uses = batch.metadata("uses") + times[indices]
        return batch

    def _count_own_uses(self, rows: np.ndarray) -> None:
        self._replica.state.records.indexes.touch(rows, USES)  # first, in case Ctrl-C comes between the two
        kernels.count_uses(self.own_uses.array(), rows)

    def look(self, find: Callable[[Records], np.ndarray], cache: bool, fields: Fields = None) -> ColumnSet:
        """The records in the rows that `find` gives, without counting a use."""
        while len(rows := find(self._replica.state.records)):
            with contextlib.suppress(RecordsRemoved):
                return self._described(self._gather(rows, fields, cache), rows, None)
        return no_records()

    def units_to_scan(self, read: Read) -> Selection:
        """A scan sees records however often they were used."""
        self._replica.sync()
        if read.where or read.varied is not None:
            self.prepare_notes(read.where)
        records = self._replica.state.records
        check_fields(read, self._replica.state.settings.indexed)
        wanted = for_sample(records, None, None)
        wanted = narrowed(wanted, records, read.where) if read.where else wanted
        return read.unit.select(records, wanted, records.visible)

    def look_at_units(self, read: Read, anchor_ids: np.ndarray, cache: bool) -> ColumnSet:
        """Those of the units that are still whole, without counting a use."""
        while True:
            selection = self.units_to_scan(read)
            anchors = selection.records.table.find_living(anchor_ids)
            if not len(anchors := anchors[selection.eligible(anchors)]):
                return no_records()
            rows, unit_sizes = selection.members(anchors)
            with contextlib.suppress(RecordsRemoved):
                batch = self._assembled(read, selection, rows, cache, np.random.default_rng(read.seed))
                return self._described(batch, rows, unit_sizes)

    def _assembled(
        self, read: Read, selection: Selection, rows: np.ndarray, cache: bool, rng: np.random.Generator
    ) -> ColumnSet:
        def gather(some: np.ndarray, fields: Container[str] | None) -> ColumnSet:
            return self._replica.gather(some, fields, cache)

        if read.unit.leased_as is not None:  # records, groups and episodes take one gather
            return read.unit.assemble(selection, rows, gather, read.fields, rng)
        with self._replica.payloads.one_read():
            return read.unit.assemble(selection, rows, gather, read.fields, rng)

    def _described(self, batch: ColumnSet, rows: np.ndarray, unit_sizes: np.ndarray | None) -> ColumnSet:
        state = self._replica.state
        records = state.records
        uses = self.own_uses.peek(rows)
        if records.uses.values is not None:
            uses = uses + records.uses.peek(rows)
        meta = batch.meta = Metadata(
            records.table.ids_of(rows), records.priority.peek(rows), uses=uses, step_ids=batch.meta.step_ids
        )
        if records.version.values is not None:
            meta.versions = shown_versions(records.version[rows])
        if records.episodes.id_of.values is not None:
            meta.episodes, meta.origins = records.episodes.id_of[rows], self._replica.origin
            meta.steps, meta.previous_steps = records.table.ids_of(rows), records.episodes.previous[rows]
        if records.groups.in_use:
            meta.groups, meta.group_sizes = records.groups.keys_and_sizes(rows)
        if unit_sizes is not None:
            batch.offsets = np.concatenate([[0], unit_sizes.cumsum()])
        if state.settings.fields:
            batch.ragged = ragged_paths(batch, state.settings.fields)
        return batch


def _attach_odds(batch: ColumnSet, picks: Picks, unit_sizes: np.ndarray | None) -> None:
    def for_each_record(values: Any) -> Any:
        return (
            np.repeat(values, unit_sizes)
            if unit_sizes is not None and isinstance(values, np.ndarray)
            else values
        )

    batch.meta.probabilities, batch.meta.weights = map(for_each_record, (picks.probabilities, picks.weights))
