"""Strategies of plugins, for a server that takes no pickles: a registered name and plain options."""

import contextlib
import inspect
from typing import Any

from rollstore._base.errors import ConfigError
from rollstore._base.names import build
from rollstore._extensions import registry
from rollstore._extensions.hooks import Manager

_HOOK = "rollstore_strategies"


class Plugins:
    """The installed ones, and those of a handle's or a server's own `hooks`."""

    def __init__(self, own: Manager | None) -> None:
        self._own = own
        self._names: dict[type, str] = {}

    def describe(self, strategy: Any) -> tuple[str, dict[str, Any]]:
        kind = type(strategy)
        if kind not in self._names:
            self._names[kind] = self._name_of(kind)
        arguments = [
            name
            for name, parameter in inspect.signature(kind).parameters.items()
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        ]
        lacking = [name for name in arguments if not hasattr(strategy, name)]
        if others := lacking or sorted(getattr(strategy, "__dict__", {}).keys() - set(arguments)):
            raise ConfigError(
                f"{kind.__name__} cannot go to a server, which builds it again from its arguments: "
                f"{others[0]!r} must be both an argument and an attribute, as in a dataclass"
            )
        return self._names[kind], {name: getattr(strategy, name) for name in arguments}

    def _name_of(self, kind: type) -> str:
        for manager in filter(None, (self._own, registry.installed_plugins()[0])):
            for name, offers in registry.offered(_HOOK, manager, {}).items():
                with contextlib.suppress(ConfigError):
                    if offers[0].load(name) is kind:
                        return name
        raise ConfigError(
            f"{kind.__name__} cannot go to a server, which runs no code that a client sends. A strategy can "
            f"go by name: register its class with the hook {_HOOK}, here and in the server"
        )

    def make(self, name: str, options: dict[str, Any]) -> Any:
        """The name is only ever looked up among the registered ones. It is never imported."""
        found = registry.find("strategy in the server", name, _HOOK, {}, self._own)
        return build({"class": found, "args": options}, "strategy")
