"""Serves the training loop of a private buffer from compiled code: write, sample, update the priorities.

Storing a write costs far more than sampling it. So a preview copies staged records to where they will be
stored, and samples as if they were. Before any other call it closes, and the rules of the log store those
records as ever. It gives just what the general read would, or else nothing.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from rollstore._base.errors import RecordError
from rollstore._engine.private import PrivateReplica
from rollstore._engine.reading import Reading
from rollstore._engine.recipes import UNITS, Outline, outline_of, selection_of
from rollstore._engine.session import Session
from rollstore._engine.stage import Staging
from rollstore._engine.stage_columns import StageColumns
from rollstore._format.state.records import shown_versions
from rollstore._format.state.state import State
from rollstore._kernels import compiled
from rollstore._payloads.pools import PlainPool
from rollstore._records.column_set import ColumnSet, Metadata
from rollstore._records.columns import Column
from rollstore._records.flags import END_FLAGS
from rollstore._selection.pickers import ByMass, EvenOdds
from rollstore._selection.read import Read
from rollstore._tables.indexes import PRIORITY, USES
from rollstore._tables.trees import Tree

_native: Any = compiled
_MOST_PLANS = 8
_MOST_NOTED = 512  # arrays of rows, which other indexes have yet to hear of


class _Plan(NamedTuple):
    """A prepared read, for any `n` and `beta`."""

    read: Read
    outline: Outline
    recipe: Any
    odds: Any


class _OpenPreview:
    def __init__(self, state: State, pool: PlainPool, reading: Reading) -> None:
        self._state, self._pool, self._reading = state, pool, reading
        self.plans: dict[Hashable, _Plan] = {}
        self.used: dict[Hashable, Read] = {}
        records, table = state.records, state.records.table
        self._trees: list[Tree] = [] if records.priority.values is None else [records.largest_priorities()]
        self._odds: dict[Tree, Any] = {}
        self.shift, episodes = state.next_id - table.end, records.episodes
        links = episodes.id_of.values, episodes.previous.values, episodes.following.values
        self.ring = _native.Ring(
            reading.rng,
            slice(table.first, table.end),
            self.shift,
            state.settings.capacity or 0,
            state.settings.min_size or 1,
            pool.slots,
            reading.own_uses.array(),
            records.priority.values,
            records.version.values,
            None if links[0] is None else links,
            self._trees[0] if self._trees else None,
        )

    def prepare(self, key: Hashable, read: Read, outline: Outline) -> None:
        selection, picker = selection_of(read, self._state.records), read.picker
        tree: Tree | None = None
        masses: tuple[float, ...] = ()
        if isinstance(picker, ByMass):
            tree = picker.tree(self._reading.source(read, selection, 0))
            masses = picker.alpha, picker.eps, picker.largest_base
        elif outline.length > 1:
            tree = selection.ranks()
        if tree is not None and tree not in self._odds:
            self._odds[tree] = _native.Odds(tree, outline.length, not outline.folds, *masses)
            self.ring.keep(self._odds[tree])
            self._trees.append(tree)
        self.plans[key] = _Plan(read, outline, outline.recipe(self._pool.columns), tree and self._odds[tree])

    def follow(self, stage: StageColumns | None, handle: int) -> None:
        """After the last `prepare`."""
        records, columns, capacity = self._state.records, self._pool.columns, self._state.settings.capacity
        others = records.indexes.dependencies(besides=self._trees)
        self.ring.note_rows(others & USES, others & PRIORITY)
        if stage is None or records.has_marks or records.count > (capacity or records.count):
            return
        layouts = [(path, column.layout()) for path, column in stage.columns.items()]
        flags = [stage.columns[name,].values for name in END_FLAGS if (name,) in stage.columns]
        if layouts == [(path, column.layout()) for path, column in columns.items()] and all(
            flag.dtype in _native.READABLE_DTYPES for flag in flags
        ):
            self.ring.follow(
                [column.values for column in stage.columns.values()],
                [column.values for column in columns.values()],
                self._pool.spare_slots,
                flags,
                stage.versions,
                stage.priorities,
                stage.episode_keys,
                lambda key: records.episodes.running_under(handle, key),
            )

    def close(self) -> tuple[int, np.ndarray | None]:
        ring, records = self.ring, self._state.records
        ring.close()
        for noted, change in ((ring.sampled, USES), (ring.prioritized, PRIORITY)):
            if noted:
                records.indexes.touch(np.concatenate(noted), change, besides=self._trees)
        priorities, end = records.priority.values, records.table.end
        return ring.seen, None if priorities is None else priorities[end : end + ring.seen].copy()


class Previews:
    """Opens a preview for one handle whenever a sample can use one."""

    def __init__(self, session: Session, replica: PrivateReplica, staging: Staging, reading: Reading) -> None:
        self._session, self._replica = session, replica
        self._staging, self._reading = staging, reading
        self._preview: _OpenPreview | None = None
        self._outlines: dict[Hashable, Outline | None] = {}

    def sample(self, read: Read) -> ColumnSet | None:
        picker, unit = read.picker, read.unit
        if type(unit) not in UNITS or type(picker) not in (EvenOdds, ByMass):
            return None
        if read != Read(read.n, picker, unit, fields=read.fields):  # so that a new argument counts by itself
            return None
        if isinstance(picker, ByMass):
            key, beta = (unit, read.fields, (picker.alpha, picker.eps)), picker.beta
        else:
            key, beta = (unit, read.fields, ()), 0.0  # type: ignore[assignment]
        with self._replica.lock:
            batch = self._sample(key, read.n, beta)
            if batch is None and self._open(key, read):
                batch = self._sample(key, read.n, beta)
            return batch

    def _sample(self, key: Hashable, n: int, beta: float) -> ColumnSet | None:
        preview = self._preview
        if preview is None or (plan := preview.plans.get(key)) is None:
            return None
        ring, outline = preview.ring, plan.outline
        if ring.sampled and len(ring.sampled) > _MOST_NOTED:
            return None
        found = ring.sample(plan.recipe, plan.odds, n, beta, self._staging.count)
        if found is None:
            return None
        arrays, (ids, uses, priorities, versions, episodes, previous), chances, step_ids = found
        preview.used[key] = plan.read
        meta = Metadata(ids, 1.0 if priorities is None else priorities, uses=uses)
        meta.probabilities, meta.weights = chances
        if (leases := self._replica.state.records.uses.values) is not None:
            meta.uses = uses + leases.take(ids - preview.shift)
        if versions is not None:
            meta.versions = shown_versions(versions)
        if episodes is not None:
            meta.episodes, meta.origins = episodes, self._replica.origin
            meta.steps, meta.previous_steps = ids.copy(), previous
        if outline.folds:
            meta.step_ids = step_ids
        columns = dict(zip(outline.paths, map(Column, outline.kinds, arrays), strict=True))
        return ColumnSet(columns, n, meta, None, outline.ragged)

    def prioritize(self, ids: Any, priorities: Any) -> bool:
        """False if it changed nothing."""
        with self._replica.lock:
            if (preview := self._preview) is None:
                return False
            if (noted := preview.ring.prioritized) and len(noted) > _MOST_NOTED:
                return False
            return preview.ring.prioritize(ids, priorities, self._staging.count)  # type: ignore[no-any-return]

    def _open(self, key: Hashable, read: Read) -> bool:
        """With this read prepared, and the others that the last preview served."""
        if self._replica.payloads.plain_pool() is None and not self._staging.count:
            return False
        with self._session:
            self._session.catch_up()
            last, self._preview = self._preview, None
            state, pool = self._replica.state, self._replica.payloads.plain_pool()
            if pool is None or not _is_a_ring(state) or self._outline(read, pool) is None:
                return False
            reads = (last.used if last and len(last.used) < _MOST_PLANS else {}) | {key: read}
            preview = _OpenPreview(state, pool, self._reading)
            try:
                for its_key, each in reads.items():
                    if (outline := self._outline(each, pool)) is not None:
                        preview.prepare(its_key, each, outline)
            except RecordError:  # a negative priority, which the general read reports if it matters to it
                return False
            preview.follow(self._staging.show(preview), self._session.handle)
            self._preview = preview
            return True

    def _outline(self, read: Read, pool: PlainPool) -> Outline | None:
        state = self._replica.state
        key = read.unit, read.fields, state.revision
        if key not in self._outlines:
            if len(self._outlines) >= 8 * _MOST_PLANS:
                self._outlines.clear()
            self._outlines[key] = outline_of(read, self._replica, pool.columns)
        return self._outlines[key]


def _is_a_ring(state: State) -> bool:
    """Whether the records are simply the last ones written, and a sample concerns nobody else."""
    records, table, settings = state.records, state.records.table, state.settings
    return (
        records.count > 0
        and records.in_a_run
        and table.ids.item(table.first) + records.count == state.next_id
        and not (records.groups.in_use or settings.shares_samples or settings.wait_for or settings.framing)
    )
