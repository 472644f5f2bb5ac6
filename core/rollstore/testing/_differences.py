"""Says how two values differ, briefly however large they are."""

import reprlib
from typing import Any

import numpy as np

_AROUND = 12  # bytes or characters shown on each side of a difference
_WHOLE = 60  # characters up to which a value is shown whole

_brief = reprlib.Repr()
_brief.maxlist = _brief.maxdict = _brief.maxset = 12
_brief.maxother = _brief.maxstring = 120


def difference(got: Any, expected: Any) -> str:
    """For values that are not equal: their lengths, and the first place at which they differ."""
    shown_got, shown_expected = _brief.repr(got), _brief.repr(expected)
    both = f"expected {shown_expected}, got {shown_got}"
    if type(got) is not type(expected):
        return f"expected {_with_type(expected)}, got {_with_type(got)}"
    if isinstance(expected, str | bytes | list | tuple):
        is_short = max(len(shown_got), len(shown_expected)) <= _WHOLE and "..." not in both
        if is_short and shown_got != shown_expected and len(got) == len(expected):
            return both
        return _in_sequences(got, expected)
    if isinstance(expected, dict) and got.keys() == expected.keys():
        key = next(key for key in expected if got[key] != expected[key])
        return f"at [{key!r}]: {difference(got[key], expected[key])}"
    if isinstance(expected, dict | set):
        missing, extra = set(expected) - set(got), set(got) - set(expected)
        return f"{_lengths(got, expected)}; missing {_brief.repr([*missing])}, extra {_brief.repr([*extra])}"
    return both if shown_got != shown_expected else f"got a value that prints as {got!r}, but is not equal"


def difference_in_bits(got: np.ndarray | np.generic, expected: np.ndarray | np.generic) -> str:
    """For arrays of one dtype and shape. The bytes are shown too, since all NaNs print alike."""
    at = _first_unequal_byte(got.tobytes(), expected.tobytes()) // expected.itemsize
    one, other = (np.ravel(each)[at : at + 1] for each in (expected, got))
    return (
        f"first difference at element {at:,} of {expected.size:,}: "
        f"expected {one[0]} (bytes {one.tobytes().hex()}), got {other[0]} (bytes {other.tobytes().hex()})"
    )


def _with_type(value: Any) -> str:
    return f"{_brief.repr(value)} ({type(value).__name__})"


def _lengths(got: Any, expected: Any) -> str:
    unit = "bytes" if isinstance(got, bytes) else "characters" if isinstance(got, str) else "items"
    return f"expected {len(expected):,} {unit}, got {len(got):,}"


def _first_unequal_byte(one: bytes, other: bytes) -> int:
    shared = min(len(one), len(other))
    unequal = np.frombuffer(one, np.uint8, shared) != np.frombuffer(other, np.uint8, shared)
    return int(unequal.argmax()) if unequal.any() else shared


def _in_sequences(got: Any, expected: Any) -> str:
    shared = min(len(got), len(expected))
    if isinstance(expected, bytes):
        at = _first_unequal_byte(got, expected)
    else:
        at = next((index for index in range(shared) if got[index] != expected[index]), shared)
    if isinstance(expected, str | bytes):
        window = slice(max(at - _AROUND, 0), at + _AROUND)
        there = f"from {window.start:,} on, expected {expected[window]!r}, got {got[window]!r}"
    elif at < shared:
        there = difference(got[at], expected[at])
    elif at < len(expected):
        there = f"{_brief.repr(expected[at])} is missing"
    else:
        there = f"{_brief.repr(got[at])} should not be there"
    return f"{_lengths(got, expected)}; first difference at [{at}]: {there}"
