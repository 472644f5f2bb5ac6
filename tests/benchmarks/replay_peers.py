"""Replay buffers behind one interface, each used as its documentation recommends for speed."""

import numpy as np

import rollstore
from rollstore.strategies import Prioritized


class Rollstore:
    def __init__(self, capacity, like, prioritized=False, target="queue://"):
        self.buffer = rollstore.open(target, capacity=capacity, on_full="evict", seed=0)
        self._strategy = Prioritized(alpha=0.6, beta=0.4)
        self.write_one, self.sample = self.buffer.write, self.buffer.sample

    def write(self, columns):
        self.buffer.write(rollstore.Batch(columns))

    def sample_and_update(self, n, priorities):
        batch = self.buffer.sample(n, strategy=self._strategy)
        self.buffer.update_priorities(batch.ids, priorities)
        return batch

    def finish(self):
        self.buffer.stats()  # stores what is staged


class Cpprb:
    def __init__(self, capacity, like, prioritized=False):
        import cpprb

        fields = {
            name: {"shape": column.shape[1:] or 1, "dtype": column.dtype} for name, column in like.items()
        }
        self._buffer = (cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer)(
            capacity, fields
        )
        self.sample = self._buffer.sample

    def write(self, columns):
        self._buffer.add(**columns)

    write_one = write

    def sample_and_update(self, n, priorities):
        batch = self._buffer.sample(n, beta=0.4)
        self._buffer.update_priorities(batch["indexes"], priorities)
        return batch


class TorchRL:
    def __init__(self, capacity, like, prioritized=False):
        import tensordict
        import torch
        from torchrl import data

        self._torch, self._TensorDict = torch, tensordict.TensorDict
        sampler = (
            data.PrioritizedSampler(capacity, alpha=0.6, beta=0.4) if prioritized else data.RandomSampler()
        )
        self._buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(capacity), sampler=sampler)
        self.sample = self._buffer.sample

    def write(self, columns):
        tensors = {name: self._torch.from_numpy(column) for name, column in columns.items()}
        self._buffer.extend(self._TensorDict(tensors, batch_size=len(columns["reward"])))

    def write_one(self, record):
        tensors = {name: self._torch.as_tensor(value) for name, value in record.items()}
        self._buffer.add(self._TensorDict(tensors, batch_size=()))

    def sample_and_update(self, n, priorities):
        batch, info = self._buffer.sample(n, return_info=True)
        self._buffer.update_priority(info["index"], self._torch.from_numpy(priorities).float())
        return batch


class StableBaselines3:
    def __init__(self, capacity, like, prioritized=False):
        from gymnasium.spaces import Box
        from stable_baselines3.common.buffers import ReplayBuffer

        spaces = (Box(-np.inf, np.inf, like[name].shape[1:]) for name in ("obs", "action"))
        self._buffer = ReplayBuffer(capacity, *spaces, device="cpu", handle_timeout_termination=False)

    def write(self, columns):
        """Only for filling it, since it has no write of many steps of one environment."""
        buffer, rows = self._buffer, np.arange(len(columns["reward"]))
        rows = (buffer.pos + rows) % buffer.buffer_size
        for name, target in self._arrays().items():
            target[rows, 0] = columns[name]
        buffer.pos, buffer.full = int(rows[-1] + 1) % buffer.buffer_size, True

    def _arrays(self):
        b = self._buffer
        arrays = (b.observations, b.actions, b.rewards, b.next_observations, b.dones)
        return dict(zip(("obs", "action", "reward", "next_obs", "terminated"), arrays, strict=True))

    def write_one(self, r):
        self._buffer.add(r["obs"], r["next_obs"], r["action"], r["reward"], r["terminated"], ())

    def sample(self, n):
        s = self._buffer.sample(n)
        values = (s.observations, s.actions, s.rewards, s.next_observations, s.dones)
        return dict(zip(self._arrays(), values, strict=True))


class NumPyRing:
    """The floor: no checks, no ids, no threads."""

    def __init__(self, capacity, like, prioritized=False):
        self._columns = {name: np.empty((capacity, *c.shape[1:]), c.dtype) for name, c in like.items()}
        self._capacity, self._next, self._rng = capacity, 0, np.random.default_rng(0)

    def write(self, columns):
        count = len(columns["reward"])
        start = min(self._next, self._capacity - count)
        for name, column in columns.items():
            self._columns[name][start : start + count] = column
        self._next = (start + count) % self._capacity

    def write_one(self, record):
        for name, value in record.items():
            self._columns[name][self._next] = value
        self._next = (self._next + 1) % self._capacity

    def sample(self, n):
        rows = self._rng.integers(self._capacity, size=n)
        return {name: column.take(rows, 0) for name, column in self._columns.items()}
