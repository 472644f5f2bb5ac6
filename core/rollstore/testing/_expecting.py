"""How a guarantee says that it is broken. These are not `assert`, which `python -O` would remove."""

import reprlib
import struct
import traceback
from typing import Any

import numpy as np

PATIENCE = 60.0
"""Seconds to wait for what should happen at once. Generous, since machines are loaded."""

_brief = reprlib.Repr()
_brief.maxlist = _brief.maxdict = 12
_brief.maxother = _brief.maxstring = 120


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
        raise Broken(f"{what}: expected {_brief.repr(expected)}, got {_brief.repr(got)}")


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
            raise Broken(f"the bits of {what}: expected {_brief.repr(expected)}, got {_brief.repr(got)}")
    elif isinstance(expected, float):
        expect(struct.pack("d", got) == struct.pack("d", expected), f"{what}: expected {expected}, got {got}")
    else:
        expect_equal(what, got, expected)
