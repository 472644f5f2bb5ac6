"""The two ends of TRL's rollout queue: in the rollout worker's process, and in the trainer's.

TRL numbers groups from 0 in each run. A record has its prompt's number since the first run instead.
"""

import collections
import dataclasses
import multiprocessing
import queue
from collections.abc import Callable, Iterator
from typing import Any

from trl.trainer.async_grpo_trainer import RolloutSample

from rollstore import Buffer, Lease, WaitTimeoutError

NUMBER, TOKENS = "prompt_number", "input_ids"
_FIELDS = [field.name for field in dataclasses.fields(RolloutSample) if field.name != "group_id"]


def _unread(buffer: Buffer) -> int:
    return int(buffer.stats()["subscriptions"]["default"]["ready"])


class _Sink:
    """Stores a group in one write. A group that TRL dropped is a record with only its number."""

    def __init__(self, buffer: Buffer, first_prompt: int, version: Callable[[], int]) -> None:
        self._buffer, self._first_prompt, self._version = buffer, first_prompt, version
        self._samples: list[Any] = []
        self.group_size = 0

    def qsize(self) -> int:
        return _unread(self._buffer)

    def put_nowait(self, item: Any) -> None:
        parent = multiprocessing.parent_process()
        if parent and not parent.is_alive():
            raise RuntimeError("the trainer has died, and its successor must not get rollouts of its weights")
        if isinstance(item, int):
            self._buffer.write({NUMBER: self._first_prompt + item}, version=self._version())
            return
        self._samples.append(item)
        if len(self._samples) == self.group_size:
            number, samples, self._samples = self._first_prompt + item.group_id, self._samples, []
            records = [{NUMBER: number} | {name: getattr(each, name) for name in _FIELDS} for each in samples]
            self._buffer.write(records, version=item.model_version)


class LoopMaker:
    """Stands in for the trainer's `loop_cls`, and makes that loop write to the buffer.

    It is sent to the worker when that starts, with `done`, the prompts to skip, and `waiting_tokens`.
    """

    def __init__(self, loop_cls: Any) -> None:
        self._loop_cls = loop_cls
        self.buffer: Buffer | None = None
        self.done: set[int] = set()
        self.waiting_tokens = 0

    @property
    def generate_one(self) -> Any:
        """TRL checks whether the user has replaced this."""
        return self._loop_cls.generate_one

    def __call__(self, **arguments: Any) -> Any:
        assert self.buffer is not None
        buffer, done, waiting_tokens = self.buffer, self.done, self.waiting_tokens
        first_prompt = arguments["dataset_start_index"]

        class DurableLoop(self._loop_cls):  # type: ignore[name-defined,misc]
            def __init__(self) -> None:
                super().__init__(**arguments)
                self.rollout_buffer = _Sink(buffer, first_prompt, lambda: self.model_version)
                self._produced_tokens = waiting_tokens  # or it would run that much further ahead

            def _repeat_iterator(self) -> Iterator[Any]:
                return (work for work in super()._repeat_iterator() if first_prompt + work[0] not in done)

            async def _score_group(self, group: Any) -> Any:
                samples = await super()._score_group(group)
                self.rollout_buffer.group_size = len(samples)
                return samples

        return DurableLoop()


class RolloutQueue:
    """What `RolloutQueueDataset` reads. It reads ahead, so a sample stays leased until it is trained on."""

    def __init__(self, buffer: Buffer, version: Callable[[], int]) -> None:
        self._buffer, self._version = buffer, version
        self._unbatched: list[Lease] = []
        self._batches: collections.deque[list[Lease]] = collections.deque()
        self.first_prompt = 0
        self.seen: set[int] = set()  # the numbers of all prompts that it has given out
        self.read_at: dict[int, int] = {}  # by id, the trainer's version when it first read a leased sample

    def get(self, timeout: float | None = None) -> Any:
        try:
            lease = self._buffer.lease(1, timeout=timeout)
        except WaitTimeoutError:
            raise queue.Empty from None
        self._unbatched.append(lease)
        (record,) = lease.batch.records()
        self.seen.add(number := record.pop(NUMBER))
        if not record:
            return number - self.first_prompt
        # What was read ahead before a checkpoint is as stale after resuming as it was then.
        now = self._version()
        record["model_version"] += now - self.read_at.setdefault(int(lease.batch.ids[0]), now)
        return RolloutSample(group_id=number - self.first_prompt, **record)

    def qsize(self) -> int:
        return _unread(self._buffer)

    def end_batch(self) -> None:
        """TRL ends a batch when a sample does not fit, so the last one read belongs to the next."""
        self._batches.append(self._unbatched[:-1])
        del self._unbatched[:-1]

    def ack_batch(self) -> None:
        leases = self._batches.popleft()
        self._buffer.ack(*leases)
        for lease in leases:
            self.read_at.pop(int(lease.batch.ids[0]), None)
