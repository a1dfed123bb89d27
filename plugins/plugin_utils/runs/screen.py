"""Format a node's output for a terminal."""

import base64
import zlib

from ...module_utils.diagnosis.transport import is_chatter
from ...module_utils.operations.control import LogChunk
from ...module_utils.runs.log import readable

MAX_LINE_LENGTH = 2000
MAX_BYTES = 256 << 10  # for each poll of a node


def text_of(chunk: LogChunk) -> bytes:
    return zlib.decompress(base64.b64decode(chunk["text"]))


class LogFormatter:
    """Turns one node's log chunks into lines, without NCCL's debug lines and control characters."""

    def __init__(self) -> None:
        self.offset = 0
        self._partial = b""

    def lines(self, chunk: LogChunk, last: bool = False) -> list[str]:
        data = text_of(chunk)
        skipped = chunk["offset"] - max(self.offset, chunk["status"]["state"]["log_start"])
        self.offset = chunk["offset"] + len(data)
        notes = [f"[{skipped} bytes are not shown]"] if skipped > 0 else []
        *whole, self._partial = (data if notes else self._partial + data).split(b"\n")
        # A progress bar may never end its line, so its newest state is shown once for each poll.
        if last or len(self._partial) > MAX_LINE_LENGTH or b"\r" in self._partial.rstrip(b"\r"):
            whole, self._partial = [*whole, *filter(None, [self._partial])], b""
        shown = (readable(line.decode(errors="replace")) for line in whole)
        return notes + [line[:MAX_LINE_LENGTH] for line in shown if not is_chatter(line)]
