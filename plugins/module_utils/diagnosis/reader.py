"""Find the root cause of a failure, in one log and across the logs of several nodes."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from . import exits, patterns, stream, tracebacks, transport
from .causes import TABLE, Diagnosis
from .patterns import Pattern, PatternKind, compiled
from .rules import Priority, Rule
from .tracebacks import LoggedException

_LAST_LINES = 5
_CRASHED = (1, 134)  # the exit codes of an uncaught exception, in Python and in C++
# An error followed by this many progress lines did not end the job.
_PROGRESS_TO_SURVIVE = 30
# Fewer progress lines than this may come from other ranks while the failed one exits. After more, the error is stale.
_PROGRESS_TO_FORGET = 300
# After these lines the output is torchrun's, whose traceback would displace the job's own last lines.
_TORCHRUN_SHUTDOWN = (b"closing signal SIG", b"failed (exitcode: ")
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


class _Match(NamedTuple):
    rule: Rule
    evidence: str
    rank: int | None
    final: bool = False  # the process certainly ended here


def diagnose(lines: Iterable[str], failed: bool = False) -> Diagnosis:
    """Return the root cause in a log. With `failed`, the job is known to have failed and the id is never `none`."""
    return _read(stream.encoded(lines), failed)


def diagnose_file(path: str | os.PathLike[str], failed: bool = False) -> Diagnosis:
    with open(path, "rb") as log:
        return _read(iter(lambda: log.read(stream.BLOCK), b""), failed)


def first_cause(causes: Sequence[Diagnosis]) -> int:
    """Return the index of the root cause. Ties go to the earliest, so list nodes that exited by themselves first."""

    def weight(index: int) -> float:
        cause = causes[index]
        if cause.get("weak") and index > 0:
            return Priority.PEER + 0.5
        priority = TABLE[cause["id"]].priority if cause["id"] in TABLE else Priority.CAUSE
        if cause.get("weak"):
            return min(priority, Priority.UNEXPLAINED - 0.5)
        # Across nodes a kill ranks with an exception. Only within one log does a message outrank a signal.
        return Priority.CAUSE if priority == Priority.KILLED else priority

    return max(range(len(causes)), key=weight)


def _read(chunks: Iterable[bytes], failed: bool) -> Diagnosis:
    log = _LogReader()
    for block in stream.blocks(chunks):
        log.read(block)
    return log.diagnosis(failed)


def _strongest(matches: Iterable[_Match]) -> _Match | None:
    return max(matches, key=lambda match: match.rule.priority, default=None)


class _LogReader:
    """The state of one log's diagnosis. It keeps one match for each rule, so memory does not grow with the log."""

    def __init__(self) -> None:
        self.matches: dict[str, _Match] = {}  # in the order seen
        self.hints: dict[str, _Match] = {}
        self.survived: _Match | None = None  # an error after which the job kept training
        self.survived_long_ago = False
        self.vague: _Match | None = None  # the first error that does not say what failed
        self.previous: _Match | None = None  # the latest exception, to which the next may be chained
        self.secondary_ranks: set[int] = set()  # ranks whose error may follow from another rank's
        self.progress = 0
        self.tail: deque[str] = deque(maxlen=_LAST_LINES)
        self.tail_closed = False
        self.tracebacks = tracebacks.TracebackReader()
        self.exits = exits.ExitReader()
        self.transport = transport.TransportReader()

    def read(self, block: bytes) -> None:
        lowered = block.lower()
        distinct = stream.distinct_lines(lowered)
        candidates = patterns.candidates(distinct)
        prefixes = {pattern.prefix.encode() for pattern in candidates if pattern.kind is not PatternKind.EXCEPTION}
        hits = stream.lines_with(lowered, prefixes.union(stream.possible_needles(exits.NEEDLES, distinct)))
        hits |= stream.lines_with(block, stream.possible_needles(tracebacks.NEEDLES, distinct))
        done = 0
        for hit in (*sorted(hits), len(block)):
            while done <= hit and done < len(block):
                if not self.tracebacks.active and hit == len(block):
                    break
                start, end = stream.line_at(block, done if self.tracebacks.active else hit)
                self._count_progress(lowered, done, end)
                self._read_line(block[max(start, done) : end].decode(errors="replace").rstrip(), candidates)
                done = end + 1 if block.startswith(b"\n", end) else end
        self._count_progress(lowered, done, len(block))
        self.transport.feed_block(block, distinct)
        if not self.tail_closed:
            self._keep_tail(block)

    def _keep_tail(self, block: bytes) -> None:
        if closing := stream.lines_with(block, _TORCHRUN_SHUTDOWN):
            block, self.tail_closed = block[: stream.line_at(block, min(closing))[0]], True
        lines = (line[-stream.CONTEXT :].decode(errors="replace") for line in reversed(block.split(b"\n")))
        self.tail.extend(reversed(list(islice(filter(_worth_showing, lines), _LAST_LINES))))

    def _count_progress(self, lowered: bytes, start: int, end: int) -> None:
        has_error = self.matches or self.vague or self.survived
        if not self.hints and not (has_error and self.progress < _PROGRESS_TO_FORGET):
            return
        count = len(list(islice(re.compile(_PROGRESS).finditer(lowered, start, end), _PROGRESS_TO_FORGET)))
        if count:
            self.hints.clear()
            self.progress += count
        if count and self.progress >= _PROGRESS_TO_SURVIVE:
            outlived = [match for match in self.matches.values() if not match.final]
            self.survived = _strongest(outlived) or self.survived
            self.survived_long_ago = self.progress >= _PROGRESS_TO_FORGET or (self.survived_long_ago and not outlived)
            self.matches = {key: match for key, match in self.matches.items() if match.final}
            self.vague = None

    def _read_line(self, line: str, candidates: list[Pattern]) -> None:
        if line.startswith("[muster] ") and " ended with exit code " not in line:
            return
        rank = tracebacks.rank_of(line)
        traced = self.tracebacks.read(line, rank)
        if traced is True:
            return
        if isinstance(traced, LoggedException):
            self._read_exception(line, rank, traced, candidates)
            return
        warning = compiled(_WARNING).search(line)
        for pattern, at in patterns.matches(candidates, line, None):
            match = _Match(pattern.rule, stream.excerpt(line, at), rank)
            # Launchers report a lost peer or a signal as a warning.
            secondary = pattern.rule.priority <= Priority.WAITED and not compiled("retry|NCCL INFO").search(line)
            if pattern.kind is PatternKind.LINE and (secondary or not warning):
                self._add(match)
                break
            if pattern.kind is PatternKind.HINT or (pattern.rule.explains and "NCCL INFO" not in line):
                self.hints.setdefault(pattern.rule.id, match)
                break
        if self.exits.read(line):
            # Errors logged before a worker exited are final, whatever the other workers print later.
            self.matches = {key: match._replace(final=True) for key, match in self.matches.items()}

    def _read_exception(self, line: str, rank: int | None, raised: LoggedException, candidates: list[Pattern]) -> None:
        if raised.survived:
            return
        fallback = TABLE["unknown" if raised.launcher else "user_exception"]
        rule, at = fallback, len(line) - len(raised.text)
        for pattern, position in patterns.matches(candidates, line, f"{raised.text}\n{raised.frames}"):
            if pattern.kind is not PatternKind.HINT:
                rule, at = pattern.rule, position
                break
        if raised.launcher and (self.exits.read(line) or self.exits.first) and rule is fallback:
            return  # it only repeats how a worker ended
        # PyTorch puts the rank in front of a traceback only from its hook for uncaught exceptions.
        match = _Match(rule, stream.excerpt(line, at), rank, final=rank is not None)
        previous, self.previous = self.previous, match
        if raised.chained and previous and previous.rank == rank:
            if rule.id == "user_exception" and previous.rule.id not in ("user_exception", "unknown"):
                self.previous = previous  # a handler that fails as well adds nothing
                return
            # The outer exception is the more specific, unless it comes from a clean-up that lost its peer.
            outer = rule.priority >= Priority.KILLED or raised.launcher
            if outer and self.matches.get("user_exception") == previous:
                del self.matches["user_exception"]
        self._add(match)

    def _add(self, match: _Match) -> None:
        self.progress = 0
        if match.rule.id == "unknown":
            self.vague = self.vague or match
            return
        self.matches.setdefault(match.rule.id, match)
        if match.rule.priority <= Priority.LINK and match.rank is not None and len(self.secondary_ranks) < 100_000:
            self.secondary_ranks.add(match.rank)

    def diagnosis(self, failed: bool) -> Diagnosis:
        match = self._best_match(failed)
        died = self.exits.first.get("unknown")
        vague = " ".join(self._unexplained_lines())
        if match is None or match.rule.id != "user_exception" or "cuda" in match.evidence.lower():
            match = self._hint_that_explains(match, vague) or match
        if match is None and not vague:
            match = _strongest(self.hints.values())
        if match:
            ended = self.exits.first.get(match.rule.id) or died
            rank = ended.rank if match.rank is None and ended else match.rank
            cause = _cause(match.rule.id, match.evidence, rank)
            if match in self.hints.values() and match.rule.priority < Priority.MACHINE:
                cause["weak"] = True
            return cause
        reports_failure = self._tail_reports_failure()
        if vague or failed or reports_failure:
            return self._unknown(silent=not (vague or reports_failure))
        network = self.transport.result()
        if network["transport"] == "socket" and network["node_count"] != 1:
            cause = _cause("socket_fallback", network["evidence"], None)
            cause["advice"] = network["reason"] or cause["advice"]
            return cause
        return _cause("none", "", None)

    def _hint_that_explains(self, match: _Match | None, vague: str) -> _Match | None:
        """Return an earlier warning of another rule that gives the real reason for the error, if there is one."""
        error = match.evidence if match else vague
        for hint in self.hints.values():
            is_same_rule = match is not None and hint.rule == match.rule
            if not is_same_rule and hint.rule.explains and compiled(hint.rule.explains).search(error):
                return hint
        return None

    def _unexplained_lines(self) -> list[str]:
        """Return the first error and the first exit that match no specific rule."""
        lines = [self.vague.evidence] if self.vague else []
        if died := self.exits.first.get("unknown"):
            lines.append(died.line)
        return lines

    def _tail_reports_failure(self) -> bool:
        """Return whether the last lines report a failure in words that no rule matches."""
        for line in reversed(self.tail):
            if compiled(_FAILURE).search(line) and not compiled(f"{_WARNING}|{_HARMLESS}").search(line):
                return True
            if re.search(_PROGRESS, line.lower().encode()) or compiled(_FINISHED).search(line):
                break
        return False

    def _best_match(self, failed: bool) -> _Match | None:
        """Return the match that best explains the end of the log, or None for an exit with no known reason."""
        died = self.exits.first.get("unknown")
        signalled = (
            _Match(TABLE[ended.id], stream.excerpt(ended.line), ended.rank)
            for ended in self.exits.first.values()
            if ended is not died
        )
        best = _strongest((*self.matches.values(), *signalled))
        if best and best.rule.priority > Priority.UNEXPLAINED:
            return best
        if best and best.rule.priority == Priority.STOPPED and (died or self.vague):
            best = None
        if best and died and self._died_first(died):
            best = None
        if self.survived is None:
            return best
        if best is None and died and died.code in _CRASHED and not self.survived_long_ago:
            return self.survived
        # A log from elsewhere may be several nodes' logs in a row. Ignore only errors that jobs often catch.
        if not failed and self.survived.rule.id not in ("user_exception", "missing_module"):
            return self.survived
        return best

    def _died_first(self, died: exits.WorkerExit) -> bool:
        """Return whether a worker exited for a reason of its own, and not as a secondary failure."""
        if died.rank is None or died.rank in self.secondary_ranks:
            return False
        return bool(self.secondary_ranks) or died.code not in _CRASHED

    def _unknown(self, silent: bool) -> Diagnosis:
        died = self.exits.first.get("unknown")
        lines = [stream.excerpt(line, limit=200) for line in self.tail]
        for evidence in self._unexplained_lines():
            if not any(evidence.strip()[:100] in line for line in lines) and _worth_showing(evidence):
                lines.append(stream.excerpt(evidence, limit=200))
        rank = died.rank if died else None
        if rank is None and self.vague:
            rank = self.vague.rank
        cause = _cause("unknown", "\n".join(lines) or "The log is empty.", rank)
        if silent:
            cause["weak"] = True
        return cause


def _worth_showing(line: str) -> bool:
    note = line.startswith("[muster] ") and " ended with exit code " not in line
    return bool(line.strip(" \t=-*")) and not note and not transport.is_chatter(line)


def _cause(cause_id: str, evidence: str, rank: int | None) -> Diagnosis:
    return {"id": cause_id, "evidence": evidence, "advice": TABLE[cause_id].advice, "rank": rank}
