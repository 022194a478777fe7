"""Draws the report's curves, as SVG."""

import math
from itertools import groupby
from typing import NamedTuple

from framework.report.markup import Html, tag
from framework.report.run_files import Curve

# A chart's size, which fits a phone and a third of a desktop's width, and the edges of its plot area.
_WIDTH, _HEIGHT = 360, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 342, 8, 176
_MAX_POINTS = 400
# A curve with no more points than this gets a dot on each.
_MAX_DOTS = 16
# style.css has this many colours. Further curves repeat them with dashes.
_COLOURS = 8
_DASHES = (None, "6 3", "1 4", "8 4 1 4")


class Line(NamedTuple):
    name: str
    style: int
    curve: Curve


def line_chart(title: str, lines: list[Line], allows_log: bool, best_step: int | None = None) -> Html | None:
    """An SVG line chart. A `level` is a value as the y axis has it: on a log scale, its logarithm."""
    max_points = max(40, min(_MAX_POINTS, 8 * _MAX_POINTS // len(lines)))
    lines = [line._replace(curve=_thinned(line.curve, max_points)) for line in lines]
    values = [value for line in lines for _, value in line.curve if value is not None]
    if not values:
        return None
    is_log = allows_log and min(values) > 0 and max(values) > 200 * min(values)

    def level(value: float) -> float:
        return math.log10(value) if is_log else max(-1e300, min(value, 1e300))

    levels = _ticks(level(min(values)), level(max(values)), whole=is_log)
    last = max(1, *(step for line in lines for step, _ in line.curve))

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last, 1)

    def y(level: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * ((level - levels[0]) / (levels[-1] - levels[0])), 1)

    parts = [tag("path", "rule", d="".join(f"M{_LEFT} {y(one)}H{_RIGHT}" for one in levels))]
    for one in levels:
        label = _format_tick(float(f"1e{one:.0f}") if is_log else one)
        parts.append(tag("text", "end", label, x=_LEFT - 6, y=y(one) + 4))
    for step in (one for one in _ticks(0, last, whole=True) if one <= last):
        parts.append(tag("text", "", _format_tick(step), x=x(step), y=_BOTTOM + 16))
    axis_label = "step (values on a log scale)" if is_log else "step"
    parts.append(tag("text", "", axis_label, x=x(last / 2), y=_HEIGHT - 3))
    if best_step:
        parts.append(tag("path", "mark", tag("title", "", "best"), d=f"M{x(best_step)} {_TOP}V{_BOTTOM}"))
    for line in lines:
        path, dots = "", ""
        # The line has a gap wherever the values were not finite.
        for _, stretch in groupby(line.curve, lambda point: point[1] is None):
            points = [f"{x(step)} {y(level(value))}" for step, value in stretch if value is not None]
            path += f"M{'L'.join(points)}" if points else ""
            if len(points) == 1 or (len(line.curve) <= _MAX_DOTS and len(lines) <= _COLOURS):
                dots += "".join(f"M{point}h0" for point in points)
        dotted = tag("path", f"line dots c{line.style % _COLOURS}", d=dots) if dots else None
        parts.append(tag("g", "", tag("title", "", line.name), _stroke(path, line.style), dotted))
    return tag("svg", "chart", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)


def rate_chart(
    title: str, axes: tuple[str, str], curves: list[list[tuple[float, float]]], has_diagonal: bool
) -> Html:
    """Curves of one rate against another, both from 0 to 1. `axes` names x and y."""

    def x(rate: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * rate, 1)

    def y(rate: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * rate, 1)

    ticks = _ticks(0, 1, whole=False)
    parts = [tag("path", "rule", d="".join(f"M{_LEFT} {y(one)}H{_RIGHT}" for one in ticks))]
    for one in ticks:
        parts.append(tag("text", "end", _format_tick(one), x=_LEFT - 6, y=y(one) + 4))
        parts.append(tag("text", "", _format_tick(one), x=x(one), y=_BOTTOM + 16))
    parts.append(tag("text", "", axes[0], x=x(0.5), y=_HEIGHT - 3))
    parts.append(tag("text", "", axes[1], transform=f"translate(12 {y(0.5)}) rotate(-90)"))
    if has_diagonal:
        parts.append(tag("path", "mark", d=f"M{x(0)} {y(0)}L{x(1)} {y(1)}"))
    for style, points in enumerate(curves):
        parts.append(_stroke("M" + "L".join(f"{x(across)} {y(up)}" for across, up in points), style))
    return tag("svg", "chart", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)


def _thinned(curve: Curve, max_points: int) -> Curve:
    """Downsample a curve. The lowest and highest point of each stretch stay, so that no spike is lost."""
    if len(curve) <= max_points:
        return curve
    kept, length = [curve[0]], math.ceil(2 * len(curve) / max_points)
    for start in range(0, len(curve), length):
        finite = [(value, step) for step, value in curve[start : start + length] if value is not None]
        extremes = sorted((step, value) for value, step in {min(finite), max(finite)}) if finite else None
        kept += extremes or [curve[start]]
    return [*kept, curve[-1]]


def _ticks(low: float, high: float, whole: bool) -> list[float]:
    """Round numbers for an axis, from `low` or below to `high` or above."""
    if high - low <= max(1e-4 * abs(high), 1e-300):
        margin = abs(high) / 10 if abs(high) > 1e-290 else 1
        low, high = low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = max(next(power * one for one in (1, 2, 5, 10, 20) if 5 * power * one >= high - low), whole)
    return [number * gap for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def swatch(style: int) -> Html:
    return tag("svg", "swatch", _stroke("M1 5H21", style), viewBox="0 0 22 10")


def _stroke(path: str, style: int) -> Html:
    dashes = _DASHES[style // _COLOURS % len(_DASHES)]
    return tag("path", f"line c{style % _COLOURS}", d=path, stroke_dasharray=dashes)


def _format_tick(value: float) -> str:
    for size, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if size <= abs(value) < 1e12:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}".replace("e-0", "e-").replace("e+", "e")
