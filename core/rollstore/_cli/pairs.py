"""Settings that are typed as NAME=VALUE."""

from collections.abc import Sequence
from typing import Any

from rollstore._base.errors import ConfigError
from rollstore._base.secrets import redact
from rollstore._config.variables import refuse_unresolved

_LISTS = ("subscriptions", "required_fields", "indexed")


def settings_in(pairs: Sequence[str] | None) -> dict[str, Any]:
    """Values stay text until each setting's type converts them, so that a name such as `on` stays a name."""
    settings: dict[str, Any] = {}
    for pair in pairs or ():
        name, _, text = (part.strip() for part in pair.partition("="))
        name = name.replace("-", "_")
        if not name or not text or name in settings:
            raise ConfigError(
                f"give each setting once, as NAME=VALUE or for its default NAME=none, not {redact(pair)!r}"
            )
        settings[name] = _value(name, text)
        refuse_unresolved(name, settings[name])
    return settings


def _value(name: str, text: str) -> Any:
    import yaml

    if text.lower() in ("none", "null"):
        return None
    if not text.startswith(("[", "{")):
        return [item.strip() for item in text.split(",") if item.strip()] if name in _LISTS else text
    try:
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        raise ConfigError(
            f"{name} is not a list such as [a, b] or a mapping such as {{trainer: [reward]}}: put the whole "
            "setting in quotes, and also any item that has brackets of its own"
        ) from None
