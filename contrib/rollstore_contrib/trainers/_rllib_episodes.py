"""Between RLlib's episodes and records."""

import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
import tree  # comes with RLlib
from ray.rllib.core.columns import Columns
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from rollstore import Batch
from rollstore.units import NStep
from rollstore_contrib.trainers._episodes import end_flag, flattened, steps_taken
from rollstore_contrib.trainers._transitions import by_record, fitted_like, scalars

_VALUES = ("obs", "action", "next_obs")


def by_agent(episodes: Any) -> Iterator[tuple[str, Any]]:
    """Each agent's part of the episodes, with a key that stays the same from chunk to chunk."""
    for episode in episodes if isinstance(episodes, list | tuple) else [episodes]:
        if isinstance(episode, MultiAgentEpisode):
            yield from ((f"{episode.id_}/{agent}", own) for agent, own in episode.agent_episodes.items())
        else:
            yield episode.id_, episode


def steps_of(episode: Any) -> list[dict[str, Any]]:
    steps = [
        {
            "obs": episode.get_observations(t),
            "action": episode.get_actions(t),
            "reward": float(episode.get_rewards(t)),
            "next_obs": episode.get_observations(t + 1),
            "terminated": t == len(episode) - 1 and bool(episode.is_terminated),
            "truncated": t == len(episode) - 1 and bool(episode.is_truncated),
        }
        for t in range(len(episode))
    ]
    if episode.module_id is not None:
        agent = episode.agent_id if isinstance(episode.agent_id, str | int) else str(episode.agent_id)
        for step in steps:
            step |= {"agent": agent, "module": episode.module_id}
    if steps and Columns.STATE_OUT in episode.extra_model_outputs:
        outputs = episode.extra_model_outputs[Columns.STATE_OUT]
        # At t=0 RLlib takes the module's initial state, whatever is stored.
        has_past = episode.t_started and outputs.lookback
        state = outputs.get(-1, neg_index_as_lookback=True) if has_past else _zeros_like(outputs.get(0))
        for t, step in enumerate(steps):
            step |= {"t": episode.t_started + t, "state": state, "next_state": (state := outputs.get(t))}
    return steps


def transitions(batch: Batch, unit: NStep | None, example: dict[str, Any], module: str | None) -> list[Any]:
    """`example` is a step of the environment, to which those of other sources are cast."""
    obs, actions, next_obs = (by_record(fitted_like(batch[f], example.get(f), f)) for f in _VALUES)
    rewards, weights = scalars(batch["reward"], "reward"), batch.weights
    terminated, truncated = end_flag(batch, "terminated"), end_flag(batch, "truncated")
    steps = steps_taken(batch, unit) if unit else np.ones(len(batch), int)
    return [
        SingleAgentEpisode(
            observations=[obs[i], next_obs[i]],
            actions=[actions[i]],
            rewards=[rewards[i]],
            terminated=bool(terminated[i]),
            truncated=bool(truncated[i]),
            extra_model_outputs={"weights": [weights[i]], "n_step": [steps[i]]},
            len_lookback_buffer=0,
            **owner,
        )
        for i, owner in enumerate(_owners(batch, module))
    ]


def sequences(batch: Batch, example: dict[str, Any], module: str | None) -> list[Any]:
    """Padded slices as episodes without the padding. They start from the stored state, if there is one."""
    shape = batch.step_ids.shape
    obs, actions, next_obs = (
        by_record(fitted_like(flattened(batch[f], shape), example.get(f), f)) for f in _VALUES
    )
    rewards = scalars(flattened(batch["reward"], shape), "reward")
    terminated, truncated = end_flag(batch, "terminated", shape), end_flag(batch, "truncated", shape)
    has_state = batch.present("state") & batch.present("next_state") & batch.present("t")
    with_state = batch.select(has_state)
    stored = zip(*(by_record(with_state.get(f)) for f in ("t", "state", "next_state")), strict=True)
    episodes = []
    for i, (length, owner) in enumerate(zip(lengths_of(batch).tolist(), _owners(batch, module), strict=True)):
        first = i * shape[1]
        own = slice(first, first + length)
        times, states, next_states = next(stored) if has_state[i] else ([0], None, None)
        episode = SingleAgentEpisode(
            observations=[obs[first], *next_obs[own]],
            actions=list(actions[own]),
            rewards=list(rewards[own]),
            terminated=bool(terminated[i, length - 1]),
            truncated=bool(truncated[i, length - 1]),
            extra_model_outputs={"weights": [batch.weights[i]] * length, "n_step": [1] * length},
            t_started=int(times[0]),
            len_lookback_buffer=0,
            **owner,
        )
        if has_state[i]:
            outputs = [by_record(states)[0], *by_record(next_states)[:length]]
            episode.extra_model_outputs[Columns.STATE_OUT] = InfiniteLookbackBuffer(outputs, lookback=1)
        episodes.append(episode)
    return episodes


def lengths_of(slices: Batch) -> np.ndarray:
    """Each slice counts up to its first step that is not there."""
    return np.asarray(slices.mask().cumprod(1).sum(1))


def _owners(batch: Batch, module: str | None) -> list[dict[str, Any]]:
    if module is None:
        return [{}] * len(batch)
    agents = [np.ravel(agent)[0].item() for agent in batch.get("agent", module)]
    # RLlib gathers the rows of one game together. With a game for each, TD errors keep the sample's order.
    return [{"agent_id": a, "module_id": module, "multi_agent_episode_id": uuid.uuid4().hex} for a in agents]


def _zeros_like(state: Any) -> Any:
    return tree.map_structure(np.zeros_like, state)
