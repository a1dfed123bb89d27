"""Tell from a job's output that it is training."""

from __future__ import annotations

import re
import time

SEARCHED_BYTES = 4096  # of the end of each read, so that a flood of output costs little

_COUNTER = re.compile(
    rb"""\b(?:global_step|step|iter|iteration|epoch|batch|update)['"]?[:=]?\s*[\[#]?(\d[\d.,]*)"""
    rb"""|loss['"]?[:=]?\s*['"]?(-?\d[\d.]*)|(\d+)/\d+ \[\d""",
    re.IGNORECASE,
)
# Such lines may give a step in the middle of a save, or after a crash. The last form is source code in a traceback.
_NOT_PROGRESS = re.compile(
    rb"sav(e|ing)|checkpoint|ckpt|writ|wrote|dump|\bload|resum|restor|continu|error|exception|warn|fail|crash|kill|dying"
    rb"|signal|sigterm|^(\[rank\d+\]: )? {4}[a-z_]",
    re.IGNORECASE,
)


class ProgressReader:
    """Notes when the step or the loss last changed. Each read counts once, however many lines it brought."""

    def __init__(self) -> None:
        self.first: float | None = None
        self.latest: tuple[float, ...] = ()  # at most two times, oldest first
        self._counters: list[tuple[bytes, ...]] | None = None
        self._unfinished = b""

    def feed(self, data: bytes) -> None:
        *lines, self._unfinished = re.split(rb"[\r\n]", (self._unfinished + data[-SEARCHED_BYTES:])[-SEARCHED_BYTES:])
        for line in reversed(lines):
            if (counters := _COUNTER.findall(line)) and not _NOT_PROGRESS.search(line):
                # A first line without a loss may only list the job's settings.
                has_loss = any(loss for __, loss, __ in counters)
                if counters != self._counters and (has_loss or self._counters is not None):
                    self.latest = (*self.latest[-1:], time.monotonic())
                    self.first = self.first or self.latest[0]
                self._counters = counters
                return
