"""Turns a read's `unit` into what the engine runs, and into what the handle does with the result."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rollstore import units
from rollstore._base.errors import ConfigError
from rollstore._base.names import build
from rollstore._batches.batch import Batch, batch_of, columns_of
from rollstore._extensions import registry
from rollstore._extensions.hooks import Hooks
from rollstore._records.column_set import ColumnSet
from rollstore._selection.plan import Compiled, Layout, compiled
from rollstore._selection.units import Unit
from rollstore._selection.windows import EXTRA, SEED

UnitSpec = str | Mapping[str, Any] | units.Unit | None

_BUILT_IN = {
    "groups": units.Groups,
    "episodes": units.Episodes,
    "n_step": units.NStep,
    "slices": units.Slices,
    "window": units.Window,
}
_OFFERS = {name: [registry.Offer("rollstore", kind)] for name, kind in _BUILT_IN.items()}
_KINDS = frozenset(_BUILT_IN.values())


class PlannedUnit(NamedTuple):
    unit: Unit
    finish: Callable[[ColumnSet], ColumnSet] | None


ONE_RECORD = PlannedUnit(Unit(), None)


def planned(spec: Any, hooks: Hooks | None) -> PlannedUnit:
    def registered(name: str) -> Any:
        return registry.find("unit", name, "rollstore_units", _OFFERS, hooks.manager if hooks else None)

    given = spec if type(spec) in _KINDS else build(spec, "unit", registered)
    return _built_in(given) if type(given) in _KINDS else _planned(given)


def _planned(given: Any) -> PlannedUnit:
    if not callable(getattr(given, "plan", None)):
        raise ConfigError(f"{given!r} is not one of rollstore.units, and has no method plan()")
    if not isinstance(plan := given.plan(), units.Plan):
        raise ConfigError(f"{type(given).__name__}.plan must return a rollstore.units.Plan, got {plan!r}")
    assembles = getattr(type(given), "assemble", units.Unit.assemble) is not units.Unit.assemble
    found = compiled(plan, seeded=assembles)
    if not assembles and found.extra is None and (found.main is None or found.main.by_field is None):
        return PlannedUnit(found.unit, None)
    return PlannedUnit(found.unit, functools.partial(_finished, found, given if assembles else None))


_built_in = functools.lru_cache(maxsize=256)(_planned)


def _finished(plan: Compiled, unit: units.Unit | None, records: ColumnSet) -> ColumnSet:
    if not records.length:
        return records
    columns, step_ids = dict(records.columns), records.meta.step_ids
    seeds = columns.pop((SEED,), None)
    main = records.with_columns({path: column for path, column in columns.items() if path[0] != EXTRA})
    extra = records.with_columns({path[1:]: column for path, column in columns.items() if path[0] == EXTRA})
    _describe_steps(main, step_ids, plan.main)
    _describe_steps(extra, step_ids, plan.extra)
    if unit is None:
        return main
    rng = np.random.default_rng(records.metadata("ids") if seeds is None else seeds.values.item(0))
    result = unit.assemble(batch_of(main), batch_of(extra), rng)
    if not isinstance(result, Batch):
        raise ConfigError(f"{type(unit).__name__}.assemble must return a Batch, got {type(result).__name__}")
    return columns_of(result)


def _describe_steps(records: ColumnSet, step_ids: np.ndarray | None, layout: Layout | None) -> None:
    if step_ids is None or layout is None:
        records.meta.step_ids = None
    else:
        records.meta.step_ids, records.meta.places = step_ids.take(layout.indices, 1), layout.by_field
