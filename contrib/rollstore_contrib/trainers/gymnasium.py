"""Wrappers that write the transitions of Gymnasium environments to a buffer."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from rollstore import Batch, BatchWriter, RecordError, Writer
from rollstore_contrib.trainers._episodes import new_episode_key
from rollstore_contrib.trainers._recording import Caster, reward_of, writable
from rollstore_contrib.trainers._transitions import ARRAY_SPACES, by_record

__all__ = ["RecordTransitions", "RecordVectorTransitions"]


class RecordTransitions(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Writes each step before `step` returns. Set `version` whenever the policy changes."""

    def __init__(
        self, env: gymnasium.Env[Any, Any], buffer: Writer | BatchWriter, *, version: int | None = None
    ) -> None:
        super().__init__(env)
        self.buffer, self.version = writable(buffer), version
        self._cast = Caster()
        self._obs: Any = None
        self._episode: int | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._episode = self._cast(obs, self.observation_space, "obs"), new_episode_key()
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        step = {"obs": self._obs, "action": self._cast(action, self.action_space, "action")}
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._obs = self._cast(obs, self.observation_space, "obs")
        episode, ended = self._episode, terminated or truncated
        # Unless this step is stored, the next one starts an episode: nothing may be linked across a gap.
        self._episode = None if ended else new_episode_key()
        if episode is not None:  # else the step only made an `Autoreset` wrapper reset
            step |= {
                "reward": reward_of(reward),
                "next_obs": self._obs,
                "terminated": bool(terminated),
                "truncated": bool(truncated),
            }
            self.buffer.write(step, episode=episode, version=self.version)
            self._episode = None if ended else episode
        return obs, reward, terminated, truncated, info


class RecordVectorTransitions(VectorWrapper):
    """Writes the steps of all sub-environments at once, in any autoreset mode.

    A step that only resets is left out, and the `next_obs` of a last step is the final observation.
    """

    def __init__(
        self, env: VectorEnv[Any, Any, Any], buffer: Writer | BatchWriter, *, version: int | None = None
    ) -> None:
        super().__init__(env)
        self.buffer, self.version = writable(buffer), version
        self._cast = Caster()
        # The attribute first: vector environments of one class share their metadata, and the newest wins.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._resets_in_same_step = mode is AutoresetMode.SAME_STEP
        self._obs: Any = None
        self._running = np.zeros(env.num_envs, bool)
        self._episodes = np.zeros(env.num_envs, np.int64)

    def reset(
        self, *, seed: int | list[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))  # the environment pops it
        obs, infos = self.env.reset(seed=seed, options=options)  # type: ignore[arg-type]
        self._obs = self._observations(obs)
        self._running[mask] = True
        self._start_episodes(mask)
        return obs, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        space = self.action_space
        steps = {"obs": self._obs, "action": _column(space, self._cast(actions, space, "action"))}
        obs, rewards, terminated, truncated, infos = self.env.step(actions)
        ended, stepped = np.logical_or(terminated, truncated), self._running
        self._obs = self._observations(obs)
        self._running = ~ended | self._resets_in_same_step
        if stepped.any():
            try:
                steps |= {
                    "reward": np.asarray(rewards),
                    "next_obs": self._next_obs(obs, ended, infos),
                    "terminated": np.asarray(terminated, bool),
                    "truncated": np.asarray(truncated, bool),
                }
                batch = Batch(steps).select(stepped)
                self.buffer.write(batch, episode=self._episodes[stepped], version=self.version)
            except BaseException:
                self._start_episodes(stepped)  # nothing may be linked across the gap
                raise
        return obs, rewards, terminated, truncated, infos

    def _observations(self, obs: Any) -> Any:
        return _column(self.observation_space, self._cast(obs, self.observation_space, "obs"))

    def _start_episodes(self, mask: np.ndarray) -> None:
        self._episodes[mask] = [new_episode_key() for _ in np.flatnonzero(mask)]

    def _next_obs(self, obs: Any, ended: np.ndarray, infos: dict[str, Any]) -> Any:
        if not (self._resets_in_same_step and ended.any()):
            return self._obs
        if "final_obs" not in infos:
            raise RecordError(
                "an environment that resets in the same step must give infos['final_obs']: "
                "put RecordVectorTransitions inside any wrapper that changes the infos"
            )
        column = self._observations(obs)
        for index in np.flatnonzero(ended):
            final = self._cast(infos["final_obs"][index], self.single_observation_space, "obs")
            column = _with_row(column, index, final)
        return column


def _column(space: gymnasium.Space[Any] | None, values: Any) -> Any:
    """Batched values as a column of a Batch. They decide its form, since the space may be out of date."""
    if isinstance(values, Mapping):
        parts = space if isinstance(space, spaces.Dict) else {}
        return {key: _column(parts.get(key), part) for key, part in values.items()}
    if isinstance(values, np.ndarray) or isinstance(space, ARRAY_SPACES):
        return np.asarray(values)
    return list(values if space is None or isinstance(space, spaces.Dict) else iterate(space, values))


def _with_row(column: Any, index: Any, value: Any) -> Any:
    """It may change the column. A value of another form makes it a list, so that nothing is cast."""
    if isinstance(column, dict) and isinstance(value, Mapping) and column.keys() == value.keys():
        return {key: _with_row(part, index, value[key]) for key, part in column.items()}
    fits = (
        isinstance(column, np.ndarray)
        and isinstance(value, np.ndarray | np.generic)
        and value.shape == column.shape[1:]
        and np.can_cast(value.dtype, column.dtype)
    )
    rows = column if fits else list(by_record(column))
    rows[index] = value
    return rows
