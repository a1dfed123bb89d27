"""Compute the geometry of the HTML report's heat map and charts."""

import math
from collections import defaultdict
from dataclasses import dataclass

from ...module_utils.common.names import natural_key
from ...module_utils.common.units import figure
from .axes import round_step
from .measurements import Curve, RailMeasurement

BLOCK_ROWS = 32  # a longer map continues in the next column
# The chart's plotting area, in the units of its viewBox.
LEFT, RIGHT, TOP, BOTTOM = 44, 500, 12, 232
# A legend names every line up to MAX_NAMED, and beyond that only the slowest.
MAX_NAMED, NAMED_SLOWEST = 6, 3


@dataclass(frozen=True)
class HeatMap:
    rails: list[int]
    blocks: list[dict[str, dict[int, RailMeasurement]]]
    best: float

    def shade(self, gbps: float) -> str:
        """From deep blue for the best port to white at half its bandwidth, so that a slow port stands out."""
        strength = max(2 * gbps / self.best - 1, 0) if self.best else 0
        return f"hsl(211 72% {97 - 30 * strength**2:.0f}%)"


@dataclass(frozen=True)
class ChartLine:
    name: str
    points: list[tuple[float, float]]
    final: float  # the bandwidth at the largest size


@dataclass(frozen=True)
class Chart:
    check: str
    named: list[ChartLine]
    others: list[ChartLine]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    targets: list[tuple[float, str]]
    box = (LEFT, RIGHT, TOP, BOTTOM)


def heat_map(rails: list[RailMeasurement]) -> HeatMap | None:
    rows: dict[str, dict[int, RailMeasurement]] = defaultdict(dict)
    for rail in rails:
        rows[rail["node"]][rail["rail"]] = rail
    if not (nodes := sorted(rows, key=natural_key)):
        return None
    length = math.ceil(len(nodes) / math.ceil(len(nodes) / BLOCK_ROWS))
    blocks = [{node: rows[node] for node in nodes[start : start + length]} for start in range(0, len(nodes), length)]
    return HeatMap(sorted({rail["rail"] for rail in rails}), blocks, max(rail["gbps"] or 0 for rail in rails))


def charts(curves: list[Curve]) -> list[Chart]:
    by_check = defaultdict(list)
    for curve in curves:
        by_check[curve["check"]].append(curve)
    return [_chart(check, group) for check, group in by_check.items()]


def _chart(check: str, curves: list[Curve]) -> Chart:
    powers = [_log2(point["size_bytes"]) for curve in curves for point in curve["points"]]
    first, last = math.floor(min(powers)), math.ceil(max(powers))
    targets = sorted({curve["expected_busbw"] for curve in curves if curve["expected_busbw"]})
    highest = max([*targets, *(point["busbw"] for curve in curves for point in curve["points"])]) or 1
    step = round_step(highest / 5)
    steps = math.floor(highest / step) + 1

    def x(power: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * ((power - first) / (last - first) if last > first else 0.5), 1)

    def y(busbw: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * busbw / (step * steps), 1)

    def line(curve: Curve) -> ChartLine:
        points = [(x(_log2(point["size_bytes"])), y(point["busbw"])) for point in curve["points"]]
        return ChartLine(curve["name"], points, curve["points"][-1]["busbw"])

    lines = sorted(map(line, curves), key=lambda drawn: drawn.final)
    named = len(lines) if len(lines) <= MAX_NAMED else NAMED_SLOWEST
    stride = max(math.ceil((last - first) / 6), 1)
    return Chart(
        check,
        lines[:named],
        lines[named:],
        [(x(power), _size_label(power)) for power in range(last, first - 1, -stride)],
        [(y(step * index), f"{step * index:g}") for index in range(steps + 1)],
        [(y(target), figure(target)) for target in targets],
    )


def _log2(size: int) -> float:
    return math.log2(max(size, 1))


def _size_label(power: int) -> str:
    unit = min(power // 10, 3)
    return f"{1 << (power - 10 * unit)} {('B', 'KiB', 'MiB', 'GiB')[unit]}"
