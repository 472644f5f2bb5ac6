"""Conditions on indexed fields and on metadata, as plain data and as masks."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rollstore._base.errors import ConfigError
from rollstore._base.names import unknown
from rollstore._format import notes
from rollstore._format.state.records import NO_VERSION, Records
from rollstore._format.state.selections import Filter, Mask
from rollstore._records.dtypes import named_dtype
from rollstore._records.values import Unsupported, normalise
from rollstore._tables.indexes import PRIORITY, VALUES

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OPERATORS = ["==", "!=", *_COMPARISONS]
_METADATA = ("_version", "_priority")


class Condition(NamedTuple):
    """With "==" it holds for any of the values, and with "!=" for none. The others have one value."""

    field: str
    operator: str
    values: tuple[int | float | str, ...]


class Where(tuple[Condition, ...]):
    """All of them must hold."""

    __slots__ = ()


EVERYTHING = Where()


def parse_where(given: Any) -> Where:
    if given is None or isinstance(given, Where):
        return given or EVERYTHING
    if not isinstance(given, Mapping) or not all(isinstance(field, str) for field in given):
        raise ConfigError(
            f"where takes a mapping such as {{'task': 'math', 'reward': {{'>': 0}}}}, got {given!r}"
        )
    return Where(
        _condition(field, name, value)
        for field, tests in given.items()
        for name, value in (tests.items() if isinstance(tests, Mapping) and tests else [("==", tests)])
    )


def _condition(field: str, name: Any, given: Any) -> Condition:
    if name not in _OPERATORS:
        raise ConfigError(f"where[{field!r}]: {unknown('operator', name, _OPERATORS)}")
    given = given.tolist() if hasattr(given, "tolist") else given
    several = isinstance(given, Collection) and not isinstance(given, str | bytes | Mapping)
    values = tuple(_plain(value) for value in (given if several else [given]))
    compares = name in _COMPARISONS
    kinds = int | float if compares or field in _METADATA else int | float | str
    if (compares and several) or not all(isinstance(value, kinds) and value == value for value in values):
        takes = "one number" if compares else "numbers, booleans or text, alone or in a list"
        raise ConfigError(f"where[{field!r}]: {name!r} takes {takes}, got {given!r}")
    return Condition(field, name, values)


def _plain(value: Any) -> Any:
    """As a record would store it."""
    try:
        value = normalise(value, 1)
    except Unsupported:
        return None
    return value.item() if isinstance(value, np.generic) else value


def check_indexed(where: Where, indexed: tuple[str, ...]) -> None:
    for field, _, _ in where:
        require_indexed("where", field, indexed)


def require_indexed(user: str, field: str, indexed: tuple[str, ...], or_metadata: bool = True) -> None:
    known = (*indexed, *_METADATA) if or_metadata else indexed
    if field not in known:
        choices = f", only by {', '.join(map(repr, known))}" if known else ""
        raise ConfigError(f"{user} cannot choose by {field!r}{choices}: add it to the setting indexed")


def matcher(records: Records, where: Where) -> Mask:
    tests = [_test(records, condition) for condition in where]

    def matches(rows: np.ndarray) -> np.ndarray:
        mask = tests[0](rows)
        for test in tests[1:]:
            mask &= test(rows)
        return mask

    return matches


def _test(records: Records, condition: Condition) -> Mask:
    """A value that is missing or NaN passes no test, not even "!="."""
    field, name, values = condition

    def test(rows: np.ndarray) -> np.ndarray:
        if name == "fresh":  # as `min_version`, which a record without a version passes
            return records.version[rows] >= values[0]
        if field in _METADATA:
            numbers = (records.priority if field == "_priority" else records.version)[rows]
            absent = (numbers == NO_VERSION) & (field == "_version")
            kinds, digests = np.where(absent, notes.ABSENT, notes.NUMBER), np.zeros(len(rows), np.int64)
        else:
            noted = records.noted[field]
            kinds, numbers, digests = noted.kind[rows], noted.number[rows], noted.digest[rows]
        if name in _COMPARISONS:
            return _COMPARISONS[name](numbers, _bounds(values[0])[kinds])  # type: ignore[no-any-return]
        equal = _equal(values, kinds, numbers, digests)
        return equal if name == "==" else ~equal & (kinds > notes.OTHER) & ~np.isnan(numbers)

    return test


def _equal(
    values: tuple[Any, ...], kinds: np.ndarray, numbers: np.ndarray, digests: np.ndarray
) -> np.ndarray:
    mask = np.zeros(len(kinds), bool)
    for kind in np.flatnonzero(np.bincount(kinds)).tolist():
        column = digests if kind in (notes.TEXT, notes.LARGE_INT) else numbers
        wanted = _wanted(values)[kind]
        mask |= (kinds == kind) & (column == wanted[0] if len(wanted) == 1 else np.isin(column, wanted))
    return mask


@functools.lru_cache(maxsize=256)
def _wanted(values: tuple[Any, ...]) -> list[np.ndarray]:
    """For each kind of stored value, the digests or the numbers that equal one of these values."""
    noted = [notes.note_value(value) for value in values]
    bounds = np.array([_bounds(value) for value in values if not isinstance(value, str)]).reshape(
        -1, notes.BFLOAT16 + 1
    )
    wanted = list(bounds.T)
    for kind in (notes.TEXT, notes.LARGE_INT):
        wanted[kind] = np.array([digest for own, _, digest in noted if own == kind], np.int64)
    return wanted


@functools.lru_cache(maxsize=256)
def _bounds(value: Any) -> np.ndarray:
    """For each kind of stored value, what to compare it with: NaN unless it is a number.

    A float32 reward of 0.7 is below the Python 0.7, so the bound is rounded as the stored value was.
    """
    bounds = np.full(notes.BFLOAT16 + 1, math.nan)
    bounds[[notes.LARGE_INT, notes.NUMBER, notes.LENGTH]] = number = notes.note_value(value)[1]
    with np.errstate(over="ignore", invalid="ignore"):
        bounds[[notes.FLOAT32, notes.FLOAT16]] = np.float32(number), np.float16(number)
        bounds[notes.BFLOAT16] = np.array(number).astype(named_dtype("bfloat16"))
    return bounds


def narrowed(filter: Filter, records: Records, where: Where) -> Filter:
    """A unit is eligible only if every member that would be delivered matches."""
    matches = matcher(records, where)

    def vetoes(rows: np.ndarray) -> np.ndarray:
        return filter.vetoes(rows) | (filter.wanted(rows) & ~matches(rows))

    by_priority = any(condition.field == "_priority" for condition in where)
    return msgspec.structs.replace(
        filter,
        key=(filter.key, where),
        depends_on=filter.depends_on | VALUES | PRIORITY * by_priority,
        wanted=lambda rows: filter.wanted(rows) & matches(rows),
        vetoes=vetoes,
        subscription=None,
        passes_all=False,
    )
