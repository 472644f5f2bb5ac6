"""Counts any number of values in a fixed amount of memory."""

import math

import numpy as np

_KEPT_BINS = 1024


class Distribution:
    """Bins are as wide as a power of two, so that they merge exactly when the range grows."""

    def __init__(self) -> None:
        self.count = self.not_finite = 0
        self.low, self.high, self.mean = math.inf, -math.inf, 0.0
        self.whole = True
        self._width = 0.0  # until there are too many, each value has a bin of its own
        self._edges, self._counts = np.empty(0), np.empty(0)

    def add(self, values: np.ndarray) -> None:
        finite = values[np.isfinite(values)].astype(float)
        self.not_finite += len(values) - len(finite)
        if not len(finite):
            return
        before, self.count = self.count, self.count + len(finite)
        self.mean = self.mean * (before / self.count) + float((finite / self.count).sum())
        self.low, self.high = min(self.low, float(finite.min())), max(self.high, float(finite.max()))
        self.whole = self.whole and bool((finite == np.floor(finite)).all())
        self._edges = np.concatenate([self._edges, finite])
        self._counts = np.concatenate([self._counts, np.ones(len(finite))])
        self._edges, self._counts = self._merged(self._width)
        if len(self._edges) > _KEPT_BINS:
            self._width = self._width_for(_KEPT_BINS // 2)
            self._edges, self._counts = self._merged(self._width)

    def histogram(self, bins: int) -> tuple[np.ndarray, np.ndarray, float]:
        """The left edges and the counts of the filled bins, at most about this many, and their width."""
        width = 1.0 if self.low == self.high else max(self._width_for(bins), float(self.whole))
        return *self._merged(width), width

    def _width_for(self, bins: int) -> float:
        return math.ldexp(1, math.frexp(max(self.high / bins - self.low / bins, math.ulp(self.high)))[1])

    def _merged(self, width: float) -> tuple[np.ndarray, np.ndarray]:
        edges = self._edges // width * width if width else self._edges
        distinct, places = np.unique(edges, return_inverse=True)
        return distinct, np.bincount(places, self._counts)
