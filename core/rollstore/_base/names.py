"""Turns names from users into objects, and wrong names into helpful errors."""

import difflib
import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rollstore._base.errors import ConfigError
from rollstore._base.from_text import arguments_from_text

_EXTRA_OF_MODULE = {
    "ray": "ray",
    "redis": "redis",
    "duckdb": "duckdb",
    "duckdb_sqlalchemy": "duckdb",
    "psycopg": "postgresql",
    "pymysql": "mysql",
    "s3fs": "s3",
    "pyarrow": "data",
    "h5py": "data",
    "lz4": "data",
    "PIL": "data",
    "av": "video",
    "google": "rlds",
    "google_crc32c": "rlds",
    "cryptography": "tls",
    "prometheus_client": "metrics",
    "hypothesis": "testing",
    "pytest": "testing",
    "gymnasium": "demo",
    "transformers": "demo-llm",
}


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is unknown, with the nearest known name or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    if nearest:
        return f"unknown {what} {name!r}: did you mean {nearest[0]!r}?"
    return f"unknown {what} {name!r}: choose from {', '.join(map(repr, names)) or 'none'}"


def load_failure(what: str, error: Exception) -> ConfigError:
    """Explain why `what` could not be imported, with the install command if an extra is missing."""
    module = error.name if isinstance(error, ImportError) else None
    extra = _EXTRA_OF_MODULE.get((module or "").partition(".")[0])
    if extra:
        # pip adds an extra to the Rollstore that is installed, so this works in any folder.
        return ConfigError(f'{what} needs the {extra} extra: pip install "rollstore[{extra}]"')
    return ConfigError(f"{what} could not be loaded: {type(error).__name__}: {error}")


def require(module: str, what: str) -> Any:
    """Import an optional module. If it is missing, raise a ConfigError that says how `what` gets it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise load_failure(what, error) from error


def import_object(reference: str, what: str) -> Any:
    """Load `package.module:Name`."""
    module, _, attributes = reference.partition(":")
    try:
        found = importlib.import_module(module)
        for attribute in filter(None, attributes.split(".")):
            found = getattr(found, attribute)
    except Exception as error:
        raise load_failure(what, error) from error
    return found


def check_arguments(factory: Callable[..., Any], arguments: Iterable[str], what: str) -> None:
    parameters = inspect.signature(factory).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for name in arguments:
        if name not in parameters:
            raise ConfigError(unknown(what, name, parameters))


def build(spec: Any, what: str, registered: Callable[[str], Any] | None = None) -> Any:
    """Make an object from a name, `package.module:Class`, a class or `{class, args}`; pass others on."""
    arguments: Any = {}
    if isinstance(spec, Mapping):
        for key in spec.keys() - {"class", "args"}:
            raise ConfigError(unknown(f"{what} key", key, ["class", "args"]))
        spec, arguments = spec.get("class"), spec.get("args") or {}
        if spec is None or not isinstance(arguments, Mapping):
            raise ConfigError(f"a {what} is given as {{class: 'package.module:Class', args: {{...}}}}")
    if isinstance(spec, str):
        spec = registered(spec) if registered and ":" not in spec else import_object(spec, f"{what} {spec!r}")
    if not isinstance(spec, type):
        return spec
    check_arguments(spec, arguments, f"{spec.__name__} argument")
    try:
        return spec(**arguments_from_text(spec, arguments))
    except TypeError as error:
        raise ConfigError(f"{what} {spec.__name__}: {error}") from error
