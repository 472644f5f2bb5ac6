"""Records as the rows that RLlib reads. Read tasks import this, so it puts off the slow import of RLlib."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollstore import Batch, Buffer, RecordError
from rollstore.plugins import require
from rollstore_contrib.trainers._datasource import records_per_block
from rollstore_contrib.trainers._transitions import by_record, end_flag, fitted, to_unit_range


@dataclasses.dataclass(frozen=True)
class Layout:
    """What one algorithm's config expects of its input."""

    observation_space: Any
    action_space: Any
    scale_actions: bool
    only_imitates: bool

    def columns(self, batch: Batch) -> dict[str, Any]:
        """Under RLlib's names. What behaviour cloning demands but never uses is filled in."""
        needed = ["obs", "action"] if self.only_imitates else ["obs", "action", "reward", "next_obs"]
        if lacking := [name for name in needed if name not in batch]:
            raise RecordError(
                f"this algorithm needs the fields {lacking}, but the records have {batch.keys()}"
            )
        actions = fitted(batch["action"], self.action_space, "action")
        next_obs = "next_obs" if batch.present("next_obs").all() or not self.only_imitates else "obs"
        rewards = batch.get("reward", 0.0) if self.only_imitates else batch["reward"]
        return {
            "obs": by_record(fitted(batch["obs"], self.observation_space, "obs")),
            "actions": by_record(
                to_unit_range(actions, self.action_space) if self.scale_actions else actions
            ),
            "rewards": np.asarray(rewards, np.float32).reshape(len(batch)),
            "new_obs": by_record(fitted(batch[next_obs], self.observation_space, next_obs)),
            "terminateds": end_flag(batch, "terminated"),
            "truncateds": end_flag(batch, "truncated"),
        }

    def rows(self, seed: int | None, buffer: Buffer) -> Iterator[dict[str, Any]]:
        # Shuffled, because RLlib trains on neighbouring rows.
        return map(self.columns, buffer.scan(records_per_block(buffer), shuffle=True, seed=seed))

    def episodes(self, buffer: Buffer) -> Iterator[dict[str, Any]]:
        """One that is not finished counts as truncated, since RLlib takes only finished ones."""
        running: dict[int, list[dict[str, Any]]] = {}
        for batch in buffer.scan(records_per_block(buffer)):
            finished = []
            for number, step in zip(batch.episodes.tolist(), by_record(self.columns(batch)), strict=True):
                running.setdefault(number, []).append(step)
                if step["terminateds"] or step["truncateds"] or number < 0:
                    finished.append(_packed_episode(running.pop(number)))
            if finished:
                yield {"item": finished}
        if running:
            yield {"item": [_packed_episode(steps) for steps in running.values()]}


def _packed_episode(steps: list[dict[str, Any]]) -> Any:
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    terminated = bool(steps[-1]["terminateds"])
    episode = SingleAgentEpisode(
        observations=[*(step["obs"] for step in steps), steps[-1]["new_obs"]],
        actions=[step["actions"] for step in steps],
        rewards=[step["rewards"] for step in steps],
        terminated=terminated,
        truncated=not terminated,
        len_lookback_buffer=0,
    )
    return require("msgpack_numpy", "input_read_episodes").packb(episode.to_numpy().get_state())
