"""Compute the heat maps of a run's report: each rank's lateness and each GPU's use, over time."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean, median

from ...module_utils.common.names import natural_key
from ...module_utils.common.units import figure
from ...module_utils.metrics.rows import Row
from .axes import Axis
from .run_history import RunHistory

COLUMNS, MAX_ROWS, SHADES = 100, 128, 8
HEIGHT, MIN_ROW_HEIGHT, MAX_ROW_HEIGHT = 256, 2, 22
LABEL_HEIGHT = 14
MAX_LABEL_LENGTH = 18
DARKEST_SHARE, DARKEST_MS = 0.2, 10  # of a step, so that a healthy job's noise stays pale; or if no step is known
MARKED_LATENESS, MARKED_USE = 0.25, 0.7  # a row gets a label from this share of the darkest, or of the usual use
MAX_MARKED = 6


@dataclass(frozen=True)
class TimeMap:
    x: Axis
    row_height: int
    paths: dict[int, str]  # the cells of each shade, in units of a column and a row
    titles: list[str]  # of each row
    labels: dict[int, str]  # left of some rows
    marks: dict[int, str]  # right of the worst rows
    darkest: float  # the value of the darkest shade
    per_row: int  # how many ranks or GPUs share a row
    columns = COLUMNS


class _Grid:
    """The mean of the values that fall into each cell, by row. A value lasts from its source's previous row."""

    def __init__(self, x: Axis, attempt_starts: Iterable[float]) -> None:
        self._x = x
        self._attempt_starts = sorted([x.low, *attempt_starts])
        self._previous: dict[str | None, float] = {}
        self._sums: dict[object, list[float]] = defaultdict(lambda: [0] * COLUMNS)
        self._counts: dict[object, list[int]] = defaultdict(lambda: [0] * COLUMNS)

    def add(self, row: Row, values: Iterable[tuple[object, float | None]]) -> None:
        start = self._previous.get(row.get("node"))
        if start is None or row.get("count", 1) == 1:  # a merged row may span several attempts
            index = max(0, bisect.bisect_left(self._attempt_starts, row["time"]) - 1)
            start = max(start or 0, self._attempt_starts[index])
        self._previous[row.get("node")] = row["time"]
        last = min(max(self._column(row["time"]), 1), COLUMNS)
        columns = range(min(max(self._column(start), 0), last - 1), last)
        for key, value in values:
            if value is not None:
                sums, counts = self._sums[key], self._counts[key]
                for column in columns:
                    sums[column] += value
                    counts[column] += 1

    def means(self, key: object) -> list[float | None]:
        return [
            total / count if count else None for total, count in zip(self._sums[key], self._counts[key], strict=True)
        ]

    def _column(self, moment: float) -> int:
        return round(COLUMNS * (moment - self._x.low) / (self._x.high - self._x.low))


def lateness_map(history: RunHistory, x: Axis) -> TimeMap | None:
    if not (ranks := max((len(row["late_ms"]) for row in history.lateness), default=0)):
        return None
    per_row = math.ceil(ranks / MAX_ROWS)
    grid = _Grid(x, (row["trained_from"] or row["time"] for row in history.attempts))
    totals = [0.0] * ranks
    for row in history.lateness:
        grid.add(row, enumerate(_combined(max, row["late_ms"], per_row)))
        for rank, delay in enumerate(row["late_ms"]):
            totals[rank] += (delay or 0) * row.get("count", 1)
    steps = [row["step_ms"] for row in history.lateness if row["step_ms"]]
    darkest = DARKEST_SHARE * median(steps) if steps else DARKEST_MS
    groups = [range(first, min(first + per_row, ranks)) for first in range(0, ranks, per_row)]
    cells = [grid.means(index) for index in range(len(groups))]
    latest = [max(group, key=totals.__getitem__) for group in groups]
    # A rank that was late for a part of the run counts too.
    scores = [fmean(sorted(_known(row))[-COLUMNS // 10 :] or [0]) for row in cells]
    marked = [index for index, score in enumerate(scores) if score >= MARKED_LATENESS * darkest]
    marks = {index: f"rank {latest[index]}" for index in sorted(marked, key=lambda index: -scores[index])}
    titles = [
        f"Rank {rank}: up to {figure(max([0, *_known(row)]))} ms late" for rank, row in zip(latest, cells, strict=True)
    ]
    return _time_map(x, cells, [f"rank {group[0]}" for group in groups], titles, marks, darkest, per_row)


def gpu_map(history: RunHistory, x: Axis) -> TimeMap | None:
    grid, seen = _Grid(x, (row["time"] for row in history.attempts)), set()
    for row in history.nodes:
        keys = [(row["node"], index) for index in row.get("gpus", ())]
        grid.add(row, zip(keys, row.get("use", ()), strict=False))
        seen.update(keys)
    means = {gpu: grid.means(gpu) for gpu in sorted(seen, key=lambda gpu: (natural_key(gpu[0]), gpu[1]))}
    use = {gpu: fmean(known) for gpu, row in means.items() if (known := _known(row))}
    if not use:
        return None
    gpus, per_row, usual = list(use), math.ceil(len(use) / MAX_ROWS), median(use.values())
    groups = [gpus[first : first + per_row] for first in range(0, len(gpus), per_row)]
    cells = [
        [min(_known(cell), default=None) for cell in zip(*map(means.__getitem__, group), strict=True)]
        for group in groups
    ]
    idlest = [min(group, key=use.__getitem__) for group in groups]
    marked = [index for index, gpu in enumerate(idlest) if use[gpu] < MARKED_USE * usual]
    marks = {index: _gpu_name(idlest[index]) for index in sorted(marked, key=lambda index: use[idlest[index]])}
    titles = [f"{node}, GPU {index}: {use[node, index]:.0f}% on average" for node, index in idlest]
    labels = [_gpu_name(group[0]) for group in groups]
    return _time_map(x, cells, labels, titles, marks, 100, per_row)


def _gpu_name(gpu: tuple[str, int]) -> str:
    name = f"{gpu[0]} GPU {gpu[1]}"
    return name if len(name) <= MAX_LABEL_LENGTH else f"…{name[-MAX_LABEL_LENGTH + 2 :]}"


def _known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _combined(choose: Callable[..., float | None], values: list[float | None], size: int) -> Iterator[float | None]:
    return (choose(_known(values[first : first + size]), default=None) for first in range(0, len(values), size))


def _time_map(
    x: Axis,
    cells: list[list[float | None]],
    labels: list[str],
    titles: list[str],
    marks: dict[int, str],
    darkest: float,
    per_row: int,
) -> TimeMap:
    """`marks` are in the order of their importance. Labels that would overlap are left out."""
    height = min(max(HEIGHT // len(cells), MIN_ROW_HEIGHT), MAX_ROW_HEIGHT)
    stride = 2 ** math.ceil(math.log2(max(1, LABEL_HEIGHT / height)))
    paths: dict[int, str] = defaultdict(str)
    for index, row in enumerate(cells):
        column = 0
        shades = (None if value is None else min(max(round(SHADES * value / darkest), 0), SHADES) for value in row)
        for shade, same in itertools.groupby(shades):
            width = len(list(same))
            if shade is not None:
                paths[shade] += f"M{column} {index}h{width}v1h-{width}z"
            column += width
    shown: dict[int, str] = {}
    for index, text in marks.items():
        if len(shown) < MAX_MARKED and all(abs(index - other) * height >= LABEL_HEIGHT - 3 for other in shown):
            shown[index] = text
    return TimeMap(x, height, dict(paths), titles, dict(list(enumerate(labels))[::stride]), shown, darkest, per_row)
