"""The model's rules for reads that go by indexed fields: budgets, varied groups and curricula."""

import math
from typing import Any

import numpy as np

from rollstore._base.errors import ConfigError
from rollstore.strategies import Near, Sorted
from rollstore.testing._model.buffer import Model, Record, value_of
from rollstore.testing._model.narrowing import Narrowing, indexed_value

Unit = list[Record]
Budget = dict[str, int]


def check_indexed(model: Model, strategy: Any, unit: Any, budget: Budget | None) -> None:
    names = {getattr(strategy, "field", None), getattr(unit, "varied", None), *(budget or {})}
    if names - {None, *model.settings["indexed"]}:
        raise ConfigError


def is_uniform(members: Unit, field: str | None) -> bool:
    if field is None or not members[0].group:
        return False
    if any(isinstance(value_of(record.data, field), np.ndarray) for record in members):
        return False
    values = [indexed_value(record, field) for record in members]
    return all(value is not None and value == values[0] for value in values)


def drop_uniform(model: Model, subscription: str, field: str | None, narrowing: Narrowing) -> bool:
    """Returns whether there were any."""
    is_final = field in model.settings["wait_for"].get(subscription, [])
    harmless, doomed = {"ready", "done", "waiting" if is_final else "ready"}, []
    for members in model.groups():
        unread = [record for record in members if record.status[subscription] == "ready"]
        complete = members[0].group and members[0].group.complete
        free = {model.status(record, subscription) for record in members} <= harmless
        if complete and free and unread and narrowing.matches(*unread) and is_uniform(unread, field):
            doomed += unread
    for record in doomed:
        model.skip(record, subscription, "filtered")
    if doomed:
        model.settle(doomed)
        model.admit()
    return bool(doomed)


def _total(units: list[Unit], field: str) -> float:
    values = (indexed_value(record, field) for unit in units for record in unit)
    return sum(float(value) for value in values if value is not None and value > 0)


def fits(units: list[Unit], budget: Budget) -> bool:
    return all(_total(units, field) <= most for field, most in budget.items())


def within(units: list[Unit], budget: Budget, ends: list[Record]) -> tuple[int, bool]:
    """How many of the units a lease takes, and whether it need not wait for more.

    `ends` are the records with which a lease that a rewind has undone used up its budget.
    """
    for count in range(1, len(units) + 1):
        if count > 1 and not fits(units[:count], budget):
            return count - 1, True
        if any(record in ends for record in units[count - 1]):
            return count, True
    return len(units), any(_total(units, field) >= most for field, most in budget.items())


def rank(unit: Unit, strategy: Sorted | Near) -> float:
    """The lowest is the best. Without a value it is infinite."""
    values = [indexed_value(record, strategy.field) for record in unit]
    if any(value is None or value != value for value in values):
        return math.inf
    mean = sum(map(float, values)) / len(values)
    if isinstance(strategy, Near):
        return abs(mean - strategy.target)
    return -mean if strategy.descending else mean


def chances(units: list[Unit], strategy: Near) -> list[float]:
    masses = [math.exp(-rank(unit, strategy) / strategy.temperature) for unit in units]
    return [mass / sum(masses) if any(masses) else 1 / len(units) for mass in masses]
