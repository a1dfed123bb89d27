"""Parse the output of ib_write_bw, ib_write_lat and the other programs of perftest."""

from __future__ import annotations

import math
import re
import statistics
from typing import TypedDict

from ..common.errors import MusterError
from .output_common import NUMBER, describe_last_line, first_match, is_number, plain_lines, quoted, without_prefix

# A timed test on a link that drops everything can end before the adapter gives up. It then prints zeros and succeeds.
NOTHING_ARRIVED = "No message of the largest size arrived in the time that was measured."

# "MB/sec" was always MiB/s. Only the heading changed, in 2024.
_MEBIBYTE = 8 * 2**20 / 1e9
_GBPS = {"Gb/sec": 1.0, "MiB/sec": _MEBIBYTE, "MB/sec": _MEBIBYTE}
_HEADING = re.compile(r"#\w+|tps average|(?:BW |MsgRate |99(?:\.9)?% )?\w{1,20}\[[^\]]{1,12}\]")
# The most specific errors come first.
_FAILURES = (
    r"Failed status",
    r"Port number \d+ state is|IB device \S+ not found|unrecognized option|not supported for|Unsupported memory",
    r"Couldn't|Completion with error|Failed to (?!load kernel plugin)|failed to create|Unable to|Did not (get|detect)",
    r"exited with Error|Segmentation fault|command not found",
)


class PerftestRow(TypedDict):
    """A bandwidth test has no latencies, and a latency test no bandwidths."""

    size_bytes: int
    iterations: int
    gbps: float | None
    peak_gbps: float | None
    latency_us: float | None
    p99_us: float | None


class PerftestOutput(TypedDict):
    ok: bool
    reason: str | None
    rows: list[PerftestRow]
    size_bytes: int | None
    gbps: float | None
    latency_us: float | None


def read_perftest(text: str) -> PerftestOutput:
    lines = plain_lines(text)
    try:
        if failure := first_match(lines, *_FAILURES):
            raise MusterError(failure)
        rows = _parse_table(lines) or _json_report(text)
        if not rows:
            raise MusterError(_explain_missing_table(lines))
        size = max(row["size_bytes"] for row in rows)
        largest = [row for row in rows if row["size_bytes"] == size]
        gbps, latency = _median([row["gbps"] for row in largest]), _median([row["latency_us"] for row in largest])
        if not gbps and not latency:
            raise MusterError(NOTHING_ARRIVED)
    except MusterError as error:
        return {"ok": False, "reason": str(error), "rows": [], "size_bytes": None, "gbps": None, "latency_us": None}
    return {"ok": True, "reason": None, "rows": rows, "size_bytes": size, "gbps": gbps, "latency_us": latency}


def _median(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _parse_table(lines: list[str]) -> list[PerftestRow]:
    rows: list[PerftestRow] = []
    headings: list[str] = []
    open_sizes: list[int] | None = None  # the last two sizes of a table that has not been closed
    for line in map(without_prefix, lines):
        cells = line.split()
        if line.startswith("#bytes"):
            headings, open_sizes = _HEADING.findall(line), []
        elif re.search(r"(?:BW|Latency) Test$", line):
            open_sizes = []
        elif line.startswith("-----") and open_sizes:
            open_sizes = None
        elif headings and cells and cells[0].isdecimal() and all(map(is_number, cells[:2])):
            if len(cells) < len(headings) or not all(map(is_number, cells[: len(headings)])):
                raise MusterError(f"The output is cut off in this row: {quoted(line)}")
            rows.append(_parse_row(dict(zip(headings, map(float, cells))), line))
            open_sizes = [*(open_sizes or [])[-1:], rows[-1]["size_bytes"]]
    # --run_infinitely repeats one size and never closes its table.
    runs_infinitely = open_sizes and len(open_sizes) == 2 and open_sizes[0] == open_sizes[1]
    if open_sizes is not None and not runs_infinitely:
        raise MusterError(f"The output is cut off before the end of the table. {describe_last_line(lines)}")
    return rows


def _parse_row(cells: dict[str, float], line: str) -> PerftestRow:
    if not all(map(math.isfinite, cells.values())):
        raise MusterError(f"This row holds no measurement: {quoted(line)}")

    def bandwidth(kind: str) -> float | None:
        found = (cells[key] * gbps for unit, gbps in _GBPS.items() if (key := f"BW {kind}[{unit}]") in cells)
        return next(found, None)

    return {
        "size_bytes": int(cells["#bytes"]),
        "iterations": int(cells.get("#iterations", 0)),
        "gbps": bandwidth("average"),
        "peak_gbps": bandwidth("peak") or None,  # 0 where it was not measured
        "latency_us": cells.get("t_typical[usec]", cells.get("t_avg[usec]")),
        "p99_us": cells.get("99% percentile[usec]"),
    }


def _json_report(text: str) -> list[PerftestRow]:
    """Parse the file of --out_json, which older releases write without quotes."""
    results = re.search(r'results"?: \{([^{}]*)\}', text)
    pairs = re.findall(rf'(\w{{1,30}})"?: ({NUMBER})', results[1] if results else "")
    values = {key: float(value) for key, value in pairs}
    if "MsgSize" not in values:
        return []
    cells = {"#bytes": values["MsgSize"], "#iterations": values.get("n_iterations", 0)}
    names = {"t_typical": "t_typical[usec]", "t_avg": "t_avg[usec]", "percentile_99": "99% percentile[usec]"}
    cells.update({heading: values[key] for key, heading in names.items() if key in values})
    if average := values.get("BW_average"):
        # The file names no unit, but the message rate shows it, since the two differ by a factor of 119.
        if not (implied := values.get("MsgRate", 0) * values["MsgSize"] * 8 / 1000):
            raise MusterError(
                "The JSON report names no unit, and has no message rate to show it. Use the printed table."
            )
        unit = "Gb/sec" if average / implied < 11 else "MiB/sec"
        cells.update({f"BW average[{unit}]": average, f"BW peak[{unit}]": values.get("BW_peak", 0)})
    return [_parse_row(cells, text)]


def _explain_missing_table(lines: list[str]) -> str:
    if is_number("".join(lines).strip()):
        return "A bare number has no unit. Run the test without --output."
    return f"The output has no table of perftest. {describe_last_line(lines)}"
