"""An environment whose transitions can be worked out by hand."""

import gymnasium
import numpy as np
from gymnasium import spaces

_BOX = spaces.Box(0, 1000, (2,), np.float32)
OBSERVATION_SPACES = {
    "box": _BOX,
    "dict": spaces.Dict({"clock": _BOX, "step": spaces.Discrete(100)}),
    "tuple": spaces.Tuple([_BOX, spaces.Discrete(100)]),
    "discrete": spaces.Discrete(100),
}


class Counting(gymnasium.Env):
    """Observes (episode, step), always in the same memory, and pays the step's number.

    Even episodes terminate after `length` steps and odd ones are truncated. `log` has what really happened.
    """

    def __init__(self, length=3, kind="box", action_space=None):
        self.observation_space = OBSERVATION_SPACES[kind]
        self.action_space = action_space or spaces.Discrete(5)
        self.length, self.kind, self.log = length, kind, []
        self._clock = np.array([-1, 0], np.float32)

    def _observe(self):
        step = int(self._clock[1])
        forms = {"dict": {"clock": self._clock, "step": step}, "tuple": (self._clock, step), "discrete": step}
        return forms.get(self.kind, self._clock)

    def reset(self, *, seed=None, options=None):
        self._clock[:] = self._clock[0] + 1, 0
        self.log.append([])
        return self._observe(), {}

    def step(self, action):
        obs = plain(self._observe())
        self._clock[1] += 1
        episode, step = map(int, self._clock)
        terminated, truncated = (step == self.length and episode % 2 == odd for odd in (0, 1))
        self.log[-1].append(
            {
                "obs": obs,
                "action": plain(action),
                "reward": float(step),
                "next_obs": plain(self._observe()),
                "terminated": terminated,
                "truncated": truncated,
            }
        )
        return self._observe(), float(step), terminated, truncated, {}


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def stored_episodes(buffer):
    episodes = {}
    for batch in buffer.scan(1000):
        for number, record in zip(batch.episodes.tolist(), batch.records(), strict=True):
            episodes.setdefault(number, []).append(plain(record))
    return _in_a_fixed_order(episodes.values())


def logged_episodes(*envs):
    return _in_a_fixed_order(episode for env in envs for episode in env.unwrapped.log if episode)


def _in_a_fixed_order(episodes):
    return sorted(episodes, key=lambda steps: repr([sorted(step.items()) for step in steps]))
