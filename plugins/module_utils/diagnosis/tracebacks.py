"""Parse Python tracebacks from a log in which several processes write at once, each with its own line prefix."""

from __future__ import annotations

import re
from typing import NamedTuple

from .patterns import compiled

# A line with one of these may begin a traceback or name an exception.
NEEDLES = (b"Traceback (most", b'File "', b"Error", b"Exception", b"Interrupt", b"Logging error", b"gaierror")

_MAX_GAP = 40  # lines without a frame before open tracebacks are given up
_MAX_OPEN = 256
_OPENING = r'(?-i:(Original |\+ Exception Group )?Traceback \(most recent call last\)|(  )?File "[^"]*", line \d+.*)'
_USUAL_EXCEPTION = (
    r"(?-i:(?:[A-Za-z_]\w{0,60}\.){0,9}(?:[A-Z_]\w{0,60})?(?:Error|Exception|Interrupt|gaierror)(?:: |:?$))"
)
_ANY_EXCEPTION = r"(?-i:(?:[\w<>]+\.)*_?[A-Z]\w*[a-z]\w*|(?:\w+\.)+(?:\w*error|timeout))(?:: |:?$)"
_PREFIX = (
    r"(?:\[[^\]]{0,80}\](?:<std\w+>)?:? ?|\([^)]{0,80}pid=[^)]{0,80}\) |[\d:.,/TZ+-]{1,40} |[\w.-]{0,60}\d: ){0,6}"
)
_LAUNCHER = r"torch/distributed/(run|launch|launcher/api)\.py|accelerate/commands/|deepspeed/launcher/"
_RELAYED = (
    r"\S*(elastic\.rendezvous\.\S+|ChildFailedError|SignalException|ProcessRaisedException|ProcessExitedException)\b"
)
_SURVIVED = r"Exception ignored (in|on|while)|--- Logging error ---|Exception in thread"
_LOGGED = r"(?-i:\b[WIV]\d{4} |WARN)"
_CHAINED = r"During handling of the above exception|The above exception was the direct cause"
_ZEROS = str.maketrans("123456789", "000000000")


class LoggedException(NamedTuple):
    text: str  # from the exception's name on
    frames: str  # the innermost ones
    launcher: bool  # the launcher's own, not the job's
    survived: bool  # printed by a process that went on
    chained: bool  # raised while the same process handled its previous one


class _OpenTraceback:
    def __init__(self, survived: bool, chained: bool) -> None:
        self.survived, self.chained = survived, chained
        self.frames: list[str] = []
        self.launcher = False
        self.writers = 1  # processes with the same prefix that are in a traceback
        self.in_frame = False


def rank_of(line: str) -> int | None:
    """Return the global rank in a line's prefix. `[default3]` is a local rank, and `[Rank 3]` that of any group."""
    found = compiled(r"(?-i:\[rank:? ?(\d{1,7})\]|\(default_pg\) Rank (\d{1,7})\])").search(line)
    return int(found[1] or found[2]) if found else None


class TracebackReader:
    def __init__(self) -> None:
        self._open: dict[tuple[str, int | None], _OpenTraceback] = {}  # by prefix, with its digits set to 0, and rank
        self._announced: dict[int | None, str] = {}
        self._lines_left = 0

    @property
    def active(self) -> bool:
        """Whether the next line matters even if it holds none of NEEDLES."""
        return self._lines_left > 0

    def read(self, line: str, rank: int | None) -> LoggedException | bool:
        """Return the exception that a line names, or else whether the line is inside a traceback.

        Source code that a traceback quotes must not be matched against the rules.
        """
        self._lines_left -= 1
        if self._lines_left <= 0 or max(len(self._open), len(self._announced)) > _MAX_OPEN:
            self._open.clear()
            self._announced.clear()
        if found := compiled(f"(?P<survived>{_SURVIVED})|(?P<chained>{_CHAINED})").search(line):
            self._announced[rank] = str(found.lastgroup)
            self._lines_left = _MAX_GAP
            return True
        # A traceback quoted inside JSON has "\n" written out, and is read as the one line that it is.
        if "\\n" not in line and (found := compiled(_OPENING).search(line)):
            self._enter(line[: found.start()], found, rank)
            return True
        shape = line.translate(_ZEROS)
        key = max((key for key in self._open if key[1] == rank and shape.startswith(key[0])), default=None)
        if key is None:
            return self._read_bare_exception(line, rank)
        trace, body = self._open[key], line[len(key[0]) :]
        if body.startswith(("    ", "\t")):
            return True
        named = compiled(_USUAL_EXCEPTION).match(body) or (trace.in_frame and compiled(_ANY_EXCEPTION).match(body))
        if named:
            return self._close(key, body)
        trace.in_frame = trace.in_frame and not body
        return self._read_bare_exception(line, rank)

    def _enter(self, prefix: str, opening: re.Match[str], rank: int | None) -> None:
        self._lines_left = _MAX_GAP
        header = "Traceback" in opening[0][:40]
        # A header may follow an unfinished progress bar, or another process's half line.
        key = ("" if "%|" in prefix else prefix.translate(_ZEROS), rank)
        if key not in self._open:
            announcement = self._announced.pop(rank, "")
            survived = announcement == "survived" or bool(compiled(_LOGGED).search(prefix))
            self._open[key] = _OpenTraceback(
                survived=survived, chained=announcement == "chained" or opening[1] == "Original "
            )
        elif header:
            self._open[key].writers += 1
        trace = self._open[key]
        if not header:
            trace.frames = [*trace.frames[-7:], opening[0]]
            trace.launcher = trace.launcher or bool(compiled(_LAUNCHER).search(opening[0]))
            trace.in_frame = True

    def _close(self, key: tuple[str, int | None], text: str) -> LoggedException:
        trace = self._open[key]
        trace.writers -= 1
        if not trace.writers:
            del self._open[key]
        launcher = trace.launcher or bool(compiled(_RELAYED).match(text))
        raised = LoggedException(
            text, "\n".join(trace.frames), launcher=launcher, survived=trace.survived, chained=trace.chained
        )
        trace.launcher = False
        return raised

    def _read_bare_exception(self, line: str, rank: int | None) -> LoggedException | bool:
        """Parse an exception whose traceback is missing, or whose prefix differs from that of its frames."""
        if not any(word in line for word in ("Error", "Exception", "Interrupt", "gaierror")):
            return False
        found = compiled(rf" {{0,8}}{_PREFIX} {{0,8}}(?={_USUAL_EXCEPTION})").match(line)
        key = next((key for key in reversed(self._open) if key[1] == rank), None)
        if key and not compiled(_LOGGED).search(line[:80]):
            found = found or compiled(rf"[\]:|)] +(?={_USUAL_EXCEPTION})").search(line)
        if not found or line.startswith("Error", found.end()):
            return False
        text = line[found.end() :]
        if key:
            return self._close(key, text)
        launcher = bool(compiled(_RELAYED).match(text))
        return LoggedException(text, frames="", launcher=launcher, survived=False, chained=False)
