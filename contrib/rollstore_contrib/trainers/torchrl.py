"""A replay buffer for TorchRL's collectors, losses and trainers."""

import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Storage, TensorDictReplayBuffer, Writer

from rollstore import Batch, Buffer, ConfigError, Reader, RecordError
from rollstore.units import NStep, Slices
from rollstore_contrib.trainers import _buffers, _checkpoints
from rollstore_contrib.trainers._episodes import steps_taken
from rollstore_contrib.trainers._torchrl_steps import MASK, EpisodeTracker, StepFormat, lanes_of

__all__ = ["RollstoreReplayBuffer"]

_INFO = ("index", "priority_weight")


class RollstoreReplayBuffer(TensorDictReplayBuffer):  # type: ignore[misc]
    """A `TensorDictReplayBuffer` whose storage, writer and sampler are a buffer. Each step is one record.

    `buffer` takes the new steps: an open buffer or anything that `rollstore.open` takes. Samples come from it
    or from `reader`: any `Reader`, or a function that makes one from the buffer. `timeout` bounds their wait.
    `strategy` and `unit` are those of `Buffer.sample`, where the unit is an `NStep` or `Slices`.
    """

    def __init__(
        self,
        capacity: int = 1_000_000,
        *,
        buffer: _buffers.BufferOrTarget = "queue://",
        reader: _buffers.ReaderOrMaker | None = None,
        strategy: Any = "uniform",
        unit: NStep | Slices | None = None,
        observation_keys: str | Sequence[str] = "observation",
        device: Any = None,
        timeout: float | None = 60,
        batch_size: int | None = None,
        priority_key: str = "td_error",
        transform: Any = None,
        prefetch: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        if not isinstance(unit, NStep | Slices | None):
            raise ConfigError(f"unit must be None, an NStep or Slices, got {unit!r}")
        self.strategy, self.unit, self._device, self._timeout = strategy, unit, device, timeout
        storage = _Records(*_buffers.open_replay(buffer, capacity, reader), StepFormat(observation_keys))
        super().__init__(
            storage=storage,
            writer=_StepWriter(storage.written()),
            collate_fn=_as_it_is,
            batch_size=batch_size,
            priority_key=priority_key,
            transform=transform,
            prefetch=prefetch,
            generator=generator,
        )

    @property
    def buffer(self) -> Buffer:
        """Where the steps are written."""
        return self.storage.buffer  # type: ignore[no-any-return]

    def _sample(self, batch_size: int) -> tuple[TensorDictBase, dict[Any, Any]]:
        unit = self.unit
        length = unit.length if isinstance(unit, Slices) else 1
        if batch_size % length:
            raise ConfigError(f"batch_size counts steps, so {batch_size} must be a multiple of {length}")
        batch = self.storage.reader.sample(
            batch_size // length,
            strategy=self.strategy,
            unit=unit,
            timeout=self._timeout,
            seed=int(torch.randint(2**62, (), generator=self._rng)),
        )
        ids = batch.step_ids if isinstance(unit, Slices) else batch.ids
        steps = self.storage.format.steps(batch, ids.shape, self._device)
        weights = batch.weights.astype(np.float32).repeat(ids[0].size).reshape(ids.shape)
        steps.update({"index": torch.tensor(ids), "priority_weight": torch.from_numpy(weights)})
        if isinstance(unit, Slices):
            steps.names = [None, "time"]
            steps.set(MASK, steps["index"] >= 0)
        elif isinstance(unit, NStep):
            steps.del_("discount").set(
                "steps_to_next_obs", torch.from_numpy(steps_taken(batch, unit)[:, None])
            )
        info = dict(steps.select(*_INFO).items())
        steps = self.transform(steps) if len(self.transform) else steps
        return steps, info | dict(steps.select(*_INFO, strict=False).items())  # a burn-in drops steps

    def update_priority(self, index: Any, priority: Any) -> None:
        """`index` holds ids, as `extend` and `sample` give them. Of a step's values, the largest counts."""
        ids = torch.as_tensor(index).cpu().numpy().reshape(-1)
        values = torch.as_tensor(priority).detach().cpu().double().numpy()
        if not len(ids):
            return
        if values.size > 1 and values.size % len(ids):
            raise ConfigError(f"there are {len(ids)} indices, but {values.size} priorities")
        values = values.reshape(len(ids), -1).max(1) if values.size > 1 else np.full(len(ids), values.item())
        self.storage.reader.update_priorities(ids[ids >= 0], values[ids >= 0])

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Take the priorities that a loss has left in a sample under `priority_key`."""
        if (priority := data.get(self.priority_key, None)) is not None:
            self.update_priority(data["index"], priority)

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """Also sees what other programs write."""
        # With an event to watch, TorchRL looks again now and then instead of waiting for a write of its own.
        return bool(super().wait_until_sampleable(min_items, timeout, cancel_event or threading.Event()))

    def share(self, shared: bool = True) -> Any:
        """Collectors call this before they hand the replay buffer to other processes."""
        if shared and self.buffer.sharing in ("private", "process"):
            raise ConfigError(
                f"other processes cannot write to {self.buffer!r}: use shared storage, such as SQLite"
            )
        return super().share(shared)

    def _refuse_change(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError("stored steps cannot be assigned to: use replay.buffer.update(ids, columns)")

    # TorchRL's own would change a copy, without a word.
    __setitem__ = set_ = set_at_ = update_ = _refuse_change


def _as_it_is(steps: TensorDictBase) -> TensorDictBase:
    return steps


class _Records(Storage):  # type: ignore[misc]
    def __init__(self, buffer: Buffer, reader: Reader, step_format: StepFormat) -> None:
        super().__init__(buffer.stats()["settings"]["capacity"] or np.iinfo(np.int64).max)
        self.buffer, self.reader, self.format = buffer, reader, step_format

    def __len__(self) -> int:
        return len(self.buffer)

    def written(self) -> int:
        return int(self.buffer.stats()["totals"]["written"])

    def get(self, index: Any) -> TensorDictBase:
        """A slice or a negative number goes by position, oldest first. Anything else holds ids."""
        if isinstance(index, slice):
            return self._at(range(len(self))[index])
        ids = np.asarray(index)
        if not ids.ndim and ids < 0:
            position = range(len(self))[int(ids)]
            return self._at(range(position, position + 1))[0]
        batch = self.buffer.get(ids.reshape(-1))
        if len(batch) < ids.size:
            raise IndexError(
                f"no record has the id {np.setdiff1d(ids, batch.ids)[0]}: it may have been evicted"
            )
        return self._steps(batch).reshape(ids.shape)

    def _at(self, positions: range) -> TensorDictBase:
        if not positions:
            return TensorDict(batch_size=[0])
        first, last = sorted((positions[0], positions[-1]))
        batch = next(self.buffer.scan(last - first + 1, offset=first))
        return self._steps(batch.select(slice(None, None, positions.step)))

    def _steps(self, batch: Batch) -> TensorDictBase:
        return self.format.steps(batch, (len(batch),), None).set("index", torch.tensor(batch.ids))

    def __iter__(self) -> Any:
        return (step for batch in self.buffer.scan(1024) for step in self._steps(batch))

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> NoReturn:
        raise ConfigError("a buffer chooses where its records go: use extend")

    def contains(self, item: Any) -> bool:
        return len(self.buffer.get([int(item)])) == 1

    def _empty(self) -> None:
        self.buffer.clear()

    def state_dict(self) -> dict[str, Any]:
        return _checkpoints.checkpoint_of(self.buffer, self.reader)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.buffer, self.reader = _checkpoints.from_checkpoint(state_dict)

    def dumps(self, path: Path) -> None:
        torch.save(self.state_dict(), path)

    def loads(self, path: Path) -> None:
        self.load_state_dict(torch.load(path))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "buffer": self.state_dict(), "reader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.load_state_dict(state["buffer"])


class _StepWriter(Writer):  # type: ignore[misc]
    def __init__(self, written_before: int) -> None:
        super().__init__()
        self._episodes, self._written_before = EpisodeTracker(), written_before

    @property
    def _write_count(self) -> int:
        """Collectors stop by it, so it counts the writes of all processes, but not those of earlier runs."""
        return int(self._storage.written() - self._written_before)

    def extend(self, data: TensorDictBase) -> torch.Tensor:
        if not isinstance(data, TensorDictBase):
            raise RecordError(f"this replay buffer takes TensorDicts, got {type(data).__name__}")
        count = math.prod(data.shape)
        real = np.asarray(data.get(MASK, torch.ones(count, dtype=torch.bool)).reshape(-1).cpu())
        ids = np.full(count, -1)
        if real.any():
            steps = data.reshape(-1)
            batch = self._storage.format.records(steps if real.all() else steps[torch.from_numpy(real)])
            keys = self._episodes.keys(batch, lanes_of(data)[real])
            try:
                ids[real] = self._storage.buffer.write(batch, episode=keys)
            except BaseException:
                self._episodes.forget()  # nothing may be linked across the gap
                raise
        return torch.from_numpy(ids).reshape(data.shape)

    def add(self, data: TensorDictBase) -> Any:
        ids = self.extend(data)
        return ids if ids.ndim else int(ids)

    def _empty(self, empty_write_count: bool = True) -> None:
        self._episodes.forget()
        if empty_write_count:
            self._written_before = self._storage.written()

    def state_dict(self) -> dict[str, Any]:
        return {"write_count": self._write_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._episodes.forget()
        self._written_before = self._storage.written() - state_dict["write_count"]

    def dumps(self, path: Path) -> None:
        torch.save(self.state_dict(), path)

    def loads(self, path: Path) -> None:
        self.load_state_dict(torch.load(path))
