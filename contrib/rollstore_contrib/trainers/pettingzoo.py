"""Wrappers that write the transitions of PettingZoo environments to a buffer, with an episode for each agent.

Beside the usual fields, a record has `agent`, `game`, which is a number for each reset, and `turn`, which is
how many steps the game had taken when the agent acted.
"""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from rollstore import BatchWriter, Writer
from rollstore_contrib.trainers._episodes import new_episode_key
from rollstore_contrib.trainers._recording import Caster, reward_of, writable

__all__ = ["RecordParallelTransitions", "RecordTurnTransitions"]


class RecordParallelTransitions(BaseParallelWrapper):  # type: ignore[misc]
    """For a `ParallelEnv`. Writes the steps of all agents at once, before `step` returns."""

    def __init__(self, env: Any, buffer: Writer | BatchWriter, *, version: int | None = None) -> None:
        super().__init__(env)
        self.buffer, self.version = writable(buffer), version
        self._game = _Game(env)
        self._obs: dict[Any, Any] = {}

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, infos = self.env.reset(seed=seed, options=options)
        self._game.restart()
        self._obs = {agent: self._game.observed(agent, observations[agent]) for agent in self.env.agents}
        return observations, infos

    def step(self, actions: Mapping[Any, Any]) -> Any:
        game = self._game
        for agent, action in actions.items():
            if agent in self._obs:  # a policy may also name agents that have left
                game.begin(agent, self._obs[agent], action)
        observations, rewards, terminations, truncations, _ = result = self.env.step(actions)
        game.advance(rewards)
        present = {*self.env.agents, *game.waiting}
        seen = {agent: game.observed(agent, obs) for agent, obs in observations.items() if agent in present}
        self._obs = {agent: seen[agent] for agent in self.env.agents if agent in seen}
        ready = {
            agent: seen.get(agent)
            for agent in game.waiting
            if agent in seen or terminations.get(agent) or truncations.get(agent)
        }
        game.finish(ready, terminations, truncations, self.buffer, self.version)
        return result


class RecordTurnTransitions(BaseWrapper):  # type: ignore[misc]
    """For a turn-based `AECEnv`. A step runs from an agent's move to its next turn, or to the game's end.

    Its reward is all that the agent was paid in between.
    """

    def __init__(self, env: Any, buffer: Writer | BatchWriter, *, version: int | None = None) -> None:
        super().__init__(env)
        self.buffer, self.version = writable(buffer), version
        self._game = _Game(env)
        self._shown: dict[Any, tuple[Any, Any]] = {}

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self.env.reset(seed=seed, options=options)
        self._game.restart()
        self._shown = {}

    def observe(self, agent: Any) -> Any:
        return self._observation(agent)[0]

    def step(self, action: Any) -> None:
        env, game = self.env, self._game
        if moves := not self._has_ended(agent := env.agent_selection):
            game.begin(agent, self._observation(agent)[1], action)
        env.step(action)
        if moves:
            self._shown = {}
        game.advance(env.rewards)
        # Many loops stop when the game ends, without giving each agent its last, empty turn.
        over = all(map(self._has_ended, env.agents))
        ready = {
            agent: self._observation(agent)[1] if agent == env.agent_selection else self._at_its_turn(agent)
            for agent in game.waiting
            if agent in env.agents and (over or agent == env.agent_selection)
        }
        game.finish(ready, env.terminations, env.truncations, self.buffer, self.version)

    def _at_its_turn(self, agent: Any) -> Any:
        """Games show the legal moves only to the agent whose turn it is."""
        inner = self.env.unwrapped
        selected, inner.agent_selection = inner.agent_selection, agent
        try:
            return self._observation(agent)[1]
        finally:
            inner.agent_selection = selected

    def _has_ended(self, agent: Any) -> bool:
        return bool(self.env.terminations[agent] or self.env.truncations[agent])

    def _observation(self, agent: Any) -> tuple[Any, Any]:
        """As given and as recorded. Asked for once a turn, so that a noisy one is what the policy saw."""
        if agent not in self._shown:
            obs = self.env.observe(agent)
            self._shown[agent] = obs, self._game.observed(agent, obs)
        return self._shown[agent]


class _Game:
    """`waiting` has the step of each agent that has acted and not yet seen the result."""

    def __init__(self, env: Any) -> None:
        self._env, self._cast = env, Caster()
        self.restart()

    def restart(self) -> None:
        self.waiting: dict[Any, dict[str, Any]] = {}
        self._episodes: dict[Any, int] = {}
        self._number, self._turn = new_episode_key(), 0

    def observed(self, agent: Any, obs: Any) -> Any:
        return self._cast(obs, self._env.observation_space(agent), "obs")

    def begin(self, agent: Any, obs: Any, action: Any) -> None:
        self.waiting[agent] = {
            "agent": agent if isinstance(agent, str | Integral) else str(agent),
            "game": self._number,
            "turn": self._turn,
            "obs": obs,
            "action": self._cast(action, self._env.action_space(agent), "action"),
            "reward": 0.0,
        }

    def advance(self, rewards: Mapping[Any, Any]) -> None:
        self._turn += 1
        for agent, step in self.waiting.items():
            step["reward"] = step["reward"] + reward_of(rewards.get(agent, 0))

    def finish(
        self,
        next_obs: Mapping[Any, Any],
        terminations: Mapping[Any, Any],
        truncations: Mapping[Any, Any],
        buffer: Writer | BatchWriter,
        version: int | None,
    ) -> None:
        """Write the steps of the agents in `next_obs`. One that left unobserved keeps its `obs`."""
        steps = {agent: self.waiting.pop(agent) for agent in next_obs}
        for agent, step in steps.items():
            step["next_obs"] = step["obs"] if next_obs[agent] is None else next_obs[agent]
            step["terminated"] = bool(terminations.get(agent))
            step["truncated"] = bool(truncations.get(agent))
        # The keys come back only once the steps are stored: nothing may be linked across a gap.
        keys = {agent: self._episodes.pop(agent, new_episode_key()) for agent in steps}
        if steps:
            buffer.write(list(steps.values()), episode=list(keys.values()), version=version)
        self._episodes |= keys
