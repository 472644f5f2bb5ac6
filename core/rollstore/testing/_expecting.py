"""How a guarantee says that it is broken. These are not `assert`, which `python -O` would remove."""

import traceback
from typing import Any

import numpy as np

from rollstore.testing._differences import difference, difference_in_bits

PATIENCE = 60.0
"""Seconds to wait for what should happen at once. Generous, since machines are loaded."""


class Broken(AssertionError):
    """The storage does not keep the guarantee."""


class NotApplicable(Exception):
    """The storage does not claim the guarantee."""


def describe(error: Exception) -> str:
    """A broken guarantee speaks for itself. Any other error needs the place where it came from."""
    if isinstance(error, Broken):
        return str(error)
    return "".join(traceback.format_exception(error, limit=-6)).rstrip()


def expect(holds: object, complaint: str) -> None:
    if not holds:
        raise Broken(complaint)


def expect_equal(what: str, got: Any, expected: Any) -> None:
    if got != expected:
        raise Broken(f"{what}: {difference(got, expected)}")


def expect_identical(what: str, got: Any, expected: Any) -> None:
    """Types, dtypes, shapes and bits must all agree, at any depth."""
    expect_equal(f"the type of {what}", type(got), type(expected))
    if isinstance(expected, dict):
        expect_equal(f"the fields of {what}", sorted(got), sorted(expected))
        for name, value in expected.items():
            expect_identical(f"{what}[{name!r}]", got[name], value)
    elif isinstance(expected, list):
        expect_equal(f"the length of {what}", len(got), len(expected))
        for index, value in enumerate(expected):
            expect_identical(f"{what}[{index}]", got[index], value)
    elif isinstance(expected, np.ndarray | np.generic):
        expect_equal(
            f"the dtype and shape of {what}", (got.dtype, got.shape), (expected.dtype, expected.shape)
        )
        if got.tobytes() != expected.tobytes():
            raise Broken(f"the bits of {what}: {difference_in_bits(got, expected)}")
    elif isinstance(expected, float):
        expect_identical(what, np.float64(got), np.float64(expected))
    else:
        expect_equal(what, got, expected)
