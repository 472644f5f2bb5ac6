"""The hooks that some real handles have. `intake` is the model of what they do to a write."""

import contextlib
from collections import defaultdict

import numpy as np

from rollstore._base.errors import RecordError
from rollstore._batches.batch import Batch
from rollstore.testing._model.intake import DROPPED, LARGEST, REFUSED


class Curator:
    """Drops, changes and refuses records, and notes the ids that it observes."""

    def __init__(self) -> None:
        self.seen: dict[str, list[int]] = defaultdict(list)

    def rollstore_before_write(self, batch: Batch) -> Batch:
        reward = batch["reward"]
        if ((reward == REFUSED) & batch["truncated"]).any():
            raise RecordError("the conformance kit's hook refuses this write")
        return batch.with_columns(reward=np.minimum(reward, np.float32(LARGEST))).select(reward != DROPPED)

    def rollstore_after_write(self, batch: Batch) -> None:
        self._observe("after_write", batch)

    def rollstore_after_read(self, batch: Batch) -> None:
        self._observe("after_read", batch)

    def rollstore_after_evict(self, ids: np.ndarray) -> None:
        self.seen["after_evict"] += ids.tolist()

    def _observe(self, hook: str, batch: Batch) -> None:
        self.seen[hook] += batch.ids.tolist()
        with contextlib.suppress(KeyError, TypeError):
            batch["next_obs"][...] = 0  # it is a copy, so nobody else may see this

    def __repr__(self) -> str:
        return "Curator()"
