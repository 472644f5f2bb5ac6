"""Gives the columns of a block their field names and types."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollstore import ConfigError
from rollstore_contrib.data import _cells, _names
from rollstore_contrib.data._blocks import ABSENT, Block, is_gap, items_of
from rollstore_contrib.data._format import DataError, Options
from rollstore_contrib.data._names import FLAGS, METADATA, VALUES, Choice
from rollstore_contrib.data._report import add_once


class Mapper:
    """After it, metadata is in the columns that `METADATA` names, and transitions have both end flags."""

    def __init__(
        self, mapping: Mapping[str, str | Sequence[str]], done_means: str | None, options: Options
    ) -> None:
        self._mapping, self._done_means = mapping, done_means
        self._limits, self._report = options.limits, options.report
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._uneven: dict[str, DataError] = {}
        self._given_columns: list[str] = []
        self._required: set[str] = set()
        self._fractional: set[str] = set()
        self._textual: set[str] = set()
        self._numeric: set[str] = set()
        self.transitions: bool | None = None  # the first block decides
        self.flagged = self.exported = False

    def map(self, block: Block) -> None:
        choices = self._choices(block)
        chosen = {field: self._chosen(block, choice) for field, choice in choices.items()}
        for field, choice in choices.items():
            self._report.mapping.setdefault(field, str(choice))
            for name in choice.columns if field not in METADATA else ():
                block.columns.pop(name, None)
        if taken := [field for field in chosen if field in block.columns and field not in METADATA]:
            raise block.error(0, f"the column {taken[0]!r} would be lost: move it with --map NAME={taken[0]}")
        flags = {f: self._flags(block, f, chosen.pop(f)) for f in FLAGS if f in chosen and self.transitions}
        rest, block.columns = block.columns, {METADATA.get(f, f): column for f, column in chosen.items()}
        if self.transitions:
            block.columns |= self._end_flags(flags, block.length)
            varied = bool(_names.actor_columns(rest))
            for field in (field for field in VALUES if field in chosen):
                block.columns[field] = self._values(block, field, chosen[field], varied)
            rest = {name: self._extra(block, name, column) for name, column in rest.items()}
        block.columns |= {name: column for name, column in rest.items() if name not in block.columns}

    def check_shapes(self, declared: Mapping[str, str]) -> None:
        """A short row of floats is a damaged one, unless the buffer declares that the length varies."""
        for field, error in self._uneven.items():
            if "*" not in declared.get(field, "") + declared.get(field.removeprefix("next_"), ""):
                raise error

    def settle_types(self, block: Block) -> None:
        """Text has one kind of number, so a column is float everywhere if it is anywhere."""
        for name in self._fractional & block.columns.keys():
            column = block.columns[name]
            if isinstance(column, np.ndarray) and column.dtype == np.int64:
                block.columns[name] = column.astype(np.float64)

    def _choices(self, block: Block) -> dict[str, Choice]:
        for name in self._given_columns:  # records may differ in their fields
            block.columns.setdefault(name, [ABSENT] * block.length)
        names = list(block.columns)
        if not all(isinstance(name, str) for name in names):
            raise block.error(0, f"the names of columns must be text, got {_cells.shown(names)}")
        try:
            given = _names.given_choices(self._mapping, names)
            if self.transitions is None:
                self._learn_kind(block, given)
            choices = _names.usual_choices(names, given) if self.transitions else given
        except ConfigError:
            raise
        except ValueError as error:
            raise block.error(0, str(error)) from None
        if self.transitions:
            self._required = self._required or choices.keys() & {"obs", "action", "reward"}
            if lacking := sorted(self._required - choices.keys()):
                raise block.error(
                    0, f"unlike the rows before, this has no {lacking[0]}, but {', '.join(names)}"
                )
        if {"eid", "info"} <= set(names) and "version" not in choices:  # Trinity-RFT
            versions = Choice(("info.model_version",))
            if any(isinstance(item, int) and item >= 0 for item in self._chosen(block, versions)):
                choices["version"] = versions
        return choices

    def _learn_kind(self, block: Block, given: dict[str, Choice]) -> None:
        wanted = [name for choice in given.values() for name in choice.columns]
        self._given_columns = [name for name in wanted if name in block.columns]
        for name in wanted:
            if name not in block.columns and all(
                item is ABSENT for item in items_of(_column_at(block.columns, name))
            ):
                raise ConfigError(f"--map: the records of {block.source} have no part {name!r}")
        self.exported = METADATA["priority"] in block.columns and not given.keys() & VALUES
        self.transitions = not self.exported and _names.holds_transitions(list(block.columns), given)
        if not self.transitions and not self.exported:
            self._note("No observations with actions were found, so the fields are kept as they are.")

    def _chosen(self, block: Block, choice: Choice) -> Any:
        columns = [_column_at(block.columns, name) for name in choice.columns]
        if not choice.stacked:
            return columns[0]
        parts = []
        for name, column in zip(choice.columns, columns, strict=True):
            part = column if isinstance(column, np.ndarray) else self._numbers(block, name, items_of(column))
            if not isinstance(part, np.ndarray):
                raise block.error(0, f"{name} differs in shape from row to row, so it cannot be a component")
            parts.append(part.reshape(block.length, -1))
        return np.concatenate(parts, axis=1)

    def _flags(self, block: Block, field: str, column: Any) -> np.ndarray:
        if isinstance(column, np.ndarray) and column.size == block.length and np.isin(column, (0, 1)).all():
            return column.reshape(-1).astype(bool)
        items = [False if is_gap(item) else item for item in items_of(column)]
        return np.array(_converted(block, field, items, _cells.flag), bool)

    def _end_flags(self, flags: dict[str, np.ndarray], length: int) -> dict[str, np.ndarray]:
        self.flagged |= bool(flags)
        never = np.zeros(length, bool)
        terminated, truncated, done = (flags.get(name, never) for name in FLAGS)
        if "done" in flags and "terminated" in flags:
            self._note("A step that is done but not terminated is truncated.")
            truncated = done & ~terminated
        elif "done" in flags and "truncated" in flags:
            self._note("A step that is done but not truncated is terminated.")
            terminated = done & ~truncated
        elif len(flags) == 1 and "truncated" not in flags:
            column, ends = self._report.mapping[next(iter(flags))], terminated | done
            terminated, truncated = (never, ends) if self._done_means == "truncated" else (ends, never)
            if self._done_means:
                self._note(f"{column!r} means {self._done_means}.")
            elif "done" in flags:
                add_once(
                    self._report.warnings,
                    f"{column!r} was read as terminated. For time limits, use --done-means truncated.",
                )
        return {"terminated": terminated, "truncated": truncated}

    def _values(self, block: Block, field: str, column: Any, varied: bool) -> Any:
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
            self._note("Terminated steps that have no next_obs repeat their obs.")
            observations = items_of(obs)
            for row in gaps:
                column[row] = observations[row]
        return column

    def _parsed(self, block: Block, name: str, items: list[Any]) -> Any:
        """Observations and actions may also be text or mappings, but then in every row."""
        if all(isinstance(item, str) and item.lstrip().startswith(('{"', "{'")) for item in items):
            items = _converted(block, name, items, lambda item: _cells.structure(item, self._limits))
        if all(isinstance(item, dict) and item and item.keys() == items[0].keys() for item in items):
            parts = Block.of_records(items).columns
            return {key: self._extra(block, f"{name}.{key}", part) for key, part in parts.items()}
        # Where observations are text, an action such as "42" is text too.
        textual = "obs" in self._textual and isinstance(items[0], str)
        mostly_numeric = not textual and 2 * sum(map(_is_numeric, items)) >= len(items)
        if name == "reward" or name in self._numeric or mostly_numeric:
            self._numeric.add(name)
            return self._numbers(block, name, items)
        if gaps := [row for row, item in enumerate(items) if is_gap(item)]:
            raise block.error(gaps[0], f"{name} has no value")
        if isinstance(items[0], str):
            self._textual.add(name)
        if isinstance(items[0], bytes):
            add_once(self._report.warnings, f"{name} holds raw bytes of unknown dtype, which stay bytes.")
        return items

    def _numbers(self, block: Block, name: str, items: list[Any]) -> Any:
        column = None if isinstance(items[0], str | bytes) else _stacked(items)
        if column is None:
            items = _converted(block, name, items, self._array)
            column = _stacked(items)
        if column is not None and column.dtype == np.float64:
            self._fractional.add(name)
        return items if column is None else column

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
        if not any(array.dtype.kind == "f" for array in arrays):
            return  # whole numbers may be tokens, of any length
        expected = self._shapes.setdefault(field.removeprefix("next_"), arrays[0].shape)
        if odd := [row for row, array in enumerate(arrays) if array.shape != expected]:
            self._uneven[field] = block.error(
                odd[0],
                f"{field} has shape {arrays[odd[0]].shape}, but {expected} came before. If lengths really "
                f'vary, declare it in the buffer\'s settings: fields={{"{field}": "float32[*]"}}',
            )

    def _extra(self, block: Block, name: str, column: Any) -> Any:
        """Any other column of transitions becomes an array if it can, and otherwise stays as it is."""
        if not isinstance(column, list) or name in METADATA.values():
            return column
        if all(map(_cells.is_packed, column)):
            return _converted(block, name, column, lambda item: _cells.unpacked(item, self._limits))
        if all(isinstance(item, str) and item.startswith("[") for item in column):
            with contextlib.suppress(ValueError):
                return self._numbers(block, name, column)
        numbers = _stacked(column)
        if numbers is None or (numbers.dtype == np.float64 and all(type(item) is int for item in column)):
            return column  # NumPy would round 64-bit ids
        if numbers.dtype == np.float64:
            self._fractional.add(name)
        return numbers

    def _note(self, sentence: str) -> None:
        add_once(self._report.inferred, sentence)


def _column_at(columns: dict[str, Any], name: str) -> Any:
    if name in columns:
        return columns[name]
    column: Any = columns
    for key in name.split("."):
        if isinstance(column, dict) and key in column:
            column = column[key]
        else:
            column = [
                item.get(key, ABSENT) if isinstance(item, dict) else ABSENT for item in items_of(column)
            ]
    return column


def _converted(block: Block, name: str, items: list[Any], convert: Callable[[Any], Any]) -> list[Any]:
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


def _stacked(items: list[Any]) -> np.ndarray | None:
    if _has_text(items):  # NumPy would pad every element to the longest text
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
