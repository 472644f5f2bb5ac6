"""`${...}` in settings: environment variables in files, and OmegaConf's interpolations in its objects."""

import contextlib
import operator
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rollstore._base.errors import ConfigError
from rollstore._base.secrets import is_secret

# An escape, a variable, or any other "${".
_VARIABLE = re.compile(r"(\$\$\{)|\$\{(\w+)(?::-((?:(?!\$\{)[^}])*))?\}|\$\{")
_UNRESOLVED = re.compile(r"\$\{.*\}")


class _Meant(str):
    """Text whose `${` is no variable: it was escaped, or was in a variable's value."""


def expanded(value: Any, where: str = "") -> Any:
    """A file's content with the values of its environment variables. Raises ValueError."""

    def substitute(match: re.Match[str]) -> str:
        escape, name, default = match.groups()
        if escape:
            return "${"
        if name is None:
            raise ValueError(
                f"{where} has a ${{...}} that is neither ${{NAME}} nor ${{NAME:-default}}. Load a file with "
                "OmegaConf's interpolations through OmegaConf.load, and write $${ for a plain ${"
            )
        if name not in os.environ and default is None:
            raise ValueError(f"{where} needs the environment variable {name}, which is not set")
        return os.environ.get(name) or default or ""

    if isinstance(value, dict):
        result = {
            expanded(key, where or "a key"): expanded(item, f"{where}.{key}" if where else str(key))
            for key, item in value.items()
        }
        if len(result) < len(value):
            raise ValueError(f"variables make two keys equal in {where or 'the settings'}")
        return result
    if isinstance(value, list):
        return [expanded(item, where) for item in value]
    if not isinstance(value, str):
        return value
    text = _VARIABLE.sub(substitute, value)
    return _Meant(text) if "${" in text else text


def refuse_unresolved(where: str, value: Any) -> None:
    """A `${...}` that nothing has replaced would become the name of a file or of a buffer."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if type(value) is dict:
        for key, item in value.items():
            if not is_secret(key):
                refuse_unresolved(f"{where}.{key}", item)
    elif isinstance(value, list | tuple):
        for item in value:
            refuse_unresolved(where, item)
    elif type(value) is str and _UNRESOLVED.search(value):
        raise ConfigError(
            f"{where} has an unresolved ${{...}}. Variables are replaced in config files and in OmegaConf "
            "objects, so pass one of those. If the text is meant as it is, put it in a StorageConfig"
        )


def given_in(settings: Mapping[str, Any], overridden: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that no keyword overrides. Those that one does may be missing or unresolvable."""
    if not _is_omegaconf(settings):
        return {name: value for name, value in settings.items() if name not in overridden}
    with _resolving():
        values = {name: plain(settings[name]) for name in settings if name not in overridden}
    return {name: _as_meant(value) for name, value in values.items()}


def _as_meant(value: Any) -> Any:
    return _with_each(value, lambda item: _Meant(item) if isinstance(item, str) else item)


def plain(value: Any) -> Any:
    """The value with dicts and lists in place of OmegaConf's objects, and their interpolations resolved."""

    def plain_item(item: Any) -> Any:
        if _is_omegaconf(item):
            with _resolving():
                return plain(
                    sys.modules["omegaconf"].OmegaConf.to_container(item, resolve=True, throw_on_missing=True)
                )
        return str(item) if type(item) is _Meant else item

    return _with_each(value, plain_item)


def _with_each(value: Any, change: Callable[[Any], Any]) -> Any:
    """A container in which nothing changes is not copied: a hook's argument may be a list that it fills."""
    if type(value) not in (dict, list, tuple):
        return change(value)
    items = list(value.items() if type(value) is dict else value)
    changed = [_with_each(item, change) for item in items]
    return value if all(map(operator.is_, items, changed)) else type(value)(changed)


def _is_omegaconf(value: Any) -> bool:
    omegaconf = sys.modules.get("omegaconf")  # whoever has such an object has imported it
    return omegaconf is not None and isinstance(value, omegaconf.Container)


@contextlib.contextmanager
def _resolving() -> Iterator[None]:
    try:
        yield
    except sys.modules["omegaconf"].errors.OmegaConfBaseException as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"{error.full_key or 'the config'} cannot be resolved: {reason}") from None
