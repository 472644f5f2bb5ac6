"""What one lease or sample asks for."""

from typing import Any

import msgspec

from rollstore._records.projection import Fields
from rollstore._selection.pickers import EvenOdds
from rollstore._selection.picking import Picker
from rollstore._selection.units import Unit, WholeGroups
from rollstore._selection.where import EVERYTHING, Where


class Read(msgspec.Struct, frozen=True):
    """Already checked. The defaults are those of `sample`."""

    n: int
    picker: Picker = EvenOdds()
    unit: Unit = Unit()
    min_version: int | None = None
    subscription: str | None = None  # given for a lease, and only then
    partial: bool = False
    seed: int | None = None  # in place of the handle's random state
    fields: Fields = None
    where: Where = EVERYTHING
    distinct: bool = False  # of a sample; a lease always is
    budget: tuple[tuple[str, float], ...] = ()  # of a lease
    finish: Any = None  # what the handle does with the result. No engine ever gets it

    @property
    def leasing(self) -> bool:
        return self.subscription is not None

    @property
    def may_repeat(self) -> bool:
        """Whether it may get a unit more than once, so that one unit can be enough."""
        return (
            self.subscription is None and not self.distinct and (self.picker.random or self.picker.sees_all)
        )

    @property
    def varied(self) -> str | None:
        """The field in which the members of its groups must differ."""
        return self.unit.varied if isinstance(self.unit, WholeGroups) else None

    @property
    def is_plain_sample(self) -> bool:
        """Whether it asks for nothing but `n`. A field that is added above counts by itself."""
        return self == Read(self.n)
