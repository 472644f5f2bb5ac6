"""From a config to a running engine."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from rollstore._base.errors import ConfigError, FullError, RollstoreError, UnfinishedRestoreError
from rollstore._base.from_text import arguments_from_text
from rollstore._base.logs import logger
from rollstore._base.names import check_arguments
from rollstore._config.config import StorageConfig, device_of, limits_of, stored_settings
from rollstore._config.shares import refuse_other_division
from rollstore._engine import commands, snapshots
from rollstore._engine.local import LocalEngine
from rollstore._engine.logged import LoggedReplica
from rollstore._engine.private import PrivateReplica
from rollstore._engine.replica import Replica
from rollstore._engine.session import Session
from rollstore._engine.set_aside import FirstOfEachReason
from rollstore._engine.timers import Timers
from rollstore._engine.writing import write_entry
from rollstore._format import entries
from rollstore._format.codec import MOST_RECORDS
from rollstore._format.settings import Settings
from rollstore._records.column_set import ColumnSet
from rollstore._records.sizes import measure
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Caller
from rollstore._storage.chunk import content_of

BackendFactory = Callable[..., Backend]


def open_backend(config: StorageConfig, factory: BackendFactory) -> tuple[Backend, Caller]:
    path = config.path or ""
    caller = Caller(path, config.name, config.options)
    for name in config.options.keys() & {"path", "name", "create"}:
        raise ConfigError(f"{name!r} is a setting, not one of the options")
    check_arguments(factory, config.options, f"{config.storage_type} option")
    options = arguments_from_text(factory, config.options)
    return caller.call_once(lambda: factory(path, config.name, create=config.create, **options)), caller


def open_replica(
    config: StorageConfig,
    factory: BackendFactory,
    clock: Callable[[], float] | None = None,
    served: bool = False,
) -> Replica:
    """With a `clock` of its own, all of that clock's time counts as watched."""
    device = device_of(config, served)
    backend, caller = open_backend(config, factory)
    private = backend.sharing == "private"
    timers = Timers(clock or time.monotonic, always_watching=clock is not None or (private and not served))
    if private:
        return PrivateReplica(backend, caller, timers, served, device)
    return LoggedReplica(backend, caller, timers, served, config.cache_bytes)


def open_engine(
    config: StorageConfig,
    factory: BackendFactory,
    snapshot: str | None = None,
    clock: Callable[[], float] | None = None,
) -> LocalEngine:
    """With a `clock` of its own, the caller also sends the heartbeats."""
    check_on_their_own(stored_settings(config))
    if snapshot is not None:
        snapshots.check(snapshot, stored_settings(config))
    replica = open_replica(config, factory, clock)
    session = Session(replica, replica.does_io and not clock, label=config.label or "")
    engine = LocalEngine(session, config.seed, limits_of(config))
    replica.timers.own_handle = engine.session.handle
    try:
        join_buffer(engine, config, snapshot)
    except BaseException:
        with contextlib.suppress(RollstoreError):
            engine.close()
        raise
    return engine


def check_on_their_own(settings: dict[str, Any]) -> None:
    """Refuse, before any file is made, what is wrong whatever the stored settings are."""
    Settings().changed(
        {"on_full": "evict", "subscriptions": (*(settings.get("wait_for") or ()), "")} | settings
    )


def join_buffer(engine: LocalEngine, config: StorageConfig, snapshot: snapshots.Place | None) -> None:
    """Restore or create the buffer, or else check the config against its stored settings."""
    session, replica, given = engine.session, engine.replica, stored_settings(config)
    if snapshot is not None:
        snapshots.restore(session, engine.reading, snapshot, given)
        if given:
            engine.execute(commands.Reconfigure(given))
    with session:
        replica.sync()
        replica.on_set_aside[session.handle] = FirstOfEachReason(session.name, logger.warning)  # from now on
        before = session.sequence
        if not replica.state.revision:
            _create(session, config)
        for name, value in given.items():
            if value != (stored := getattr(replica.state.settings, name)):
                raise ConfigError(
                    f"{config.name!r} is stored with {name}={stored!r}, but opened with {name}={value!r}: "
                    "leave the setting out, or change it with reconfigure"
                )
        if replica.does_io:
            _log_unlogged(engine, is_new=session.sequence > before)
        if not config.create and session.sequence > before:
            session.only_looks()


def _create(session: Session, config: StorageConfig) -> None:
    backend, caller = session.replica.backend, session.replica.caller
    if not config.wrap_in_ray:
        refuse_other_division(config.name, 1, caller.call(backend.names))
    if not config.create and session.replica.state.uploads:
        raise UnfinishedRestoreError(
            f"there is no buffer {caller.label}: a restore or copy has not finished there. "
            "If it has stopped, run it again or destroy what it left"
        )
    if not config.create and caller.call_once(lambda: next(backend.unlogged(), None)) is None:
        raise no_such_buffer(backend, caller)
    session.commit(entries.Configure(0, Settings().changed(stored_settings(config))))


def no_such_buffer(backend: Backend, caller: Caller) -> ConfigError:
    names = sorted(set(caller.call(backend.names)) - {backend.name})
    others = f"the buffers there are {', '.join(map(repr, names))}" if names else "there are no buffers there"
    return ConfigError(f"there is no buffer {caller.label}: {others}")


def _log_unlogged(engine: LocalEngine, is_new: bool) -> None:
    """Take in the records that other software has put in the storage."""
    replica, caller = engine.replica, engine.replica.caller
    found = caller.call_once(replica.backend.unlogged)
    while labelled := caller.call_once(next, found, None):
        label, chunk = labelled
        batch, key = content_of(chunk), f"\0unlogged {label}"
        if isinstance(batch, ColumnSet) and len(batch) and key not in replica.state.recent_keys:
            entry = write_entry(batch, measure(batch, engine.limits), replica.state.settings, key, False)
            if len(batch) > MOST_RECORDS:
                raise ConfigError(f"{caller.label}: a chunk may hold {MOST_RECORDS:,} records at most")
            entry.chunks = [len(batch)]
            if not isinstance(replica.append(engine.session.header(entry), [chunk]), tuple):
                problem = (
                    f"{caller.label} cannot take in the records that are already in the storage: "
                    "they do not fit, or the stream has ended. It keeps its settings: to change them, open "
                    "it without any and call reconfigure. The next opening takes in the rest"
                )
                if is_new:
                    raise FullError(problem)
                logger.warning("%s", problem)  # an error would lock out whoever could make room
                return
