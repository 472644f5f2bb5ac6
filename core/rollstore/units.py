"""Units expand each pick of a strategy. The `n` of a read counts units."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from rollstore._base.arguments import field_name, real_number, whole_number
from rollstore._batches.batch import Batch
from rollstore._selection.plan import Places, Plan, check_choices, places_by_field

__all__ = ["Episodes", "Groups", "NStep", "Plan", "Slices", "Unit", "Window"]


class Unit(Protocol):
    """Says what to load for each pick, and may turn that into another batch.

    Its code runs in the process that reads, so no Ray actor or server needs to import it.
    """

    def plan(self) -> Plan:
        """What the buffer picks and loads. It is asked at every read."""

    def assemble(self, batch: Batch, extra: Batch, rng: np.random.Generator) -> Batch:
        """The batch that the read returns. `extra` has the plan's extra fields, each [n, places, ...].

        Keep the metadata by using `with_columns`, and draw from `rng`, which follows the read's seed.
        """
        return batch


@dataclass(frozen=True)
class Groups(Unit):
    """Complete groups, each contiguous in the batch. A record without a group is a group of one.

    `varied` names an indexed field, such as the reward. A lease acknowledges unseen the groups in which it is
    the same throughout, and a sample passes them over. It compares numbers and text, not arrays.
    """

    varied: str | None = None

    def __post_init__(self) -> None:
        if self.varied is not None:
            field_name("varied", self.varied)

    def plan(self) -> Plan:
        return Plan(whole="groups", varied=self.varied)


@dataclass(frozen=True)
class Episodes(Unit):
    """Finished episodes that have lost no step, each contiguous in the batch."""

    def plan(self) -> Plan:
        return Plan(whole="episodes")


@dataclass(frozen=True)
class NStep(Unit):
    """One row for up to `n` steps: the first, with the discounted `reward` of all, the `next_*` fields and
    end flags of the last, and the `discount` for the value of its `next_obs`.

    A step that was written without an episode is a window of one.
    """

    n: int
    gamma: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole_number("n", self.n))
        object.__setattr__(self, "gamma", real_number("gamma", self.gamma, most=1))

    def plan(self) -> Plan:
        return Plan(range(self.n), gamma=self.gamma)


@dataclass(frozen=True)
class Slices(Unit):
    """`length` consecutive steps of one episode. Columns are [n, length, ...]; metadata is the first's.

    Attributes:
        stride: slices start only at every so many steps of an episode.
        pad: a slice may run past the end of its episode, whose last step then repeats. With "always", it may
            also run into steps that have left or are not written yet. `batch.mask()` marks the real steps.
        burn_in: this many earlier steps come in front, as padding where the episode had not begun. They
            count neither as the first step nor for the priority.
        priority: a slice has that of its "first" step, or the "max" or "mean" of its steps.
    """

    length: int
    stride: int = 1
    pad: bool | Literal["always"] = False
    burn_in: int = 0
    priority: Literal["first", "max", "mean"] = "first"

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", whole_number("length", self.length))
        object.__setattr__(self, "stride", whole_number("stride", self.stride))
        object.__setattr__(self, "burn_in", whole_number("burn_in", self.burn_in, least=0))
        check_choices(self.pad, self.priority)

    def plan(self) -> Plan:
        steps = range(-self.burn_in, self.length)
        return Plan(steps, pad=self.pad, stride=self.stride, priority=self.priority)


@dataclass(frozen=True)
class Window(Unit):
    """Only these fields, each at its own offsets from the picked step, as [n, offsets, ...].

    Beyond the episode its edge step repeats, and `batch.mask(name)` marks the real steps. Metadata is the
    picked step's. `stride` and `pad` are as in `Slices`.

    >>> unit = Window({"obs": [-1, 0], "action": range(8)})
    """

    offsets: Mapping[str, Places]
    stride: int = 1
    pad: bool | Literal["always"] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "offsets", places_by_field("Window", self.offsets))
        object.__setattr__(self, "stride", whole_number("stride", self.stride))
        check_choices(self.pad, "first")

    def __hash__(self) -> int:
        return hash((frozenset(self.offsets.items()), self.stride, self.pad))

    def plan(self) -> Plan:
        return Plan(self.offsets, pad=self.pad, stride=self.stride)
