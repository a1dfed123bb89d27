"""Write metrics.jsonl on node 0, and keep it within a fixed size however long the run is."""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from ..common.files import replacing
from ..runs.metrics import HISTORY_VERSION
from .rows import Row, RowMerger

# The bytes that each kind of row may take. Beyond that, its older rows are merged into half as many bytes.
BUDGETS = {"node": 15_000_000, "progress": 4_000_000, "lateness": 4_000_000, "attempt": 500_000, "save": 500_000}
UNMERGED_SHARE = 0.2  # the newest rows stay as they are, since they show what led to a failure
ROWS_PER_PAUSE, PAUSE = 20, 0.001  # merging leaves the interpreter to the event loop now and then


class _Interrupted(Exception):
    """The run is ending, and does not wait for the rows to be merged."""


class HistoryWriter:
    """Its methods wait for the disk, so call them from one thread that is not the event loop's."""

    def __init__(self, path: Path, run_id: str, is_ending: Callable[[], bool] = lambda: False) -> None:
        self._path, self._run_id, self._is_ending = path, run_id, is_ending
        self._revision = 0  # tells the controller that the lines it has are out of date
        self._size = 0
        self._sizes: Counter[str] = Counter()
        self._longest: dict[str, dict[str | None, int]] = {kind: {} for kind in BUDGETS}  # line, by kind and node
        self._first: float | None = None
        self._last = 0.0

    def append(self, rows: Iterable[Row]) -> None:
        lines = [(row, self._encode(row)) for row in rows]
        data = (b"" if self._size else self._header(self._revision)) + b"".join(line for __, line in lines)
        with open(self._path, "ab") as out:
            out.truncate(self._size)  # removes an earlier run's rows, or half a line that a full disk left
            out.write(data)
        self._size += len(data)
        for row, line in lines:
            self._count(row, line)
        for kind, budget in BUDGETS.items():
            if self._sizes[kind] > budget:
                with contextlib.suppress(_Interrupted):
                    self._compact(kind)

    def resume(self) -> list[Row]:
        """Go on with the file that an earlier allocation of the run wrote. Returns its rows, but for the hardware's."""
        rows = []
        with contextlib.suppress(FileNotFoundError, ValueError), open(self._path, "rb") as source:
            header = json.loads(first := source.readline())
            if header["id"] != self._run_id:
                return []
            self._revision, self._size = header["revision"], len(first)
            for line in source:
                row = json.loads(line if line.endswith(b"\n") else b"")  # a node that died may have left half a line
                self._size += len(line)
                self._count(row, self._encode(row))
                rows += [row] if row["kind"] in ("attempt", "save", "progress") else []
        return rows

    def _count(self, row: Row, line: bytes) -> None:
        self._sizes[row["kind"]] += len(line)
        self._first = row["time"] if self._first is None else self._first
        self._last = max(self._last, row["time"])

    def _header(self, revision: int) -> bytes:
        return _line({"kind": "run", "format_version": HISTORY_VERSION, "id": self._run_id, "revision": revision})

    def _encode(self, row: Row) -> bytes:
        line, longest = _line(row), self._longest[row["kind"]]
        longest[row.get("node")] = max(longest.get(row.get("node"), 0), len(line))
        return line

    def _compact(self, kind: str) -> None:
        budget, first = BUDGETS[kind], self._first or 0
        intervals = max(1, budget // 2 // sum(self._longest[kind].values()))
        # A power of two, so that each interval holds whole intervals of an earlier pass.
        seconds = 2.0 ** math.ceil(math.log2((self._last - first + 0.001) / intervals))
        to_merge = self._sizes[kind] - budget * UNMERGED_SHARE
        prefix, interval = _line({"kind": kind})[:-2], 0
        mergers: dict[str | None, RowMerger] = {}
        others = sum(self._sizes.values()) - self._sizes[kind]
        with open(self._path, "rb") as source, replacing(self._path) as out:
            source.readline()
            header = out.write(self._header(self._revision + 1))
            for number, line in enumerate(source):
                if not line.startswith(prefix):
                    out.write(line)
                elif to_merge <= 0:
                    self._flush(mergers, out)
                    out.write(line)
                else:
                    to_merge -= len(line)
                    row = json.loads(line)
                    if (own := int((row["time"] - first) // seconds)) > interval:
                        interval = own
                        self._flush(mergers, out)
                    mergers.setdefault(row.get("node"), RowMerger()).add(row)
                    if not number % ROWS_PER_PAUSE:
                        self._pause()
            self._flush(mergers, out)
            size = out.tell()
        self._revision, self._size, self._sizes[kind] = self._revision + 1, size, size - header - others

    def _flush(self, mergers: dict[str | None, RowMerger], out: IO[bytes]) -> None:
        out.writelines(self._encode(merger.result()) for merger in mergers.values())
        mergers.clear()

    def _pause(self) -> None:
        if self._is_ending():
            raise _Interrupted
        time.sleep(PAUSE)


def _line(row: Row) -> bytes:
    return json.dumps(row, separators=(",", ":"), allow_nan=False).encode() + b"\n"
