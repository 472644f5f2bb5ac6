"""Records that hold many steps: RLlib's sample batches, and one episode a line."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rollstore_contrib.data import _cells
from rollstore_contrib.data._blocks import Block, column_of, length_of, take
from rollstore_contrib.data._limits import Limits
from rollstore_contrib.data._names import FLAGS, METADATA, usual_field

INFOS = ("info", "infos")
_SEQUENCES = (list, np.ndarray)


def is_trajectory(record: Mapping[str, Any], alone: bool = False) -> bool:
    """`alone` says that it is the only record of its file."""
    kind = record.get("type")
    if isinstance(kind, str) and kind in ("SampleBatch", "MultiAgentBatch"):
        return True
    series = {
        field: (name, value)
        for name, value in record.items()
        if (isinstance(value, list) or np.ndim(value) if isinstance(value, _SEQUENCES) else False)
        and (field := usual_field(name))
    }
    if not {"obs", "action", "reward"} <= series.keys() or METADATA["priority"] in record:
        return False
    steps, obs = len(series["reward"][1]), series["obs"][1]
    if len(series["action"][1]) != steps or len(obs) - steps not in (0, 1) or not len(obs):
        return False
    if steps == 1 and not isinstance(obs[0], _SEQUENCES):
        return False  # one step whose reward has a needless axis
    # A vector of rewards looks the same, so it takes a plural or a series of flags.
    return alone or series["reward"][0].lower().endswith("s") or bool(series.keys() & FLAGS)


def steps_of(record: Mapping[str, Any], episode: str, limits: Limits) -> Iterator[Block]:
    kind = record.get("type")
    if kind == "MultiAgentBatch":
        for policy, columns in record["policy_batches"].items():
            yield _block({**columns, "policy": policy}, limits)
        return
    columns = {name: value for name, value in record.items() if (name, kind) != ("type", "SampleBatch")}
    if kind != "SampleBatch" and "episode" not in map(usual_field, columns):
        flags = [value for name, value in columns.items() if usual_field(name) in FLAGS]
        if not any(isinstance(value, _SEQUENCES) and np.any(value[:-1]) for value in flags):
            columns[METADATA["episode"]] = episode
    yield _block(columns, limits)


def _block(record: Mapping[str, Any], limits: Limits) -> Block:
    values = {name: _cells.unpacked(v, limits) if _cells.is_packed(v) else v for name, v in record.items()}
    fields = {usual_field(name): name for name in values}
    counted = next((fields[field] for field in ("reward", "action", "obs") if field in fields), None)
    if counted is None:
        raise ValueError(f"the batch has no obs, actions or rewards, but {', '.join(values)}")
    if not _is_series(values[counted]):  # one step, which has the type of a batch
        return Block.of_records([values])
    steps = length_of(values[counted])
    columns = {}
    for name, value in values.items():
        field = usual_field(name)
        if _is_series(value) and (field or length_of(value) in (steps, steps + 1)):
            columns[name] = value if isinstance(value, list) else column_of(value)
        elif field in FLAGS:
            columns[name] = [False] * (steps - 1) + [value] * bool(steps)
        else:
            columns[name] = [value] * steps
    return episode_block(columns, steps)


def _is_series(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(map(_is_series, value.values()))
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def episode_block(columns: dict[str, Any], steps: int) -> Block:
    """A column may have one more entry than there are steps: the one from the reset."""
    has_next = "next_obs" in map(usual_field, columns)
    for name, column in list(columns.items()):
        if length_of(column) != steps + 1:
            continue
        if usual_field(name) == "obs" and not has_next:
            columns[name], columns["next_obs"] = take(column, slice(steps)), take(column, slice(1, None))
        elif name in INFOS:
            columns[name] = take(column, slice(1, None))
        elif usual_field(name) is None:
            columns[name] = take(column, slice(steps))
            columns.setdefault(f"next_{name}", take(column, slice(1, None)))
    return Block.of_columns(columns)
