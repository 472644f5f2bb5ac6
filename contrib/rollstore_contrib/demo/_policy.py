"""A linear policy for CartPole, improved by natural policy gradients."""

import dataclasses
import math
from pathlib import Path
from typing import Any, Self

import numpy as np

from rollstore import Batch

_GAMMA = 0.99
_STEP_KL = 0.01
_PAIRS = np.triu_indices(5)


@dataclasses.dataclass(frozen=True)
class Policy:
    weights: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(4))
    critic: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(len(_PAIRS[0])))
    version: int = 0

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as saved:
            return cls(saved["weights"], saved["critic"], int(saved["version"]))

    def save(self, path: Path) -> None:
        """Readers see the old file or the new one, whenever this process dies."""
        draft = path.with_suffix(".draft.npz")
        np.savez(draft, weights=self.weights, critic=self.critic, version=self.version)
        draft.replace(path)

    def play(self, env: Any, seed: int, rng: np.random.Generator | None = None) -> list[dict[str, Any]]:
        """One episode. Without `rng` there is no exploration."""
        obs, _ = env.reset(seed=seed)
        steps = []
        while True:
            right = 0.5 + 0.5 * math.tanh(obs @ self.weights / 2)
            action = int(right > (rng.random() if rng else 0.5))
            next_obs, reward, terminated, truncated, _ = env.step(action)
            steps.append(
                {
                    "obs": obs,
                    "action": action,
                    "probability": right if action else 1 - right,
                    "reward": float(reward),
                    "next_obs": next_obs,
                    "terminated": terminated,
                    "truncated": truncated,
                }
            )
            if terminated or truncated:
                return steps
            obs = next_obs

    def improved(self, batch: Batch) -> "Policy":
        obs, actions = batch["obs"].astype(float), batch["action"]
        returns, features = self._returns(batch), _features(obs)
        critic = np.linalg.lstsq(features, returns, rcond=1e-6)[0]
        right = 0.5 + 0.5 * np.tanh(obs @ self.weights / 2)
        # The collectors are a few versions behind, so their actions are weighed by today's odds.
        ratios = np.minimum(np.where(actions, right, 1 - right) / batch["probability"], 3)
        gradient = obs.T @ ((actions - right) * ratios * (returns - features @ critic)) / len(obs)
        fisher = (obs.T * right * (1 - right)) @ obs / len(obs) + 1e-6 * np.eye(4)
        direction = np.linalg.solve(fisher, gradient)
        step = direction * math.sqrt(2 * _STEP_KL / (gradient @ direction + 1e-4))
        return Policy(self.weights + step, critic, self.version + 1)

    def _returns(self, batch: Batch) -> np.ndarray:
        """Discounted returns. The critic stands in for the part of an episode that is not in the batch."""
        beyond = np.clip(_features(batch["next_obs"]) @ self.critic, 0, 1 / (1 - _GAMMA))
        beyond[batch["terminated"]] = 0
        goes_on = np.append(np.diff(batch.episodes) == 0, False)
        returns = batch["reward"].copy()
        for row in reversed(range(len(batch))):
            returns[row] += _GAMMA * (returns[row + 1] if goes_on[row] else beyond[row])
        return np.asarray(returns)


def _features(obs: np.ndarray) -> np.ndarray:
    padded = np.column_stack([np.ones(len(obs)), obs])
    return np.asarray(padded[:, _PAIRS[0]] * padded[:, _PAIRS[1]])
