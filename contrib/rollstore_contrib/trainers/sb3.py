"""A replay buffer for the off-policy algorithms of Stable-Baselines3."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from rollstore import Batch, ConfigError
from rollstore.units import NStep
from rollstore_contrib.trainers import _buffers, _checkpoints
from rollstore_contrib.trainers._transitions import (
    end_flag,
    fitted,
    from_unit_range,
    new_episode_key,
    scalars,
    to_unit_range,
)

__all__ = ["RollstoreReplayBuffer"]


class RollstoreReplayBuffer(ReplayBuffer):  # type: ignore[misc]
    """Pass it as `replay_buffer_class`, and its keyword-only arguments as `replay_buffer_kwargs`.

    `buffer` takes the new steps: an open buffer or anything that `rollstore.open` takes. Samples come from it
    or from `reader`: any `Reader`, or a function that makes one from the buffer. `timeout` bounds their wait.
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
        if optimize_memory_usage:
            raise ConfigError("optimize_memory_usage must be False: each record holds its own next_obs")
        # Not ReplayBuffer's, which allocates the arrays that this class replaces.
        BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self._unit, self._timeout = None if n_steps == 1 else NStep(n_steps, gamma), timeout
        self._episodes = [0] * n_envs
        self._expected_obs: list[bytes | None] = [None] * n_envs
        self.buffer, self._reader = _buffers.open_replay(buffer, buffer_size, reader)

    def size(self) -> int:
        """Steps for each environment, as Stable-Baselines3 counts them."""
        return len(self.buffer) // int(self.n_envs)

    def reset(self) -> None:
        """Delete every record of `buffer`."""
        for batch in self.buffer.scan(4096):
            self.buffer.delete(batch.ids)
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
        }
        # Nothing reports a reset in mid-episode, as by a second `learn`, except that the observations jump.
        for env in range(count):
            if _bytes_of(steps["obs"], env) != self._expected_obs[env]:
                self._episodes[env] = new_episode_key()
        self.buffer.write(Batch(steps), episode=self._episodes)
        self._expected_obs = [_bytes_of(steps["next_obs"], env) for env in range(count)]

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Uniform transitions, normalised by `env` if that is a `VecNormalize`."""
        batch = _buffers.sample(self._reader, batch_size, unit=self._unit, timeout=self._timeout)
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


def _bytes_of(obs: Any, env: int) -> bytes:
    return b"".join(part[env].tobytes() for part in (obs.values() if isinstance(obs, dict) else [obs]))
