"""Hindsight experience replay (Andrychowicz et al., 2017), as a unit for `sample` and `scan`."""

import pkgutil
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from rollstore import Batch, ConfigError, RecordError
from rollstore.units import Plan, Unit

__all__ = ["Hindsight"]

GoalFunction = Callable[[np.ndarray, np.ndarray, Any], Any]
_PLACES = {"future": "later", "final": "last", "episode": "any"}


class Hindsight(Unit):
    """Steps of finished episodes, some of which get a goal that their episode achieved, and its reward.

    `obs` and `next_obs` are mappings that hold the achieved and the desired goal. Stored steps never change.

    Args:
        compute_reward: called as in Gymnasium-Robotics, with arrays of achieved goals and of desired goals,
            and a list with each step's `info`. It gives a reward for each. It may be named as
            "package.module:function", and runs in the process that reads.
        goals: a new goal is what was achieved by a step from this one on ("future"), by the last step
            ("final"), or by any stored step of the episode ("episode").
        ratio: the chance that a step gets a new goal. 0.8 is four new goals for each real one.
        compute_terminated: like `compute_reward`, for tasks that end when they reach their goal. Without it,
            a step keeps its `terminated`.
        achieved: the key of the achieved goal in an observation.
        desired: the key of the desired goal.
    """

    def __init__(
        self,
        compute_reward: GoalFunction | str,
        goals: Literal["future", "final", "episode"] = "future",
        ratio: float = 0.8,
        *,
        compute_terminated: GoalFunction | str | None = None,
        achieved: str = "achieved_goal",
        desired: str = "desired_goal",
    ) -> None:
        if goals not in list(_PLACES):
            raise ConfigError(f"goals must be 'future', 'final' or 'episode', got {goals!r}")
        if not isinstance(ratio, int | float | np.floating) or not 0 <= ratio <= 1:
            raise ConfigError(f"ratio must be a number from 0 to 1, got {ratio!r}")
        self._functions = {"reward": _function("compute_reward", compute_reward)}
        if compute_terminated is not None:
            self._functions["terminated"] = _function("compute_terminated", compute_terminated)
        self._ratio, self._desired, self._achieved = ratio, desired, f"next_obs.{achieved}"
        self._plan = Plan(extra={self._achieved: [_PLACES[goals]]}, finished=True)

    def plan(self) -> Plan:
        """Each step comes with the goal that one more step of its episode achieved."""
        return self._plan

    def assemble(self, batch: Batch, extra: Batch, rng: np.random.Generator) -> Batch:
        """Relabel the steps. The field `relabelled` marks those that got a new goal."""
        if (batch.episodes < 0).any():
            raise RecordError("Hindsight needs the episode of every step: write them with episode=")
        chosen = (rng.random(len(batch)) < self._ratio) & extra.mask()[:, 0]
        rows = np.flatnonzero(chosen)
        achieved = _array(batch, self._achieved).take(rows, 0)
        goals = _array(extra, self._achieved)[:, 0].take(rows, 0)
        changed = {}
        for name in ("obs", "next_obs"):
            desired = _array(batch, f"{name}.{self._desired}")
            if desired.shape[1:] != goals.shape[1:]:
                raise RecordError(
                    f"Hindsight needs goals of one shape, but {self._achieved!r} has {goals.shape[1:]} "
                    f"and '{name}.{self._desired}' has {desired.shape[1:]}"
                )
            changed[name] = batch[name] | {self._desired: _replaced(desired, rows, goals)}
        if len(goals):
            infos = _infos(batch, rows)
            for name, function in self._functions.items():
                old, new = _array(batch, name), np.asarray(function(achieved, goals, infos))
                if new.size != len(rows) * old[0].size:
                    raise ConfigError(
                        f"compute_{name} must give a value for each of the {len(goals)} pairs of goals that "
                        f"it gets at once, got shape {new.shape}"
                    )
                changed[name] = _replaced(old, rows, new.reshape(-1, *old.shape[1:]))
        return batch.with_columns(**changed, relabelled=chosen)


def rollstore_units() -> dict[str, type[Unit]]:
    return {"hindsight": Hindsight}


def _function(name: str, given: Any) -> GoalFunction:
    try:
        found = pkgutil.resolve_name(given) if isinstance(given, str) else given
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{name} {given!r} could not be loaded: {error}") from error
    if not callable(found):
        raise ConfigError(f"{name} must be a function of (achieved, desired, infos), got {given!r}")
    return found  # type: ignore[no-any-return]


def _array(batch: Batch, name: str) -> np.ndarray:
    if not isinstance(column := batch[name], np.ndarray):
        raise RecordError(f"Hindsight needs {name!r} as numbers of one shape in every step")
    return column


def _replaced(old: np.ndarray, rows: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The dtype stays, unless it is one of whole numbers that cannot hold the new values."""
    fits = old.dtype.kind not in "biu" or np.array_equal(new.astype(old.dtype), new)
    result = old.astype(old.dtype if fits else np.result_type(old, new))
    result[rows] = new
    return result


def _infos(batch: Batch, rows: np.ndarray) -> list[Any]:
    if "info" not in batch:
        return [{} for _ in range(len(rows))]
    return [record.get("info", {}) for record in batch.select(rows).records()]
