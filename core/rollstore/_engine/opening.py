"""From a config to a running engine."""

import contextlib
import time
from collections.abc import Callable

from rollstore._base.errors import ConfigError, FullError, RollstoreError
from rollstore._base.names import check_arguments
from rollstore._base.waiting import logger
from rollstore._batches import intake
from rollstore._batches.batch import Batch
from rollstore._config.config import StorageConfig, limits_of, stored_settings
from rollstore._config.shares import refuse_other_division
from rollstore._engine import snapshots
from rollstore._engine.local import LocalEngine
from rollstore._engine.logged import LoggedReplica
from rollstore._engine.private import PrivateReplica
from rollstore._engine.replica import Replica
from rollstore._engine.session import Session
from rollstore._engine.writing import write_entry
from rollstore._format import entries
from rollstore._format.codec import MOST_RECORDS
from rollstore._format.settings import Settings
from rollstore._storage.backend import Backend
from rollstore._storage.caller import Storage

BackendFactory = Callable[..., Backend]


def open_replica(config: StorageConfig, factory: BackendFactory, clock: Callable[[], float]) -> Replica:
    path = config.path or ""
    storage = Storage(path, config.name, config.options)
    for name in config.options.keys() & {"path", "name", "create"}:
        raise ConfigError(f"{name!r} is a setting, not one of the options")
    check_arguments(factory, config.options, f"{config.storage_type} option")
    backend = storage.call_once(lambda: factory(path, config.name, create=config.create, **config.options))
    if backend.sharing == "private":
        return PrivateReplica(backend, clock)
    return LoggedReplica(backend, storage, config.cache_bytes, clock)


def open_engine(
    config: StorageConfig,
    factory: BackendFactory,
    snapshot: str | None = None,
    clock: Callable[[], float] | None = None,
) -> LocalEngine:
    """With a `clock` of its own, the caller also sends the heartbeats."""
    _check_on_their_own(config)
    replica = open_replica(config, factory, clock or time.monotonic)
    engine = LocalEngine(Session(replica, replica.does_io and not clock), config.seed, limits_of(config))
    try:
        if snapshot is not None:
            snapshots.restore(engine.session, engine.reading, snapshot)
            if changes := stored_settings(config):
                engine.reconfigure(changes)
        join_buffer(engine.session, config)
    except BaseException:
        with contextlib.suppress(RollstoreError):
            engine.close()
        raise
    return engine


def _check_on_their_own(config: StorageConfig) -> None:
    """Refuse, before any file is made, what is wrong whatever the stored settings are."""
    given = stored_settings(config)
    Settings().changed({"on_full": "evict"} | given)


def join_buffer(session: Session, config: StorageConfig) -> None:
    """Create the buffer, or check the config against its stored settings."""
    replica, given = session.replica, stored_settings(config)
    with session:
        replica.sync()
        before = session.number
        if not replica.state.revision:
            if not config.wrap_in_ray and isinstance(replica, LoggedReplica):
                refuse_other_division(config.name, 1, replica.storage.call(replica.backend.names))
            if not config.create and not _has_unlogged(replica):
                raise no_such_buffer(replica, config)
            session.commit(entries.Configure(0, Settings().changed(given)))
        for name, value in given.items():
            if value != (stored := getattr(replica.state.settings, name)):
                raise ConfigError(
                    f"{config.name!r} is stored with {name}={stored!r}, but opened with {name}={value!r}: "
                    "leave the setting out, or change it with reconfigure"
                )
        if isinstance(replica, LoggedReplica):
            _log_unlogged(session, replica, config, is_new=session.number > before)
        if not config.create:
            session.opening_entries = session.number if session.number > before else 0


def _has_unlogged(replica: Replica) -> bool:
    if not isinstance(replica, LoggedReplica):
        return False
    return replica.storage.call_once(lambda: next(replica.backend.unlogged(), None)) is not None


def no_such_buffer(replica: Replica, config: StorageConfig) -> ConfigError:
    storage = Storage(config.path or "", config.name, config.options)
    names = sorted(set(storage.call(replica.backend.names)) - {config.name})
    others = f"the buffers there are {', '.join(map(repr, names))}" if names else "there are no buffers there"
    return ConfigError(f"there is no buffer {storage.label}: {others}")


def _log_unlogged(session: Session, replica: LoggedReplica, config: StorageConfig, is_new: bool) -> None:
    found = replica.storage.call_once(replica.backend.unlogged)
    while labelled := replica.storage.call_once(next, found, None):
        label, chunk = labelled
        batch, key = chunk._content, f"\0unlogged {label}"
        if isinstance(batch, Batch) and len(batch) and key not in replica.state.recent_keys:
            entry = write_entry(
                batch, intake.measure(batch, limits_of(config)), replica.state.settings, key, False
            )
            if len(batch) > MOST_RECORDS:
                raise ConfigError(
                    f"{replica.storage.label}: a chunk may hold {MOST_RECORDS:,} records at most"
                )
            entry.chunks = [len(batch)]
            if not isinstance(replica.append(session.header(entry), [chunk]), tuple):
                problem = (
                    f"{replica.storage.label} cannot take in the records that are already in the storage: "
                    "they do not fit, or the stream has ended. It keeps its settings: to change them, open "
                    "it without any and call reconfigure. The next opening takes in the rest"
                )
                if is_new:
                    raise FullError(problem)
                logger.warning("%s", problem)  # an error would lock out whoever could make room
                return
