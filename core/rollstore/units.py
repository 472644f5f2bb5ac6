"""Units expand each pick of a strategy. The `n` of a read counts units."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from rollstore._base.arguments import real_number, whole_number
from rollstore._base.errors import RecordError
from rollstore._batches.batch import Batch
from rollstore._batches.intake import END_FLAGS, flag
from rollstore._format.entries import UnitName
from rollstore._format.state.records import Records
from rollstore._format.state.selections import Filter, Selection, WindowSelection
from rollstore._records.columns import ARRAY, OBJECT, Column, column_of, dense, stacked
from rollstore._records.values import MISSING
from rollstore._selection.unit import Load, Unit

__all__ = ["Episodes", "Groups", "NStep", "Slices"]

_FROM_LAST_STEP = ("next_obs", *END_FLAGS)
# Under these names a window would silently run past its episode's end, or keep the first step's value.
_ALIASES = {"terminated": ("done", "terminal"), "next_obs": ("next_state", "next_observation", "new_obs")}


@dataclass(frozen=True)
class Groups(Unit):
    """Complete groups, each contiguous in the batch. A record without a group is a group of one."""

    _noun: ClassVar[str] = "groups"
    _leased_as: ClassVar[UnitName | None] = "groups"


@dataclass(frozen=True)
class Episodes(Unit):
    """Finished episodes that have lost no step, each contiguous in the batch."""

    _noun: ClassVar[str] = "episodes"
    _leased_as: ClassVar[UnitName | None] = "episodes"


@dataclass(frozen=True)
class NStep(Unit):
    """One row for up to `n` steps: the first, with the discounted `reward` of all, the `next_obs` and end
    flags of the last, and the `discount` for the value of that `next_obs`.

    A step that was written without an episode is a window of one.
    """

    n: int
    gamma: float
    _noun: ClassVar[str] = "complete n-step windows"
    _leased_as: ClassVar[UnitName | None] = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole_number("n", self.n))
        object.__setattr__(self, "gamma", real_number("gamma", self.gamma, most=1))

    def _select(self, records: Records, filter: Filter) -> Selection:
        return WindowSelection(records, filter, self.n, may_shorten=True)

    def _assemble(self, selection: Selection, rows: np.ndarray, load: Load) -> Batch:
        steps = selection.records.episodes.windows(rows, self.n)
        taken = np.ones(steps.shape, bool)
        taken[1:] = steps[1:] != steps[:-1]
        first, last = load(rows, None), load(steps[-1], _FROM_LAST_STEP)
        for wanted, aliases in _ALIASES.items():
            if (found := [name for name in aliases if name in first]) and wanted not in last:
                raise RecordError(f"NStep reads the field {wanted!r}, which these steps call {found[0]!r}")
        rewards = load(steps.reshape(-1), ("reward",)).get("reward")
        if not isinstance(rewards, np.ndarray) or rewards.dtype.kind in "SUMm":
            raise RecordError("NStep needs a numeric 'reward' of one shape in every step")
        dtype = rewards.dtype if rewards.dtype.kind == "f" else np.dtype(float)
        rewards = rewards.reshape(*steps.shape, *rewards.shape[1:]).astype(float)
        rewards[~taken] = 0
        total = np.einsum("k,k...->...", self.gamma ** np.arange(self.n), rewards)
        discount = np.where(flag(last, "terminated"), 0, self.gamma ** taken.sum(axis=0))
        columns = {path: c for path, c in first._columns.items() if path[0] not in _FROM_LAST_STEP}
        computed = {("reward",): dense(total.astype(dtype)), ("discount",): dense(discount.astype(dtype))}
        return first._with(columns | last._columns | computed)


@dataclass(frozen=True)
class Slices(Unit):
    """`length` consecutive steps of one episode. Columns are [n, length, ...]; metadata is the first's."""

    length: int
    _noun: ClassVar[str] = "slices"
    _leased_as: ClassVar[UnitName | None] = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", whole_number("length", self.length))

    def _select(self, records: Records, filter: Filter) -> Selection:
        return WindowSelection(records, filter, self.length, may_shorten=False)

    def _assemble(self, selection: Selection, rows: np.ndarray, load: Load) -> Batch:
        steps = load(selection.records.episodes.windows(rows, self.length).T.reshape(-1), None)
        return Batch._of({path: self._fold(column) for path, column in steps._columns.items()}, len(rows))

    def _fold(self, column: Column) -> Column:
        shape = (len(column.values) // self.length, self.length)
        if column.kind != OBJECT:
            return Column(ARRAY, column.values.reshape(*shape, *column.values.shape[1:]))
        folded = []
        for items in column.values.reshape(shape).tolist():
            array = stacked(items)
            plain = [None if item is MISSING else item for item in items]
            folded.append(
                MISSING if all(item is MISSING for item in items) else plain if array is None else array
            )
        return column_of(folded)
