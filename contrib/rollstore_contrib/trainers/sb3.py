"""Replay buffers for the off-policy algorithms of Stable-Baselines3."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.her import GoalSelectionStrategy, HerReplayBuffer

from rollstore import Batch, ConfigError
from rollstore.units import NStep
from rollstore_contrib.hindsight import Hindsight
from rollstore_contrib.trainers import _buffers, _checkpoints
from rollstore_contrib.trainers._episodes import end_flag, new_episode_key
from rollstore_contrib.trainers._transitions import fitted, from_unit_range, scalars, to_unit_range

__all__ = ["RollstoreHerReplayBuffer", "RollstoreReplayBuffer"]

_GOALS = {"achieved_goal", "desired_goal"}
_VALUES_WORTH_SHARING = 256


class RollstoreReplayBuffer(ReplayBuffer):  # type: ignore[misc]
    """Pass it as `replay_buffer_class`, and its keyword-only arguments as `replay_buffer_kwargs`.

    `buffer` takes the new steps: an open buffer or anything that `rollstore.open` takes. Samples come from it
    or from `reader`: any `Reader`, or a function that makes one from the buffer. `timeout` bounds their wait.
    With the model's `optimize_memory_usage`, equal frames are stored once.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        *,
        buffer: _buffers.BufferOrTarget = "queue://",
        reader: _buffers.ReaderOrMaker | None = None,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float = 0.99,
        timeout: float | None = 60,
    ) -> None:
        # Not ReplayBuffer's, which allocates the arrays that this class replaces.
        BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self._unit, self._timeout = None if n_steps == 1 else NStep(n_steps, gamma), timeout
        self._episodes = [0] * n_envs
        self._expected_obs: list[bytes | None] = [None] * n_envs
        self.buffer, self._reader = _buffers.open_replay(buffer, buffer_size, reader)
        if optimize_memory_usage and not self.buffer.stats()["settings"].get("frames"):
            self.buffer.reconfigure(frames=_frames_of(observation_space, "obs"))

    def size(self) -> int:
        """Steps for each environment, as Stable-Baselines3 counts them."""
        return len(self.buffer) // int(self.n_envs)

    def reset(self) -> None:
        """Delete every record of `buffer`."""
        self.buffer.clear()
        self._expected_obs = [None] * self.n_envs

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]
    ) -> None:
        """Store one step of each environment."""
        space, count = self.action_space, self.n_envs
        ended = np.asarray(done, bool).reshape(count)
        timed_out = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        steps = {
            "obs": self._stored(obs, self.observation_space),
            "action": from_unit_range(self._stored(action, space), space),
            "reward": np.asarray(reward, np.float32).reshape(count),
            "next_obs": self._stored(next_obs, self.observation_space),
            "terminated": ended & ~timed_out,
            "truncated": ended & timed_out,
            **self._fields_from(infos),
        }
        # Nothing reports a reset in mid-episode, as by a second `learn`, except that the observations jump.
        for env in range(count):
            if _bytes_of(steps["obs"], env) != self._expected_obs[env]:
                self._episodes[env] = new_episode_key()
        self.buffer.write(Batch(steps), episode=self._episodes)
        self._expected_obs = [_bytes_of(steps["next_obs"], env) for env in range(count)]

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Uniform transitions, normalised by `env` if that is a `VecNormalize`."""
        batch = _buffers.sample(self._reader, batch_size, unit=self._sampled_unit(), timeout=self._timeout)
        dones = end_flag(batch, "terminated")
        if not self.handle_timeout_termination:
            dones = dones | end_flag(batch, "truncated")
        actions = to_unit_range(fitted(batch["action"], self.action_space, "action"), self.action_space)
        is_dict = isinstance(self.observation_space, spaces.Dict)
        return (DictReplayBufferSamples if is_dict else ReplayBufferSamples)(
            observations=self._observations(batch, "obs", env),
            actions=self._tensor(actions.astype(self._maybe_cast_dtype(actions.dtype)), (self.action_dim,)),
            next_observations=self._observations(batch, "next_obs", env),
            dones=self._scalars(dones),
            rewards=self._scalars(self._normalize_reward(scalars(batch["reward"], "reward"), env)),
            discounts=self._scalars(batch["discount"]) if self._unit else None,
        )

    def _fields_from(self, infos: list[dict[str, Any]]) -> dict[str, Any]:
        return {}

    def _sampled_unit(self) -> Any:
        return self._unit

    def _stored(self, values: Any, space: gymnasium.Space[Any]) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self._stored(values[key], part) for key, part in space.items()}
        return np.asarray(values, space.dtype).reshape(self.n_envs, *space.shape or ())

    def _observations(self, batch: Batch, field: str, env: Any) -> Any:
        obs = self._normalize_obs(fitted(batch[field], self.observation_space, field), env)
        if isinstance(obs, dict):
            return {key: self._tensor(part, self.obs_shape[key]) for key, part in obs.items()}
        return self._tensor(obs, self.obs_shape)

    def _scalars(self, values: Any) -> Any:
        return self._tensor(np.asarray(values, np.float32), (1,))

    def _tensor(self, values: np.ndarray, shape: tuple[int, ...]) -> Any:
        return self.to_torch(values.reshape(len(values), *shape), copy=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"buffer": _checkpoints.checkpoint_of(self.buffer, self._reader), "_reader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.buffer, self._reader = _checkpoints.from_checkpoint(state["buffer"])


class RollstoreHerReplayBuffer(RollstoreReplayBuffer, HerReplayBuffer):  # type: ignore[misc]
    """Hindsight replay, with the arguments of `HerReplayBuffer` and those of `RollstoreReplayBuffer`."""

    def __init__(
        self,
        buffer_size: int,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        env: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        *,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        buffer: _buffers.BufferOrTarget = "queue://",
        reader: _buffers.ReaderOrMaker | None = None,
        handle_timeout_termination: bool = True,
        timeout: float | None = 60,
    ) -> None:
        if not isinstance(observation_space, spaces.Dict) or _GOALS - observation_space.keys():
            raise ConfigError(
                f"hindsight needs Dict observations with {sorted(_GOALS)}, got {observation_space}"
            )
        if n_sampled_goal < 0:
            raise ConfigError(f"n_sampled_goal must be 0 or more, got {n_sampled_goal!r}")
        self.env, self.copy_info_dict = env, copy_info_dict
        self.n_sampled_goal, self.her_ratio = n_sampled_goal, 1 - 1 / (n_sampled_goal + 1)
        self._goals: Any = str(getattr(goal_selection_strategy, "name", goal_selection_strategy)).lower()
        self._sampled_unit()  # refuses a wrong strategy before the buffer is opened
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            buffer=buffer,
            reader=reader,
            handle_timeout_termination=handle_timeout_termination,
            timeout=timeout,
        )

    def truncate_last_trajectory(self) -> None:
        """Episodes that are under way stay unfinished, and so are never sampled."""
        self._expected_obs = [None] * self.n_envs

    def _fields_from(self, infos: list[dict[str, Any]]) -> dict[str, Any]:
        if not self.copy_info_dict:
            return {}
        return {"info": [{k: v for k, v in info.items() if k != "terminal_observation"} for info in infos]}

    def _sampled_unit(self) -> Hindsight:
        return Hindsight(self._rewards, self._goals, self.her_ratio)

    def _rewards(self, achieved: np.ndarray, desired: np.ndarray, infos: Any) -> Any:
        if self.env is None:
            raise ConfigError("new goals need the environment's compute_reward: call set_env first")
        # Discrete goals get the axis of length 1 that they have in Stable-Baselines3's own buffer.
        goals = (goal.reshape(len(goal), *self.obs_shape["achieved_goal"]) for goal in (achieved, desired))
        return self.env.env_method("compute_reward", *goals, infos, indices=[0])[0]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"env": None}


def _frames_of(space: gymnasium.Space[Any], field: str) -> dict[str, int | None]:
    """The setting `frames`. Each channel of an image counts as a frame, since `VecFrameStack` joins those."""
    if isinstance(space, spaces.Dict):
        return {k: v for key, part in space.items() for k, v in _frames_of(part, f"{field}.{key}").items()}
    shape = space.shape or ()
    if len(shape) >= 3:
        return {field: -1 if len(shape) == 3 and shape[-1] < shape[0] else 0}
    return {field: None} if math.prod(shape) >= _VALUES_WORTH_SHARING else {}


def _bytes_of(obs: Any, env: int) -> bytes:
    return b"".join(part[env].tobytes() for part in (obs.values() if isinstance(obs, dict) else [obs]))
