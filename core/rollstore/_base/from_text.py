"""Reads numbers, sizes, truth values and choices from text, which is all that environment variables hold."""

import contextlib
import inspect
import re
import types
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec

from rollstore._base.errors import ConfigError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) ?([kmgtp]?)(b|ib|i|)", re.IGNORECASE)
_TRUTH = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)


def choice_for(text: str, choices: Iterable[Any]) -> str:
    """The choice that `text` spells in any letter case. Without exactly one, the text itself."""
    matches = [choice for choice in choices if isinstance(choice, str) and choice.lower() == text.lower()]
    return matches[0] if len(matches) == 1 else text


def from_text(name: str, value: Any, expected: Any) -> Any:
    """Text as the type `expected`. What does not fit stays as it is, for the caller to refuse.

    A whole number whose name ends in `bytes` may have a unit.
    """
    if not isinstance(value, str) or {str, Any} & set(kinds := _alternatives(expected)):
        return value
    text = value.strip()
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    if choice_for(text, choices) in choices:
        return choice_for(text, choices)
    if types.NoneType in kinds and text.lower() in ("none", "null"):
        return None
    if bool in kinds and text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    text = re.sub(r"(?<=\d)_(?=\d)", "", text)
    if int in kinds and name.endswith("bytes") and re.fullmatch(r"[\d.,]+ ?[a-zA-Z]+", text):
        return byte_count(name, text)
    for kind in (int, float):
        if kind in kinds:
            with contextlib.suppress(msgspec.ValidationError):
                return msgspec.convert(text, kind, strict=False)
    return value


def byte_count(name: str, text: str) -> int:
    size = _SIZE.fullmatch(text)
    # A bare "4G" is decimal to Kubernetes, and binary to Docker and Slurm.
    if not size or not size[3] or (not size[2] and size[3].lower() != "b"):
        raise ConfigError(
            f"{name} cannot be {text!r}: write a size such as '1.5GB' (powers of 1000) or '1.5GiB' (of 1024)"
        )
    base = 1024 if "i" in size[3].lower() else 1000
    return int(Decimal(size[1]) * base ** " kmgtp".index(size[2].lower()))


def arguments_from_text(factory: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Each text as the type of its parameter: the annotated one, or else that of the default."""
    if not any(isinstance(value, str) for value in arguments.values()):
        return dict(arguments)
    expected: dict[str, Any] = {
        name: type(parameter.default)
        for name, parameter in inspect.signature(factory).parameters.items()
        if isinstance(parameter.default, bool | int | float)
    }
    # A default of 0 does not rule out 0.5.
    expected |= {name: int | float for name, kind in expected.items() if kind is int}
    with contextlib.suppress(NameError, TypeError):  # annotations may name what is never imported
        expected |= get_type_hints(factory.__init__ if isinstance(factory, type) else factory)  # type: ignore[misc]
    return {name: from_text(name, value, expected.get(name, Any)) for name, value in arguments.items()}


def _alternatives(expected: Any) -> list[Any]:
    if get_origin(expected) is Annotated:
        return _alternatives(get_args(expected)[0])
    if get_origin(expected) in (Union, types.UnionType):
        return [kind for member in get_args(expected) for kind in _alternatives(member)]
    return [expected]
