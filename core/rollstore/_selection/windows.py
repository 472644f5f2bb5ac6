"""Units that load chosen steps around their anchor: padded slices, windows, and those of plugins."""

from collections.abc import Hashable
from typing import ClassVar, Literal

import msgspec
import numpy as np

from rollstore._format.entries import UnitName
from rollstore._format.state.records import Records
from rollstore._format.state.selections import Filter, Mask, Selection
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import Columns, dense
from rollstore._records.flags import unread_flags
from rollstore._records.projection import Fields, projected, top_level
from rollstore._selection.units import (
    FLAGS_ONLY,
    NEEDS_PAD,
    Gather,
    Unit,
    folded,
    refuse_crossing,
    with_flags,
)
from rollstore._tables.indexes import PRESENCE, PRIORITY, T
from rollstore._tables.links import distinct
from rollstore._tables.table import TableColumn
from rollstore._tables.trees import SumTree

Place = int | str
"""An offset from the anchor, or one of NAMED_PLACES."""

NAMED_PLACES = ("last", "later", "any")
# Top-level names under which a batch carries what only `Unit.assemble` gets to see.
EXTRA, SEED = "\0extra", "\0seed"
_ALMOST_1 = np.nextafter(1, 0)


class Anchors(msgspec.Struct, frozen=True):
    """Which steps may be picked. A window reaches `before` steps back and `after` steps on."""

    before: int
    after: int
    pad: Literal["never", "ends", "always"]
    stride: int
    finished: bool
    priority: Literal["first", "max", "mean"]


class SpanSelection(Selection):
    """Steps whose whole window is there, as far as it is not padding."""

    def __init__(self, records: Records, filter: Filter, anchors: Anchors, usable: Mask) -> None:
        super().__init__(records, filter)
        self.shape = anchors
        self._anchors, self.usable = anchors, usable
        self._known: SumTree | None = None

    def span(self, rows: np.ndarray, from_anchor: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the windows as [steps, n], and a mask of those that are not padding."""
        episodes, anchors = self.records.episodes, self._anchors
        if not (anchors.before or anchors.after):
            return rows[None], np.ones((1, len(rows)), bool)
        before = 0 if from_anchor else anchors.before
        sides = [episodes.earlier(rows, before + 1), episodes.windows(rows, anchors.after + 1)]
        if anchors.pad == "always":
            sides = [self._up_to_a_gap(side) for side in sides]
        earlier, later = sides
        real = [(earlier[1:] != earlier[:-1])[::-1], np.ones((1, len(rows)), bool), later[1:] != later[:-1]]
        return np.concatenate([earlier[:0:-1], later]), np.concatenate(real)

    def _up_to_a_gap(self, steps: np.ndarray) -> np.ndarray:
        there = np.logical_and.accumulate(self.usable(steps.reshape(-1)).reshape(steps.shape))
        reached = np.maximum(there.sum(axis=0) - 1, 0)
        return np.where(there, steps, steps[reached, np.arange(steps.shape[1])])

    def eligible(self, rows: np.ndarray) -> np.ndarray:
        return self._check(rows) if self._known is None else self._known.leaves[rows] > 0

    def tree(self, kind: type[T], name: Hashable, depends_on: int, score: Mask) -> T:
        """Priorities change far more often than steps come and go, so other indexes ask that of the ranks."""
        if name != "ranks" and (self._anchors.before or self._anchors.after):
            self._known = self.ranks()
        try:
            return super().tree(kind, name, depends_on, score)
        finally:
            self._known = None

    def _check(self, rows: np.ndarray) -> np.ndarray:
        episodes, anchors = self.records.episodes, self._anchors
        mask = self.filter.wanted(rows)
        if anchors.stride > 1:
            mask = mask & ((np.maximum(episodes.number[rows], 1).astype(np.int64) - 1) % anchors.stride == 0)
        if anchors.finished:
            mask = mask.copy()
            mask[mask] = episodes.finished(rows[mask])
        if anchors.pad == "always" or not (anchors.before or anchors.after):
            return mask
        indices = np.flatnonzero(mask)
        steps, real = self.span(rows[indices])
        whole = self.usable(steps.reshape(-1)).reshape(steps.shape).all(axis=0)
        mask = np.zeros(len(rows), bool)
        mask[indices] = whole & real[-1] if anchors.pad == "never" else whole
        return mask

    def affected(self, rows: np.ndarray, change: int) -> np.ndarray:
        episodes, anchors = self.records.episodes, self._anchors
        if not change & (PRESENCE if anchors.priority == "first" else PRESENCE | PRIORITY):
            return rows
        found = [episodes.with_whole_episodes(rows) if anchors.finished else rows]
        if anchors.after:
            found.append(episodes.with_earlier(rows, anchors.after))
        if anchors.before:
            found.append(episodes.with_later(rows, anchors.before))
        return found[0] if len(found) == 1 else distinct(np.concatenate(found))

    def combine(self, column: TableColumn, anchors: np.ndarray, how: np.ufunc) -> np.ndarray:
        if column is not self.records.priority or column.values is None or self._anchors.priority == "first":
            return column[anchors]
        steps, real = self.span(anchors, from_anchor=True)
        if self._anchors.priority == "max":
            return column[steps].max(axis=0)  # type: ignore[no-any-return]
        # One step after another, since the order in which `sum` adds depends on the number of anchors.
        return (column[steps] * real / real.sum(axis=0)).cumsum(axis=0)[-1]  # type: ignore[no-any-return]


class Load(msgspec.Struct, frozen=True):
    """Some fields of some of a unit's places."""

    indices: tuple[int, ...]  # of those places
    fields: Fields  # None for all that the read asks for
    extra: bool = False


class Steps(Unit, frozen=True):
    """Columns are [n, places, ...]. With `flat`, the anchor's own record comes as it is, too."""

    anchors: Anchors
    places: tuple[Place, ...]
    loads: tuple[Load, ...]
    flat: bool
    seeded: bool  # whether the caller needs a seed for code of its own
    noun: ClassVar[str] = "windows"
    leased_as: ClassVar[UnitName | None] = None

    def condition(self) -> str | None:
        if self.anchors.finished:
            return "only steps of episodes that have ended at 'terminated' or 'truncated' count"
        return NEEDS_PAD if self.anchors.pad == "never" and self.anchors.after else None

    def select(self, records: Records, filter: Filter, usable: Mask) -> Selection:
        return SpanSelection(records, filter, self.anchors, usable)

    def assemble(
        self, selection: Selection, rows: np.ndarray, gather: Gather, fields: Fields, rng: np.random.Generator
    ) -> ColumnSet:
        assert isinstance(selection, SpanSelection)
        span, real_span = selection.span(rows)
        steps, real = self._at_places(selection, rows, span, real_span, rng)
        columns: Columns = projected(gather(rows, top_level(fields)), fields).columns if self.flat else {}
        if any(isinstance(place, str) for place in self.places):
            is_whole = self.flat and fields is None
            own = ColumnSet(columns, len(rows)) if is_whole else gather(rows, FLAGS_ONLY)
            _refuse_other_ends(selection, rows, own, gather)
        checked = len(span) == 1
        for load in self.loads:
            at = steps.take(load.indices, 1)
            # An episode's flags are checked over the whole span. A slice loads that anyway.
            covers_span = load.fields is None and not checked and np.array_equal(at, span.T)
            names = fields if load.fields is None else load.fields
            loaded = gather(at.reshape(-1), with_flags(names) if covers_span else top_level(names))
            if covers_span:
                _refuse_crossing(loaded, span)
                checked = True
            loaded = projected(projected(loaded, names), None if load.extra else fields)
            prefix = (EXTRA,) * load.extra
            columns |= {(*prefix, *path): folded(c, at.shape[1]) for path, c in loaded.columns.items()}
        if not checked:
            _refuse_crossing(gather(span.T.reshape(-1), FLAGS_ONLY), span)
        if self.seeded:
            columns[SEED,] = dense(rng.integers(2**62, size=len(rows)))
        batch = ColumnSet(columns, len(rows))
        batch.meta.step_ids = np.where(real, selection.records.table.ids[steps], -1)
        return batch

    def _at_places(
        self,
        selection: SpanSelection,
        rows: np.ndarray,
        span: np.ndarray,
        real_span: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows as [n, places], and a mask of those that are not padding."""
        indices = [self.anchors.before + (0 if isinstance(place, str) else place) for place in self.places]
        steps, real = span.take(indices, 0), real_span.take(indices, 0)
        for index, place in enumerate(self.places):
            if isinstance(place, str):
                fractions = np.full(len(rows), _ALMOST_1) if place == "last" else rng.random(len(rows))
                found = selection.records.episodes.among_stored(rows, fractions, from_own=place != "any")
                real[index] = selection.usable(found)
                steps[index] = np.where(real[index], found, rows)
        return steps.T, real.T


def _refuse_other_ends(selection: SpanSelection, rows: np.ndarray, own: ColumnSet, gather: Gather) -> None:
    """The steps on the way to a named place are not loaded, so check that no anchor is an unread end."""
    if unread_flags(own):
        pairs = selection.records.episodes.windows(rows, 2)
        pairs[1] = np.where(selection.usable(pairs[1]), pairs[1], rows)
        _refuse_crossing(gather(pairs.T.reshape(-1), FLAGS_ONLY), pairs)


def _refuse_crossing(steps: ColumnSet, span: np.ndarray) -> None:
    refuse_crossing(steps, lambda mask: mask.reshape(-1, len(span)).T, span[1:] != span[:-1])
