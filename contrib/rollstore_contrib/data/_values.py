"""Turns the cells of a column of steps into arrays, where they hold numbers."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollstore_contrib.data import _cells
from rollstore_contrib.data._arrays import leaves_of
from rollstore_contrib.data._blocks import Block, is_gap, items_of
from rollstore_contrib.data._format import DataError, Options
from rollstore_contrib.data._names import METADATA
from rollstore_contrib.data._report import add_once

_SAMPLE = 64


class Values:
    """What a column holds is learnt anew for each source, so that no source changes the types of another."""

    def __init__(self, options: Options) -> None:
        self._limits, self._report = options.limits, options.report
        self._origin: int | None = None
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._uneven: dict[str, DataError] = {}
        self._fractional: set[tuple[Any, ...]] = set()
        self._textual: set[str] = set()
        self._numeric: set[str] = set()

    def begin(self, block: Block) -> None:
        if block.origin != self._origin:
            self._origin, self._textual, self._numeric = block.origin, set(), set()

    def end(self, block: Block) -> None:
        block.agents = None
        if block.from_text:
            columns = leaves_of(block.columns)
            floats = (path for path, column in columns if getattr(column, "dtype", None) == np.float64)
            self._fractional.update(_key(block, ".".join(path)) for path in floats)

    def check_shapes(self, declared: Mapping[str, str]) -> None:
        """A short row of floats is a damaged one, unless the buffer declares that the length varies."""
        for field, error in self._uneven.items():
            if "*" not in declared.get(field, "") + declared.get(field.removeprefix("next_"), ""):
                raise error

    def settle_types(self, block: Block, columns: dict[str, Any], prefix: str = "") -> None:
        """Text has one kind of number, so within a source a column is float everywhere if it is anywhere."""
        for name, column in columns.items():
            if isinstance(column, dict):
                self.settle_types(block, column, f"{prefix}{name}.")
            elif (
                getattr(column, "dtype", None) == np.int64 and _key(block, prefix + name) in self._fractional
            ):
                columns[name] = column.astype(np.float64)
            if (
                block.from_text
                and not block.transitions
                and isinstance(column, np.ndarray)
                and column.ndim == 1
            ):
                columns[name] = columns[name].tolist()  # other records hold Python's numbers, as from any CSV

    def values(self, block: Block, field: str, column: Any, varied: bool) -> Any:
        """The column of obs, action, reward or next_obs."""
        if isinstance(column, dict):
            return self.extra(block, field, column)
        if isinstance(column, list):
            if field == "next_obs":
                column = self._without_final_gaps(block, column)
            first = next((item for item in column if not is_gap(item)), None)
            loose = not isinstance(first, np.ndarray | bytes)
            column = self._parsed(block, field, column)
            if loose and not varied and field not in self._uneven:
                self._compare_shapes(block, field, column)
        if field == "reward" and isinstance(column, np.ndarray):
            column = column.reshape(-1) if column.size == block.length else column
            return column.astype(np.float64) if column.dtype.kind in "biu" else column
        return column

    def _without_final_gaps(self, block: Block, column: list[Any]) -> list[Any]:
        ended, obs = block.columns["terminated"], block.columns["obs"]
        gaps = [row for row in np.flatnonzero(ended).tolist() if is_gap(column[row])]
        if gaps:
            add_once(self._report.inferred, "Terminated steps that have no next_obs repeat their obs.")
            observations = items_of(obs)
            for row in gaps:
                column[row] = observations[row]
        return column

    def _parsed(self, block: Block, name: str, items: list[Any]) -> Any:
        """Observations and actions may also be text or mappings, but then in every row."""
        if all(isinstance(item, str) and item.lstrip().startswith(('{"', "{'")) for item in items):
            items = converted(block, name, items, lambda item: _cells.structure(item, self._limits))
        if all(isinstance(item, dict) and item and item.keys() == items[0].keys() for item in items):
            return self.extra(block, name, Block.of_records(items).columns)
        if name != "reward" and _are_tuples(items[:_SAMPLE]):
            return items
        # Where observations are text, an action such as "42" is text too.
        textual = "obs" in self._textual and str in map(type, items)
        mostly_numeric = not textual and 2 * sum(map(_is_numeric, items)) >= len(items)
        if name == "reward" or name in self._numeric or mostly_numeric:
            self._numeric.add(name)
            return self.numbers(block, name, items)
        if gaps := [row for row, item in enumerate(items) if is_gap(item)]:
            raise block.error(gaps[0], f"{name} has no value")
        if isinstance(items[0], str):
            self._textual.add(name)
        if isinstance(items[0], bytes):
            add_once(self._report.warnings, f"{name} holds raw bytes of unknown dtype, which stay bytes.")
        return items

    def numbers(self, block: Block, name: str, items: list[Any]) -> Any:
        column = None if isinstance(items[0], str | bytes) else _stacked(items)
        if column is None:
            items = converted(block, name, items, self._array if name == "reward" else self._array_or_tuple)
            column = _stacked(items)
            if 0 < 2 * len(mixed := [row for row, item in enumerate(items) if _is_mixed(item)]) < len(items):
                add_once(
                    self._report.warnings,
                    f"{block.source}: {name} holds arrays, but {block.unit} {block.places[mixed[0]]} has the "
                    f"mixed list {_cells.shown(items[mixed[0]])}, which was kept.",
                )
        if column is not None and column.dtype == np.float64:
            self._fractional.add(_key(block, name))
            if block.agents and block.agent is None and name in ("obs", "action", "next_obs"):
                return _by_agent(items, block.agents, column)
        return items if column is None else column

    def _array_or_tuple(self, item: Any) -> Any:
        try:
            return item if _is_mixed(item) else self._array(item)
        except ValueError:
            with contextlib.suppress(ValueError):
                if isinstance(item, str) and _is_mixed(value := _cells.structure(item, self._limits)):
                    return value
            raise

    def _array(self, item: Any) -> np.ndarray:
        if is_gap(item) or (isinstance(item, str) and not item.strip()):
            raise ValueError("there is no value")
        value = item
        if _cells.is_packed(item):
            value = _cells.unpacked(item, self._limits)
        elif isinstance(item, str):
            value = _cells.numeric(item, self._limits)
        elif isinstance(item, list) and item and all(isinstance(part, str) for part in item):
            value = [_cells.number(part) for part in item]
        array = _stacked([value])
        if array is None:
            raise ValueError(f"{_cells.shown(item)} is not a number or a regular array of numbers")
        return array[0, ...]

    def _compare_shapes(self, block: Block, field: str, column: Any) -> None:
        arrays = column[:1] if isinstance(column, np.ndarray) else column
        if isinstance(column, dict) or field not in self._numeric:
            return
        if not all(isinstance(array, np.ndarray | np.generic) for array in arrays):
            return
        if not any(array.dtype.kind == "f" for array in arrays):
            return  # whole numbers may be tokens, of any length
        expected = self._shapes.setdefault(field.removeprefix("next_"), arrays[0].shape)
        if odd := [row for row, array in enumerate(arrays) if array.shape != expected]:
            self._uneven[field] = block.error(
                odd[0],
                f"{field} has shape {arrays[odd[0]].shape}, but {expected} came before. If lengths really "
                f'vary, declare it in the buffer\'s settings: fields={{"{field}": "float32[*]"}}',
            )

    def extra(self, block: Block, name: str, column: Any) -> Any:
        """Any other column of transitions becomes an array if it can, and otherwise stays as it is."""
        if isinstance(column, dict):
            return {key: self.extra(block, f"{name}.{key}", part) for key, part in column.items()}
        if not isinstance(column, list) or name in METADATA.values():
            return column
        if all(map(_cells.is_packed, column)):
            return converted(block, name, column, lambda item: _cells.unpacked(item, self._limits))
        if all(isinstance(item, str) and item.startswith("[") for item in column):
            with contextlib.suppress(ValueError):
                return self.numbers(block, name, column)
        numbers = _stacked(column)
        if numbers is None or (numbers.dtype == np.float64 and all(type(item) is int for item in column)):
            return column  # NumPy would round 64-bit ids
        if numbers.dtype != bool and bool in map(type, column):
            return column
        if numbers.dtype == np.float64:
            self._fractional.add(_key(block, name))
        return numbers


def _key(block: Block, name: str) -> tuple[Any, ...]:
    return block.origin, block.agent, name.removeprefix("next_")


def _by_agent(items: list[Any], agents: list[Any], column: np.ndarray) -> Any:
    """The column, or its rows if some agents have only whole numbers, which are to stay whole."""
    whole = dict.fromkeys(agents, True)
    for item, agent in zip(items, agents, strict=True):
        whole[agent] = whole[agent] and np.asarray(item).dtype.kind == "i"
    if not any(whole.values()):
        return column
    return [
        np.asarray(item)[()] if whole[agent] else row
        for item, agent, row in zip(items, agents, column, strict=True)
    ]


def converted(block: Block, name: str, items: list[Any], convert: Callable[[Any], Any]) -> list[Any]:
    converted: list[Any] = []
    try:
        converted.extend(map(convert, items))
    except ValueError as error:
        raise block.error(len(converted), f"{name}: {error}") from None
    return converted


def _is_numeric(item: Any) -> bool:
    while isinstance(item, list) and item:
        item = item[0]
    if isinstance(item, str):
        return _cells.looks_numeric(item)
    return isinstance(item, int | float | np.ndarray | np.number | np.bool_) or _cells.is_packed(item)


def _is_mixed(item: Any) -> bool:
    """Whether it is a list of values of different kinds, which no array could hold as they are."""
    if not isinstance(item, list):
        return False
    return len(set(map(_kind, item)) - {None}) > 1 or (bool(item) and all(map(_is_mixed, item)))


def _kind(part: Any) -> Any:
    if isinstance(part, np.ndarray | np.generic):
        return part.dtype, part.shape
    if isinstance(part, str):
        return float if _cells.looks_numeric(part) or _cells.is_missing(part) else str
    return None if part is None else float if isinstance(part, int) else type(part)


def _are_tuples(items: list[Any]) -> bool:
    """In most rows, the parts differ in kind or length. In a few only, the rows are damaged."""
    return 2 * sum(isinstance(item, list) and (_is_mixed(item) or _is_ragged(item)) for item in items) > len(
        items
    )


def _is_ragged(item: list[Any]) -> bool:
    return all(isinstance(part, list) for part in item) and len(set(map(len, item))) > 1


def _stacked(items: list[Any]) -> np.ndarray | None:
    if _has_text(items) or _is_mixed(items[0]):  # NumPy would pad all to the longest text, or change dtypes
        return None
    try:
        array = np.array(items)
    except (ValueError, TypeError, OverflowError):
        return None
    return array if array.dtype.kind in "biufc" or array.dtype.type.__module__ == "ml_dtypes" else None


def _has_text(items: list[Any]) -> bool:
    while items:
        kinds = set(map(type, items))
        if str in kinds or bytes in kinds:
            return True
        items = [part for item in items if type(item) is list for part in item] if list in kinds else []
    return False
