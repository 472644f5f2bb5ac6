"""What `Buffer` and `AsyncBuffer` share: checking arguments, running hooks, and surviving a fork."""

import contextlib
import dataclasses
import functools
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollstore._api.reads import make_read
from rollstore._base.arguments import real_number, seconds_to_wait, whole_number
from rollstore._base.errors import BackendError, ConfigError, LeaseLostError, RollstoreError
from rollstore._base.secrets import redact
from rollstore._base.waiting import logger
from rollstore._batches import intake
from rollstore._batches.batch import Batch
from rollstore._config.config import StorageConfig, limits_of
from rollstore._engine.interface import Engine, Reason, Steps
from rollstore._engine.opening import open_engine
from rollstore._extensions.hooks import Hooks
from rollstore._extensions.registry import find_backend
from rollstore._format import settings as _settings
from rollstore._ray import open_remote_engine, with_namespace
from rollstore._records.fields import cast_fields


class Prepared(NamedTuple):
    """A write that has passed the checks and the hooks."""

    batch: Batch
    sizes: np.ndarray


@dataclasses.dataclass(eq=False)
class Delivery:
    engine: Engine
    token: Any
    batch: Batch
    ended: str | None = None


class Handle:
    def __init__(
        self, config: StorageConfig, snapshot: str | None = None, engine: Engine | None = None
    ) -> None:
        self.config = config = with_namespace(config) if config.wrap_in_ray else config
        self.limits = limits_of(config)
        self.hooks = Hooks(config.hooks, config.name) if config.hooks else None
        self.engine = engine or self._open_engine(snapshot)
        self._shared_path = self.engine.shared_path
        if self._shared_path is not None:
            # Another handle inherits the stored settings, which may have been reconfigured by then.
            inherited: dict[str, Any] = dict.fromkeys(_settings.STORED)
            self.config = dataclasses.replace(config, path=self._shared_path, create=False, **inherited)
        _handles.add(self)

    def _open_engine(self, snapshot: str | None = None) -> Engine:
        engine: Engine
        if self.config.wrap_in_ray:
            engine = open_remote_engine(self.config, snapshot)
        else:
            factory = find_backend(self.config.storage_type or "", self.hooks.manager if self.hooks else None)
            engine = open_engine(self.config, factory, snapshot)
        if self.hooks and self.hooks.watches_evictions:
            engine.evictions()
        return engine

    @functools.cached_property
    def engine(self) -> Engine:
        """Reached only in a forked child, which becomes a handle of its own."""
        self.config_for_another("used in a forked process")
        return self._open_engine()

    def config_for_another(self, how: str) -> StorageConfig:
        if self._shared_path is None:
            raise ConfigError(
                f"a {self.config.storage_type!r} buffer lives in the handle that opened it, so it cannot be "
                f"{how}: use shared storage such as sqlite:///buffer.db, or wrap_in_ray=True"
            )
        return self.config

    def __repr__(self) -> str:
        return f"{self.config.name!r} on {redact(self.config.path) or self.config.storage_type}"

    def prepare(
        self, data: Any, priority: Any, version: Any, group: Any, size: Any, episode: Any
    ) -> Prepared:
        batch = intake.to_batch(data, self.limits)
        intake.attach_metadata(batch, priority, version, group, size, episode)
        if self.hooks:
            batch = intake.ready_to_write(self.hooks.before_write(batch))
        if declared := self.engine.settings.fields:
            batch = cast_fields(batch, declared)
        return Prepared(batch, intake.measure(batch, self.limits) if batch._length else _NO_IDS)

    def write(self, prepared: Prepared, key: Any, timeout: float | None) -> Steps[np.ndarray]:
        seconds = seconds_to_wait(timeout)
        if not prepared.batch._length:
            return _NO_IDS.copy()
        ids = yield from self.engine.write(
            *prepared, None if key is None else intake.plain_key("key", key), seconds
        )
        if self.hooks:
            self.hooks.after_write(prepared.batch, ids)
            if self.hooks.watches_evictions:
                self.hooks.after_evict(self.engine.evictions())
        return ids

    def observed(self, batch: Batch) -> Batch:
        if self.hooks:
            self.hooks.after_read(batch)
        return batch

    def sample(
        self, n: int, strategy: Any, unit: Any, min_version: Any, timeout: float | None, seed: Any
    ) -> Steps[Batch]:
        read = make_read(n, strategy, unit, min_version, self.hooks)
        if seed is not None:
            read = read._replace(seed=whole_number("seed", seed, least=0))
        return self.observed((yield from self.engine.sample(read, seconds_to_wait(timeout))))

    def lease(
        self,
        n: int,
        strategy: Any,
        unit: Any,
        subscription: str,
        min_version: Any,
        partial: bool,
        timeout: Any,
    ) -> Steps[Delivery]:
        read = make_read(n, strategy, unit, min_version, self.hooks)
        if read.unit._leased_as is None:
            raise ConfigError(f"{read.unit!r} cannot be leased, because its units overlap: use sample")
        engine, read = self.engine, read._replace(subscription=subscription, partial=bool(partial))
        token, batch = yield from engine.lease(read, seconds_to_wait(timeout))
        return Delivery(engine, token, self.observed(batch))

    def _is_open(self, delivery: Delivery, wanted: str) -> bool:
        if delivery.engine is not self.engine:
            raise ConfigError("a lease can be settled only through the handle that took it")
        if delivery.ended not in (None, wanted):
            raise LeaseLostError(f"this lease was already {delivery.ended}")
        return delivery.ended is None

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        pending = [each for each in dict.fromkeys(deliveries) if self._is_open(each, "acknowledged")]
        if tokens := [each.token for each in pending if each.token is not None]:
            self.engine.ack(tokens)
        for delivery in pending:
            delivery.ended = "acknowledged"

    def give_back(self, delivery: Delivery, reason: Reason, delay: float = 0) -> None:
        seconds = real_number("delay", delay)
        if self._is_open(delivery, "requeued") and delivery.token is not None:
            self.engine.give_back(delivery.token, reason, seconds)
        delivery.ended = "requeued"

    def ack_or_let_go(self, delivery: Delivery) -> None:
        """For a lease that nobody will come back to, which heartbeats must not keep alive."""
        try:
            self.ack([delivery])
        except BaseException:
            if delivery.ended is None and delivery.token is not None:
                with contextlib.suppress(RollstoreError):
                    self.engine.give_back(delivery.token, "requeued", 0)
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

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        checked = intake.record_ids(ids)
        self.engine.update_priorities(checked, intake.finite_priorities(priorities, len(checked)))

    def close(self) -> None:
        if "engine" in vars(self):
            self.engine.close()


_NO_IDS = np.empty(0, np.int64)
_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()
_parents_engines: list[Engine] = []


def _detach_from_parent() -> None:
    # Kept alive, since closing an inherited connection would also end it for the parent.
    _parents_engines.extend(vars(handle).pop("engine") for handle in _handles if "engine" in vars(handle))


os.register_at_fork(after_in_child=_detach_from_parent)
