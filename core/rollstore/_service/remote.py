"""The engine of a handle whose buffer, or shard, lives in a Ray actor."""

import itertools
import os
import secrets
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollstore._base.errors import LeaseLostError, RollstoreError
from rollstore._base.waiting import Deadline, run
from rollstore._batches.batch import Batch
from rollstore._engine.interface import Read, Reason, Steps
from rollstore._format.settings import Settings
from rollstore._ray.cluster import stop_actors
from rollstore._service.connection import Link, sleep
from rollstore._service.messages import Again
from rollstore._storage.backend import Sharing


def snapshot_path(path: str) -> str:
    """The actor has a working directory of its own."""
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


class RemoteEngine:
    """See `Engine` for what each method means. Any call may run twice, so each is made safe to repeat."""

    does_io = True
    sharing: Sharing = "network"

    def __init__(self, link: Link, shared_path: str) -> None:
        self.link, self.shared_path = link, shared_path
        self._keys = itertools.count(-(2**63) + secrets.randbits(62))
        self._changing_writers = threading.Lock()
        self._acknowledging = threading.Lock()  # only a handle's last Ack succeeds when it is repeated

    @property
    def settings(self) -> Settings:
        return self.link.settings

    def sample_quickly(self, n: int) -> Batch | None:
        return None

    def write_quickly(self, data: Any, version: Any, episode: Any) -> np.ndarray | None:
        return None

    def write(
        self, batch: Batch, sizes: np.ndarray, key: int | str | None, timeout: float
    ) -> Steps[np.ndarray]:
        own_key, deadline = next(self._keys), Deadline(timeout)
        self.link.writes.add(own_key)
        try:
            while True:
                ids = yield from self.link.call(
                    "write", batch, sizes, own_key if key is None else key, timeout
                )
                if not isinstance(ids, Again):
                    return ids  # type: ignore[no-any-return]
                timeout = deadline.left
        finally:
            self.link.writes.discard(own_key)

    def lease(self, read: Read, timeout: float) -> Steps[tuple[Any, Batch]]:
        return self._read(read, timeout, leasing=True)

    def sample(self, read: Read, timeout: float) -> Steps[Batch]:
        return self._read(read, timeout, leasing=False)

    def _read(self, read: Read, timeout: float, leasing: bool) -> Steps[Any]:
        deadline = Deadline(timeout)
        while True:
            found = yield from self.link.call(
                "read", read, leasing, timeout, deadline.waited, leasing=leasing
            )
            if not isinstance(found, Again):
                return found
            if found.why:
                yield sleep(deadline, 0, lambda _, why=found.why: why)  # type: ignore[misc]  # logs a long wait

    def ack(self, leases: Sequence[Any]) -> None:
        with self._acknowledging:
            try:
                self.link.ask("ack", list(leases))
            except LeaseLostError:
                if len(leases) == 1:
                    self.link.leases.discard(leases[0])
                raise
            self.link.leases.difference_update(leases)

    def give_back(self, lease: Any, reason: Reason, delay: float) -> None:
        repeats: list[int] = []
        try:
            run(self.link.call("give_back", lease, reason, delay, repeats=repeats))
        except LeaseLostError:
            if not repeats:  # or else the first try gave it back
                raise
        finally:
            self.link.leases.discard(lease)

    def change_writers(self, change: int) -> int:
        link = self.link
        with self._changing_writers:
            held = link.writers or 0
            if held + change < 0:
                raise RollstoreError(f"this handle has not acquired {link.name!r}, so it cannot release it")
            link.writers = None
            try:
                total: int = link.ask("set_writers", held + change)
                held += change
            finally:
                link.writers = held
            return total

    def update_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        self.link.ask("update_priorities", ids, priorities)

    def delete(self, ids: np.ndarray) -> int:
        return int(self.link.ask("delete", ids))

    def requeue(self, ids: np.ndarray) -> int:
        return int(self.link.ask("requeue", ids))

    def set_aside(self) -> Batch:
        return self.link.ask("set_aside")  # type: ignore[no-any-return]

    def ids(self) -> np.ndarray:
        return np.asarray(self.link.ask("ids"))

    def fetch(self, ids: np.ndarray, cache: bool) -> Batch:
        return self.link.ask("fetch", ids, cache)  # type: ignore[no-any-return]

    def evictions(self) -> np.ndarray:
        return np.asarray(self.link.ask("evictions"))

    def size(self) -> int:
        return int(self.link.ask("size"))

    def stats(self) -> dict[str, Any]:
        return dict(self.link.ask("stats"))

    def reconfigure(self, changes: dict[str, Any]) -> None:
        self.link.ask("reconfigure", changes)

    def compact(self) -> None:
        self.link.ask("compact")

    def snapshot(self, path: str) -> None:
        self.link.ask("snapshot", snapshot_path(path))

    def destroy(self) -> None:
        self.link.ask("destroy")
        stop_actors(self.link.name, self.link.namespace, None)
        self.close()

    def close(self) -> None:
        self.link.close()
