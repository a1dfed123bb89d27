"""Names the first cause of a failure, in one log and among the logs of several nodes."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from . import exits, patterns, stream, tracebacks, transport
from .causes import TABLE, Diagnosis
from .patterns import Pattern, compiled
from .rules import Priority, Rule
from .tracebacks import Raised

_LAST_LINES = 5
_CRASHED = (1, 134)  # the exit codes of an uncaught exception, in Python and in C++
# An error that this many lines of progress follow did not end the job.
_SURVIVAL = 30
# Up to this many, they may have come from other ranks while the failed one was exiting.
_FORGOTTEN = 300
# From here on torchrun speaks, and its traceback would push the job's own last lines out.
_CLOSING = (b"closing signal SIG", b"failed (exitcode: ")
_PROGRESS = rb"(?:(?:loss|step|iter|iteration|epoch)['\"]?[ :=]+\[?\d|it/s|s/it|init complete).*"
_WARNING = (
    r"(?-i:Warning\b|(?<!NCCL )(?<!=)\bWARN|\[W[ \d]|\bW\d{4} |(?<!=)\b(INFO|DEBUG)\b(?!.*(Error:|NCCL WARN)))"
    r"|\bwarning[:\]]"
    r"|\bretrying\b|will retry|trying again|falling back|\bskipping\b"
)
_FAILURE = (
    r"\b(fatal|panic(ked)?|abort(ed|ing)?|crashed|failed|failure)\b(?!\W{1,3}0)|\berror(: (?![\d.]+)|\]| -)|(?-i:ERROR)"
)
_FINISHED = r"\b(training|job|run) (is )?(finished|completed?|done)\b|^done\b|successfully"
_HARMLESS = r"libibverbs|ibv_open_device|NET/(OFI|Plugin)|\b(0|no|none) (\w+ )?(fail|error)"


class _Finding(NamedTuple):
    row: Rule
    evidence: str
    rank: int | None
    final: bool = False  # the process certainly ended here


def diagnose(lines: Iterable[str], failed: bool = False) -> Diagnosis:
    """The first cause that a log shows. With `failed`, the job is known to have failed and the id is never `none`."""
    return _read(stream.encoded(lines), failed)


def diagnose_file(path: str | os.PathLike[str], failed: bool = False) -> Diagnosis:
    with open(path, "rb") as log:
        return _read(iter(lambda: log.read(stream.BLOCK), b""), failed)


def first_cause(causes: Sequence[Diagnosis]) -> int:
    """The index of the cause to blame. Of equals the earliest wins, so put nodes that ended by themselves first."""

    def weight(index: int) -> float:
        cause = causes[index]
        if cause.get("weak") and index > 0:
            return Priority.PEER + 0.5
        standing = TABLE[cause["id"]].standing if cause["id"] in TABLE else Priority.CAUSE
        if cause.get("weak"):
            return min(standing, Priority.UNEXPLAINED - 0.5)
        # A kill is as much a start as an exception is. Only inside one log does a message say more than a signal.
        return Priority.CAUSE if standing == Priority.KILLED else standing

    return max(range(len(causes)), key=weight)


def _read(chunks: Iterable[bytes], failed: bool) -> Diagnosis:
    log = _Log()
    for block in stream.blocks(chunks):
        log.read(block)
    return log.verdict(failed)


def _strongest(findings: Iterable[_Finding]) -> _Finding | None:
    return max(findings, key=lambda finding: finding.row.standing, default=None)


class _Log:
    """What has been seen so far: at most one finding of each kind, so memory does not grow with the log."""

    def __init__(self) -> None:
        self.findings: dict[str, _Finding] = {}  # in the order seen
        self.hints: dict[str, _Finding] = {}
        self.survived: _Finding | None = None
        self.forgotten = False
        self.vague: _Finding | None = None
        self.previous: _Finding | None = None  # the latest exception, to which the next may be chained
        self.echo_ranks: set[int] = set()
        self.progress = 0
        self.tail: deque[str] = deque(maxlen=_LAST_LINES)
        self.tail_closed = False
        self.tracebacks = tracebacks.Tracebacks()
        self.exits = exits.ExitReader()
        self.transport = transport.TransportReader()

    def read(self, block: bytes) -> None:
        lowered = block.lower()
        shaped = stream.shapes(lowered)
        present = patterns.present(shaped)
        starts = {sign.start.encode() for sign in present if sign.kind != "raised"}
        hits = stream.lines_with(lowered, starts.union(stream.among(exits.NEEDLES, shaped)))
        hits |= stream.lines_with(block, stream.among(tracebacks.NEEDLES, shaped))
        done = 0
        for hit in (*sorted(hits), len(block)):
            while done <= hit and done < len(block):
                if not self.tracebacks.active and hit == len(block):
                    break
                start, end = stream.line_at(block, done if self.tracebacks.active else hit)
                self._count_progress(lowered, done, end)
                self._read_line(block[max(start, done) : end].decode(errors="replace").rstrip(), present)
                done = end + block.startswith(b"\n", end)
        self._count_progress(lowered, done, len(block))
        self.transport.feed_block(block, shaped)
        if not self.tail_closed:
            self._keep_tail(block)

    def _keep_tail(self, block: bytes) -> None:
        if closing := stream.lines_with(block, _CLOSING):
            block, self.tail_closed = block[: stream.line_at(block, min(closing))[0]], True
        lines = (line[-stream.REACH :].decode(errors="replace") for line in reversed(block.split(b"\n")))
        self.tail.extend(reversed(list(islice(filter(_worth_showing, lines), _LAST_LINES))))

    def _count_progress(self, lowered: bytes, start: int, end: int) -> None:
        if not (self.hints or (self.progress < _FORGOTTEN and (self.findings or self.vague or self.survived))):
            return
        count = len(list(islice(re.compile(_PROGRESS).finditer(lowered, start, end), _FORGOTTEN)))
        if count:
            self.hints.clear()
            self.progress += count
        if count and self.progress >= _SURVIVAL:
            passed = [finding for finding in self.findings.values() if not finding.final]
            self.survived = _strongest(passed) or self.survived
            self.forgotten = self.progress >= _FORGOTTEN or (self.forgotten and not passed)
            self.findings = {key: finding for key, finding in self.findings.items() if finding.final}
            self.vague = None

    def _read_line(self, line: str, present: list[Pattern]) -> None:
        if line.startswith("[muster] ") and " ended with exit code " not in line:
            return
        rank = tracebacks.rank_of(line)
        traced = self.tracebacks.read(line, rank)
        if traced is True:
            return
        if isinstance(traced, Raised):
            self._read_exception(line, rank, traced, present)
            return
        warning = compiled(_WARNING).search(line)
        for sign, at in patterns.matches(present, line, None):
            finding = _Finding(sign.row, stream.excerpt(line, at), rank)
            # Launchers report a lost peer or a signal as a warning.
            echo = sign.row.standing <= Priority.WAITED and not compiled("retry|NCCL INFO").search(line)
            if sign.kind == "proofs" and (echo or not warning):
                self._add(finding)
                break
            if sign.kind == "hints" or (sign.row.explains and "NCCL INFO" not in line):
                self.hints.setdefault(sign.row.id, finding)
                break
        if self.exits.read(line):
            # What stood when a worker ended stays, whatever the others go on to print.
            self.findings = {key: finding._replace(final=True) for key, finding in self.findings.items()}

    def _read_exception(self, line: str, rank: int | None, raised: Raised, present: list[Pattern]) -> None:
        if raised.survived:
            return
        found = patterns.matches(present, line, f"{raised.text}\n{raised.frames}")
        fallback = TABLE["unknown" if raised.launcher else "user_exception"]
        row, at = next(((s.row, at) for s, at in found if s.kind != "hints"), (fallback, len(line) - len(raised.text)))
        if raised.launcher and (self.exits.read(line) or self.exits.first) and row is fallback:
            return  # it only repeats how a worker ended
        # PyTorch puts the rank in front of a traceback only from its hook for uncaught exceptions.
        finding = _Finding(row, stream.excerpt(line, at), rank, final=rank is not None)
        previous, self.previous = self.previous, finding
        if raised.chained and previous and previous.rank == rank:
            if row.id == "user_exception" and previous.row.id not in ("user_exception", "unknown"):
                self.previous = previous  # a handler that fails as well adds nothing
                return
            # The outer exception names what the inner one only suffered, unless it is a clean-up that met no peer.
            outer = row.standing >= Priority.KILLED or raised.launcher
            if outer and self.findings.get("user_exception") == previous:
                del self.findings["user_exception"]
        self._add(finding)

    def _add(self, finding: _Finding) -> None:
        self.progress = 0
        if finding.row.id == "unknown":
            self.vague = self.vague or finding
            return
        self.findings.setdefault(finding.row.id, finding)
        if finding.row.standing <= Priority.LINK and finding.rank is not None and len(self.echo_ranks) < 100_000:
            self.echo_ranks.add(finding.rank)

    def verdict(self, failed: bool) -> Diagnosis:
        finding = self._ending(failed)
        died = self.exits.first.get("unknown")
        vague = " ".join(filter(None, (self.vague and self.vague.evidence, died and died.line)))
        if finding is None or finding.row.id != "user_exception" or "cuda" in finding.evidence.lower():
            said = finding.evidence if finding else vague
            explaining = (h for h in self.hints.values() if h.row.explains and compiled(h.row.explains).search(said))
            finding = next((hint for hint in explaining if not finding or hint.row != finding.row), finding)
        if finding is None and not vague:
            finding = _strongest(self.hints.values())
        if finding:
            ended = self.exits.first.get(finding.row.id) or died
            rank = ended.rank if finding.rank is None and ended else finding.rank
            cause = _cause(finding.row.id, finding.evidence, rank)
            if finding in self.hints.values() and finding.row.standing < Priority.MACHINE:
                cause["weak"] = True
            return cause
        troubled = self._ends_badly()
        if vague or failed or troubled:
            return self._unknown(silent=not (vague or troubled))
        network = self.transport.result()
        if network["transport"] == "socket" and network["node_count"] != 1:
            cause = _cause("socket_fallback", network["evidence"], None)
            cause["advice"] = network["reason"] or cause["advice"]
            return cause
        return _cause("none", "", None)

    def _ends_badly(self) -> bool:
        """Whether the last lines speak of a failure in words that the table does not hold."""
        for line in reversed(self.tail):
            if compiled(_FAILURE).search(line) and not compiled(f"{_WARNING}|{_HARMLESS}").search(line):
                return True
            if re.search(_PROGRESS, line.lower().encode()) or compiled(_FINISHED).search(line):
                break
        return False

    def _ending(self, failed: bool) -> _Finding | None:
        """The finding that best accounts for the end of the log; None if that is an exit with no known reason."""
        died = self.exits.first.get("unknown")
        signalled = (
            _Finding(TABLE[ended.id], stream.excerpt(ended.line), ended.rank)
            for ended in self.exits.first.values()
            if ended is not died
        )
        best = _strongest((*self.findings.values(), *signalled))
        if best and best.row.standing > Priority.UNEXPLAINED:
            return best
        if best and best.row.standing == Priority.STOPPED and (died or self.vague):
            best = None
        if best and died and self._died_first(died):
            best = None
        if self.survived is None:
            return best
        if best is None and died and died.code in _CRASHED and not self.forgotten:
            return self.survived
        # A log from elsewhere may be several nodes' logs in a row. Only what jobs catch all the time is let go.
        if not failed and self.survived.row.id not in ("user_exception", "missing_module"):
            return self.survived
        return best

    def _died_first(self, died: exits.Exit) -> bool:
        """Whether a worker ended for a reason of its own, and not of an echo."""
        if died.rank is None or died.rank in self.echo_ranks:
            return False
        return bool(self.echo_ranks) or died.code not in _CRASHED

    def _unknown(self, silent: bool) -> Diagnosis:
        died = self.exits.first.get("unknown")
        lines = [stream.excerpt(line, limit=200) for line in self.tail]
        for proof in (self.vague and self.vague.evidence, died and died.line):
            if proof and not any(proof.strip()[:100] in line for line in lines) and _worth_showing(proof):
                lines.append(stream.excerpt(proof, limit=200))
        rank = died.rank if died and died.rank is not None else self.vague.rank if self.vague else None
        cause = _cause("unknown", "\n".join(lines) or "The log is empty.", rank)
        if silent:
            cause["weak"] = True
        return cause


def _worth_showing(line: str) -> bool:
    note = line.startswith("[muster] ") and " ended with exit code " not in line
    return bool(line.strip(" \t=-*")) and not note and not transport.is_chatter(line)


def _cause(cause_id: str, evidence: str, rank: int | None) -> Diagnosis:
    return {"id": cause_id, "evidence": evidence, "advice": TABLE[cause_id].advice, "rank": rank}
