"""Turn the pieces of a node's log into the lines that a terminal would show, separately for each rank."""

import base64
import re
import zlib
from collections import defaultdict
from typing import NamedTuple

from ...module_utils.diagnosis.transport import is_chatter
from ...module_utils.operations.control import OutputChunk
from ...module_utils.runs.log import readable
from ...module_utils.runs.log_index import NOTES, Piece, unpack

POLL_BYTES = 256 << 10  # the most that one poll of a node brings
MAX_LINE_BYTES = 64 << 10

# tqdm draws an inner bar by moving down some rows, and up again.
_UP = b"\x1b[A"
_INNER_BAR = re.compile(rb"(\n{1,64})(\r[^\n]{0,2000}?)((?:\x1b\[A)+)")
_NEW_BAR = re.compile(rb"\r[^\r\n]*\?it/s[^\r\n]*\n+\Z")  # tqdm knows no rate yet


class LogLine(NamedTuple):
    source: int  # a rank, or a constant of `log_index`
    text: str


class OpenLine(NamedTuple):
    """A line that has not ended yet."""

    source: int
    text: str
    is_bar: bool


def _text(line: bytes) -> str:
    line = line.rstrip(b"\r").rpartition(b"\r")[2]
    shown = readable(line[:MAX_LINE_BYTES].decode(errors="replace"))
    return f"{shown} [the rest is in the log]" if len(line) > MAX_LINE_BYTES else shown


class _SourceText:
    """What one source has written since its last whole line."""

    def __init__(self) -> None:
        self.line = b""
        self.inner_bars: dict[int, str] = {}  # by row
        self.has_inner_bars = False
        self._newlines = b""  # held back, because they may be the move down to an inner bar

    def feed(self, data: bytes) -> list[str]:
        data, self._newlines = self._newlines + data, b""
        lines, position = [], 0
        for inner in _INNER_BAR.finditer(data) if _UP in data else ():
            row = inner[3].count(_UP)
            lines += self._split(data[position : inner.start()] + inner[1][row:])
            self.inner_bars[row], position = _text(inner[2]), inner.end()
        # The first inner bar's move down may arrive alone, right after an outer bar that has only begun.
        ends_new_bar = _NEW_BAR.search((self.line + data[position:])[-2000:])
        text = data[position:].rstrip(b"\n") if self.has_inner_bars or ends_new_bar else data[position:]
        lines += self._split(text)
        self._newlines = data[position + len(text) :]
        if self._newlines and self.line and b"\r" not in self.line:  # the first one ends a plain line
            lines, self._newlines = lines + self._split(b"\n"), self._newlines[1:]
        return lines + (self.release() if len(self._newlines) > 64 else [])

    def release(self) -> list[str]:
        newlines, self._newlines = self._newlines, b""
        return self._split(newlines)

    def _split(self, data: bytes) -> list[str]:
        *whole, line = (self.line + data).split(b"\n")
        self.line = line[max(0, line.rstrip(b"\r").rfind(b"\r")) :][: MAX_LINE_BYTES + 2]
        if whole:
            self.inner_bars.clear()  # those that go on are drawn again
        return [_text(each) for each in whole]


class LineReader:
    """Reads one node's log. It leaves out control characters and NCCL's debug lines."""

    def __init__(self, offset: int = 0) -> None:
        self.offset = offset
        self._sources: dict[int, _SourceText] = defaultdict(_SourceText)

    def lines(self, chunk: OutputChunk, last: bool) -> list[LogLine]:
        """The lines that the chunk completes. The `last` chunk completes all."""
        self.offset, notes = chunk["end"], []
        if chunk["skipped"]:
            self._sources.clear()
            notes = [LogLine(NOTES, f"[{chunk['skipped']} bytes are not shown]")]
        return notes + self.feed(list(unpack(zlib.decompress(base64.b64decode(chunk["pieces"])))), last)

    def feed(self, pieces: list[Piece], last: bool) -> list[LogLine]:
        for source, data in pieces:
            self._sources[source].has_inner_bars |= _UP in data
        heard = {source for source, __ in pieces}
        lines = self._release(self._sources.keys() - heard)
        lines += [LogLine(source, text) for source, data in pieces for text in self._sources[source].feed(data)]
        if last:
            lines += self._release(heard) + [LogLine(line.source, line.text) for line in self.open_lines()]
            self._sources.clear()
        return [line for line in lines if not is_chatter(line.text)]

    def open_lines(self) -> list[OpenLine]:
        lines = []
        for source, state in sorted(self._sources.items()):
            lines.append(OpenLine(source, _text(state.line), b"\r" in state.line))
            lines += [OpenLine(source, text, True) for __, text in sorted(state.inner_bars.items())]
        return [line for line in lines if line.text.strip() and not is_chatter(line.text)]

    def _release(self, sources: set[int]) -> list[LogLine]:
        return [LogLine(source, text) for source in sorted(sources) for text in self._sources[source].release()]
