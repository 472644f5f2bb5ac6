"""Shares out units by their lengths: evenly among ranks, or into pieces that fit a budget."""

import heapq
import itertools
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from rollstore._base.errors import ConfigError

_MOST_TRADES_PER_PART = 8


def parse_budget(given: Any) -> dict[str, float]:
    """For each field, the most that its lengths may add up to."""
    if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) for name in given):
        raise ConfigError(
            f"a budget maps fields to their total length, as in {{'tokens': 8192}}, got {given!r}"
        )
    for name, most in given.items():
        if isinstance(most, bool) or not isinstance(most, Real) or not 0 < float(most) < math.inf:
            raise ConfigError(f"the budget for {name!r} must be a finite number above 0, got {most!r}")
    return {str(name): float(most) for name, most in given.items()}


def balanced(lengths: np.ndarray, parts: int) -> np.ndarray:
    """The part of each unit. The longest go first, each to the lightest part, and then parts trade units."""
    owners = np.empty(len(lengths), np.int64)
    lightest = [(0.0, 0, part) for part in range(parts)]  # the count keeps units of no length spread out
    for unit in np.argsort(-lengths, kind="stable").tolist():
        total, count, part = lightest[0]
        owners[unit] = part
        heapq.heapreplace(lightest, (total + lengths.item(unit), count + 1, part))
    for _ in range(_MOST_TRADES_PER_PART * parts if len(lengths) > parts else 0):
        if not _trade(lengths, owners, parts):
            break
    return owners


def _trade(lengths: np.ndarray, owners: np.ndarray, parts: int) -> bool:
    """Swap a unit of the heaviest part for a shorter one of another, if both parts then weigh less."""
    totals = np.bincount(owners, lengths, parts)
    heaviest = totals.argmax()
    own = np.flatnonzero(owners == heaviest)
    if not len(own):
        return False
    own = own[np.argsort(lengths[own], kind="stable")]
    gaps = totals[heaviest] - totals[owners]
    # For each unit, the two of the heaviest part that come nearest to closing half of the gap.
    above = lengths[own].searchsorted(lengths + gaps / 2)
    partners = own[np.clip([above - 1, above], 0, len(own) - 1)]
    moved = lengths[partners] - lengths
    gains = np.minimum(moved, gaps - moved)
    side, unit = np.unravel_index(gains.argmax(), gains.shape)
    if gains[side, unit] <= 0:
        return False
    owners[partners[side, unit]], owners[unit] = owners[unit], heaviest
    return True


def cuts(lengths: np.ndarray, limits: np.ndarray, offsets: np.ndarray) -> list[int]:
    """Where each piece starts, and where the last ends. `lengths` is [records, fields].

    A piece ends between units. Only a unit that does not fit by itself is cut between its records.
    """
    before = np.concatenate([np.zeros((1, len(limits))), lengths.cumsum(axis=0)])

    def fits(start: int, stop: int) -> bool:
        return bool((before[stop] - before[start] <= limits).all())

    starts = [0]
    for first, end in itertools.pairwise(offsets.tolist()):
        for start, stop in itertools.pairwise([first, end] if fits(first, end) else range(first, end + 1)):
            if start > starts[-1] and not fits(starts[-1], stop):
                starts.append(start)
    return [*starts, len(lengths)] if len(lengths) else []
