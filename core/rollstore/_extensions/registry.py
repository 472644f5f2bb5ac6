"""Finds backends, strategies and formats by name. A plugin is imported only when it is needed."""

import functools
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, NamedTuple

from rollstore._base.errors import ConfigError
from rollstore._base.from_text import choice_for
from rollstore._base.names import import_object, load_failure, unknown
from rollstore._extensions.hooks import Manager
from rollstore._storage.backend import Backend


class Offer(NamedTuple):
    source: str
    target: Any  # the object, or its "package.module:Name"

    def load(self, what: str) -> Any:
        return import_object(self.target, what) if isinstance(self.target, str) else self.target


Offers = dict[str, list[Offer]]


def _entry_points(group: str) -> Offers:
    offers: Offers = {}
    for point in entry_points(group=group):
        offers.setdefault(point.name, []).append(Offer(point.dist.name if point.dist else "?", point.value))
    return offers


@functools.cache
def backend_entry_points() -> Offers:
    return _entry_points("rollstore.backends")


@functools.cache
def installed_plugins() -> tuple[Manager, dict[str, str]]:
    """The plugins that load, and why each of the others does not."""
    manager, failures = Manager(), {}
    for name, offers in _entry_points("rollstore.plugins").items():
        label = f"plugin {name!r}"
        try:
            manager.add(only(offers, label).load(label), label)
        except ConfigError as error:
            failures[name] = str(error)
    return manager, failures


def only(offers: list[Offer], what: str) -> Offer:
    if any(offer.target != offers[0].target for offer in offers):
        raise ConfigError(f"{what} is offered by both {offers[0].source} and {offers[-1].source}: remove one")
    return offers[0]


def offered(hook: str, manager: Manager, failures: dict[str, str] | None = None) -> Offers:
    """What the plugins register through a hook. With `failures`, one that raises is noted there instead."""
    offers: Offers = {}
    for implementation in getattr(manager.hook, hook).get_hookimpls():
        try:
            for name, target in implementation.function().items():
                offers.setdefault(name, []).append(Offer(implementation.plugin_name, target))
        except Exception as error:
            failure = load_failure(implementation.plugin_name, error)
            if failures is None:
                raise failure from error
            failures[implementation.plugin_name] = str(failure)
    return offers


def merged(first: Offers, second: Offers) -> Offers:
    return {name: first.get(name, []) + second.get(name, []) for name in first | second}


def find(what: str, name: str, hook: str, known: Offers, own: Manager | None) -> Any:
    offers = merged(known, offered(hook, own)) if own else known
    if name not in offers:
        manager, failures = installed_plugins()
        offers = merged(offers, offered(hook, manager, failures))
        name = choice_for(name, offers)
        if name not in offers:
            raise ConfigError(" ".join([unknown(what, name, offers), *(f"({f})" for f in failures.values())]))
    return only(offers[name], f"{what} {name!r}").load(f"{what} {name!r}")


def checked_backend(found: Any, storage_type: str) -> Callable[..., Backend]:
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise ConfigError(f"storage_type {storage_type!r} is not a subclass of rollstore.Backend")
    return found


def find_backend(storage_type: str, own: Manager | None = None) -> Callable[..., Backend]:
    if ":" in storage_type:
        found = import_object(storage_type, f"storage_type {storage_type!r}")
    else:
        found = find("storage_type", storage_type, "rollstore_backends", backend_entry_points(), own)
    return checked_backend(found, storage_type)
