"""Find the root cause of a failure, in one log and across the logs of several nodes."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile

from . import exits, patterns, stream, tracebacks, transport
from .causes import TABLE, Diagnosis
from .divergence import DivergenceReader
from .findings import OFTEN_CAUGHT, PROGRESS, LogFinding, LogFindings, strongest
from .patterns import Pattern, PatternKind, compiled
from .rules import Priority
from .table_job import ABORT_AT_EXIT, ABORT_AT_EXIT_ADVICE
from .tracebacks import Fate, LoggedException

_LAST_LINES = 5
_CRASHED = (1, 134)  # the exit codes of an uncaught exception, in Python and in C++
_MESSAGE_LENGTH = 500  # bytes after an exception's line that may still be its message
# After these lines the output is torchrun's, whose traceback would displace the job's own last lines.
_TORCHRUN_SHUTDOWN = (b"closing signal SIG", b"failed (exitcode: ")
_RECOVERY = r"\bretrying\b|will retry|trying again|falling back|\bskipping\b|Ignoring this choice"
_WARNING = (
    r"(?-i:Warning\b|(?<!NCCL )(?<!=)\bWARN|\[W[ \d]|\bW\d{4} |(?<!=)\b(INFO|DEBUG)\b(?!.*(Error:|NCCL WARN)))"
    rf"|\bwarning[:\]]|select_algorithm\.py:\d+\]|{_RECOVERY}"
)
_FAILURE = (
    r"\b(fatal|panic(ked)?|abort(ed|ing)?|crashed|failed|failure)\b(?!\W{1,3}0)|\berror(: (?![\d.]+)|\]| -)|(?-i:ERROR)"
)
# Exceptions whose message is the traceback of the real one.
_WRAPPER = r"CheckpointException|WorkerGroupError|TrainingFailedError"
_FINISHED = r"\b(training|job|run) (is )?(finished|completed?|done)\b|^done\b|successfully"
_HARMLESS = r"<warn>|libibverbs|ibv_open_device|NET/(OFI|Plugin)|\b(0|no|none) (\w+ )?(fail|error)"


def diagnose(lines: Iterable[str], failed: bool = False, one_node: bool = False, running: bool = False) -> Diagnosis:
    """Return the root cause in a log. With `failed`, the job is known to have failed and the id is never `none`.

    `one_node` says that this is not several nodes' logs in a row, so progress after an error came after it in time.
    `running` says that all workers were alive at its end.
    """
    return _read(stream.encoded(lines)).diagnosis(failed, in_order=failed or one_node, running=running)


def diagnose_file(path: str | os.PathLike[str], failed: bool = False) -> Diagnosis:
    with open(path, "rb") as log:
        return _read(iter(lambda: log.read(stream.BLOCK), b"")).diagnosis(failed, in_order=failed, running=False)


def first_cause(causes: Sequence[Diagnosis]) -> int:
    """Return the index of the root cause. Ties go to the earliest, so list nodes that exited by themselves first."""

    def weight(index: int) -> float:
        cause = causes[index]
        if cause.get("weak") and index > 0 and cause["id"] != "user_exception":
            return Priority.PEER + 0.5
        priority = TABLE[cause["id"]].priority if cause["id"] in TABLE else Priority.CAUSE
        if cause.get("weak"):
            return min(priority, Priority.UNEXPLAINED - 0.5)
        # Across nodes a kill ranks with an exception. Only within one log does a message outrank a signal.
        return Priority.CAUSE if priority == Priority.KILLED else priority

    return max(range(len(causes)), key=weight)


def _read(chunks: Iterable[bytes]) -> _LogReader:
    log = _LogReader()
    for block in stream.blocks(chunks):
        log.read(block)
    return log


class _LogReader:
    """The state of one log's diagnosis."""

    def __init__(self) -> None:
        self.found = LogFindings()
        self.previous: LogFinding | None = None  # the latest exception, to which the next may be chained
        self.message_left = 0  # bytes that may still belong to its message
        self.tail: deque[str] = deque(maxlen=_LAST_LINES)
        self.tail_closed = False
        self.prints_progress = False
        self.tracebacks = tracebacks.TracebackReader()
        self.exits = exits.ExitReader()
        self.transport = transport.TransportReader()
        self.divergence = DivergenceReader()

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
                start = max(start, done)
                self.found.read_progress(lowered, done, start)
                self.message_left -= start - done
                if not self._read_line(block[start:end].decode(errors="replace").rstrip(), candidates):
                    self.found.read_progress(lowered, start, end)
                    self.message_left -= end - start
                done = end + 1 if block.startswith(b"\n", end) else end
        self.found.read_progress(lowered, done, len(block))
        self.message_left -= len(block) - done
        self.transport.feed_block(block, distinct)
        self.divergence.feed_block(block, lowered)
        self.prints_progress = self.prints_progress or any(word in distinct for word in (b"loss", b"it/s", b"s/it"))
        if not self.tail_closed:
            self._keep_tail(block)

    def _keep_tail(self, block: bytes) -> None:
        if closing := stream.lines_with(block, _TORCHRUN_SHUTDOWN):
            block, self.tail_closed = block[: stream.line_at(block, min(closing))[0]], True
        lines = (line[-stream.CONTEXT :].decode(errors="replace") for line in reversed(block.split(b"\n")))
        self.tail.extend(reversed(list(islice(filter(_worth_showing, lines), _LAST_LINES))))

    def _read_line(self, line: str, candidates: list[Pattern]) -> bool:
        """Return whether the line is part of an error, and so is no progress even if it names a step."""
        if line.startswith("[muster] ") and " ended with exit code " not in line:
            return True
        rank = tracebacks.rank_of(line)
        traced = self.tracebacks.read(line, rank)
        if traced is True:
            self.message_left = 0
        elif isinstance(traced, LoggedException):
            self._read_exception(line, rank, traced, candidates)
        else:
            matched = self._read_message(line, rank, candidates)
            if self.exits.read(line):
                self.found.worker_exited()
            return matched
        return True

    def _read_message(self, line: str, rank: int | None, candidates: list[Pattern]) -> bool:
        warning = compiled(_WARNING).search(line)
        if warning and (handled := self._exception_that_continues(rank)) and _recovers(handled, line):
            self.found.recovered_from(handled)
        for pattern, at in patterns.matches(candidates, line, None):
            finding = LogFinding(pattern.rule, stream.excerpt(line, at), rank)
            if pattern.kind is PatternKind.DETAIL:
                self.found.add_detail(pattern.rule, stream.excerpt(line[at:], limit=100))
                return True
            # Launchers report a lost peer or a signal as a warning.
            secondary = pattern.rule.priority <= Priority.WAITED and not compiled("retry|NCCL INFO").search(line)
            if pattern.kind is PatternKind.LINE and (secondary or not warning):
                outer = self._exception_that_continues(rank)
                if outer and outer.rule.id == "user_exception" and pattern.rule.priority >= Priority.KILLED:
                    self.found.discard(outer)
                    finding = self.previous = finding._replace(fate=outer.fate, final=outer.final)
                if finding.fate is not Fate.HARMLESS:
                    self.found.add(finding)
                return True
            warns = pattern.rule.explains and not pattern.rule.explains_exceptions and "NCCL INFO" not in line
            if pattern.kind is PatternKind.HINT or warns:
                self.found.hints.setdefault(pattern.rule.id, finding)
                return True
        return False

    def _exception_that_continues(self, rank: int | None) -> LogFinding | None:
        """Return the exception whose message this line may be part of. Many name the real error on a later line."""
        return self.previous if self.previous and self.message_left > 0 and self.previous.rank == rank else None

    def _read_exception(self, line: str, rank: int | None, raised: LoggedException, candidates: list[Pattern]) -> None:
        fallback = TABLE["unknown" if raised.launcher else "user_exception"]
        rule, at = fallback, len(line) - len(raised.text)
        for pattern, position in patterns.matches(candidates, line, f"{raised.text}\n{raised.frames}"):
            if pattern.kind in (PatternKind.LINE, PatternKind.EXCEPTION):
                rule, at = pattern.rule, position
                break
        if raised.launcher and (self.exits.read(line) or self.exits.first) and rule is fallback:
            return  # it only repeats how a worker ended
        previous = self.previous if self.previous and self.previous.rank == rank else None
        if previous and not (raised.chained or compiled(_WRAPPER).search(previous.evidence)):
            previous = None
        quoting = self._exception_that_continues(rank) if not raised.frames else None
        if quoting and quoting.evidence.endswith(":"):
            previous = quoting
        fate = _fate_in_chain(previous, raised)
        finding = LogFinding(rule, stream.excerpt(line, at), rank, fate, final=fate is Fate.FATAL)
        if previous and fate is Fate.HARMLESS:
            self.found.discard(previous)
        elif previous and previous.fate is not Fate.HARMLESS:
            # The outer exception is the more specific, unless it comes from a clean-up that lost its peer.
            is_specific = rule.priority >= Priority.KILLED or raised.launcher
            self.found.discard(previous)
            previous = previous._replace(fate=fate, final=finding.final)
            if rule.id == "user_exception" and previous.rule.id not in ("user_exception", "unknown"):
                finding = previous  # a handler that fails as well adds nothing
            elif not (is_specific and previous.rule.id == "user_exception"):
                self.found.add(previous)
        self.previous, self.message_left = finding, _MESSAGE_LENGTH
        if fate is not Fate.HARMLESS:
            self.found.add(finding)

    def diagnosis(self, failed: bool, in_order: bool, running: bool) -> Diagnosis:
        best = self._best_finding(in_order)
        died = self.exits.first.get("unknown")
        vague = " ".join(self._unexplained_lines())
        best = self._hint_that_explains(best, vague) or best
        if best is None and not self.found.vague and (evidence := self.divergence.evidence):
            return {**_cause("diverged", evidence, None), "weak": True}
        if best is None and not vague:
            best = strongest(hint for hint in self.found.hints.values() if self._is_last_resort(hint, failed))
        if best:
            ended = self.exits.first.get(best.rule.id) or died
            rank = ended.rank if best.rank is None and ended else best.rank
            cause = _cause(best.rule.id, best.evidence, rank)
            if self._is_weak(best) or (running and best.doubtful):
                cause["weak"] = True
            if best.doubtful and best.fate:
                cause["doubtful"] = True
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

    def _is_last_resort(self, hint: LogFinding, failed: bool) -> bool:
        """Return whether a warning may be the cause where nothing else is."""
        if hint.rule.id == "ib_transport_error":
            return self.transport.result()["transport"] != "socket"
        if failed or not hint.rule.explains_exceptions:
            return True
        return any(
            compiled(regex.strip()).search(line) for regex in hint.rule.hints.strip().splitlines() for line in self.tail
        )

    def _is_weak(self, best: LogFinding) -> bool:
        """Return whether a cause on another node is more likely, if there is one."""
        if best.rule.priority == Priority.MACHINE or best.fate is Fate.FATAL:
            return False
        if best in self.found.hints.values():
            # A warning that explains this node's own exception is as good as that exception.
            return not any(each.fate and each.rule.priority == Priority.CAUSE for each in self.found.errors.values())
        died = self.exits.first.get("unknown")
        if not (best.doubtful or best.rule.id == "user_exception") or (died and self._died_first(died)):
            return False
        lost_a_peer = any(Priority.PEER <= each.rule.priority <= Priority.LINK for each in self.found.errors.values())
        return lost_a_peer or (not died and (bool(best.steps) or best.fate is Fate.BACKGROUND))

    def _hint_that_explains(self, best: LogFinding | None, vague: str) -> LogFinding | None:
        """Return an earlier warning of another rule that gives the real reason for the error, if there is one."""
        error = best.evidence if best else vague
        is_own = best is not None and best.rule.id == "user_exception" and "cuda" not in error.lower()
        # On a node that prints no progress, the failed try may be hours older than a time-out.
        may_be_stale = best is not None and best.rule.priority == Priority.WAITED and not self.prints_progress
        for hint in self.found.hints.values():
            if hint.rule.explains_exceptions and may_be_stale:
                continue
            applies = (best is None or hint.rule != best.rule) and (hint.rule.explains_exceptions or not is_own)
            if applies and hint.rule.explains and compiled(hint.rule.explains).search(error):
                return hint
        return None

    def _unexplained_lines(self) -> list[str]:
        """Return the first error and the first exit that match no specific rule."""
        lines = [self.found.vague.evidence] if self.found.vague else []
        if died := self.exits.first.get("unknown"):
            lines.append(died.line)
        return lines

    def _tail_reports_failure(self) -> bool:
        """Return whether the last lines report a failure in words that no rule matches."""
        for line in reversed(self.tail):
            if compiled(_FAILURE).search(line) and not compiled(f"{_WARNING}|{_HARMLESS}").search(line):
                return True
            if re.search(PROGRESS, line.lower().encode()) or compiled(_FINISHED).search(line):
                break
        return False

    def _best_finding(self, in_order: bool) -> LogFinding | None:
        """Return the error that best explains the end of the log, or None for an exit with no known reason."""
        died, survived = self.exits.first.get("unknown"), self.found.survived
        signalled = (
            LogFinding(TABLE[ended.id], stream.excerpt(ended.line), ended.rank)
            for ended in self.exits.first.values()
            if ended is not died
        )
        errors = self.found.errors.values()
        best = strongest((*(each for each in errors if not each.doubtful), *signalled))
        if not best or best.rule.priority < Priority.UNEXPLAINED:
            # Had an ordinary caught exception ended its process, that exit would have come before the time-out.
            timed_out = "collective_timeout" in self.found.errors and died and died.rank in self.found.secondary_ranks
            doubtful = (each for each in errors if each.doubtful and not (timed_out and each.rule.id in OFTEN_CAUGHT))
            best = strongest((*doubtful, *filter(None, [best])))
        if best and best.rule.id == "user_exception":
            # What goes wrong after a process was killed follows from the kill.
            earlier = takewhile(lambda each: each.rule.id != "user_exception", errors)
            best = next((each for each in earlier if each.rule.priority == Priority.KILLED and not each.steps), best)
        if best and best.rule.priority > Priority.UNEXPLAINED:
            return best
        if best and best.rule.priority == Priority.STOPPED and (died or self.found.vague):
            best = None
        if best and died and self._died_first(died):
            best = None
        if survived is None:
            return best
        if best is None and died and died.code in _CRASHED and not self.found.survived_long_ago:
            return None if self.found.vague and survived.doubtful and survived.fate else survived
        # A log from elsewhere may be several nodes' logs in a row. Ignore only errors that jobs often catch.
        if not in_order and survived.rule.id not in OFTEN_CAUGHT and survived.fate in (None, Fate.UNCLEAR):
            return survived
        return best

    def _died_first(self, died: exits.WorkerExit) -> bool:
        """Return whether a worker exited for a reason of its own, and not as a secondary failure."""
        if died.rank is None or died.rank in self.found.secondary_ranks:
            return False
        return bool(self.found.secondary_ranks) or died.code not in _CRASHED

    def _unknown(self, silent: bool) -> Diagnosis:
        died = self.exits.first.get("unknown")
        lines = [stream.excerpt(line, limit=200) for line in self.tail]
        for evidence in self._unexplained_lines():
            if not any(evidence.strip()[:100] in line for line in lines) and _worth_showing(evidence):
                lines.append(stream.excerpt(evidence, limit=200))
        rank = died.rank if died else None
        if rank is None and self.found.vague:
            rank = self.found.vague.rank
        cause = _cause("unknown", "\n".join(lines) or "The log is empty.", rank)
        if self.found.vague and ABORT_AT_EXIT in self.found.vague.evidence:
            cause["advice"] = ABORT_AT_EXIT_ADVICE
        if silent:
            cause["weak"] = True
        return cause


def _recovers(handled: LogFinding, line: str) -> bool:
    """Return whether the line after an exception says that its process goes on."""
    if handled.fate is Fate.CAUGHT:
        return bool(compiled(_RECOVERY).search(line))
    return handled.fate is Fate.UNCLEAR and "Ignoring this choice" in line


def _fate_in_chain(previous: LogFinding | None, raised: LoggedException) -> Fate:
    """A chain of exceptions has one fate. Its announcement precedes the first, and its last starts highest up."""
    if previous is None or previous.fate is None or raised.fate is Fate.FATAL:
        return raised.fate
    if previous.fate is Fate.FATAL or not raised.frames:
        return previous.fate
    is_announced = previous.fate in (Fate.HARMLESS, Fate.BACKGROUND)
    return previous.fate if is_announced and raised.fate in (Fate.CAUGHT, Fate.BACKGROUND) else raised.fate


def _worth_showing(line: str) -> bool:
    note = line.startswith("[muster] ") and " ended with exit code " not in line
    return bool(line.strip(" \t=-*")) and not note and not transport.is_chatter(line)


def _cause(cause_id: str, evidence: str, rank: int | None) -> Diagnosis:
    return {"id": cause_id, "evidence": evidence, "advice": TABLE[cause_id].advice, "rank": rank}
