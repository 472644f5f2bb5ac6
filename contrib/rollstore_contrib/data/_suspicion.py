"""Stops a guess that would derive next_obs while an unused column says otherwise."""

import re
from typing import Any

import numpy as np

from rollstore_contrib.data._blocks import Block, items_of, take
from rollstore_contrib.data._cells import flag
from rollstore_contrib.data._format import Options
from rollstore_contrib.data._lanes import fingerprints
from rollstore_contrib.data._names import FLAGS, NONE, VALUES, plain_name, usual_field

_START = re.compile(
    r"(is)?(ep(isode)?|traj(ectory)?)?(first|start|begin|init|reset)(s|step)?|(is)?new(ep|episode)"
)
_COUNTER = re.compile(r"t|(ep|episode)?(time)?(step|frame)(s|id|idx|index|count|num|number|no|type)?")
_NEXT = re.compile(r"next|^new|new$|prime$|tp1$|succ(essor)?(?!ess)|after|^result(ing)?|^to")
_SAMPLE = 256


def starts_in(name: str, column: Any, first_count: int) -> np.ndarray:
    """A column of flags, or one that counts the steps of each episode from `first_count`."""
    if _COUNTER.fullmatch(plain_name(name)):
        return np.asarray(np.asarray(column, float).reshape(len(column)) == first_count)
    if isinstance(column, np.ndarray) and column.size == len(column) and np.isin(column, (0, 1)).all():
        return column.reshape(-1).astype(bool)
    return np.array([item is not None and flag(item) for item in column], bool)


def refuse_unused_columns(block: Block, before: np.ndarray, after: np.ndarray, options: Options) -> None:
    """The row `after[i]` is about to be taken as the step after `before[i]`, which is negative if earlier."""
    if block.layout is not None or not len(after):
        return
    unused = [name for name in block.columns if name not in (*VALUES, *FLAGS) and not name.startswith("_")]
    if "episode_start" not in options.mapping:
        for name in unused:
            if (row := _start_among(block, name, before, after)) is not None:
                raise block.error(
                    row,
                    f"{name!r} seems to mark the start of an episode, but the row would follow on from the "
                    f"one before. Give --map episode_start={name}, or --map episode_start={NONE} if not",
                )
    if "next_obs" not in options.mapping:
        here = before >= 0
        before, after = before[here][:_SAMPLE], after[here][:_SAMPLE]
        if found := [name for name in unused if _is_next_state(block, name, before, after)]:
            raise block.error(
                0,
                f"there is no next_obs, but {found[0]!r} looks like a next state. Give --map "
                f"next_obs={','.join(found)}, or --map next_obs={NONE} to take it from the next row",
            )


def _start_among(block: Block, name: str, before: np.ndarray, after: np.ndarray) -> int | None:
    column = block.columns[name]
    try:
        if _COUNTER.fullmatch(plain_name(name)):
            counts, after = np.asarray(column, float).reshape(block.length), after[before >= 0]
            rows = after[(counts[after] < counts[before[before >= 0]]) & np.isin(counts[after], (0, 1))]
        elif _START.fullmatch(plain_name(name)):
            rows = after[starts_in(name, column, 0)[after]]
        else:
            return None
    except (ValueError, TypeError):
        return None
    return int(rows.min()) if len(rows) else None


def _is_next_state(block: Block, name: str, before: np.ndarray, after: np.ndarray) -> bool:
    obs, column = block.columns["obs"], block.columns[name]
    first, own = (items_of(take(each, slice(1)))[0] for each in (column, obs))
    arrays = isinstance(obs, np.ndarray) and isinstance(column, np.ndarray)
    alike = column.shape == obs.shape if arrays else type(first) is type(own)
    rest = _NEXT.sub("", plain_name(name), count=1)
    if alike and rest != plain_name(name) and (not rest or usual_field(rest) == "obs"):
        return True
    if alike:
        states, values = (fingerprints(take(each, slice(_SAMPLE * 4)))[:, None] for each in (obs, column))
    elif arrays and column.ndim == 1 and obs.ndim == 2:  # it may be one component
        states, values = obs, column[:, None]
    else:
        return False
    known = after < len(states)
    before, after = before[known], after[known]
    moves = states[before] != states[after]
    foretold = (moves & (values[before] == states[after])).sum(axis=0)
    related = rest != plain_name(name) or usual_field(re.sub(r"t?\d$", "", rest)) == "obs"
    return bool(((foretold >= (1 if related else 3)) & (foretold >= 0.7 * moves.sum(axis=0))).any())
