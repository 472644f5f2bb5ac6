"""Whether a row that no layout claims is one step, a whole episode, or a step of several environments."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rollstore_contrib.data import _cells
from rollstore_contrib.data._blocks import Block, length_of, take
from rollstore_contrib.data._format import Source
from rollstore_contrib.data._names import FLAGS, usual_field
from rollstore_contrib.data._table import Table
from rollstore_contrib.data._trajectories import is_series, series_block

STEP, EPISODE_STEP, STEP_ENV = AXES = ("step", "episode,step", "step,env")
_SAMPLE_ROWS = 256
_CHANNELS = 4  # an image or a stack of frames may have this many, beside as many components of an action
_CHOICE = "--axes episode,step if each row is an episode, --axes step,env if it is a step of each environment"


class _Row(NamedTuple):
    """A row whose observations, actions and rewards have lengths that an episode could have."""

    series: dict[str, Any]
    steps: int
    has_last_obs: bool
    obs_axes: int
    plural: bool

    @property
    def nested(self) -> bool:
        return self.obs_axes > 1

    @property
    def flagged(self) -> bool:
        return bool(self.series.keys() & FLAGS)

    @property
    def named(self) -> bool:
        """A vector of rewards has neither a plural nor a series of flags."""
        return "reward" in self.series and (self.plural or self.flagged)


def _row(record: Mapping[str, Any], source: Source) -> _Row | None:
    fields = {name: usual_field(name) for name in record} | _mapped(source)
    names = {field: name for name, field in fields.items() if field and name in record}
    if "obs" not in names or not (counted := names.get("action") or names.get("reward")):
        return None
    values = {field: _parsed(record[name], source) for field, name in names.items()}
    series = {field: value for field, value in values.items() if is_series(value)}
    if not series.keys() >= values.keys() - {*FLAGS, "episode"}:
        return None
    steps, obs = length_of(series[str(fields[counted])]), series["obs"]
    if any(length_of(series[field]) != steps for field in series.keys() - {"obs"}):
        return None
    if length_of(obs) - steps not in (0, 1) or not length_of(obs):
        return None
    plural = names.get("reward", counted).lower().endswith("s")
    return _Row(series, steps, length_of(obs) > steps, _axes(obs), plural)


def _mapped(source: Source) -> dict[str, str | None]:
    given = source.options.mapping.items()
    return {name: field for field, name in given if isinstance(name, str) and usual_field(field) == field}


def _axes(value: Any) -> int:
    if isinstance(value, dict):
        return max([2, *map(_axes, value.values())]) if value else 1
    if isinstance(value, list):
        return 1 + (_axes(value[0]) if value else 0)
    return int(np.ndim(value))


def _parsed(value: Any, source: Source) -> Any:
    """Databases hold lists as text."""
    if isinstance(value, str) and value.startswith("["):
        with contextlib.suppress(ValueError):
            return _cells.structure(value, source.options.limits)
    return value


def holds_columns(document: Mapping[str, Any], source: Source) -> bool:
    """Whether the only object of a file is a table of columns, and not one record."""
    row = _row(document, source)
    return row is not None and (row.steps > 1 or row.obs_axes > 1 or row.plural)


def axes_of(block: Block, source: Source) -> str:
    if source.options.axes is not None:
        return source.options.axes
    if (first := _row(block.part(0, 1).records()[0], source)) is None:
        return STEP
    sample = [_row(record, source) for record in block.part(0, _SAMPLE_ROWS).records()]
    rows = [row for row in sample if row is not None]
    if len(rows) < len(sample):  # a broken episode, or a step that fits by chance
        return EPISODE_STEP if first.named and first.steps > 1 and not block.rectangular else STEP
    if len({row.steps for row in rows}) > 1:
        return EPISODE_STEP if first.named or first.plural or first.nested or first.has_last_obs else STEP
    if (axes := _axes_of_equal_rows(rows, block)) is not None:
        return axes
    if first.nested or (first.plural and not block.rectangular):
        source.warn(f"each row was read as one step. If that is wrong, give {_CHOICE}.")
    return STEP


def _axes_of_equal_rows(rows: list[_Row], block: Block) -> str | None:
    """None if they are probably steps, whose shapes fit by chance or which hold several agents."""
    first = rows[0]
    by_next_obs = _axes_by_next_obs(rows) if "next_obs" in first.series else None
    if by_next_obs == STEP_ENV:
        return STEP if first.steps == 1 else STEP_ENV if first.flagged else None
    if by_next_obs:
        return by_next_obs
    if first.has_last_obs and not block.rectangular and (first.plural or (first.nested and first.steps > 1)):
        # Several whole numbers are seldom one action, and two are seldom one observation.
        counted = first.series.get("action" if first.steps > 1 else "obs")
        if isinstance(counted, list | np.ndarray) and all(isinstance(v, int | np.integer) for v in counted):
            return EPISODE_STEP
    if "reward" in first.series or first.flagged:
        likely = (first.named or first.nested) and (first.steps > 1 or first.nested)
    else:
        likely = first.plural and first.nested and (first.obs_axes == 2 or first.steps > _CHANNELS)
    flag_per_row = not first.flagged and any(usual_field(name) in FLAGS for name in block.columns)
    if not likely or (flag_per_row and block.rectangular and "reward" not in first.series):
        return None
    if first.steps > 1 and (first.has_last_obs or _flags_are_last(rows)):
        return EPISODE_STEP
    if not block.rectangular:
        return EPISODE_STEP if first.named or first.plural else None
    if first.steps == 1:
        return None if first.has_last_obs else STEP
    if not first.flagged and (flag_per_row or not first.plural):
        return None
    raise ValueError(
        f"each row has {first.steps} actions, which may be several steps: give {_CHOICE}, or --axes step"
    )


def _axes_by_next_obs(rows: list[_Row]) -> str | None:
    """The axis along which next_obs is the obs that follows."""
    with contextlib.suppress(ValueError, TypeError):
        obs, next_obs = (np.array([row.series[name] for row in rows], float) for name in ("obs", "next_obs"))
        pairs = (next_obs[:, :-1], obs[:, 1:]), (next_obs[:-1], obs[1:])
        within, across = (float(np.mean(one == other)) if one.size else 0 for one, other in pairs)
        if max(within, across) > 0.5 and within != across:
            return EPISODE_STEP if within > across else STEP_ENV
    return None


def _flags_are_last(rows: list[_Row]) -> bool:
    flags = [[np.ravel(row.series[name]) for name in FLAGS if name in row.series] for row in rows]
    ends = [np.flatnonzero(np.any(np.equal(each, 1), axis=0)).tolist() for each in flags if each]
    return bool(ends) and all(end == [rows[0].steps - 1] for end in ends)


def unfolded(blocks: Iterator[Block], axes: str, source: Source) -> Iterator[Block]:
    """The same data with a row for each step."""
    source.note(
        f"The axes are [{axes.replace(',', ', ')}]: a row holds many records. --axes step keeps it whole."
    )
    episodes = 0
    for block in blocks:
        if axes == STEP_ENV:
            yield _environments(block, source)
            continue
        for record in Table(iter([block]), source).records():
            record = {name: _parsed(value, source) for name, value in record.items()}
            steps, episodes = series_block(record, _mapped(source)), episodes + 1
            # A line with several episodes is a piece of a stream. A row of an array may be padded.
            if "episode" not in map(usual_field, record) and (
                block.rectangular or not _has_inner_flag(steps)
            ):
                steps.episode = episodes
            yield steps


def _has_inner_flag(block: Block) -> bool:
    flags = [column for name, column in block.columns.items() if usual_field(name) in FLAGS]
    return any(np.any(take(column, slice(-1))) for column in flags)


def _environments(block: Block, source: Source) -> Block:
    rows = [series_block(record, _mapped(source)) for record in Table(iter([block]), source).records()]
    records = [step | {"env": env} for row in rows for env, step in enumerate(row.records())]
    places = [place for place, row in zip(block.places, rows, strict=True) for _ in range(row.length)]
    return dataclasses.replace(Block.of_records(records), unit=block.unit, places=places)
