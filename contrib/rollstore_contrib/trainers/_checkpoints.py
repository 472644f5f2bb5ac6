"""A replay buffer's records and reader, in the form that goes into a trainer's checkpoint."""

import io
import pickle
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle  # type: ignore[import-untyped]  # comes with Gymnasium

import rollstore
from rollstore import Buffer, Reader


def checkpoint_of(buffer: Buffer, reader: Reader) -> dict[str, Any]:
    """The records of buffers in memory, and just the addresses of those in shared storage."""
    if reader is buffer:
        return _saved(buffer)
    pickler = _ReaderPickler(file := io.BytesIO(), buffer)
    pickler.dump(reader)
    own, *others = map(_saved, pickler.buffers)
    return own | {"reader": file.getvalue(), "others": others}


def from_checkpoint(checkpoint: Mapping[str, Any]) -> tuple[Buffer, Reader]:
    buffers = [_restored(saved) for saved in (checkpoint, *checkpoint.get("others", ()))]
    if "reader" not in checkpoint:
        return buffers[0], buffers[0]
    return buffers[0], _ReaderUnpickler(io.BytesIO(checkpoint["reader"]), buffers).load()


def _saved(buffer: Buffer) -> dict[str, Any]:
    if buffer.sharing != "private":
        return {"handle": pickle.dumps(buffer)}
    with tempfile.TemporaryDirectory() as folder:
        buffer.snapshot(path := Path(folder, "snapshot"))
        return {"snapshot": path.read_bytes()}


def _restored(saved: Mapping[str, Any]) -> Buffer:
    if "handle" in saved:
        buffer: Buffer = pickle.loads(saved["handle"])  # the trainer's checkpoint is itself a pickle
        return buffer
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "snapshot")).write_bytes(saved["snapshot"])
        return rollstore.restore(path)


class _ReaderPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Numbers the buffers inside a reader, so that after a restore it reads the one that takes new steps."""

    def __init__(self, file: io.BytesIO, own: Buffer) -> None:
        super().__init__(file)
        self.buffers = [own]

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Buffer):
            return None
        if value not in self.buffers:
            self.buffers.append(value)
        return self.buffers.index(value)


class _ReaderUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, buffers: list[Buffer]) -> None:
        super().__init__(file)
        self._buffers = buffers

    def persistent_load(self, number: int) -> Buffer:
        return self._buffers[number]
