"""The hooks that plugins may implement, and the calling of one handle's hooks."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pluggy

from rollstore._base.errors import ConfigError, RecordError
from rollstore._base.logs import logger
from rollstore._base.names import build, unknown
from rollstore._batches.batch import Batch, batch_of, columns_of
from rollstore._records.column_set import ColumnSet

hookimpl = pluggy.HookimplMarker("rollstore")
_hookspec = pluggy.HookspecMarker("rollstore")


class HookSpecs:
    """Implement any of these, with any of their arguments, on a module or an object.

    The first six work in installed plugins (entry-point group `rollstore.plugins`). The last four work
    only in the `hooks` setting, so that installing a package never changes anyone's records.
    """

    @_hookspec
    def rollstore_backends(self) -> Mapping[str, Any]:
        """Backend classes, or their `package.module:Class`, by `storage_type`."""
        raise NotImplementedError

    @_hookspec
    def rollstore_strategies(self) -> Mapping[str, Any]:
        """Strategy classes, or their `package.module:Class`, by name."""
        raise NotImplementedError

    @_hookspec
    def rollstore_units(self) -> Mapping[str, Any]:
        """Unit classes, or their `package.module:Class`, by name."""
        raise NotImplementedError

    @_hookspec
    def rollstore_formats(self) -> Mapping[str, Any]:
        """File formats for import and export, or their `package.module:Name`, by name."""
        raise NotImplementedError

    @_hookspec
    def rollstore_commands(self, app: Any) -> None:
        """Add commands to the Typer application."""

    @_hookspec
    def rollstore_preview(self, source: str, name: str | None, count: int) -> list[dict[str, Any]] | None:
        """For `head` on what is no buffer: its first entries, as `--json` prints them, or None."""

    @_hookspec
    def rollstore_before_write(self, name: str, batch: Batch) -> Batch | None:
        """Return the batch to write in its place, or None to keep it; raise to reject the whole write.

        Hooks run in the order of the setting. `select` and `with_columns` keep the metadata.
        """

    @_hookspec
    def rollstore_after_write(self, name: str, batch: Batch) -> None:
        """Observe stored records. An observer gets a copy, and what it raises is only logged."""

    @_hookspec
    def rollstore_after_read(self, name: str, batch: Batch) -> None:
        """Observe what a lease, take, sample or scan gives."""

    @_hookspec
    def rollstore_after_evict(self, name: str, ids: np.ndarray) -> None:
        """Observe the records that this handle's write evicted."""


_HOOK_NAMES = [name for name in vars(HookSpecs) if name.startswith("rollstore_")]
_RECORD_HOOKS = [name for name in _HOOK_NAMES if name.startswith(("rollstore_before_", "rollstore_after_"))]


def _never_awaited(hook: str) -> ConfigError:
    return ConfigError(
        f"{hook} is async, and nothing would await it. Write it with `def`: it can hand work to your "
        "event loop with asyncio.run_coroutine_threadsafe"
    )


class Manager(pluggy.PluginManager):
    def __init__(self) -> None:
        super().__init__("rollstore")
        self.add_hookspecs(HookSpecs)

    def parse_hookimpl_opts(self, plugin: Any, name: str) -> Any:
        # The prefix is enough: a forgotten decorator would switch a hook off in silence.
        found = super().parse_hookimpl_opts(plugin, name)
        if found is None and name.startswith("rollstore_") and callable(getattr(plugin, name)):
            return {}
        return found

    def add(self, plugin: Any, label: str) -> None:
        names = [name for name in dir(plugin) if self.parse_hookimpl_opts(plugin, name) is not None]
        if not names:
            raise ConfigError(f"{label} implements no hook: they are {', '.join(_HOOK_NAMES)}")
        for name in names:
            function = getattr(plugin, name)
            if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
                raise _never_awaited(f"{label}: {name}")
        try:
            self.register(plugin, label)
            for caller in self.get_hookcallers(plugin) or []:
                if caller.name not in _HOOK_NAMES:
                    raise ConfigError(unknown("hook", caller.name, _HOOK_NAMES))
        except (pluggy.PluginValidationError, ValueError) as error:
            if self.has_plugin(label):
                self.unregister(name=label)
            raise ConfigError(f"{label}: {error}") from None


class Hooks:
    def __init__(self, specs: Iterable[Any], name: str) -> None:
        self._name = name
        self.manager = Manager()
        plugins = [build(spec, "hook") for spec in specs]
        for index, plugin in reversed(list(enumerate(plugins))):  # pluggy calls the last one first
            self.manager.add(plugin, f"hooks[{index}] ({type(plugin).__name__})")
        self._calls = {hook: getattr(self.manager.hook, hook).get_hookimpls()[::-1] for hook in _HOOK_NAMES}
        for hook in _RECORD_HOOKS:
            for each in self._calls[hook]:
                if inspect.isgeneratorfunction(each.function):
                    raise ConfigError(f"{each.plugin_name}: {hook} has a yield, so its body would never run")
        self.edits_writes = bool(self._calls["rollstore_before_write"])
        self.watches_evictions = bool(self._calls["rollstore_after_evict"])

    def _call(self, implementation: Any, **arguments: Any) -> Any:
        arguments["name"] = self._name
        result = implementation.function(*(arguments[name] for name in implementation.argnames))
        if inspect.iscoroutine(result):  # a decorator can hide that a function is async
            result.close()
            raise _never_awaited(f"{implementation.plugin_name}: {result.__name__}")
        return result

    def before_write(self, records: ColumnSet) -> ColumnSet:
        batch = batch_of(records.copy())  # a hook that edits in place must not reach the caller's arrays
        for implementation in self._calls["rollstore_before_write"]:
            changed = self._call(implementation, batch=batch) if len(batch) else None
            if changed is not None and not isinstance(changed, Batch):
                kind = type(changed).__name__
                raise RecordError(
                    f"{implementation.plugin_name} returned a {kind}, not a Batch. Nothing was written."
                )
            batch = batch if changed is None else changed
        return columns_of(batch)

    def after_write(self, batch: ColumnSet, ids: np.ndarray) -> None:
        if self._calls["rollstore_after_write"] and len(ids) == len(batch):
            stored = batch.with_columns(batch.columns)
            stored.meta.ids = ids
            self._observe("rollstore_after_write", stored)

    def after_read(self, batch: ColumnSet) -> None:
        self._observe("rollstore_after_read", batch)

    def after_evict(self, ids: np.ndarray) -> None:
        self._observe("rollstore_after_evict", ids)

    def _observe(self, hook: str, subject: ColumnSet | np.ndarray) -> None:
        for implementation in self._calls[hook] if len(subject) else ():
            copy = batch_of(subject.copy()) if isinstance(subject, ColumnSet) else subject.copy()
            try:
                self._call(implementation, batch=copy, ids=copy)
            except Exception:
                logger.exception("%s failed in %s", implementation.plugin_name, hook)
