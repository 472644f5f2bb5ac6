"""Where a data set is being read: on which rank, and whether by a loader that Accelerate has prepared."""

import inspect
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import distributed

from rollstore import ConfigError

WITHOUT_PREPARE = (
    "leave this loader out of accelerator.prepare() and move its batches to accelerator.device yourself. "
    "The data set divides the records among the ranks on its own"
)


class Place(NamedTuple):
    rank: int = 0
    world: int = 1
    readers: frozenset[str] = frozenset()  # the classes of Accelerate through which the read has come

    @classmethod
    def here(cls, parent: "Place") -> "Place":
        """`parent` is the place of the process that pickled the data set."""
        readers = parent.readers | _accelerate_callers()
        if distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size(), readers)
        return parent._replace(readers=readers)

    @property
    def dispatched(self) -> bool:
        """Rank 0 reads for all the ranks, which is what `prepare` does by default."""
        return "DataLoaderDispatcher" in self.readers

    @property
    def thinned(self) -> bool:
        """Each rank reads and keeps only every n-th batch, as with `dispatch_batches=False`."""
        return "IterableDatasetShard" in self.readers

    @property
    def prepared(self) -> bool:
        return self.dispatched or self.thinned or "DataLoaderShard" in self.readers

    @property
    def unread(self) -> bool:
        """Workers start and read ahead on the other ranks too, but nobody asks for their batches."""
        return self.dispatched and self.rank > 0


def _accelerate_callers() -> frozenset[str]:
    # Accelerate does not tell a data set that it was prepared. The call stack does, in a forked worker too.
    return frozenset(
        frame.f_code.co_qualname.partition(".")[0]
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if frame.f_globals.get("__name__") == "accelerate.data_loader"
    )


def check_divisible(item: Any, world: int) -> None:
    """Accelerate joins and cuts each tensor by the length of the first, which would mix up ragged records."""
    lengths = [len(tensor) for tensor in _tensors(item)]
    if any(length > lengths[0] or (world > 1 and length < lengths[0]) for length in lengths):
        raise ConfigError(
            "Accelerate would cut this batch at the wrong places, since its tensors differ in length: "
            f"pad them in transform, or {WITHOUT_PREPARE}"
        )


def _tensors(item: Any) -> Iterator[Any]:
    if isinstance(item, torch.Tensor) and item.ndim:
        yield item
    elif isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _tensors(part)
