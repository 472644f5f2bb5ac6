"""What an operator does to a buffer that others use. Whatever would lose records is confirmed first."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from rollstore._api.handle import Handle
from rollstore._base.errors import ConfigError, CorruptionError, UnfinishedRestoreError
from rollstore._base.from_text import choice_for
from rollstore._base.names import unknown
from rollstore._base.secrets import redact
from rollstore._config.config import StorageConfig
from rollstore._config.settings import STORED, checked
from rollstore._engine import commands, operating
from rollstore._engine.opening import open_backend
from rollstore._extensions.hooks import Hooks, Manager
from rollstore._extensions.registry import find_backend
from rollstore._format.settings import Settings
from rollstore._format.state.dropping import ASIDE_REASONS, AsideReason
from rollstore._sockets.connecting import is_served

Confirm = Callable[[str], None]
"""Gets a sentence that says what would be lost, and raises unless the user agrees."""

_USE_OF_BOUND = {"capacity": "size", "max_bytes": "bytes", "max_groups": "groups"}


def plugins_of(config: StorageConfig) -> Manager | None:
    return Hooks(config.hooks, config.name).manager if config.hooks else None


def without_stored_settings(config: StorageConfig) -> StorageConfig:
    """A config file that no longer agrees with the buffer must not lock its operator out."""
    inherited: dict[str, Any] = dict.fromkeys(STORED)
    return dataclasses.replace(config, create=False, **inherited)


@contextlib.contextmanager
def existing(config: StorageConfig) -> Iterator[Handle]:
    with contextlib.closing(Handle(without_stored_settings(config))) as handle:
        yield handle


def place_of(config: StorageConfig) -> str:
    where = f"at {redact(config.path)}" if config.path else "in Ray" if config.wrap_in_ray else "in memory"
    return f"{config.name!r} {where}"


def in_words(count: int) -> str:
    return "1 record" if count == 1 else f"{count:,} records"


def stats_of(handle: Handle) -> dict[str, Any]:
    return handle.engine.execute(commands.Stats())


def destroy(config: StorageConfig, confirm: Confirm) -> None:
    try:
        handle = Handle(without_stored_settings(config))
    except (CorruptionError, UnfinishedRestoreError) as error:
        if is_served(config) or config.wrap_in_ray:
            raise type(error)(f"{error}. To destroy it, give its storage's own URL or file") from None
        confirm(f"This removes {place_of(config)}, which cannot be opened: {error}.")
        factory = find_backend(config.storage_type or "", plugins_of(config))
        backend, caller = open_backend(without_stored_settings(config), factory)
        try:
            caller.call_once(backend.destroy)
        finally:
            caller.call_once(backend.close)
        return
    with contextlib.closing(handle):
        size = handle.engine.execute(commands.Size())
        confirm(f"This removes {place_of(config)} and its {in_words(size)} for good.")
        handle.engine.destroy()


def configure(handle: Handle, changes: Mapping[str, Any], confirm: Confirm) -> None:
    stats, changes = stats_of(handle), checked(changes)
    old = msgspec.convert(stats["settings"], Settings)
    if losses := list(_losses(stats, old, old.changed(changes))):
        confirm(" ".join(losses))
    handle.engine.execute(commands.Reconfigure(changes))


def _losses(stats: dict[str, Any], old: Settings, new: Settings) -> Iterator[str]:
    for name in sorted(set(old.subscriptions) - set(new.subscriptions)):
        yield f"This removes the subscription {name!r}, its marks, and the records that only it needs."
    if old.keep_consumed and not new.keep_consumed:
        yield "This removes the records that every subscription has acknowledged."
    for name, use in _USE_OF_BOUND.items():
        bound = getattr(new, name)
        has_changed = (bound, new.on_full) != (getattr(old, name), old.on_full)
        may_evict = bound and has_changed and (new.on_full == "evict" or new.keep_consumed)
        if may_evict and (stats[use] > bound or "shards" in stats):  # one shard may be over its share
            yield f"With {name}={bound} records may be evicted at once: the buffer has {stats[use]:,}."


def set_aside_reasons(handle: Handle, only: str | None = None) -> dict[int, AsideReason]:
    """By id, oldest first."""
    if only is not None and (only := choice_for(only, ASIDE_REASONS)) not in ASIDE_REASONS:
        raise ConfigError(unknown("reason", only, ASIDE_REASONS))
    found = (
        (each, reason)
        for reason in ASIDE_REASONS
        if only in (None, reason)
        for each in handle.engine.execute(operating.ListSetAsideIds(reason=reason)).tolist()
    )
    return dict(sorted(found))


def _set_aside_ids(handle: Handle, chosen: Sequence[int] | None) -> np.ndarray:
    """All of them, oldest first, or else the chosen ones, which must all be set aside."""
    ids = handle.engine.execute(operating.ListSetAsideIds())
    if chosen is None:
        return ids
    if others := sorted(set(chosen) - set(ids.tolist())):
        shown = ", ".join(map(str, others[:10])) + ", ..." * (len(others) > 10)
        raise ConfigError(
            f"these ids are not set aside in {handle.config.name!r}: {shown}. Nothing was changed"
        )
    return np.array(sorted(set(chosen)), np.int64)


def requeue_set_aside(handle: Handle, chosen: Sequence[int] | None) -> int:
    ids = _set_aside_ids(handle, chosen)
    return handle.engine.execute(commands.Requeue(ids)) if len(ids) else 0


def delete_set_aside(handle: Handle, chosen: Sequence[int] | None, confirm: Confirm) -> int:
    if not len(ids := _set_aside_ids(handle, chosen)):
        return 0
    confirm(f"This removes {in_words(len(ids))} from {place_of(handle.config)}, for every subscription.")
    return handle.engine.execute(operating.DeleteSetAside(ids))


def release_client(handle: Handle, label_or_id: str, confirm: Confirm) -> int:
    """Free all that the clients with this label hold. Returns how many records they had leased."""
    everyone = stats_of(handle)["clients"]
    if not (clients := [each for each in everyone if label_or_id in (each["label"], each["id"])]):
        raise ConfigError(unknown("client", label_or_id, {each["label"] for each in everyone}))

    def held(kind: str) -> int:
        return sum(each["records"] for client in clients for each in client[kind])

    leased, writes = held("leases"), any(client["writers"] for client in clients)
    who = repr(label_or_id) if len(clients) == 1 else f"the {len(clients):,} clients called {label_or_id!r}"
    confirm(
        f"This treats {who} as dead: the delivery of {in_words(leased)} fails, and reserved room for "
        f"{held('reservations'):,} is freed."
        + " If no other writer is left, readers get WriterLostError."
        * writes
    )
    for client in clients:
        handle.engine.execute(operating.ReleaseClient(int(client["id"], 16)))
    return leased


def release_leases(handle: Handle, subscription: str, confirm: Confirm) -> int:
    """Void the leases of one subscription. Returns how many records are unread again."""
    subscriptions = stats_of(handle)["subscriptions"]
    if subscription not in subscriptions:
        raise ConfigError(unknown("subscription", subscription, subscriptions))
    if not (leased := subscriptions[subscription]["leased"]):
        return 0
    confirm(f"This takes {in_words(leased)} from the readers of {subscription!r}, alive or not.")
    return handle.engine.execute(commands.Rewind(None, subscription, None))


def release_mark(handle: Handle, name: str, confirm: Confirm) -> int:
    """Forget a mark. Returns how many records it kept."""
    marks = stats_of(handle)["marks"]
    if name not in marks:
        raise ConfigError(unknown("mark", name, marks))
    kept: int = marks[name]["records"]
    confirm(f"This removes the mark {name!r}, which keeps {in_words(kept)}. Nobody can rewind to it then.")
    handle.engine.execute(commands.Unmark(name))
    return kept
