"""A data source for slime 0.3 whose buffer of aborted groups survives a restart."""

import logging
import os
import secrets
import threading
from typing import Any

from slime.rollout.data_source import RolloutDataSourceWithBuffer
from slime.utils.types import Sample

from rollstore import ConfigError
from rollstore_contrib.frameworks._buffers import go_back, keep_marks, open_own
from rollstore_contrib.frameworks._values import Values

__all__ = ["DataSource"]

_KEY = "slime_group"
_logger = logging.getLogger("rollstore")


def _target(args: Any) -> Any:
    if target := getattr(args, "rollstore_buffer", None):
        return target
    if not getattr(args, "save", None):
        raise ConfigError(
            "the data source needs --save, or rollstore_buffer in the file of --custom-config-path"
        )
    os.makedirs(folder := os.path.join(args.save, "rollout"), exist_ok=True)
    return os.path.join(folder, "buffer.db")


class DataSource(RolloutDataSourceWithBuffer):  # type: ignore[misc]
    """For `--data-source-path`. slime's filters still work on the list `buffer`; each group is a record."""

    buffer: list[list[Any]]

    def __init__(self, args: Any) -> None:
        super().__init__(args)
        allow_pickle = getattr(args, "rollstore_allow_pickle", False) is True
        self._values = Values(allow_pickle, "set rollstore_allow_pickle to true")
        self._store = open_own(_target(args), "slime", [_KEY])
        self._lock = threading.RLock()  # the fully asynchronous rollout calls from a thread of its own
        self._saved: int = -1  # the rollout of the last checkpoint
        self._stored: dict[str, list[Any]] = {}
        self._read()

    def get_samples(self, num_samples: int) -> Any:
        """Groups from the buffer first, then new prompts."""
        with self._lock:
            groups = super().get_samples(num_samples)
            self._follow()
            return groups

    def add_samples(self, samples: list[list[Any]]) -> None:
        """Store all the groups, or none."""
        with self._lock:
            before = len(self.buffer)
            try:
                super().add_samples(samples)
                self._follow()
            except BaseException:
                del self.buffer[before:]
                raise

    def save(self, rollout_id: int) -> None:
        """Mark the buffer, and save the place in the prompts. The marks of two checkpoints are kept."""
        with self._lock:
            self._follow()
            self._store.mark(f"rollout-{rollout_id}")
            super().save(rollout_id)
            if rollout_id != self._saved:
                keep_marks(self._store, {f"rollout-{rollout_id}", f"rollout-{self._saved}"})
            self._saved = rollout_id

    def load(self, rollout_id: int | None = None) -> None:
        """Go back to the buffer of that checkpoint. The prompts of later groups will be given out again."""
        with self._lock:
            super().load(rollout_id)
            self._saved = -1 if rollout_id is None else rollout_id
            if not go_back(self._store, f"rollout-{rollout_id}", self._saved, _KEY) and self._saved >= 0:
                _logger.warning("%r has no mark for rollout %d, so it starts empty", self._store, self._saved)
            self._read()

    def _read(self) -> None:
        records = [record for batch in self._store.scan(64) for record in batch.records()]
        self._stored = {record[_KEY]: self._samples(record["samples"]) for record in records}
        self.buffer[:] = self._stored.values()

    def _follow(self) -> None:
        """Store the groups that have entered the list, and acknowledge those that have left it."""
        listed, stored = set(map(id, self.buffer)), set(map(id, self._stored.values()))
        if new := {secrets.token_hex(8): group for group in self.buffer if id(group) not in stored}:
            records = [{_KEY: key, "samples": self._fields(group)} for key, group in new.items()]
            self._store.write(records, version=self._saved + 1)
            self._stored |= new
        if left := [key for key, group in self._stored.items() if id(group) not in listed]:
            self._store.take(len(left), where={_KEY: left}, fields=[_KEY], partial=True, timeout=0)
            for key in left:
                del self._stored[key]

    def _fields(self, member: Any) -> Any:
        if isinstance(member, list):  # a group, or the several samples that one rollout gave
            return [self._fields(each) for each in member]
        return self._values.stored(member.to_dict(), "sample")

    def _samples(self, fields: Any) -> Any:
        if isinstance(fields, list):
            return [self._samples(each) for each in fields]
        return Sample.from_dict(self._values.restored(fields))
