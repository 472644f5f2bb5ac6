"""Units expand each pick of a strategy. The `n` of a read counts units."""

from dataclasses import dataclass

from rollstore._base.arguments import field_name, real_number, whole_number

__all__ = ["Episodes", "Groups", "NStep", "Slices"]


@dataclass(frozen=True)
class Groups:
    """Complete groups, each contiguous in the batch. A record without a group is a group of one.

    `varied` names an indexed field, such as the reward. A lease acknowledges unseen the groups in which it is
    the same throughout, and a sample passes them over.
    """

    varied: str | None = None

    def __post_init__(self) -> None:
        if self.varied is not None:
            field_name("varied", self.varied)


@dataclass(frozen=True)
class Episodes:
    """Finished episodes that have lost no step, each contiguous in the batch."""


@dataclass(frozen=True)
class NStep:
    """One row for up to `n` steps: the first, with the discounted `reward` of all, the `next_*` fields and
    end flags of the last, and the `discount` for the value of its `next_obs`.

    A step that was written without an episode is a window of one.
    """

    n: int
    gamma: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole_number("n", self.n))
        object.__setattr__(self, "gamma", real_number("gamma", self.gamma, most=1))


@dataclass(frozen=True)
class Slices:
    """`length` consecutive steps of one episode. Columns are [n, length, ...]; metadata is the first's."""

    length: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", whole_number("length", self.length))
