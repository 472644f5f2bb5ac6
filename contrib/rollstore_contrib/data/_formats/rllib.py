"""RLlib's episodes, as the msgpack of a `SingleAgentEpisode`'s state."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from rollstore import Batch
from rollstore_contrib.data._blocks import column_of, items_of, length_of, take
from rollstore_contrib.data._format import DataError
from rollstore_contrib.data._layouts._writing import whole_episodes
from rollstore_contrib.data._limits import Limits
from rollstore_contrib.data._pickles import array_of, plain_dtype
from rollstore_contrib.data._trajectories import with_next_columns

_STEP_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
_IDS = {"eps_id": "id_", "agent_id": "agent_id", "module_id": "module_id"}


def is_episode(item: Any) -> bool:
    return isinstance(item, bytes) and b"\xa3id_" in item[:8] and b"\xacobservations" in item


def decode_episode(item: bytes, limits: Limits) -> dict[str, Any]:
    try:
        state = _decoded(msgspec.msgpack.decode(item), limits, 0)
    except RecursionError:
        limits.check("depth", len(item), "the nesting")
        raise
    columns = {name: _series(state[name]) for name in ("observations", "actions", "rewards")}
    steps = length_of(columns["rewards"])
    if length_of(columns["observations"]) != steps + 1:
        raise ValueError(f"the episode has {steps} rewards, so it needs {steps + 1} observations")
    for name in ("terminated", "truncated"):
        columns[name] = (np.arange(steps) == steps - 1) & bool(state[f"is_{name}"])
    columns |= {name: [state[key]] * steps for name, key in _IDS.items() if state.get(key) is not None}
    if any(items_of(infos := _series(state["infos"]))):
        columns["infos"] = infos
    for name, series in (state["extra_model_outputs"] or {}).items():
        if series:
            columns.setdefault(name, _series(series))
    return with_next_columns(columns, steps)


def _series(series: dict[str, Any]) -> Any:
    data = series["data"]
    return take(_stacked_rows(data) if series.get("finalized") else data, slice(series["lookback"], None))


def _stacked_rows(data: Any) -> Any:
    """A series that was turned into arrays has the structure of its space, with a list for a Tuple."""
    if isinstance(data, dict):
        return {key: _stacked_rows(part) for key, part in data.items()}
    return tuple_rows([_stacked_rows(part) for part in data]) if isinstance(data, list) else column_of(data)


def tuple_rows(parts: list[Any]) -> list[list[Any]]:
    """From a column for each part to a list for each step. Each part keeps a dtype of its own."""
    columns = []
    for part in parts:
        if isinstance(part, list) and part and not isinstance(part[0], np.generic):
            with contextlib.suppress(ValueError):
                part = (
                    array if _is_plain(part[0]) and (array := np.array(part)).dtype.kind in "biuf" else part
                )
        columns.append(items_of(part))
    return [list(row) for row in zip(*columns, strict=True)]


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list) else isinstance(value, int | float)


def _decoded(value: Any, limits: Limits, depth: int) -> Any:
    """Arrays as msgpack-numpy writes them. Its own decoder would unpickle those of objects."""
    if not isinstance(value, dict | list):
        return value
    limits.check("depth", depth, "the nesting")
    if isinstance(value, list):
        return [_decoded(item, limits, depth + 1) for item in value]
    if b"nd" not in value:
        return {key: _decoded(item, limits, depth + 1) for key, item in value.items()}
    dtype = plain_dtype("O" if value.get(b"kind") == b"O" else value[b"type"])
    array = array_of(value[b"data"], dtype, value.get(b"shape", ()))
    return array if value[b"nd"] else array[()]


def encode_episodes(batches: Iterator[Batch]) -> Iterator[bytes]:
    """Those that never end are written as truncated."""
    return itertools.starmap(_encoded, whole_episodes(batches, "RLlib", chained=True))


def _encoded(name: int, steps: list[dict[str, Any]]) -> bytes:
    def series(data: list[Any]) -> dict[str, Any]:
        return {"data": data, "lookback": 0, "finalized": False, "space": None}

    terminated = bool(steps[-1].get("terminated"))
    extras = [
        key
        for key in steps[0]
        if key not in (*_STEP_FIELDS, *_IDS, "infos")
        and all(isinstance(step.get(key), int | float | np.number | np.bool_ | np.ndarray) for step in steps)
    ]
    state = {
        "id_": str(name),
        **dict.fromkeys(["agent_id", "module_id", "multi_agent_episode_id"]),
        "observations": series([_trainable(o) for o in [steps[0]["obs"], *(s["next_obs"] for s in steps)]]),
        "actions": series([_trainable(step["action"]) for step in steps]),
        "rewards": series([step.get("reward", 0.0) for step in steps]),
        "infos": series([{}, *(step.get("infos") or {} for step in steps)]),
        "extra_model_outputs": {key: series([step[key] for step in steps]) for key in extras} or None,
        "is_terminated": terminated,
        "is_truncated": bool(steps[-1].get("truncated")) or not terminated,
        "t_started": 0,
        "t": len(steps),
        **dict.fromkeys(["_observation_space", "_action_space", "_start_time", "_last_step_time"]),
        "custom_data": {},
    }
    try:
        return msgspec.msgpack.encode(state, enc_hook=_numpy_form)
    except (TypeError, OverflowError) as error:
        raise DataError(f"episode {name} cannot be written for RLlib: {error}") from None


def _trainable(value: Any) -> Any:
    """RLlib takes a list for a tuple space, so a list of numbers must be an array."""
    if isinstance(value, list) and all(isinstance(item, int | float) for item in value):
        return np.array(value)
    return value


def _numpy_form(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"it holds a {type(value).__name__}")
    if value.dtype.type.__module__ == "ml_dtypes":
        value = value.astype(np.float32)
    if isinstance(value, np.generic):
        return {b"nd": False, b"type": value.dtype.str, b"data": value.tobytes()}
    form = {b"nd": True, b"type": value.dtype.str, b"kind": b""}
    return form | {b"shape": value.shape, b"data": value.tobytes()}
