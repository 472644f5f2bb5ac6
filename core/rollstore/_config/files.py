"""Reads settings from YAML, TOML and JSON files."""

import contextlib
import io
import json
import os
import re
import tomllib
import unicodedata
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from rollstore._base.errors import ConfigError
from rollstore._config.variables import expanded

CONFIG_SUFFIXES = (".yaml", ".yml", ".toml")
"""Endings that can only mean a config file; a `.json` path may be a JSONL buffer."""

_LARGEST_JSON = 1 << 20


def load_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a YAML, TOML or JSON file into a plain dict.

    In values, `${NAME}` and `${NAME:-default}` stand for environment variables, and `$${` for `${`.
    """
    file = Path(path).expanduser()
    parse = _PARSERS.get(file.suffix.lower())
    if parse is None:
        raise ConfigError(f"{file}: a config file ends in {', '.join(_PARSERS)}")
    text = ""
    try:
        text = _text(file.read_bytes())
        settings = parse(text)
        if not isinstance(settings, dict) or not settings:  # an empty file must not open a buffer in memory
            raise ValueError("expected a mapping of settings")
        result: dict[str, Any] = expanded(settings)
        return result
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file}: {error}{_unseen_character_in(text)}") from None


def _unseen_character_in(text: str) -> str:
    """Text that was pasted from a web page looks right, and the parser's complaint makes no sense."""
    found = re.search("[\u00a0\u200b\u202f\u3000]", text)
    if not found:
        return ""
    line = text.count("\n", 0, found.start()) + 1
    return f". Line {line} has an invisible {unicodedata.name(found[0]).lower()}: retype it"


def is_json_config(path: str, names: Collection[str], stored: Collection[str]) -> bool:
    """Whether a `.json` file is meant to hold the settings `names`, even if it is broken, and not records."""
    file = Path(path).expanduser()
    if any(os.path.exists(file.parent / f"{dot}{file.name}.rollstore") for dot in ("", ".")):
        return False
    try:
        data = file.read_bytes() if file.stat().st_size < _LARGEST_JSON else b""
    except (OSError, ValueError):
        return False
    text = data.decode(json.detect_encoding(data), errors="replace").strip()
    first, second, *_ = [*filter(str.strip, text.split("\n")), "", ""]
    keys = _keys_in(first)
    if keys is None:  # so it is no JSONL
        has_setting = re.search(rf"""\b({"|".join(names)})["'\u201d]?\s*[:=]""", text, re.IGNORECASE)
        return bool(has_setting) and not text.startswith("[")
    has_only_settings = keys <= set(names) and bool(keys & set(stored))
    return _keys_in(second) is None and (has_only_settings or bool(keys & {"path", "storage_type"}))


def _keys_in(line: str) -> set[str] | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(content := json.loads(line), dict):
            return set(content)
    return None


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
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{error}. JSON takes no comments, no single quotes and no comma at the end"
        ) from None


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
