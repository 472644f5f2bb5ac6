"""Between TorchRL's TensorDicts, where what an action led to lies under `next`, and the usual records."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_leaf_nontensor

from rollstore import Batch, RecordError
from rollstore_contrib.trainers._episodes import end_flag, flattened, new_episode_key

MASK = ("collector", "mask")
_FLAGS = ("terminated", "truncated")
_RESULTS = ("reward", "done", *_FLAGS)
_OF_A_SAMPLE = ("index", "priority_weight", MASK)
_ASIDE = "torchrl"  # holds the top-level entries whose names mean something else in a record
_OPEN_EPISODES = 65_536  # as many as a handle keeps


class StepFormat:
    """`observation_keys` is the entry that is stored as `obs`, or the entries that are its parts."""

    def __init__(self, observation_keys: str | Sequence[str]) -> None:
        self._is_one = isinstance(observation_keys, str)
        self._keys = [observation_keys] if isinstance(observation_keys, str) else list(observation_keys)

    def records(self, steps: TensorDictBase) -> Batch:
        now = _columns(steps.exclude(*_OF_A_SAMPLE))
        later = now.pop("next", {})
        fields = {}
        for field, entries in (("obs", now), ("next_obs", later)):
            if all(key in entries for key in self._keys):
                parts = {key: entries.pop(key) for key in self._keys}
                fields[field] = parts[self._keys[0]] if self._is_one else parts
        if "reward" in later:
            reward = later.pop("reward")
            fields["reward"] = reward[:, 0] if reward.shape[1:] == (1,) else reward
        fields |= _end_flags(later)
        if "obs" in later and "next_obs" in fields:
            raise RecordError("the steps have an entry 'obs' too: name it among the observation_keys")
        fields |= {f"next_{name}": column for name, column in later.items()}
        taken = [name for name in now if name in (*_RESULTS, *fields, _ASIDE) or name.startswith("next_")]
        aside = {_ASIDE: {name: now.pop(name) for name in taken}} if taken else {}
        return Batch(now | fields | aside)

    def steps(self, batch: Batch, shape: tuple[int, ...], device: Any) -> TensorDictBase:
        """`shape` is that of the batch's columns: the records, and for slices their steps."""
        # The sources of a mix may differ in their fields, and a TensorDict has no gaps.
        flags = {name: end_flag(batch, name, shape)[..., None] for name in _FLAGS}
        whole = {name: batch[name] for name in batch if name not in flags and batch.present(name).all()}
        now = whole.pop(_ASIDE, {})
        later = flags | {"done": flags["terminated"] | flags["truncated"]}
        for field, entries in (("obs", now), ("next_obs", later)):
            if field in whole:
                entries |= self._observation(whole.pop(field))
        if "reward" in whole:
            reward = np.asarray(whole.pop("reward"))
            reward = reward.astype(np.float32) if reward.dtype.kind != "f" or reward.itemsize > 4 else reward
            later["reward"] = reward[..., None] if reward.shape == shape else reward
        for name, column in whole.items():
            (later if name.startswith("next_") else now)[name.removeprefix("next_")] = column
        return Batch(flattened(now | {"next": later}, shape)).to_tensordict(device).reshape(shape)

    def _observation(self, column: Any) -> dict[str, Any]:
        if self._is_one:
            return {self._keys[0]: column}
        if not isinstance(column, dict):
            raise RecordError(f"observation_keys is {self._keys}, but the stored observations have no parts")
        return column


class EpisodeTracker:
    """A step continues the last one of its trajectory or environment if it starts where that one ended.

    Trajectory ids alone would not do: each collector counts from 0, and a rollout has none.
    """

    def __init__(self) -> None:
        self._open: dict[int, tuple[int, int]] = {}  # by lane, the episode and a hash of where it stands

    def keys(self, batch: Batch, lanes: np.ndarray) -> list[int]:
        linked = [name for name in batch if f"next_{name}" in batch]
        linked = ["obs"] if "obs" in linked else linked
        pairs = [pair for name in linked for pair in _paired(batch[name], batch[f"next_{name}"])]
        starts, ends = (_hashes([pair[side] for pair in pairs], len(batch)) for side in (0, 1))
        ended = end_flag(batch, "terminated") | end_flag(batch, "truncated")
        keys = []
        for lane, start, end, is_last in zip(lanes.tolist(), starts, ends, ended.tolist(), strict=True):
            key, expected = self._open.pop(lane, (0, None))
            keys.append(key if start == expected else new_episode_key())
            if not is_last:
                self._open[lane] = keys[-1], end
        while len(self._open) > _OPEN_EPISODES:
            del self._open[next(iter(self._open))]
        return keys

    def forget(self) -> None:
        self._open.clear()


def lanes_of(steps: TensorDictBase) -> np.ndarray:
    """For each step of the flattened batch, its trajectory or else its environment. Time is the last axis."""
    if (trajectories := steps.get(("collector", "traj_ids"), None)) is not None:
        return np.asarray(trajectories.reshape(-1).cpu())
    return -1 - np.arange(int(steps.numel())) // int(steps.shape[-1] if steps.ndim else 1)


def _columns(steps: TensorDictBase) -> dict[str, Any]:
    columns = {}
    for name, entry in steps.items():
        if isinstance(entry, torch.Tensor):
            columns[name] = entry.detach()
        elif is_leaf_nontensor(type(entry)):
            columns[name] = entry.tolist()
        elif parts := _columns(entry):
            columns[name] = parts
    return columns


def _end_flags(later: dict[str, Any]) -> dict[str, Any]:
    """Takes them out of `later`. `done` alone means terminated, as it does to TorchRL."""
    names = [name for name in ("done", *_FLAGS) if name in later]
    if not names:
        return {}
    flags = {name: later.pop(name).bool() for name in names}
    if any(flag.shape[1:].numel() != 1 for flag in flags.values()):
        raise RecordError(
            f"('next', {names[0]!r}) must have one flag a step: put those of several agents in their group"
        )
    flags = {name: flag.reshape(-1) for name, flag in flags.items()}
    never = torch.zeros_like(flags[names[0]])
    done, truncated = flags.get("done", never), flags.get("truncated", never)
    terminated = flags.get("terminated", done & ~truncated)
    return {"terminated": terminated, "truncated": truncated | (done & ~terminated)}


def _hashes(arrays: list[np.ndarray], count: int) -> list[int]:
    parts = [np.ascontiguousarray(array).reshape(count, -1).view(np.uint8) for array in arrays if array.size]
    if not parts:
        return [0] * count
    rows = np.hstack(parts)
    return list(map(hash, rows.view(f"V{rows.shape[1]}")[:, 0].tolist()))


def _paired(now: Any, later: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The arrays that a step has both before and after its action."""
    if isinstance(now, dict) and isinstance(later, dict):
        for name in sorted(
            now.keys() & later.keys() - set(_RESULTS)
        ):  # a group of agents has its own results
            yield from _paired(now[name], later[name])
    elif isinstance(now, np.ndarray) and isinstance(later, np.ndarray):
        yield now, later
