"""Pinned memory and a side stream, for batches on their way to a CUDA device."""

import contextlib
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from rollstore import Batch, ConfigError
from rollstore_contrib.trainers._routes import Route

_MOST_IN_FLIGHT = 3


def route_to(device: Any) -> Route:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        found = torch.empty(0, device=device).device  # with its index, which another thread needs
    except Exception as error:  # PyTorch has several kinds, AssertionError among them
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"prefetch cannot use the device {device!r}: {reason}") from None
    return _CudaRoute(found) if found.type == "cuda" else Route(found)


class _CudaRoute(Route):
    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self._side = torch.cuda.Stream(device)
        self._in_flight: deque[tuple[Any, Batch]] = deque()  # keeps the memory that copies still read

    def _new_block(self, nbytes: int) -> np.ndarray:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()  # type: ignore[no-any-return]

    def place(self, batch: Batch) -> Batch:
        # The memory is not pinned, so CUDA has taken a copy of it by the time that this returns.
        return batch.to(self.device, non_blocking=True)

    def aside(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(self._side)  # type: ignore[no-any-return]

    def send(self, batch: Batch) -> tuple[Batch, Any]:
        in_flight = self._in_flight
        while in_flight and (len(in_flight) >= _MOST_IN_FLIGHT or in_flight[0][0].query()):
            in_flight[0][0].synchronize()
            in_flight.popleft()
        try:
            placed = batch.to(self.device, non_blocking=True)
        except BaseException:
            self._side.synchronize()
            raise
        copied = self._side.record_event()
        in_flight.append((copied, batch))
        return placed, copied

    def receive(self, batch: Batch, receipt: Any) -> None:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(receipt)
        _keep_for(stream, batch.to_torch().values())

    def wait_for_step(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def close(self) -> None:
        self._side.synchronize()
        self._in_flight.clear()
        super().close()


def _keep_for(stream: Any, values: Iterable[Any]) -> None:
    """Or the side stream could put the next batch in a dropped one's memory while a step still reads it."""
    for value in values:
        if isinstance(value, torch.Tensor):
            value.record_stream(stream)
        elif isinstance(value, dict | list):
            _keep_for(stream, value.values() if isinstance(value, dict) else value)
