"""Pickles of release 0.1.0, such as those in trainers' checkpoints, name modules that have since moved."""

import sys

from rollstore._api import async_buffer, buffer, mix
from rollstore._base import errors
from rollstore._batches import batch
from rollstore._storage import chunk


def install() -> None:
    moved = {
        "_async_buffer": async_buffer,
        "_buffer": buffer,
        "_errors": errors,
        "_mix": mix,
        "_records.batch": batch,
        "_records.chunk": chunk,
    }
    sys.modules.update({f"rollstore.{name}": module for name, module in moved.items()})
