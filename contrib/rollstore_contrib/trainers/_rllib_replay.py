"""RLlib's DQN on a buffer."""

import abc
import contextlib
import logging
from typing import Any

import numpy as np
from ray.rllib.utils.metrics import NUM_ENV_STEPS_STORED
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer

from rollstore import Batch, ConfigError, WaitTimeoutError
from rollstore.strategies import Prioritized, Uniform
from rollstore.units import NStep, Slices
from rollstore_contrib.trainers import _buffers, _checkpoints, _rllib_episodes

_logger = logging.getLogger("rollstore")
_DRAWS_FOR_A_LONG_SEQUENCE = 100
_SHARE_OF_THE_LARGEST_ERROR = 0.9  # in a sequence's priority, as in R2D2. The mean error has the rest


class _SearchableName(abc.ABCMeta):
    # RLlib tests `"EpisodeReplayBuffer" in type`, even after a config from YAML or Tune has made it a class.
    def __contains__(cls, text: str) -> bool:
        return text in cls.__name__


class RollstoreEpisodeReplayBuffer(PrioritizedEpisodeReplayBuffer, metaclass=_SearchableName):  # type: ignore[misc]
    """The `type` in DQN's `replay_buffer_config`, whose other keys are the arguments here.

    `buffer` takes the new steps, and is anything that `rollstore.open` takes. Samples come from it or from
    `reader`: any `Reader`, or a function that makes one from the buffer. `alpha=0` samples uniformly.
    `timeout` bounds the wait for a sample. It serves one agent or several, with or without recurrent models.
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
        # By module, which is None for a single agent. RLlib names no spaces, so a step stands for them.
        self._examples: dict[str | None, dict[str, Any]] = {}
        self._sampled: dict[str | None, tuple[np.ndarray, list[int]]] = {}  # ids and lengths
        self._burn_in, self._has_warned = 0, False
        self.buffer, self._reader = _buffers.open_replay(buffer, capacity, reader)

    def add(self, episodes: Any) -> None:
        """Store the steps of episodes or their chunks. Chunks with one id continue one episode."""
        steps, keys = [], []
        for key, episode in _rllib_episodes.by_agent(episodes):
            own, module = _rllib_episodes.steps_of(episode), episode.module_id
            steps += own
            keys += [key] * len(own)
            if module is not None and module not in self._examples:
                self._index_modules()
            self._examples[module] = own[-1] if own else self._examples.get(module, {})
        self.buffer.write(steps, episode=keys)
        self._num_timesteps_added += len(steps)

    def _index_modules(self) -> None:
        if "module" not in (indexed := self.buffer.stats()["settings"]["indexed"]):
            self.buffer.reconfigure(indexed=[*indexed, "module"])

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
        min_batch_length_T: int = 0,
        modules_to_sample: list[str] | None = None,
        **_: Any,
    ) -> list[Any]:
        """`num_items` steps for each module, as episodes of one transition or of `batch_length_T` steps.

        A range for `n_step` is drawn from once for the batch.
        """
        n = int(np.random.randint(*n_step)) if isinstance(n_step, tuple | list) else n_step or 1
        if batch_length_T and n > 1:
            raise ConfigError(f"a recurrent model learns from sequences, so n_step must be 1, got {n_step}")
        unit = Slices(batch_length_T, pad="always") if batch_length_T else NStep(n, gamma) if n > 1 else None
        alpha, beta = self._strategy.alpha, self._strategy.beta if beta is None else beta
        read = {"strategy": Prioritized(alpha, beta) if alpha else Uniform(), "unit": unit}
        count = num_items or batch_size_B or self.batch_size_B
        self._sampled, self._burn_in = {}, min_batch_length_T if batch_length_T else 0
        modules: list[Any] = list(modules_to_sample or self._examples or [None])
        episodes: list[Any] = []
        if (
            len(modules) > 1
        ):  # one whose agents have not acted yet, or not for long, must not hold up the rest
            for module in modules:
                with contextlib.suppress(WaitTimeoutError):
                    episodes += self._episodes(module, count, read | {"timeout": 0})
        episodes = episodes or self._episodes(modules[0], count, read | {"timeout": self._timeout})
        self.sampled_timesteps += sum(map(len, episodes))
        return [episode.to_numpy() for episode in episodes] if to_numpy else episodes

    def _episodes(self, module: str | None, count: int, read: dict[str, Any]) -> list[Any]:
        read = read if module is None else read | {"where": {"module": module}}
        example = self._examples.get(module, {}) if self._reader is not self.buffer else {}
        if isinstance(read["unit"], Slices):
            batches = self._sequences(count, read)
            episodes = [episode for b in batches for episode in _rllib_episodes.sequences(b, example, module)]
        else:
            batches = [_buffers.sample(self._reader, count, **read)]
            episodes = _rllib_episodes.transitions(batches[0], read["unit"], example, module)
        self._sampled[module] = np.concatenate([batch.ids for batch in batches]), list(map(len, episodes))
        return episodes

    def _sequences(self, count: int, read: dict[str, Any]) -> list[Batch]:
        """At least `count` steps. Some lie past the burn-in, without which RLlib's loss is NaN."""
        batches: list[Batch] = []
        steps = longest = 0
        while steps < count or longest <= self._burn_in:
            if steps >= count and len(batches) >= _DRAWS_FOR_A_LONG_SEQUENCE:
                raise ConfigError(f"hardly any episode is longer than burn_in_len={self._burn_in}: lower it")
            missing = max(count - steps, 1)
            batches.append(_buffers.sample(self._reader, -(-missing // read["unit"].length), **read))
            lengths = _rllib_episodes.lengths_of(batches[-1])
            steps, longest = steps + lengths.sum(), max(longest, lengths.max())
        return batches

    def update_priorities(self, priorities: Any, module_id: Any = None) -> None:
        """Set the priorities of the module's last sample from its TD errors."""
        sampled = self._sampled.get(module_id) or self._sampled.get(None)
        if not self._strategy.alpha or sampled is None:
            return
        (ids, lengths), errors = sampled, np.abs(priorities)
        if errors.ndim == 1 and len(errors) == sum(lengths) > len(ids):  # a module without state
            errors = np.split(errors, np.cumsum(lengths)[:-1])
        if len(errors) != len(ids) and max(lengths) > 1:
            if not self._has_warned:
                _logger.warning("several learners have cut a batch's sequences, so it sets no priorities")
            self._has_warned = True
            return
        if np.ndim(errors[0]):
            errors = [self._priority(row[:length]) for row, length in zip(errors, lengths, strict=True)]
        self._reader.update_priorities(ids, errors)

    def _priority(self, errors: np.ndarray) -> float:
        errors = errors[self._burn_in :] if len(errors) > self._burn_in else errors
        return float(errors.mean() + _SHARE_OF_THE_LARGEST_ERROR * (errors.max() - errors.mean()))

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
            "examples": self._examples,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.buffer, self._reader = _checkpoints.from_checkpoint(state["buffer"])
        self._num_timesteps_added, self.sampled_timesteps = state["added"], state["sampled"]
        self._examples = dict(state.get("examples", {}))
