"""Records as the rows that RLlib reads. Read tasks import this, so it avoids the slow import of RLlib."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from rollstore import Batch, Reader, RecordError
from rollstore_contrib.data._formats.rllib import encode_episodes
from rollstore_contrib.trainers._datasource import records_per_block
from rollstore_contrib.trainers._episodes import end_flag
from rollstore_contrib.trainers._transitions import by_record, fitted, scalars, to_unit_range

_RLLIB_NAMES = {
    "obs": "obs",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "new_obs",
    "terminated": "terminateds",
    "truncated": "truncateds",
}
_EPISODES_PER_BLOCK = 64


@dataclasses.dataclass(frozen=True)
class Layout:
    """What one algorithm's config expects of its input."""

    observation_space: Any
    action_space: Any
    scale_actions: bool
    pairs_suffice: bool  # cloning from single steps uses only obs and action, though RLlib demands the rest
    tuples_as_dicts: bool = False  # Ray Data takes a tuple in a batch for a column

    def columns(self, batch: Batch) -> dict[str, Any]:
        needed = ["obs", "action"] if self.pairs_suffice else ["obs", "action", "reward", "next_obs"]
        if lacking := [name for name in needed if not batch.present(name).all()]:
            raise RecordError(
                f"this algorithm needs the fields {lacking} in every record, got {batch.keys()}"
            )
        actions = fitted(batch["action"], self.action_space, "action")
        next_obs = "next_obs" if batch.present("next_obs").all() else "obs"
        return {
            "obs": self._observations(batch, "obs"),
            "action": to_unit_range(actions, self.action_space) if self.scale_actions else actions,
            "reward": scalars(batch.get("reward", 0.0), "reward").astype(np.float32),
            "next_obs": self._observations(batch, next_obs),
            "terminated": end_flag(batch, "terminated"),
            "truncated": end_flag(batch, "truncated"),
        }

    def _observations(self, batch: Batch, field: str) -> Any:
        column = fitted(batch[field], self.observation_space, field)
        return _without_tuples(column, self.observation_space) if self.tuples_as_dicts else column

    def rows(self, seed: int | None, reader: Reader) -> Iterator[dict[str, Any]]:
        # Shuffled, because RLlib trains on neighbouring rows.
        for batch in reader.scan(records_per_block(reader), shuffle=True, seed=seed):
            yield {_RLLIB_NAMES[name]: by_record(column) for name, column in self.columns(batch).items()}

    def episodes(self, reader: Reader) -> Iterator[dict[str, Any]]:
        batches = reader.scan(records_per_block(reader))
        episodes = encode_episodes(batch.with_columns(**self.columns(batch)) for batch in batches)
        while items := list(itertools.islice(episodes, _EPISODES_PER_BLOCK)):
            yield {"item": items}


def _without_tuples(column: Any, space: Any) -> Any:
    """Each tuple becomes a mapping with the keys "0", "1" and so on."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return np.asarray(column)
    parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return {
        str(key): _without_tuples(column[key] if isinstance(column, dict) else [r[key] for r in column], part)
        for key, part in parts
    }
