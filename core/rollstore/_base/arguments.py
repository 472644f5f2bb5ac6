"""Checks of the numbers and names that callers pass."""

import math
import operator
from numbers import Real
from typing import Any

from rollstore._base.errors import ConfigError


def whole_number(name: str, value: Any, least: int = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not least <= number < 2**62:
        raise ConfigError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return number


def real_number(name: str, value: Any, most: float = math.inf) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= most or math.isinf(value):
        bounds = "of at least 0" if math.isinf(most) else f"from 0 to {most:g}"
        raise ConfigError(f"{name} must be a finite number {bounds}, got {value!r}")
    return float(value)


def field_name(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{name} must be the name of an indexed field, got {value!r}")
    return value


def seconds_to_wait(timeout: Any) -> float:
    return math.inf if timeout is None or timeout == math.inf else real_number("timeout", timeout)
