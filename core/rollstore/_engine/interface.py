"""What a handle needs from its engine, whether that runs in this process or in a Ray actor."""

from collections.abc import Generator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from rollstore._batches.batch import Batch
from rollstore._format.settings import Settings
from rollstore._storage.backend import Sharing

T = TypeVar("T")


class Pause(Protocol):
    """Ends when it is worth trying again. Threads block on it and coroutines await it."""

    def block(self) -> None: ...

    async def wait(self) -> None: ...


Steps = Generator[Pause, None, T]
"""A call that may have to wait, written once for threads and coroutines. Closing it cancels the call."""

Reason = Literal["requeued", "failed", "unseen"]


class Read(NamedTuple):
    n: int
    strategy: Any
    unit: Any
    min_version: int | None
    subscription: str = "default"
    partial: bool = False
    seed: int | None = None  # in place of the handle's random state


class Engine(Protocol):
    """Thread-safe. Arguments are already checked; timeouts are seconds, or infinity."""

    @property
    def does_io(self) -> bool:
        """Whether calls are too slow to run on an event loop."""

    @property
    def shared_path(self) -> str | None:
        """The path at which another handle finds this buffer; None if it cannot."""

    @property
    def sharing(self) -> Sharing: ...

    @property
    def settings(self) -> Settings:
        """As last seen."""

    def write_quickly(self, data: Any, version: Any, episode: Any) -> np.ndarray | None:
        """Store unchecked data if that needs no checks, I/O or waiting; else return None."""

    def sample_quickly(self, n: int) -> Batch | None:
        """A uniform sample of single records, if that needs no index or waiting; else None."""

    def write(
        self, batch: Batch, sizes: np.ndarray, key: int | str | None, timeout: float
    ) -> Steps[np.ndarray]:
        """Store a batch with its metadata. `sizes` is what `intake.measure` gives."""

    def lease(self, read: Read, timeout: float) -> Steps[tuple[Any, Batch]]:
        """A token for `ack` and `give_back` (None for an empty lease), and the records."""

    def sample(self, read: Read, timeout: float) -> Steps[Batch]: ...

    def ack(self, leases: Sequence[Any]) -> None: ...

    def give_back(self, lease: Any, reason: Reason, delay: float) -> None: ...

    def change_writers(self, change: int) -> int: ...

    def update_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> None: ...

    def delete(self, ids: np.ndarray) -> int: ...

    def requeue(self, ids: np.ndarray) -> int: ...

    def set_aside(self) -> Batch: ...

    def ids(self) -> np.ndarray:
        """Of the stored records, oldest first."""

    def fetch(self, ids: np.ndarray, cache: bool) -> Batch:
        """Those of the records that are still stored, without counting a use."""

    def evictions(self) -> np.ndarray:
        """The ids that this handle's writes have evicted since the last call. The first call starts it."""

    def size(self) -> int: ...

    def stats(self) -> dict[str, Any]: ...

    def reconfigure(self, changes: dict[str, Any]) -> None: ...

    def compact(self) -> None: ...

    def snapshot(self, path: str) -> None: ...

    def destroy(self) -> None:
        """Remove the buffer from its storage, and close."""

    def close(self) -> None: ...
