"""RLlib's episodes, as the msgpack of a `SingleAgentEpisode`'s state."""

import itertools
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from rollstore import Batch
from rollstore_contrib.data._blocks import Block, column_of, items_of, length_of, take
from rollstore_contrib.data._format import DataError
from rollstore_contrib.data._limits import Limits
from rollstore_contrib.data._names import FLAGS, usual_field
from rollstore_contrib.data._pickles import array_of, plain_dtype
from rollstore_contrib.data._report import logger
from rollstore_contrib.data._trajectories import episode_block

_STEP_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
_IDS = {"eps_id": "id_", "agent_id": "agent_id", "module_id": "module_id"}


def is_episode(item: Any) -> bool:
    return isinstance(item, bytes) and b"\xa3id_" in item[:8] and b"\xacobservations" in item


def decode_episode(item: bytes, limits: Limits) -> Block:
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
    return episode_block(columns, steps)


def _series(series: dict[str, Any]) -> Any:
    data = series["data"]
    return take(data if isinstance(data, list) else column_of(data), slice(series["lookback"], None))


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
    """Holds only the episodes that are under way. Those that never end are written as truncated."""
    running: dict[int, tuple[int, list[dict[str, Any]]]] = {}  # with the id of the first step
    splits = without_rewards = 0
    for batch in batches:
        rows = zip(batch.records(), batch.ids.tolist(), batch.episodes.tolist(), strict=True)
        for step, step_id, episode in rows:
            if lacking := [name for name in ("obs", "action", "next_obs") if step.get(name) is None]:
                raise DataError(f"record {step_id} has no {lacking[0]!r}, which RLlib's episodes need")
            _refuse_other_names(step, step_id)
            without_rewards += "reward" not in step
            if episode in running and not _same(running[episode][1][-1]["next_obs"], step["obs"]):
                # RLlib keeps each observation once, so one episode could not hold both.
                yield _encoded(*running.pop(episode))
                splits += 1
            running.setdefault(episode, (step_id, []))[1].append(step)
            if step.get("terminated") or step.get("truncated"):
                yield _encoded(*running.pop(episode))
    yield from itertools.starmap(_encoded, running.values())
    if splits:
        logger.warning("Episodes were cut at %d steps whose next_obs is not the next step's obs.", splits)
    if without_rewards:
        logger.warning("%d steps have no 'reward', and were written with 0.", without_rewards)


def _refuse_other_names(step: dict[str, Any], step_id: int) -> None:
    """Or its rewards would be written as 0, and its ends as truncations."""
    has_flag = bool(step.keys() & {"terminated", "truncated"})
    for name in step:
        field = usual_field(name)
        if (field == "reward" and field not in step) or (field in FLAGS and not has_flag):
            raise DataError(
                f"record {step_id} has {name!r}, but RLlib's episodes are made from 'reward', 'terminated' "
                "and 'truncated': write the records under those names"
            )


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same, first, second))
    floats = all(getattr(value, "dtype", np.dtype(object)).kind == "f" for value in (first, second))
    return bool(np.array_equal(first, second, equal_nan=floats))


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
