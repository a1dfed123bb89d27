"""Parse the output of all_reduce_perf and the other programs of nccl-tests. The torch test prints the same table."""

from __future__ import annotations

import itertools
import math
import re
import statistics
from typing import TypedDict

from ..common.errors import MusterError
from .output_common import describe_last_line, first_match, is_number, plain_lines, quoted, without_prefix

# A row is printed in pieces, and NCCL's log lines can land between them.
_NCCL_LOG_LINE = re.compile(r"(?:(?<= -1)|^|(?=[A-Za-z]))[\w.-]{1,80}:\d+:\d+ \[\d+\] NCCL (?:INFO|TRACE) ")
_ROW = re.compile(r"(\d{1,20}) +(\d{1,20})(?: +[a-z]\w*){1,2}(?: +(.*))?$")
_FAILURES = (r"Test (?:NCCL|CUDA) failure|Invalid number of GPUs", r"Test failure|Test timeout|^# error:")
_CRASHES = (r"NCCL WARN", r"error while loading|Segmentation fault|exited on signal|not found|Error\b")


class NcclTestsRow(TypedDict):
    """The out-of-place results, except for `in_place_busbw`."""

    size_bytes: int
    time_us: float
    algbw: float
    busbw: float
    in_place_busbw: float | None


class NcclTestsOutput(TypedDict):
    ok: bool
    reason: str | None
    rows: list[NcclTestsRow]
    size_bytes: int | None
    busbw: float | None
    ranks: int | None
    checked: bool  # the values were compared with the expected ones
    wrong: bool


def read_nccl_tests(text: str) -> NcclTestsOutput:
    lines = plain_lines(text)
    ranks = re.findall(r"# +Rank +(\d{1,7}) ", text)
    output: NcclTestsOutput = {
        "ok": False,
        "reason": None,
        "rows": [],
        "size_bytes": None,
        "busbw": None,
        "ranks": max(map(int, ranks)) + 1 if ranks else None,
        "checked": False,
        "wrong": False,
    }
    try:
        if footer := first_match(lines, r"Out of bounds values *: *(?:[1-9]|\d+ FAILED)"):
            output["checked"] = output["wrong"] = True
            raise MusterError(f"Some results were wrong: {footer}")
        if failure := first_match(lines, *_FAILURES, r"Avg bus bandwidth.*FAILED"):
            raise MusterError(failure)
        rows, output["checked"] = _last_table(lines)
        size = max(row["size_bytes"] for row in rows)
        busbw = statistics.median(row["busbw"] for row in rows if row["size_bytes"] == size)
        if output["ranks"] == 1 or (not busbw and any(row["algbw"] for row in rows)):
            raise MusterError(
                "The test had one rank, so nothing crossed a link. Under mpirun, that means a build without MPI=1."
            )
        if not busbw:
            raise MusterError(f"The bus bandwidth at the largest size, {size} bytes, rounds to 0.")
    except MusterError as error:
        output["reason"] = str(error)
    else:
        output.update({"ok": True, "rows": rows, "size_bytes": size, "busbw": busbw})
    return output


def _without_nccl_logs(lines: list[str]) -> list[str]:
    """Drop NCCL's log lines, and rejoin the rows that they split."""
    kept, partial_row = [], ""
    for line in map(without_prefix, lines):
        if "NCCL " in line and (log_line := _NCCL_LOG_LINE.search(line)):
            if re.match(r"\d+(\.\d+)? ", line):
                partial_row += f" {line[: log_line.start()]}"
        elif not partial_row or not line.startswith("NCCL version"):
            kept.append(f"{partial_row} {line}".strip())
            partial_row = ""
    return [*kept, partial_row.strip()]


def _last_table(lines: list[str]) -> tuple[list[NcclTestsRow], bool]:
    rows: list[NcclTestsRow] = []
    headings: list[str] = []
    checked = closed = False
    for line in _without_nccl_logs(lines):
        if line.startswith("# nThread") or (line.startswith("#") and " busbw " in line):
            rows, headings, checked, closed = [], line.split(), False, False
        elif re.match(r"# Out of bounds values *: *0 OK", line):
            closed = True
        elif match := _ROW.match(line):
            row, row_checked = _row(match, headings)
            rows.append(row)
            checked, closed = checked or row_checked, False
    if not rows or not closed:
        problem = "is cut off before the end of the table" if rows or headings else "has no table of nccl-tests"
        raise MusterError(f"The output {problem}. {first_match(lines, *_CRASHES) or describe_last_line(lines)}")
    return rows, checked


def _row(match: re.Match[str], headings: list[str]) -> tuple[NcclTestsRow, bool]:
    """The row, and whether its values were checked."""
    cells = list(itertools.takewhile(lambda cell: cell == "N/A" or is_number(cell), (match[3] or "").split()))
    cells = cells[len(cells) % 2 :]  # the root, in layouts that have one
    starts = [index for index, heading in enumerate(headings) if heading == "busbw"]
    width = starts[1] - starts[0] if len(starts) == 2 else 4
    if len(cells) < 2 * width and len(cells) != width:  # a row is half as wide if only one placement was run
        raise MusterError(f"The output is cut off in this row: {quoted(match[0])}")
    values = [math.nan if cell == "N/A" else float(cell) for cell in cells]
    if len(values) < 4 or not all(map(math.isfinite, values[:3])):
        raise MusterError(f"This row holds no measurement: {quoted(match[0])}")
    in_place = values[width + 2] if len(values) > width + 2 else math.nan
    row: NcclTestsRow = {
        "size_bytes": int(match[1]),
        "time_us": values[0],
        "algbw": values[1],
        "busbw": values[2],
        "in_place_busbw": in_place if math.isfinite(in_place) else None,
    }
    return row, cells[3] != "N/A"
