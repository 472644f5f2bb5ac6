"""Checks the arguments of `sample` and `lease`, and looks up strategies and units by name."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from rollstore._api.unit_plans import ONE_RECORD, planned
from rollstore._api.unit_plans import UnitSpec as UnitSpec
from rollstore._base.arguments import whole_number
from rollstore._base.errors import ConfigError
from rollstore._base.names import build
from rollstore._batches.dividing import parse_budget
from rollstore._extensions import registry
from rollstore._extensions.hooks import Hooks
from rollstore._format.state.records import NO_VERSION
from rollstore._records.projection import Fields
from rollstore._selection import curricula, pickers
from rollstore._selection.picking import Picker
from rollstore._selection.read import Read
from rollstore._selection.where import EVERYTHING, parse_where
from rollstore.strategies import (
    Fifo,
    HighestPriority,
    LeastUsed,
    Lifo,
    Near,
    Prioritized,
    Sorted,
    Strategy,
    Uniform,
)

StrategySpec = (
    str
    | Mapping[str, Any]
    | Strategy
    | Fifo
    | Lifo
    | Uniform
    | Prioritized
    | HighestPriority
    | LeastUsed
    | Sorted
    | Near
)

# For each public class, its name and how to make what does its work.
_STRATEGIES: dict[type, tuple[str, Callable[[Any], Picker]]] = {
    Fifo: ("fifo", lambda _: pickers.OldestFirst()),
    Lifo: ("lifo", lambda _: pickers.NewestFirst()),
    Uniform: ("uniform", lambda _: pickers.EvenOdds()),
    Prioritized: ("prioritized", lambda given: pickers.ByMass(given.alpha, given.beta, given.eps)),
    HighestPriority: ("highest_priority", lambda given: pickers.HighestFirst(given.decay)),
    LeastUsed: ("least_used", lambda given: pickers.LeastUsedFirst(given.ties == "newest")),
    Sorted: ("sorted", lambda given: curricula.InOrder(given.field, bool(given.descending))),
    Near: (
        "near",
        lambda given: (
            curricula.ByNearness(given.field, given.target, given.temperature)
            if given.temperature
            else curricula.NearestFirst(given.field, given.target)
        ),
    ),
}
_READY_MADE = {name: make(kind()) for kind, (name, make) in _STRATEGIES.items() if kind not in (Sorted, Near)}
_OFFERS = {name: [registry.Offer("rollstore", kind)] for kind, (name, _) in _STRATEGIES.items()}


def make_read(
    hooks: Hooks | None,
    n: Any,
    strategy: Any,
    unit: Any,
    min_version: Any,
    *,
    subscription: str | None = None,
    partial: Any = False,
    seed: Any = None,
    fields: Any = None,
    where: Any = None,
    distinct: Any = False,
    budget: Any = None,
) -> Read:
    if type(n) is not int or not 0 < n < 2**62:
        n = whole_number("n", n)
    if min_version is not None:
        # Trainers pass `step - lag`, which starts out negative.
        min_version = min(max(whole_number("min_version", min_version, least=-(2**62)), 0), NO_VERSION - 1)
    ready_made = _READY_MADE.get(strategy) if type(strategy) is str and hooks is None else None
    picker = ready_made or _picker(strategy, hooks)
    found, finish = ONE_RECORD if unit is None else planned(unit, hooks)
    if subscription is not None and found.leased_as is None:
        raise ConfigError(f"{unit!r} cannot be leased, because its units overlap: use sample")
    seed = None if seed is None else whole_number("seed", seed, least=0)
    return Read(
        n,
        picker,
        found,
        min_version,
        subscription,
        bool(partial),
        seed,
        None if fields is None else field_names(fields),
        EVERYTHING if where is None else parse_where(where),
        bool(distinct),
        () if budget is None else tuple(parse_budget(budget).items()),
        finish,
    )


def field_names(given: Any) -> Fields:
    if given is None:
        return None
    given = given.tolist() if isinstance(given, np.ndarray) else given
    names = (given,) if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
    if not all(isinstance(name, str) for name in names):
        raise ConfigError(f"fields takes a list of names, got {given!r}")
    return names


def subscription_name(given: Any) -> str:
    if not isinstance(given, str):
        raise ConfigError(f"subscription must be a name, got {given!r}")
    return given


def _made(given: Any, table: Mapping[type, tuple[str, Callable[[Any], Any]]]) -> Any:
    for kind in type(given).__mro__:
        if kind in table:
            return table[kind][1](given)
    return None


def _picker(spec: Any, hooks: Hooks | None) -> Picker:
    if built_in := _STRATEGIES.get(type(spec)):
        return built_in[1](spec)

    def registered(name: str) -> Any:
        return registry.find(
            "strategy", name, "rollstore_strategies", _OFFERS, hooks.manager if hooks else None
        )

    strategy = build(spec, "strategy", registered)
    if callable(getattr(strategy, "pick", None)):
        return pickers.UsersOwn(strategy)
    if (picker := _made(strategy, _STRATEGIES)) is None:
        raise ConfigError(f"{strategy!r} is not a strategy: it has no method pick(candidates, n, rng)")
    return picker  # type: ignore[no-any-return]
