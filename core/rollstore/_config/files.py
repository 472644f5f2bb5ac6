"""Reads settings from YAML, TOML and JSON files."""

import io
import json
import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollstore._base.errors import ConfigError

CONFIG_SUFFIXES = (".yaml", ".yml", ".toml")
"""Endings that can only mean a config file; a `.json` path may be a JSONL buffer."""

_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")


def load_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a YAML, TOML or JSON file into a plain dict.

    In values, `${NAME}` and `${NAME:-default}` stand for environment variables, and `$${` for `${`.
    """
    file = Path(path).expanduser()
    parse = _PARSERS.get(file.suffix.lower())
    if parse is None:
        raise ConfigError(f"{file}: a config file ends in {', '.join(_PARSERS)}")
    try:
        settings = parse(_text(file.read_bytes()))
        if not isinstance(settings, dict) or not settings:  # an empty file must not open a buffer in memory
            raise ValueError("expected a mapping of settings")
        return {key: _expand(value, str(key)) for key, value in settings.items()}
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file}: {error}") from None


def _text(data: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8: save the file as UTF-8") from None


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"{key!r} is given twice")
        result[key] = value
    return result


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_without_repeats)


def _parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            _without_repeats([(key.value, None) for key, _ in node.value if isinstance(key.value, str)])
            return super().construct_mapping(node, deep)

    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, which may hold a password.
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{line}{error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".toml": tomllib.loads,
    ".json": _parse_json,
}


def _expand(value: Any, where: str) -> Any:
    def substitute(match: re.Match[str]) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        if name not in os.environ and default is None:
            raise ValueError(f"{where} needs the environment variable {name}, which is not set")
        return os.environ.get(name) or default or ""

    if isinstance(value, dict):
        return {key: _expand(item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, where) for item in value]
    return _VARIABLE.sub(substitute, value) if isinstance(value, str) else value
