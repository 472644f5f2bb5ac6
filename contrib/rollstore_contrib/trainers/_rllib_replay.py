"""RLlib's DQN on a buffer."""

import abc
from typing import Any

import numpy as np
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.metrics import NUM_ENV_STEPS_STORED
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer

from rollstore import ConfigError
from rollstore.strategies import Prioritized, Uniform
from rollstore.units import NStep
from rollstore_contrib.trainers import _buffers, _checkpoints
from rollstore_contrib.trainers._transitions import by_record, end_flag, fitted_like, scalars


class _SearchableName(abc.ABCMeta):
    # RLlib tests `"EpisodeReplayBuffer" in type`, even after a config from YAML or Tune has made it a class.
    def __contains__(cls, text: str) -> bool:
        return text in cls.__name__


class RollstoreEpisodeReplayBuffer(PrioritizedEpisodeReplayBuffer, metaclass=_SearchableName):  # type: ignore[misc]
    """The `type` in DQN's `replay_buffer_config`, whose other keys are the arguments here.

    `buffer` takes the new steps, and is anything that `rollstore.open` takes. Samples come from it or from
    `reader`: any `Reader`, or a function that makes one from the buffer. `alpha=0` samples uniformly.
    `timeout` bounds the wait for a sample.
    """

    __module__ = "rollstore_contrib.trainers.rllib"  # checkpoints hold this name

    def __init__(
        self,
        capacity: int = 50_000,
        *,
        buffer: _buffers.BufferOrTarget = "queue://",
        reader: _buffers.ReaderOrMaker | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        timeout: float | None = 60,
        metrics_num_episodes_for_smoothing: int = 100,
    ) -> None:
        # RLlib updates priorities only for subclasses of its prioritized buffer, whose trees are not needed.
        EpisodeReplayBuffer.__init__(
            self, capacity, metrics_num_episodes_for_smoothing=metrics_num_episodes_for_smoothing
        )
        self._strategy, self._timeout = Prioritized(alpha, beta), timeout
        self._sampled_ids = np.empty(0, np.int64)
        self._example: dict[str, Any] = {}
        self.buffer, self._reader = _buffers.open_replay(buffer, capacity, reader)

    def add(self, episodes: Any) -> None:
        """Store the steps of episodes or their chunks. Chunks with one id continue one episode."""
        steps, keys = [], []
        for episode in episodes if isinstance(episodes, list | tuple) else [episodes]:
            if not isinstance(episode, SingleAgentEpisode):
                raise ConfigError(f"{type(self).__name__} stores single agents, not {type(episode).__name__}")
            steps += [_step(episode, t) for t in range(len(episode))]
            keys += [episode.id_] * len(episode)
        self.buffer.write(steps, episode=keys)
        self._num_timesteps_added += len(steps)
        if steps and self._reader is not self.buffer:
            self._example = steps[-1]  # RLlib names no spaces, and other sources must be cast to them

    def sample(
        self,
        num_items: int | None = None,
        *,
        batch_size_B: int | None = None,
        batch_length_T: int | None = None,
        n_step: int | tuple[int, int] | None = None,
        beta: float | None = None,
        gamma: float = 0.99,
        to_numpy: bool = False,
        **_: Any,
    ) -> list[Any]:
        """Episodes of one n-step transition each. A range for `n_step` is drawn from once for the batch."""
        if batch_length_T:
            raise ConfigError(f"{type(self).__name__} gives transitions, not a recurrent model's sequences")
        n = int(np.random.randint(*n_step)) if isinstance(n_step, tuple | list) else n_step or 1
        alpha, beta = self._strategy.alpha, self._strategy.beta if beta is None else beta
        batch = _buffers.sample(
            self._reader,
            num_items or batch_size_B or self.batch_size_B,
            strategy=Prioritized(alpha, beta) if alpha else Uniform(),
            unit=NStep(n, gamma) if n > 1 else None,
            timeout=self._timeout,
        )
        self._sampled_ids = batch.ids
        self.sampled_timesteps += len(batch)
        obs, actions, next_obs = (
            by_record(fitted_like(batch[name], self._example.get(name), name))
            for name in ("obs", "action", "next_obs")
        )
        rewards, weights = scalars(batch["reward"], "reward"), batch.weights
        terminated, truncated = end_flag(batch, "terminated"), end_flag(batch, "truncated")
        steps_taken = np.full(len(batch), n)
        if (
            n > 1 and 0 < gamma < 1
        ):  # a time limit shortens the window, and RLlib discounts by gamma ** n_step
            steps_taken[truncated & ~terminated] = np.rint(
                np.log(batch["discount"][truncated & ~terminated]) / np.log(gamma)
            )
        episodes = [
            SingleAgentEpisode(
                observations=[obs[i], next_obs[i]],
                actions=[actions[i]],
                rewards=[rewards[i]],
                terminated=bool(terminated[i]),
                truncated=bool(truncated[i]),
                extra_model_outputs={"weights": [weights[i]], "n_step": [steps_taken[i]]},
                len_lookback_buffer=0,
            )
            for i in range(len(batch))
        ]
        return [episode.to_numpy() for episode in episodes] if to_numpy else episodes

    def update_priorities(self, priorities: Any, module_id: Any = None) -> None:
        """Set the priorities of the last sample from its TD errors."""
        if self._strategy.alpha:
            self._reader.update_priorities(self._sampled_ids, np.abs(priorities))

    def get_num_timesteps(self, module_id: Any = None) -> int:
        return len(self.buffer)

    def get_num_episodes(self, module_id: Any = None) -> int:
        """Reads the whole buffer."""
        return len(
            {episode for batch in self.buffer.scan(4096) for episode in batch.episodes.tolist()} - {-1}
        )

    def get_metrics(self) -> Any:
        self.metrics.log_value(NUM_ENV_STEPS_STORED, len(self.buffer), window=1)
        return self.metrics.reduce()

    def get_state(self) -> dict[str, Any]:
        return {
            "buffer": _checkpoints.checkpoint_of(self.buffer, self._reader),
            "added": self._num_timesteps_added,
            "sampled": self.sampled_timesteps,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.buffer, self._reader = _checkpoints.from_checkpoint(state["buffer"])
        self._num_timesteps_added, self.sampled_timesteps = state["added"], state["sampled"]


def _step(episode: Any, t: int) -> dict[str, Any]:
    last = t == len(episode) - 1
    return {
        "obs": episode.get_observations(t),
        "action": episode.get_actions(t),
        "reward": float(episode.get_rewards(t)),
        "next_obs": episode.get_observations(t + 1),
        "terminated": last and bool(episode.is_terminated),
        "truncated": last and bool(episode.is_truncated),
    }
