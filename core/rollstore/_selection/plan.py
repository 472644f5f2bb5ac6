"""What a unit asks the buffer for, and the checked form of that which engines run."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, Literal, NamedTuple

from rollstore._base.arguments import real_number, whole_number
from rollstore._base.errors import ConfigError
from rollstore._base.names import unknown
from rollstore._selection.units import NStepReturns, Unit, WholeEpisodes, WholeGroups, Windows
from rollstore._selection.windows import NAMED_PLACES, Anchors, Load, Place, Steps

Places = Sequence[Place]
_FARTHEST = 1 << 16


@dataclass(frozen=True)
class Plan:
    """What the buffer picks and loads for a unit. It is plain data, so any server can run it.

    A place is an offset from the picked step, its anchor, or one of these among the stored steps of its
    episode: "last", "later" (at random, from the anchor on) and "any" (at random).

    Attributes:
        steps: None for the anchor's own record. A list of places gives all fields as [n, places, ...], and
            a mapping of fields to places gives only those fields.
        extra: more fields and their places, which only the unit's `assemble` gets.
        pad: whether a window may run past the end of its episode. With "always", it may also run into steps
            that have left or are not written yet. Places before an episode's start are always padding.
        stride: only every so many steps of an episode are anchors.
        finished: only steps of episodes that have ended are anchors.
        priority: a window has that of its anchor ("first"), or the "max" or "mean" from its anchor on.
        gamma: with `steps=range(n)`, folds those steps into one row, as `NStep` does.
        whole: "groups" or "episodes" picks those in place of steps.
        varied: with whole groups, as in `Groups`.
    """

    steps: Places | Mapping[str, Places] | None = None
    extra: Mapping[str, Places] = field(default_factory=dict)
    pad: bool | Literal["always"] = True
    stride: int = 1
    finished: bool = False
    priority: Literal["first", "max", "mean"] = "first"
    gamma: float | None = None
    whole: Literal["groups", "episodes"] | None = None
    varied: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.steps, Mapping):
            object.__setattr__(self, "steps", places_by_field("steps", self.steps))
        elif self.steps is not None and not isinstance(self.steps, range):
            object.__setattr__(self, "steps", places_of("steps", self.steps))
        object.__setattr__(self, "extra", places_by_field("extra", self.extra) if self.extra else {})

    def __hash__(self) -> int:
        steps = frozenset(self.steps.items()) if isinstance(self.steps, Mapping) else self.steps
        return hash((steps, frozenset(self.extra.items())))


class Layout(NamedTuple):
    """Where some fields lie among the columns of `step_ids`."""

    indices: tuple[int, ...]
    by_field: dict[str, tuple[int, ...]] | None  # within those indices; None if every field has them all


class Compiled(NamedTuple):
    unit: Unit
    main: Layout | None = None  # None if the batch has no axis of steps, or the engine says all about it
    extra: Layout | None = None


def places_of(name: str, given: Any) -> tuple[Place, ...]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    is_list &= getattr(given, "ndim", 1) == 1
    places = tuple(itertools.islice(given, 2 * _FARTHEST)) if is_list else ()
    if not places or not all(
        place in NAMED_PLACES
        if isinstance(place, str)
        else isinstance(place, Integral) and not isinstance(place, bool) and abs(int(place)) < _FARTHEST
        for place in places
    ):
        raise ConfigError(
            f"{name} takes a list of offsets within {_FARTHEST:,} steps, such as [0] or range(-1, 8), or of "
            f"{', '.join(map(repr, NAMED_PLACES))}, got {given!r:.100}"
        )
    return tuple(str(place) if isinstance(place, str) else int(place) for place in places)


def places_by_field(name: str, given: Any) -> dict[str, tuple[Place, ...]]:
    if not isinstance(given, Mapping) or not given or not all(isinstance(key, str) for key in given):
        raise ConfigError(f"{name} maps fields to offsets, as in {{'obs': [-1, 0]}}, got {given!r}")
    found = {key: places_of(f"{name}: {key!r}", places) for key, places in given.items()}
    for inner in found:
        for outer in found:
            if inner.startswith(f"{outer}."):
                raise ConfigError(f"{name} has both {outer!r} and {inner!r}, which is a part of it")
    return found


@functools.lru_cache(maxsize=256)
def compiled(plan: Plan, seeded: bool) -> Compiled:
    """Raises ConfigError for a bad plan. `seeded` says that the caller will want a seed with each batch."""
    if plan.whole is not None:
        _check_choice("whole", plan.whole, ["groups", "episodes"])
        _refuse_others(plan, "whole", *["varied"] * (plan.whole == "groups"))
        return Compiled(WholeGroups(plan.varied) if plan.whole == "groups" else WholeEpisodes())
    if plan.varied is not None:
        raise ConfigError("a plan can have varied only with whole='groups'")
    if plan.gamma is not None:
        _refuse_others(plan, "gamma", "steps")
        count = _run_length(plan.steps)
        if not count:
            raise ConfigError(f"a plan with gamma needs steps=range(n), got {plan.steps!r}")
        return Compiled(NStepReturns(count, real_number("gamma", plan.gamma, most=1)))
    if not seeded and _given(plan) == ["steps", "pad"] and plan.pad is False and _run_length(plan.steps):
        return Compiled(Windows(_run_length(plan.steps)))
    return _compiled_steps(plan, seeded)


def check_choices(pad: Any, priority: Any) -> None:
    if pad not in (True, False, "always"):
        raise ConfigError(f"pad must be True, False or 'always', got {pad!r}")
    _check_choice("priority", priority, ["first", "max", "mean"])


def _compiled_steps(plan: Plan, seeded: bool) -> Compiled:
    check_choices(plan.pad, plan.priority)
    places: list[Place] = []
    loads: list[Load] = []
    main = None
    if isinstance(plan.steps, Mapping):
        main = _add_fields(plan.steps, places, loads, extra=False)
    elif plan.steps is not None:
        places += places_of("steps", plan.steps)
        main = Layout(tuple(range(len(places))), None)
        loads.append(Load(main.indices, None))
    extra = _add_fields(plan.extra, places, loads, extra=True) if plan.extra else None
    offsets = [0, *(place for place in places if isinstance(place, int))]
    anchors = Anchors(
        -min(offsets),
        max(offsets),
        "always" if plan.pad == "always" else "ends" if plan.pad else "never",
        whole_number("stride", plan.stride),
        bool(plan.finished),
        plan.priority,
    )
    return Compiled(Steps(anchors, tuple(places), tuple(loads), plan.steps is None, seeded), main, extra)


def _add_fields(given: Mapping[str, Places], places: list[Place], loads: list[Load], extra: bool) -> Layout:
    """Add all the places of these fields, and one load for the fields that have the same ones."""
    by_field = {name: tuple(own) for name, own in given.items()}
    lists = list(dict.fromkeys(by_field.values()))
    within: dict[tuple[Place, ...], tuple[int, ...]]
    if len(lists) == 1:
        union, within = list(lists[0]), {lists[0]: tuple(range(len(lists[0])))}
    else:
        keys = {each: _numbered(each) for each in lists}
        ordered = sorted({key for each in keys.values() for key in each}, key=_offsets_first)
        index_of = {key: index for index, key in enumerate(ordered)}
        union = [place for place, _ in ordered]
        within = {each: tuple(index_of[key] for key in keys[each]) for each in lists}
    start = len(places)
    places += union
    for each, indices in within.items():
        names = tuple(name for name, own in by_field.items() if own == each)
        loads.append(Load(tuple(start + index for index in indices), names, extra))
    return Layout(tuple(range(start, len(places))), {name: within[own] for name, own in by_field.items()})


def _numbered(places: tuple[Place, ...]) -> list[tuple[Place, int]]:
    """A named place is drawn anew each time that it repeats. The k-th is the same step for all fields."""
    seen, keys = Counter[Place](), []
    for place in places:
        keys.append((place, seen[place]))
        seen[place] += isinstance(place, str)
    return keys


def _offsets_first(key: tuple[Place, int]) -> tuple[bool, Place, int]:
    return isinstance(key[0], str), *key


def _run_length(steps: Places | Mapping[str, Places] | None) -> int:
    """`n` if these are the steps `range(n)`, and otherwise 0."""
    if steps is None or isinstance(steps, Mapping):
        return 0
    if isinstance(steps, range):
        return len(steps) * (steps == range(len(steps)))
    return len(steps) * (steps == tuple(range(len(steps))))


_DEFAULTS = {each.name: getattr(Plan(), each.name) for each in fields(Plan)}


def _given(plan: Plan) -> list[str]:
    return [
        name
        for name, default in _DEFAULTS.items()
        if (getattr(plan, name) is not None if default is None else getattr(plan, name) != default)
    ]


def _refuse_others(plan: Plan, *allowed: str) -> None:
    if others := [name for name in _given(plan) if name not in allowed]:
        raise ConfigError(f"a plan with {allowed[0]} cannot also have {others[0]}")


def _check_choice(name: str, value: Any, choices: list[str]) -> None:
    if value not in choices:
        raise ConfigError(unknown(name, value, choices))
