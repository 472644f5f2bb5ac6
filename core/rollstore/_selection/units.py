"""How each unit is found and put together. `rollstore.units` has the plain data that users give."""

import math
from collections.abc import Callable, Container
from typing import ClassVar

import msgspec
import numpy as np

from rollstore._base.errors import RecordError
from rollstore._format.entries import UnitName
from rollstore._format.state.records import Records
from rollstore._format.state.selections import SELECTIONS, Filter, Mask, Selection
from rollstore._format.state.variety import VariedGroups
from rollstore._records import tensors
from rollstore._records.column_set import ColumnSet, Matching
from rollstore._records.columns import ARRAY, OBJECT, Column, DeviceColumn, column_of, dense, stacked
from rollstore._records.flags import END_FLAGS, flag, may_mark_an_end, unread_flags
from rollstore._records.projection import Fields, projected, top_level
from rollstore._records.values import MISSING
from rollstore._selection.sampling import WindowSelection

Gather = Callable[[np.ndarray, Container[str] | None], ColumnSet]
"""Gives the payloads of some rows: all top-level fields, or just the named ones."""

# Under these names, NStep would bootstrap past a terminal step, or keep the first step's next observation.
_ALIASES = {
    "terminated": (
        "done",
        "dones",
        "terminal",
        "terminals",
        "is_terminal",
        "terminateds",
        "termination",
        "terminations",
    ),
    "next_obs": ("next_state", "next_observation", "new_obs"),
}


class Unit(msgspec.Struct, frozen=True):
    """Single records. The subclasses make larger units of them."""

    noun: ClassVar[str] = "records"
    leased_as: ClassVar[UnitName | None] = "records"  # None where units overlap

    def condition(self) -> str | None:
        """What a reader that finds too few units may have overlooked."""
        return None

    def select(self, records: Records, filter: Filter, usable: Mask) -> Selection:
        """`usable` passes the records that a unit may show, besides those that it uses up."""
        assert self.leased_as is not None
        return SELECTIONS[self.leased_as](records, filter)

    def assemble(
        self, selection: Selection, rows: np.ndarray, gather: Gather, fields: Fields, rng: np.random.Generator
    ) -> ColumnSet:
        return projected(gather(rows, top_level(fields)), fields)


class WholeGroups(Unit, frozen=True):
    varied: str | None = None
    noun: ClassVar[str] = "groups"
    leased_as: ClassVar[UnitName | None] = "groups"

    def select(self, records: Records, filter: Filter, usable: Mask) -> Selection:
        if self.varied is None:
            return super().select(records, filter, usable)
        return VariedGroups(records, filter, self.varied)


class WholeEpisodes(Unit, frozen=True):
    noun: ClassVar[str] = "episodes"
    leased_as: ClassVar[UnitName | None] = "episodes"


def is_of_the_last_step(name: str) -> bool:
    return name in END_FLAGS or name == "next" or name.startswith("next_")


NEEDS_PAD = "episodes that are too short count only with pad=True"
FLAGS_ONLY = Matching(may_mark_an_end)
_OF_EVERY_STEP = Matching(lambda name: name == "reward" or may_mark_an_end(name))


def with_flags(fields: Fields) -> Container[str] | None:
    """A window is checked for end flags, whether or not the read wants them."""
    wanted = top_level(fields)
    return None if wanted is None else Matching(lambda name: name in wanted or may_mark_an_end(name))


def refuse_crossing(
    steps: ColumnSet, by_window: Callable[[np.ndarray], np.ndarray], goes_on: np.ndarray
) -> None:
    """Episodes end only at the proper flags. A window must not run past a flag of another name in silence.

    `by_window` folds a mask of the steps to [length, n]. `goes_on` says which steps have one after them.
    """
    for path, (marked, marks_first) in unread_flags(steps).items():
        folded = by_window(marked)
        if (goes_on & (folded[1:] if marks_first else folded[:-1])).any():
            raise RecordError(
                f"a window would run past the end of an episode that the field {'.'.join(path)!r} marks. "
                "Episodes end only at 'terminated' or 'truncated', each a single flag on the last step: "
                "rename the field to one of those, or write both beside it"
            )


class NStepReturns(Unit, frozen=True):
    n: int
    gamma: float
    noun: ClassVar[str] = "complete n-step windows"
    leased_as: ClassVar[UnitName | None] = None

    def select(self, records: Records, filter: Filter, usable: Mask) -> Selection:
        return WindowSelection(records, filter, self.n, may_shorten=True, usable=usable)

    def assemble(
        self, selection: Selection, rows: np.ndarray, gather: Gather, fields: Fields, rng: np.random.Generator
    ) -> ColumnSet:
        steps = selection.records.episodes.windows(rows, self.n)
        taken = np.ones(steps.shape, bool)
        taken[1:] = steps[1:] != steps[:-1]
        wanted_fields = with_flags(fields)
        of_last = Matching(
            lambda name: is_of_the_last_step(name) and (wanted_fields is None or name in wanted_fields)
        )
        first, last = gather(rows, wanted_fields), gather(steps[-1], of_last)
        every = gather(steps.reshape(-1), _OF_EVERY_STEP)
        names = set(first.top_level_names())
        for wanted, aliases in _ALIASES.items():
            if (
                (wanted,) not in last.columns
                and (found := sorted(names.intersection(aliases)))
                and not last.below((wanted,))
            ):
                raise RecordError(
                    f"NStep reads the field {wanted!r}, which these steps call {found[0]!r}: rename it"
                )
        refuse_crossing(every, lambda mask: mask.reshape(steps.shape), taken[1:])
        if ("terminated",) not in last.columns and last.below(("terminated",)):
            raise RecordError(
                "NStep needs 'terminated' as a single flag: rename the mapping, and write the flag"
            )
        total, discount = self._returns_on_device(every, last, taken) or self._returns(every, last, taken)
        columns = {path: c for path, c in first.columns.items() if not is_of_the_last_step(path[0])}
        computed = {("reward",): total, ("discount",): discount}
        return projected(
            first.with_columns(columns | last.columns | computed),
            None if fields is None else (*fields, "discount"),
        )

    def _returns(self, every: ColumnSet, last: ColumnSet, taken: np.ndarray) -> tuple[Column, Column]:
        rewards = _rewards(every)
        dtype = rewards.dtype if rewards.dtype.kind == "f" else np.dtype(float)
        rewards = rewards.reshape(*taken.shape, *rewards.shape[1:]).astype(float)
        rewards[~taken] = 0
        total = np.einsum("k,k...->...", self.gamma ** np.arange(self.n), rewards)
        discount = np.where(flag(last, "terminated"), 0, self.gamma ** taken.sum(axis=0))
        return dense(total.astype(dtype)), dense(discount.astype(dtype))

    def _returns_on_device(
        self, every: ColumnSet, last: ColumnSet, taken: np.ndarray
    ) -> tuple[Column, Column] | None:
        """The same as `_returns`, if the rewards are a tensor."""
        column, ends = every.columns.get(("reward",)), last.columns.get(("terminated",))
        if column is None or (rewards := column.tensor) is None or rewards.is_complex():
            return None
        powers = self.gamma ** np.arange(self.n + 1)
        factors = np.vstack([np.where(taken, powers[:-1, None], 0), powers[taken.sum(axis=0)]])
        terminated = None if ends is None or math.prod(ends.shape) != len(last) else ends.tensor
        if terminated is None:
            factors[-1, flag(last, "terminated")] = 0
        on_device = tensors.upload(factors, rewards.device)
        weights, discount = on_device[:-1].reshape(-1, *[1] * (rewards.ndim - 1)), on_device[-1]
        total = (rewards.double() * weights).where(weights != 0, 0).unflatten(0, taken.shape).sum(0)
        if terminated is not None:
            discount = discount.masked_fill(terminated.reshape(-1).bool(), 0)
        dtype = rewards.dtype if column.layout()[1].kind == "f" else total.dtype
        return DeviceColumn.of(total.to(dtype)), DeviceColumn.of(discount.to(dtype))


def _rewards(steps: ColumnSet) -> np.ndarray:
    column = steps.columns.get(("reward",))
    rewards = None if column is None else stacked(column.items()) if column.kind == OBJECT else column.values
    if rewards is None or rewards.dtype.kind in "SUMm":
        raise RecordError("NStep needs a numeric 'reward' of one shape in every step")
    return rewards


class Windows(Unit, frozen=True):
    """Slices without padding or any other option. `windows.Steps` does those."""

    length: int
    noun: ClassVar[str] = "slices"
    leased_as: ClassVar[UnitName | None] = None

    def condition(self) -> str | None:
        return NEEDS_PAD

    def select(self, records: Records, filter: Filter, usable: Mask) -> Selection:
        return WindowSelection(records, filter, self.length, may_shorten=False, usable=usable)

    def assemble(
        self, selection: Selection, rows: np.ndarray, gather: Gather, fields: Fields, rng: np.random.Generator
    ) -> ColumnSet:
        at = selection.records.episodes.windows(rows, self.length).T
        steps = gather(at.reshape(-1), with_flags(fields))
        refuse_crossing(steps, lambda mask: mask.reshape(-1, self.length).T, np.array(True))
        columns = projected(steps, fields).columns
        batch = ColumnSet({path: folded(column, self.length) for path, column in columns.items()}, len(rows))
        batch.meta.step_ids = selection.records.table.ids.take(at)
        return batch


def folded(column: Column, length: int) -> Column:
    """Every `length` records as one."""
    shape = (column.shape[0] // length, length)
    if column.kind != OBJECT:
        return column.reshaped(ARRAY, (*shape, *column.shape[1:]))
    runs = []
    for items in column.values.reshape(shape).tolist():
        array = stacked(items)
        plain = [None if item is MISSING else item for item in items]
        runs.append(MISSING if all(item is MISSING for item in items) else plain if array is None else array)
    return column_of(runs)
