"""The geometry of the charts, in per cent of their area. The page's template draws them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mindllm.report.runs import Curve

MAX_POINTS = 400
_FEW_POINTS = 40
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_WIDE_RANGE = 100  # of largest to smallest, from which an axis is logarithmic


def number(value: float, digits: int = 4) -> str:
    if 10 ** (digits - 1) <= abs(value) < 1e10:
        return f"{value:,.0f}"
    if value and not 1e-3 <= abs(value) < 1e10:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{float(mantissa):.{digits}g}e{int(exponent)}"
    return f"{value:,.{digits}g}"


@dataclass(frozen=True)
class Axis:
    """On a logarithmic axis, the ends and the ticks are exponents of `base`."""

    low: float
    high: float
    whole: bool = False
    base: int | None = None

    @classmethod
    def around(cls, low: float, high: float, base: int | None = None) -> "Axis":
        if base:
            return cls(math.floor(math.log(low, base)) - 0.2, math.ceil(math.log(high, base)) + 0.2, True, base)
        is_flat = high - low <= max(1e-5 * abs(high), 1e-30)
        margin = 0.25 * max(abs(high), 1e-29) if is_flat else 0.06 * (high - low)
        return cls(low - margin, high + margin) if low or high else cls(-0.06, 1.06)

    def place(self, values: np.ndarray) -> np.ndarray:
        return self._share(np.log(values) / math.log(self.base) if self.base else values)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        least = max((self.high - self.low) / 6, self.whole)
        unit = 10.0 ** math.floor(math.log10(least))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
        marks = np.arange(math.ceil(self.low / gap), math.floor(self.high / gap) + 1) * gap
        return list(zip(self._share(marks).tolist(), map(self._label, marks), strict=True))

    def _label(self, mark: float) -> str:
        if self.base:
            return "2" + str(int(mark)).translate(_RAISED) if self.base == 2 else number(10**mark)
        if mark and 1e4 <= self.high < 1e9:
            return f"{mark / 1e3:.7g}k" if self.high < 1e6 else f"{mark / 1e6:.7g}M"
        return number(mark, 7)

    def _share(self, values: np.ndarray) -> np.ndarray:
        return (100 * (values - self.low) / (self.high - self.low)).round(2)


class Line(NamedTuple):
    run: int
    points: str
    band: str  # from the lowest to the highest value, where a point is the mean of several steps
    dotted: bool
    readings: list[tuple[float, str, str]]  # place, steps, value


class LineChart(NamedTuple):
    title: str
    x: Axis
    y: Axis
    lines: list[Line]
    marks: dict[int, list[float]]
    marked: str = ""


def line_chart(
    title: str, curves: Mapping[int, Curve], x: Axis, base: int | None, marks: Mapping[int, np.ndarray]
) -> LineChart:
    """`curves` and the steps to mark are by run. Base 2 always makes a logarithmic axis, and 10 where it is needed."""
    low, high = min(c.values.min() for c in curves.values()), max(c.values.max() for c in curves.values())
    y = Axis.around(low, high, base if low > 0 and (base == 2 or high > _WIDE_RANGE * low) else None)
    lines = [_line(run, curve, x, y) for run, curve in curves.items()]
    return LineChart(title, x, y, lines, {run: np.unique(x.place(at).round(1)).tolist() for run, at in marks.items()})


def _line(run: int, curve: Curve, x: Axis, y: Axis) -> Line:
    size = math.ceil(len(curve.steps) / MAX_POINTS)
    steps, values = (np.split(column, range(size, len(column), size)) for column in curve)
    across = x.place(np.array([part.mean() for part in steps]))
    means, lows, highs = np.array([(part.mean(), part.min(), part.max()) for part in values]).T
    spans = [f"steps {s[0]:,.0f} to {s[-1]:,.0f}" if len(s) > 1 else f"step {s[0]:,.0f}" for s in steps]

    def points(heights: np.ndarray) -> list[str]:
        return [f"{left:g},{100 - up:g}" for left, up in zip(across, y.place(heights), strict=True)]

    band = points(highs) + points(lows)[::-1] if size > 1 else []
    readings = list(zip(across.tolist(), spans, map(number, means), strict=True))
    return Line(run, " ".join(points(means)), " ".join(band), len(steps) <= _FEW_POINTS, readings)


class Segment(NamedTuple):
    kind: int
    width: float
    text: str


class Bar(NamedTuple):
    label: str
    segments: list[Segment]
    total: str


class BarChart(NamedTuple):
    title: str
    kinds: list[str]
    bars: list[Bar]
    limit: tuple[float, str] | None


def bar_chart(
    title: str, rows: Sequence[tuple[str, Mapping[str, float]]], unit: float, limit: float | None = None
) -> BarChart:
    """Each row is a label and its amounts by kind, which are shown in multiples of `unit`."""
    kinds = list(dict.fromkeys(kind for _, amounts in rows for kind in amounts))
    longest = max(limit or 0, *(sum(amounts.values()) for _, amounts in rows)) or 1
    bars = []
    for label, amounts in rows:
        segments = [
            Segment(index, round(100 * amounts[kind] / longest, 2), f"{kind}: {number(amounts[kind] / unit, 3)}")
            for index, kind in enumerate(kinds)
            if amounts.get(kind)
        ]
        bars.append(Bar(label, segments, number(sum(amounts.values()) / unit, 3)))
    return BarChart(title, kinds, bars, (round(100 * limit / longest, 2), number(limit / unit, 3)) if limit else None)
