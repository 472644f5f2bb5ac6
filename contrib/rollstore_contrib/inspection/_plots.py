"""Small SVG charts. They hold only numbers; a caption may hold users' text, and is escaped."""

import html
import math
import sys

import numpy as np

from rollstore_contrib.inspection._distribution import Distribution

_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 344, 10, 150
_BINS = 48
_LARGEST = sys.float_info.max


@np.errstate(over="ignore")
def histogram(title: str, values: Distribution) -> str:
    notes = [f"{values.not_finite:,} NaN or infinite"] if values.not_finite else []
    if not values.count:
        return _figure(title, notes, "") if notes else ""
    edges, counts, width = values.histogram(_BINS)
    exact = values.low == values.high or (values.whole and width == 1)  # each bar stands for one value
    if values.low == values.high:
        edges = np.array([values.low])
        notes.insert(0, f"all are {_number(values.low)}")
    else:
        notes.insert(0, f"mean {_number(values.mean)}, from {_number(values.low)} to {_number(values.high)}")
    lefts = edges - exact * width / 2
    x = _Axis(lefts[0] - width, lefts[-1] + 2 * width, _LEFT, _RIGHT, values.whole)
    y = _Axis(0, counts.max(), _BOTTOM, _TOP, whole=True)
    bars = []
    for edge, left, count in zip(edges, lefts, counts, strict=True):
        span = _number(edge) if exact else f"{_number(edge)} to below {_number(edge + width)}"
        height = max(_BOTTOM - y(count), 1.5)  # one outlier among millions still shows
        bars.append(
            f'<rect x="{x(left):.1f}" y="{_BOTTOM - height:.1f}" height="{height:.1f}" '
            f'width="{max(x(left + width) - x(left) - 1, 1):.1f}"><title>{span}: {count:,.0f}</title></rect>'
        )
    return _figure(title, [f"{values.count:,} values", *notes], _chart(x, y, "".join(bars)))


def line(title: str, note: str, xs: np.ndarray, ys: np.ndarray) -> str:
    if len(xs) < 2 or not np.isfinite(ys).all():
        return ""
    x, y = _Axis(xs[0], xs[-1], _LEFT, _RIGHT, True), _Axis(ys.min(), ys.max(), _BOTTOM, _TOP, False)
    points = " ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in zip(xs, ys, strict=True))
    return _figure(title, [note], _chart(x, y, f'<polyline points="{points}"/>'))


class _Axis:
    def __init__(self, low: float, high: float, start: int, end: int, whole: bool) -> None:
        low, high = max(float(low), -_LARGEST), min(float(high), _LARGEST)
        margin = max(abs(low) / 4, 1) if high / 2 - low / 2 <= abs(low) * 1e-15 + 1e-300 else 0
        self._low, self._high = max(low - margin, -_LARGEST), min(high + margin, _LARGEST)
        self._start, self._end, self._whole = start, end, whole

    def __call__(self, value: float) -> float:
        value = min(max(value, self._low), self._high)
        share = (value / 2 - self._low / 2) / (self._high / 2 - self._low / 2)  # halves cannot overflow
        return self._start + share * (self._end - self._start)

    def ticks(self) -> list[float]:
        rough = max(self._high / 5 - self._low / 5, self._whole)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next((power * factor for factor in (1, 2, 5) if power * factor >= rough), power * 10)
        return [step * n for n in range(math.ceil(self._low / step), math.floor(self._high / step) + 1)]


def _chart(x: _Axis, y: _Axis, marks: str) -> str:
    grid = [
        f'<path d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>'
        f'<text x="{_LEFT - 6}" y="{y(tick) + 4:.1f}" text-anchor="end">{_number(tick)}</text>'
        for tick in y.ticks()
    ]
    grid += [
        f'<text x="{x(tick):.1f}" y="{_BOTTOM + 16}" text-anchor="middle">{_number(tick)}</text>'
        for tick in x.ticks()
    ]
    return f'<svg viewBox="0 0 364 172" role="img">{"".join(grid)}{marks}</svg>'


def _figure(title: str, notes: list[str], chart: str) -> str:
    return f"<figure><figcaption><b>{html.escape(title)}</b>{'; '.join(notes)}</figcaption>{chart}</figure>"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
