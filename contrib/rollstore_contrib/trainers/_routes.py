"""The way of a batch from the host to a device."""

import contextlib
import weakref
from collections import deque
from typing import Any

import numpy as np

from rollstore import Batch

_MOST_IDLE_BLOCKS = 32
_ALIGNMENT = 64


class Route:
    """For a device that needs no streams from us: the CPU, or one of JAX's."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._idle: deque[np.ndarray] = deque(maxlen=_MOST_IDLE_BLOCKS)

    def allocate(self, nbytes: int) -> np.ndarray:
        """Memory that is used again once nothing refers to it, since fresh pages cost more than the copy."""
        block = None
        for _ in range(len(self._idle)):
            if nbytes <= len(block := self._idle.popleft()) < 2 * nbytes:
                break
            self._idle.append(block)
            block = None
        block = self._new_block(nbytes) if block is None else block
        lent = np.frombuffer(block.data, np.uint8, nbytes)  # its views refer to it, and not to the block
        weakref.finalize(lent, self._idle.append, block).atexit = False
        return lent

    def _new_block(self, nbytes: int) -> np.ndarray:
        block = np.empty(nbytes + _ALIGNMENT, np.uint8)
        return block[-block.ctypes.data % _ALIGNMENT :][:nbytes]

    def place(self, batch: Batch) -> Batch:
        """In the order of the consumer's other work on the device."""
        return batch.to(self.device)

    def aside(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds a read and its `send`."""
        return contextlib.nullcontext()

    def send(self, batch: Batch) -> tuple[Batch, Any]:
        """Start the copy. Unless the second result is None, the consumer gives it to `receive`."""
        return batch.to(self.device), None

    def receive(self, batch: Batch, receipt: Any) -> None:
        """Make the consumer's next work on the device wait for the copy."""

    def wait_for_step(self) -> None:
        """Until the device has done what the consumer has asked of it."""

    def close(self) -> None:
        self._idle.clear()
