"""The model's rules for `fields=`, `where=` and views."""

import operator
from typing import Any, NamedTuple

import numpy as np

from rollstore._base.errors import ConfigError
from rollstore.testing._model.buffer import Model, Record, value_of

_OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def indexed_value(record: Record, name: str) -> Any:
    if name in ("_version", "_priority"):
        return getattr(record, name[1:])
    value = value_of(record.data, name)
    return len(value) if isinstance(value, np.ndarray) else value


def _holds(value: Any, condition: Any) -> bool:
    if value is None or value != value:
        return False
    if isinstance(condition, list):
        return any(_holds(value, each) for each in condition)
    bounds = condition if isinstance(condition, dict) else {"==": condition}
    rounded = type(value) if isinstance(value, np.floating) else lambda bound: bound
    return all(_OPERATORS[name](value, rounded(bound)) for name, bound in bounds.items())


def only(data: dict[str, Any], names: list[str] | None) -> dict[str, Any]:
    """Just these fields, where the record has them."""
    if names is None:
        return data
    shown = {}
    for name, value in data.items():
        inner = [each.partition(".")[2] for each in names if each.startswith(name + ".")]
        if name in names:
            shown[name] = value
        elif isinstance(value, dict) and (part := only(value, inner)):
            shown[name] = part
    return shown


class Narrowing(NamedTuple):
    """The `fields=` and `where=` of a call, and those of the view that it is made on."""

    fields: list[str] | None = None
    where: dict[str, Any] | None = None
    view: "Narrowing | None" = None

    @property
    def keywords(self) -> dict[str, Any]:
        return {name: v for name, v in (("fields", self.fields), ("where", self.where)) if v is not None}

    @property
    def shown(self) -> list[str] | None:
        return self.view.fields if self.view and self.fields is None else self.fields

    @property
    def conditions(self) -> list[tuple[str, Any]]:
        return [*(self.where or {}).items(), *(self.view.conditions if self.view else [])]

    def check(self, model: Model) -> None:
        if {name for name, _ in self.conditions} - {"_version", "_priority", *model.settings["indexed"]}:
            raise ConfigError

    def matches(self, *records: Record) -> bool:
        return all(
            _holds(indexed_value(record, name), condition)
            for record in records
            for name, condition in self.conditions
        )
