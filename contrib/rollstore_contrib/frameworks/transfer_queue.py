"""The storage backend `Rollstore` for TransferQueue 0.1.11. Importing this module, or verl, registers it.

A sample is one record, which carries the controller's index for it. Later puts update that record.
"""

import asyncio
import contextlib
import pickle
import secrets
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from omegaconf import OmegaConf
from tensordict import NonTensorData, NonTensorStack, TensorDict
from transfer_queue.metadata import extract_field_schema
from transfer_queue.storage.bootstrap import StorageBootstrapProvider
from transfer_queue.storage.managers.base import StorageManager, StorageManagerFactory

import rollstore
from rollstore import Batch, Buffer, ConfigError, RecordError
from rollstore_contrib.frameworks._buffers import ids_of, open_own
from rollstore_contrib.frameworks._values import Values

_BACKEND = "Rollstore"
_NAMESPACE = _NAME = "transfer_queue"
_INDEX, _RUN = "_tq_index", "_tq_run"
_SNAPSHOT, _SAVED_RUN = "rollstore.snapshot", "rollstore.run"
_RECORDS_A_COPY = 256

_started: dict[str, Buffer] = {}  # by run, in the process that called `init` first


class _Run:
    """What the controller passes to every client. Unpickling it imports this module, so workers need not.

    Each controller counts from 0, so its indexes mean something only together with `id`.
    """

    def __init__(self, buffer: Buffer, in_ray: bool, allow_pickle: bool) -> None:
        self.id, self.in_ray, self.allow_pickle = secrets.token_hex(8), in_ray, allow_pickle
        self._handle = pickle.dumps(buffer)  # as bytes, or each copy of the config would open it

    def open(self) -> Buffer:
        buffer: Buffer = pickle.loads(self._handle)
        return buffer


def _start(conf: Any) -> _Run:
    given = conf.backend.get(_BACKEND)
    settings: Any = OmegaConf.to_container(given, resolve=True) if given else {}
    allow_pickle = settings.pop("allow_pickle", False)
    if not isinstance(allow_pickle, bool):
        raise ConfigError(f"backend.{_BACKEND}.allow_pickle must be true or false, got {allow_pickle!r}")
    if refused := sorted(settings.keys() & {"indexed", "ray_namespace", "shards"}):
        raise ConfigError(
            f"backend.{_BACKEND} takes no {refused[0]}: it is one buffer with an index of its own, in the "
            f"namespace {_NAMESPACE!r}"
        )
    if in_ray := settings.setdefault("wrap_in_ray", True):
        settings["ray_namespace"] = _NAMESPACE
        # A cluster has one controller, and it is new. So an actor here was left by a job that was killed.
        rollstore.shutdown(name=settings.get("name", _NAME), wrap_in_ray=True, ray_namespace=_NAMESPACE)
    buffer = open_own(settings, _NAME, [_INDEX, _RUN])
    run = _Run(buffer, in_ray, allow_pickle)
    buffer.delete(ids_of(buffer, _INDEX))  # their keys and tags died with their controller
    _started[run.id] = buffer
    conf.backend[_BACKEND] = {"run": run}
    return run


def _column(field: str) -> str:
    """A record gives its own meaning to dots and to end flags, so such names are escaped."""
    if "." in field or field in ("terminated", "truncated") or field.startswith("_tq_"):
        return "_tq_field_" + quote(field).replace(".", "%2E")
    return field


def _rows(column: Any, count: int) -> list[Any]:
    if isinstance(column, NonTensorData):  # one value for all samples
        return [column.data] * count
    if isinstance(column, NonTensorStack):
        return list(column.tolist())
    return list(column.unbind(0) if isinstance(column, torch.Tensor | TensorDict) else column)


def _stacked(rows: list[Any]) -> Any:
    """As TransferQueue's own backends give a field: tensors are nested even if their shapes agree."""
    if all(isinstance(row, torch.Tensor) for row in rows):
        if not any(row.ndim for row in rows):
            return torch.stack(rows)
        for layout in (torch.jagged, torch.strided):
            with contextlib.suppress(RuntimeError, TypeError):
                return torch.nested.as_nested_tensor(rows, layout=layout)
    return NonTensorStack(*(NonTensorData(row, batch_size=[]) for row in rows))


class _Samples:
    """Samples by index. Two clients that put the first fields of a sample at once make a record each, so
    reads join all records of an index, and changes go to all.
    """

    def __init__(self, run: _Run) -> None:
        self._run, self._owner = run, run.id in _started
        self._buffer = _started.pop(run.id) if self._owner else run.open()
        self._values = Values(run.allow_pickle, f"set backend.{_BACKEND}.allow_pickle to true")

    def _where(self, indexes: Iterable[int]) -> dict[str, Any]:
        return {_RUN: self._run.id, _INDEX: list(indexes)}

    def _scan(self, indexes: list[int], columns: Iterable[str] = ()) -> Iterable[Batch]:
        return self._buffer.scan(len(indexes), fields=[_INDEX, *columns], where=self._where(indexes))

    def put(self, indexes: list[int], columns: dict[str, list[Any]]) -> None:
        records: dict[int, dict[str, Any]] = {index: {} for index in indexes}
        for field, rows in columns.items():
            column = _column(field)
            for index, row in zip(indexes, rows, strict=True):
                records[index][column] = self._values.stored(row, field)
        known = {
            number: index
            for batch in self._scan(indexes)
            for number, index in zip(batch.ids.tolist(), batch[_INDEX].tolist(), strict=True)
        }
        changes = Batch.from_records([records[index] for index in known.values()])
        if new := sorted(records.keys() - known.values()):
            self._buffer.write([records[index] | {_INDEX: index, _RUN: self._run.id} for index in new])
        if known:
            self._buffer.update(list(known), changes)

    def get(self, indexes: list[int], fields: list[str]) -> dict[str, Any]:
        found: dict[int, dict[str, Any]] = {index: {} for index in indexes}
        for batch in self._scan(indexes, map(_column, fields)):
            for record in batch.records():
                found[record[_INDEX]] |= record
        columns = {}
        for field in fields:
            column = _column(field)
            if missing := [index for index in indexes if column not in found[index]]:
                raise RecordError(
                    f"{self._buffer!r} lacks {field!r} for {len(missing)} of {len(indexes)} samples, "
                    f"first for index {missing[0]}. They were cleared or evicted, another job started on "
                    "this buffer, or the checkpoint was saved with include_storage=False."
                )
            columns[field] = _stacked([self._values.restored(found[index][column]) for index in indexes])
        return columns

    def clear(self, indexes: list[int]) -> None:
        self._buffer.delete(ids_of(self._buffer, _INDEX, self._where(indexes)))

    def save(self, folder: str) -> None:
        self._buffer.snapshot(Path(folder, _SNAPSHOT))
        Path(folder, _SAVED_RUN).write_text(self._run.id)

    def load(self, folder: str) -> None:
        """Copies the records in, because other clients have this buffer open."""
        saved_run = Path(folder, _SAVED_RUN).read_text()
        with (
            tempfile.TemporaryDirectory() as scratch,
            rollstore.restore(Path(folder, _SNAPSHOT), Path(scratch, "saved.db")) as saved,
        ):
            self._buffer.delete(ids_of(self._buffer, _INDEX))
            for batch in saved.scan(_RECORDS_A_COPY, where={_RUN: saved_run}):
                self._buffer.write(batch.with_columns(**{_RUN: [self._run.id] * len(batch)}))

    def close(self) -> None:
        if self._owner and self._run.in_ray:
            self._owner = False
            rollstore.shutdown(self._buffer)
        self._buffer.close()


class _Manager(StorageManager):  # type: ignore[misc]
    def __init__(self, controller_info: Any, config: Any, zmq_context: Any = None) -> None:
        self._samples: _Samples | None = None
        super().__init__(controller_info, config, zmq_context)
        self._samples = _Samples(config["run"])

    @property
    def _open(self) -> _Samples:
        if self._samples is None:
            raise ConfigError("this client of TransferQueue is closed")
        return self._samples

    async def put_data(
        self, data: Any, metadata: Any, data_parser: Callable[[Any], Any] | None = None
    ) -> None:
        indexes = list(metadata.global_indexes)
        if data.batch_size[0] != len(indexes):
            raise RecordError(f"the data has {data.batch_size[0]} samples, and its metadata {len(indexes)}")
        schema, columns = extract_field_schema(data), dict(data.items())
        if data_parser:
            columns = data_parser(
                {
                    field: column
                    if torch.is_tensor(column) and not column.is_nested
                    else _rows(column, len(indexes))
                    for field, column in columns.items()
                }
            )
        rows = {field: _rows(columns[field], len(indexes)) for field in schema}
        await asyncio.to_thread(self._open.put, indexes, rows)
        await self.notify_data_update(metadata.partition_ids[0], indexes, schema)

    async def get_data(self, metadata: Any) -> Any:
        indexes = list(metadata.global_indexes)
        columns = await asyncio.to_thread(self._open.get, indexes, list(metadata.field_names))
        return TensorDict(columns, batch_size=len(indexes))

    async def clear_data(self, metadata: Any) -> None:
        if metadata.size:
            await asyncio.to_thread(self._open.clear, list(metadata.global_indexes))

    async def save_checkpoint(self, checkpoint_dir: str) -> None:
        await asyncio.to_thread(self._open.save, checkpoint_dir)

    async def load_checkpoint(self, checkpoint_dir: str) -> None:
        await asyncio.to_thread(self._open.load, checkpoint_dir)

    def close(self) -> None:
        samples, self._samples = self._samples, None
        super().close()
        if samples:
            samples.close()

    def __del__(self) -> None:
        # Stopping the actor calls Ray, which is not safe from the collector or as the interpreter ends.
        self._samples = None
        super().__del__()


StorageBootstrapProvider.register_provider(_BACKEND)(_start)
StorageManagerFactory.register(_BACKEND)(_Manager)
