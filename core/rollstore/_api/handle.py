"""What `Buffer` and `AsyncBuffer` share: checking arguments, running hooks, and surviving a fork."""

import contextlib
import dataclasses
import functools
import os
import signal
import socket
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rollstore._api.changes import change_of
from rollstore._api.continuity import Continuity, Remember
from rollstore._api.reads import field_names
from rollstore._base import signals
from rollstore._base.arguments import real_number, seconds_to_wait, whole_number
from rollstore._base.errors import BackendError, ConfigError, LeaseLostError, RecordError, RollstoreError
from rollstore._base.logs import logger
from rollstore._base.names import unknown
from rollstore._base.secrets import redact
from rollstore._base.waiting import Steps, run
from rollstore._batches import blocks, device_intake, intake
from rollstore._batches.batch import Batch, batch_of, columns_of
from rollstore._batches.intake import WriteOptions
from rollstore._batches.per_record import TupleKeys
from rollstore._config.config import StorageConfig, device_of, limits_of
from rollstore._config.settings import STORED
from rollstore._engine import commands
from rollstore._engine.interface import Change, Engine, Reason
from rollstore._engine.metrics import Measure, flattened
from rollstore._engine.opening import open_engine
from rollstore._extensions.hooks import Hooks
from rollstore._extensions.registry import find_backend
from rollstore._format.state.dropping import ASIDE_REASONS
from rollstore._ray.joining import open_remote_engine, with_namespace
from rollstore._records.column_set import ColumnSet
from rollstore._records.fields import cast_fields
from rollstore._records.sizes import measure
from rollstore._selection.pickers import ByMass
from rollstore._selection.read import Read
from rollstore._sockets import connecting

_NO_IDS = np.empty(0, np.int64)


class Prepared(NamedTuple):
    """A write that has passed the checks and the hooks."""

    batch: ColumnSet
    sizes: np.ndarray
    when_accepted: Sequence[Remember] = ()

    def accept(self) -> None:
        for remember in self.when_accepted:
            remember()


@dataclasses.dataclass(eq=False)
class Delivery:
    """A lease as its handle knows it."""

    engine: Engine
    lease: Any
    batch: Batch
    ids: np.ndarray | None  # apart from the batch, whose arrays its reader may change
    ended: str | None = None


class Handle:
    def __init__(
        self, config: StorageConfig, snapshot: str | None = None, engine: Engine | None = None
    ) -> None:
        in_ray = config.wrap_in_ray and not connecting.is_served(config)  # which refuses it
        self._device = device_of(config)
        self.config = config = with_namespace(config) if in_ray else config
        self.limits = limits_of(config)
        self.hooks = Hooks(config.hooks, config.name) if config.hooks else None
        self._continuity, self._samples_by_mass = Continuity(), False
        self._tuple_keys = TupleKeys()
        self._read_seconds = self._write_seconds = 0.0
        self.engine = engine or self._open_engine(snapshot)
        self._shared_path = self.engine.shared_path
        if self._shared_path is not None:
            # Another handle inherits the stored settings, which may have been reconfigured by then.
            inherited: dict[str, Any] = dict.fromkeys(STORED)
            self.config = dataclasses.replace(config, path=self._shared_path, create=False, **inherited)
        _handles.add(self)

    def _open_engine(self, snapshot: str | None = None) -> Engine:
        engine: Engine
        plugins = self.hooks.manager if self.hooks else None
        # The default stays out of `self.config`, so that a copy in another process gets a label of its own.
        config = dataclasses.replace(
            self.config, label=self.config.label or f"{socket.gethostname()}:{os.getpid()}"
        )
        if connecting.is_served(config):
            engine = connecting.open_engine(config, snapshot, plugins)
        elif config.wrap_in_ray:
            engine = open_remote_engine(config, snapshot)
        else:
            engine = open_engine(config, find_backend(config.storage_type or "", plugins), snapshot)
        if self.hooks and self.hooks.watches_evictions:
            engine.execute(commands.ListEvictions())
        return engine

    @functools.cached_property
    def engine(self) -> Engine:
        """Reached only in a forked child, which becomes a handle of its own."""
        self.config_for_another("used in a forked process")
        self._continuity = Continuity()
        return self._open_engine()

    def config_for_another(self, how: str) -> StorageConfig:
        if self._shared_path is None:
            raise ConfigError(
                f"a {self.config.storage_type!r} buffer lives in the handle that opened it, so it cannot be "
                f"{how}: use shared storage such as sqlite:///buffer.db, rollstore.serve, or wrap_in_ray=True"
            )
        return self.config

    def __repr__(self) -> str:
        return f"{self.config.name!r} on {redact(self.config.path) or self.config.storage_type}"

    def prepare(self, data: Any, options: WriteOptions) -> Prepared:
        when_accepted = []
        if self._device is None:
            batch = intake.to_columns(data, self.limits, not self.engine.stacks_as_it_sends)
        else:
            batch = device_intake.to_columns(data, self.limits)
        if isinstance(options.episode, tuple):
            options = msgspec.structs.replace(
                options, episode=self._tuple_keys.spread(options.episode, batch)
            )
        intake.attach_metadata(batch, options)
        if isinstance(data, Batch) and options.episode is not None:
            blocks.refuse_one_key(columns_of(data), batch)
        if self.hooks and self.hooks.edits_writes:
            if batch.meta.episode_keys is not None and batch.meta.steps is None:
                when_accepted.append(self._continuity.number(batch))
            batch = intake.ready_to_write(self.hooks.before_write(batch))
        if batch.meta.steps is not None:
            when_accepted.append(self._continuity.find_breaks(batch))
        if self._samples_by_mass and batch.meta.priorities is not None:
            _refuse_negative(batch.metadata("priorities"))
        if declared := self.engine.settings.fields:
            batch = cast_fields(batch, declared, self.limits)
        return Prepared(batch, measure(batch, self.limits) if batch.length else _NO_IDS, when_accepted)

    def write(self, prepared: Prepared, key: Any, timeout: float | None) -> Steps[np.ndarray]:
        seconds, (batch, sizes, _) = seconds_to_wait(timeout), prepared
        if not batch.length:
            prepared.accept()
            return _NO_IDS.copy()
        key, began = None if key is None else intake.plain_key("key", key), time.monotonic()
        try:
            ids = yield from self.engine.write(batch, sizes, key, seconds)
        finally:
            self._write_seconds += time.monotonic() - began
        prepared.accept()
        if self.hooks:
            self.hooks.after_write(batch, ids)
            if self.hooks.watches_evictions:
                self.hooks.after_evict(self.engine.execute(commands.ListEvictions()))
        return ids

    def observed(self, records: ColumnSet) -> Batch:
        records.device = self._device
        if self.hooks:
            self.hooks.after_read(records)
        return batch_of(records)

    def read(self, read: Read, timeout: float | None) -> Steps[Delivery]:
        self._samples_by_mass |= type(read.picker) is ByMass
        engine, finish = self.engine, read.finish
        if finish is not None:
            read = msgspec.structs.replace(read, finish=None)
        began = time.monotonic()
        try:
            lease, records = yield from engine.read(read, seconds_to_wait(timeout))
        finally:
            self._read_seconds += time.monotonic() - began
        ids = None if lease is None else records.metadata("ids").copy()
        if finish is not None:
            try:
                records = finish(records)
            except BaseException:
                self.give_back_unseen(Delivery(engine, lease, batch_of(records), ids))
                raise
        return Delivery(engine, lease, self.observed(records), ids)

    def sample(self, read: Read, timeout: float | None) -> Batch:
        if timeout is not None:
            seconds_to_wait(timeout)
        self._samples_by_mass |= type(read.picker) is ByMass
        records = self.engine.sample_at_once(read) if read.finish is None else None
        return run(self.read(read, timeout)).batch if records is None else self.observed(records)

    def take(self, read: Read, timeout: float | None) -> Batch:
        """Interrupted before the acknowledgement, it gives the records back. After it, it returns them
        first.
        """
        while True:
            delivery = run(self.read(read, timeout), self.give_back_unseen)
            taken = False
            try:
                signals.defer()
                try:
                    taken = self.ack_taken(delivery)
                finally:
                    late_signals = signals.resume_after_return()
            except BaseException as error:
                if not taken:
                    self.give_back_unseen(delivery)
                if not taken or not isinstance(error, KeyboardInterrupt):
                    raise
                late_signals = [signals.on_return(signal.SIGINT)]
            del late_signals  # their handlers run at the next call, which is not one of ours if we return now
            if taken:
                return delivery.batch

    def _is_open(self, delivery: Delivery, wanted: str) -> bool:
        if delivery.engine is not self.engine:
            raise ConfigError("a lease can be settled only through the handle that took it")
        if delivery.ended not in (None, wanted):
            raise LeaseLostError(f"this lease was already {delivery.ended}")
        return delivery.ended is None

    def _change(self, delivery: Delivery, update: Any, version: Any) -> Change | None:
        if update is None:
            if version is not None:
                raise ConfigError("version is that of the values in an update, so it needs update=")
            return None
        if delivery.ended is not None:  # a repeat without an update is harmless, but this one would be lost
            raise LeaseLostError(f"this lease was already {delivery.ended}, so nothing was updated")
        return change_of(_NO_IDS if delivery.ids is None else delivery.ids, update, self.limits, version)

    def ack(self, deliveries: Sequence[Delivery], update: Any = None, version: Any = None) -> None:
        """An update is for the one delivery."""
        change = self._change(deliveries[0], update, version) if deliveries else None
        with signals.deferred:
            pending = [each for each in dict.fromkeys(deliveries) if self._is_open(each, "acknowledged")]
            if leases := [each.lease for each in pending if each.lease is not None]:
                self.engine.ack(leases, change)
            for delivery in pending:
                delivery.ended = "acknowledged"

    def give_back(
        self, delivery: Delivery, reason: Reason, delay: float = 0, update: Any = None, version: Any = None
    ) -> None:
        seconds = real_number("delay", delay)
        change = self._change(delivery, update, version)
        with signals.deferred:
            if self._is_open(delivery, "requeued") and delivery.lease is not None:
                self.engine.give_back(delivery.lease, reason, seconds, change)
            delivery.ended = "requeued"

    def give_back_unseen(self, delivery: Delivery) -> None:
        """For a call that was interrupted or cancelled. Its own error must not be replaced."""
        with contextlib.suppress(RollstoreError):
            self.give_back(delivery, "unseen")

    def ack_or_let_go(self, delivery: Delivery) -> None:
        """For a lease that nobody will come back to, which heartbeats must not keep alive."""
        try:
            self.ack([delivery])
        except BaseException:
            if delivery.ended is None and delivery.lease is not None:
                with contextlib.suppress(RollstoreError):
                    self.engine.give_back(delivery.lease, "requeued", 0)
            raise

    def ack_taken(self, delivery: Delivery) -> bool:
        """False if the lease was lost first. The caller has not seen it, so it can simply take again."""
        try:
            self.ack_or_let_go(delivery)
        except LeaseLostError:
            return False
        except BackendError as error:  # the ack may have landed, so raising could lose the batch
            logger.warning("Records that were taken may be delivered again: %s", error)
        return True

    def get(self, ids: Any, fields: Any) -> Batch:
        return self.observed(
            self.engine.execute(commands.Fetch(intake.record_ids(ids), True, field_names(fields)))
        )

    def update(self, ids: Any, columns: Any) -> int:
        change = change_of(ids, columns, self.limits)
        return 0 if change is None else self.engine.execute(commands.Update(change))

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        if self.engine.prioritize_at_once(ids, priorities):
            return
        checked, values = intake.ids_with_priorities(ids, priorities)
        if self._samples_by_mass:
            _refuse_negative(values)
        self.engine.execute(commands.UpdatePriorities(checked, values))

    def set_aside(self, reason: Any, fields: Any) -> Batch:
        if reason is not None and reason not in ASIDE_REASONS:
            raise ConfigError(unknown("reason", reason, ASIDE_REASONS))
        return batch_of(self.engine.execute(commands.ListSetAside(reason, field_names(fields))))

    def metrics(self, version: Any) -> dict[str, float]:
        version = None if version is None else whole_number("version", version, least=0)
        own = {"handle_read_seconds": self._read_seconds, "handle_write_seconds": self._write_seconds}
        return flattened(self.engine.execute(Measure()), version) | own

    def close(self) -> None:
        if "engine" in vars(self):
            self.engine.close()


def _refuse_negative(priorities: np.ndarray) -> None:
    if np.count_nonzero(negative := priorities < 0):
        index = negative.argmax()
        raise RecordError(
            f"record {index}: the priority {priorities[index]:g} is negative, and this handle samples by "
            "Prioritized, which needs at least 0: take the absolute value. Nothing was changed."
        )


_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()
_parents_engines: list[Engine] = []


def _detach_from_parent() -> None:
    # Kept alive, since closing an inherited connection would also end it for the parent.
    _parents_engines.extend(vars(handle).pop("engine") for handle in _handles if "engine" in vars(handle))


os.register_at_fork(after_in_child=_detach_from_parent)
