"""Gives the columns of a block their field names."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollstore import ConfigError
from rollstore_contrib.data import _cells, _names
from rollstore_contrib.data._blocks import ABSENT, Block, is_gap, items_of
from rollstore_contrib.data._format import Options
from rollstore_contrib.data._names import FINAL, FLAGS, MARKS, METADATA, START, VALUES, Choice, root_of
from rollstore_contrib.data._report import add_once
from rollstore_contrib.data._suspicion import starts_in
from rollstore_contrib.data._values import Values, converted


class Mapper:
    """After it, metadata is in the columns that `METADATA` names, and transitions have both end flags."""

    def __init__(self, options: Options, values: Values) -> None:
        self._mapping, self._done_means = options.mapping, options.done_means
        self._report, self._values = options.report, values
        self._given_columns: list[str] = []
        self._required: set[str] = set()
        self._origin = self._entry = -1
        self._first_count = 0
        self._transitions = False  # the first block of each source that the user names decides
        self.flagged = self.exported = False

    def map(self, block: Block) -> None:
        self._values.begin(block)
        self._report.layout = self._report.layout or block.layout
        choices = self._choices(block)
        block.transitions = self._transitions
        marks = self._marks(block, choices)
        chosen = {
            field: self._chosen(block, choice) for field, choice in choices.items() if field not in MARKS
        }
        for field, choice in choices.items():
            if choice.columns != (METADATA["episode"],):  # no column of the source
                self._report.mapping.setdefault(field, str(choice))
            for name in choice.columns if field not in METADATA and field != "episode_start" else ():
                block.columns.pop(name, None)
        chosen = _nested(chosen)
        if taken := [field for field in chosen if field in block.columns and field not in METADATA]:
            raise block.error(0, f"the column {taken[0]!r} would be lost: move it with --map NAME={taken[0]}")
        flags = {f: self._flags(block, f, chosen.pop(f)) for f in FLAGS if f in chosen and block.transitions}
        rest, block.columns = block.columns, {METADATA.get(f, f): column for f, column in chosen.items()}
        if block.transitions:
            block.columns |= self._end_flags(flags, block.length) | marks
            varied = bool(_names.actor_columns(rest))
            block.agents = _agents(rest)
            block.agent = block.agents[0] if block.agents and len(set(block.agents)) == 1 else None
            for field in (field for field in VALUES if field in chosen):
                block.columns[field] = self._values.values(block, field, chosen[field], varied)
            rest = {name: self._values.extra(block, name, column) for name, column in rest.items()}
        block.columns |= {name: column for name, column in rest.items() if name not in block.columns}
        self._values.end(block)
        self._origin = block.origin

    def _choices(self, block: Block) -> dict[str, Choice]:
        for name in self._given_columns:  # records may differ in their fields
            block.columns.setdefault(name, [ABSENT] * block.length)
        if self._mapping.get("episode") == _names.NONE:
            block.columns.pop(METADATA["episode"], None)
        names = list(block.columns)
        if not all(isinstance(name, str) for name in names):
            raise block.error(0, f"the names of columns must be text, got {_cells.shown(names)}")
        try:
            asked = _names.given_choices(self._mapping, names)
            given = _of_layout(block, asked, names) | asked
            if block.entry != self._entry:
                self._learn_kind(block, asked, given)
            elif block.origin != self._origin and not self._transitions and self._holds_steps(block, given):
                raise ValueError("it holds steps, unlike the files before it: import them separately")
            others = {f: c for f, c in given.items() if f not in MARKS and (f in asked or f in METADATA)}
            choices = _names.usual_choices(names, given) if self._transitions else others
        except ConfigError:
            raise
        except ValueError as error:
            raise block.error(0, str(error)) from None
        if self._transitions:
            fields = set(map(root_of, choices))
            self._required = self._required or fields & {"obs", "action", "reward"}
            if lacking := sorted(self._required - fields):
                raise block.error(
                    0, f"unlike the rows before, this has no {lacking[0]}, but {', '.join(names)}"
                )
        if {"eid", "info"} <= set(names) and "version" not in choices:  # Trinity-RFT
            versions = Choice(("info.model_version",))
            if any(isinstance(item, int) and item >= 0 for item in self._chosen(block, versions)):
                choices["version"] = versions
        return {field: choice for field, choice in choices.items() if choice.columns}

    def _holds_steps(self, block: Block, given: dict[str, Choice]) -> bool:
        exported = METADATA["priority"] in block.columns and not set(map(root_of, given)) & set(VALUES)
        self.exported |= exported
        return not exported and _names.holds_transitions(list(block.columns), given)

    def _learn_kind(self, block: Block, asked: dict[str, Choice], given: dict[str, Choice]) -> None:
        wanted = [name for choice in asked.values() for name in choice.columns]
        self._given_columns = [name for name in wanted if name in block.columns]
        for name in wanted:
            if name not in block.columns and all(
                item is ABSENT for item in items_of(_column_at(block.columns, name))
            ):
                raise ConfigError(f"--map: the records of {block.source} have no part {name!r}")
        self._entry, self._transitions = block.entry, self._holds_steps(block, given)
        if not self._transitions and not self.exported:
            self._note("No observations with actions were found, so the fields are kept as they are.")

    def _marks(self, block: Block, choices: dict[str, Choice]) -> dict[str, np.ndarray]:
        """Where episodes start, and which rows hold only the last observation."""
        marks = {}
        if choice := choices.get("episode_start"):
            column = self._chosen(block, choice)
            try:
                if block.origin != self._origin:
                    self._first_count = int(items_of(column)[0] in (1, "1"))
                marks[START] = starts_in(str(choice), column, self._first_count)
            except (ValueError, TypeError):
                marks[START] = self._flags(block, "episode_start", column)  # which names the row
        if choice := choices.get("final_row"):
            marks[FINAL] = self._flags(block, "final_row", self._chosen(block, choice))
            kept = [choices[field].columns for field in choices if root_of(field) == "obs" or field in FLAGS]
            for name, column in block.columns.items():
                if not any(name in columns for columns in kept):
                    _fill_final_rows(column, marks[FINAL])
        return marks

    def _chosen(self, block: Block, choice: Choice) -> Any:
        columns = [_column_at(block.columns, name) for name in choice.columns]
        if not choice.stacked:
            return columns[0]
        parts = []
        for name, column in zip(choice.columns, columns, strict=True):
            part = (
                column
                if isinstance(column, np.ndarray)
                else self._values.numbers(block, name, items_of(column))
            )
            if not isinstance(part, np.ndarray):
                raise block.error(0, f"{name} differs in shape from row to row, so it cannot be a component")
            parts.append(part.reshape(block.length, -1))
        return np.concatenate(parts, axis=1)

    def _flags(self, block: Block, field: str, column: Any) -> np.ndarray:
        if isinstance(column, np.ndarray) and column.size == block.length and np.isin(column, (0, 1)).all():
            return column.reshape(-1).astype(bool)
        items = [False if is_gap(item) else item for item in items_of(column)]
        return np.array(converted(block, field, items, _cells.flag), bool)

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


def _of_layout(block: Block, asked: dict[str, Choice], names: Sequence[str]) -> dict[str, Choice]:
    """The layout's choices, but for the fields and columns that the user has chosen otherwise."""
    choices = _names.given_choices(block.fields or {}, names)
    if block.layout is not None and block.episode is not None:
        choices["episode"] = Choice(())  # even if a column has such a name
    replaced = {root_of(field) for field, choice in asked.items() if choices.get(field) != choice}
    replaced |= {"next_obs"} if "obs" in replaced else set()
    taken = {name for field, choice in asked.items() if field not in METADATA for name in choice.columns}
    return {
        field: choice
        for field, choice in choices.items()
        if root_of(field) not in replaced and taken.isdisjoint(choice.columns)
    }


def _agents(columns: dict[str, Any]) -> list[Any] | None:
    """Who took each step, where a column says so. Each agent or policy may have spaces of its own."""
    names = [name for name in _names.actor_columns(columns) if not _names.plain_name(name).startswith("env")]
    named = [columns[name] for name in names if not isinstance(columns[name], dict)]
    return list(zip(*(map(str, column) for column in named), strict=True)) or None


def _nested(chosen: dict[str, Any]) -> dict[str, Any]:
    """The field "obs.image" becomes the part "image" of obs."""
    nested: dict[str, Any] = {}
    for field, column in chosen.items():
        if clash := [other for other in chosen if other.startswith(f"{field}.") and root_of(field) in VALUES]:
            raise ConfigError(f"--map: {field} cannot come from a column and also have the part {clash[0]}")
        *parents, name = field.split(".") if root_of(field) != field else [field]
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        level[name] = column
    return nested


def _fill_final_rows(column: Any, final: np.ndarray) -> None:
    """Their action and reward mean nothing and may be empty, which must not fail the checks of the steps."""
    if isinstance(column, dict):
        for part in column.values():
            _fill_final_rows(part, final)
    elif isinstance(column, list):
        filling = 0 if final.all() else column[int(np.argmin(final))]
        for row in np.flatnonzero(final).tolist():
            column[row] = filling
