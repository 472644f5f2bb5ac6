"""Checks the arguments of `sample` and `lease`, and looks up strategies and units by name."""

from collections.abc import Mapping
from typing import Any

from rollstore import strategies, units
from rollstore._base.arguments import whole_number
from rollstore._base.errors import ConfigError
from rollstore._base.names import build, unknown
from rollstore._engine.interface import Read
from rollstore._extensions import registry
from rollstore._extensions.hooks import Hooks
from rollstore._format.state.records import NO_VERSION
from rollstore._selection.own_strategy import OwnStrategy
from rollstore._selection.picking import BuiltInStrategy
from rollstore._selection.unit import Unit

StrategySpec = str | Mapping[str, Any] | strategies.Strategy | BuiltInStrategy
UnitSpec = str | Mapping[str, Any] | Unit | None

_STRATEGIES: dict[str, type[BuiltInStrategy]] = {
    "fifo": strategies.Fifo,
    "lifo": strategies.Lifo,
    "uniform": strategies.Uniform,
    "prioritized": strategies.Prioritized,
    "highest_priority": strategies.HighestPriority,
    "least_used": strategies.LeastUsed,
}
_UNITS = {"groups": units.Groups, "episodes": units.Episodes, "n_step": units.NStep, "slices": units.Slices}
_READY_MADE = {name: kind() for name, kind in _STRATEGIES.items()}
_OFFERS = {name: [registry.Offer("rollstore", kind)] for name, kind in _STRATEGIES.items()}
_ONE_RECORD = Unit()


def make_read(n: Any, strategy: Any, unit: Any, min_version: Any, hooks: Hooks | None) -> Read:
    if type(n) is not int or not 0 < n < 2**62:
        n = whole_number("n", n)
    if min_version is not None:
        # Trainers pass `step - lag`, which starts out negative.
        min_version = min(max(whole_number("min_version", min_version, least=-(2**62)), 0), NO_VERSION - 1)
    ready_made = _READY_MADE.get(strategy) if type(strategy) is str and hooks is None else None
    return Read(
        n, ready_made or _strategy(strategy, hooks), _ONE_RECORD if unit is None else _unit(unit), min_version
    )


def _strategy(spec: Any, hooks: Hooks | None) -> BuiltInStrategy:
    def registered(name: str) -> Any:
        return registry.find(
            "strategy", name, "rollstore_strategies", _OFFERS, hooks.manager if hooks else None
        )

    strategy = spec if isinstance(spec, BuiltInStrategy) else build(spec, "strategy", registered)
    if callable(getattr(strategy, "pick", None)):
        return OwnStrategy(strategy)  # type: ignore[arg-type]
    if not isinstance(strategy, BuiltInStrategy):
        raise ConfigError(f"{strategy!r} is not a strategy: it has no method pick(candidates, n, rng)")
    return strategy


def _unit(spec: Any) -> Unit:
    def registered(name: str) -> Any:
        if name not in _UNITS:
            raise ConfigError(unknown("unit", name, _UNITS))
        return _UNITS[name]

    unit = spec if isinstance(spec, Unit) else build(spec, "unit", registered)
    if not isinstance(unit, Unit):
        raise ConfigError(f"{unit!r} is not one of rollstore.units")
    return unit
