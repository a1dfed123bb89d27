"""Divide a run's time into work that was kept, starts, faults and work that has to be repeated."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass
from typing import NamedTuple

from ..common.run_model import Goodput

MAX_TRAIL = 1024
MAX_ATTEMPTS = 200  # older ones are added up, and no longer change
MAX_SAVES = 64
NEVER = -math.inf
MIN_STALL = 30  # seconds without progress that count as a fault in an attempt that is stopped, or still runs


class AttemptPhases(NamedTuple):
    """The moments that divide one attempt, in order."""

    began: float
    trained_from: float
    kept_until: float
    trained_until: float
    until: float  # when the next attempt began


@dataclass
class _AttemptTimes:
    began: float
    resume_time: float  # when the work that it starts from had been done
    points: int = 0
    first: tuple[float, int | None] = (0, None)  # the time and step of its first progress
    trained_from: float = 0
    trained_until: float = 0
    highest_step: int | None = None
    ended: float | None = None
    failed: bool = False
    succeeded: bool = False
    longest_gap: float = 0  # between two lines of progress

    def is_stalled(self, now: float) -> bool:
        return not self.succeeded and now - self.trained_until > max(MIN_STALL, 2 * self.longest_gap)


class GoodputTracker:
    """All times are on one clock."""

    def __init__(self) -> None:
        self._attempts: list[_AttemptTimes] = []
        self._older = dict.fromkeys(("kept", "starts", "faults", "repeated"), 0.0)
        self._saves: dict[str, float] = {}
        self._trail: list[tuple[int, float]] = []  # the step and time of work that is kept so far
        self._steps_only_rise = True  # false if the job counts them anew in each epoch
        self._measured = False
        self._restored_until = NEVER  # until when the work of the last restored attempt was kept
        self._needs_save = False

    def begin_attempt(self, now: float, resumed: str | None) -> None:
        if len(self._attempts) >= MAX_ATTEMPTS:
            _add_phases(self._older, self.phases(now)[0])
            del self._attempts[0]
        self._attempts.append(_AttemptTimes(now, self._saves.get(resumed or "", NEVER)))
        self._needs_save = False

    def restore_attempt(self, phases: AttemptPhases, steps: list[tuple[float, int]], measured: bool) -> None:
        """Add an attempt of an earlier allocation, with the time and number of each step that it printed.

        The time from its end until the next attempt, which includes the wait in Slurm's queue, counts as a fault.
        """
        self.begin_attempt(phases.began, None)
        attempt, self._measured = self._attempts[-1], measured
        for moment, step in steps:
            self._note_step(attempt, moment, step)
        attempt.resume_time, self._restored_until = self._restored_until, phases.kept_until
        attempt.points = 2 if phases.trained_until > phases.trained_from else 0
        attempt.trained_from, attempt.trained_until = phases.trained_from, phases.trained_until
        attempt.ended, attempt.failed, self._needs_save = phases.trained_until, True, True

    def note_save(self, name: str, moment: float) -> None:
        self._saves[name] = max(moment, self._saves.pop(name, NEVER))
        if len(self._saves) > MAX_SAVES:
            del self._saves[next(iter(self._saves))]
        attempt = self._attempts[-1] if self._attempts else None
        if attempt and attempt.ended is None and moment > attempt.began:
            attempt.trained_until = max(attempt.trained_until, moment)

    def note_progress(self, moment: float, step: int | None) -> None:
        attempt = self._attempts[-1]
        moment = max(moment, attempt.began)
        first_time, first_step = attempt.first
        attempt.longest_gap = max(attempt.longest_gap, moment - attempt.trained_until if attempt.points else 0)
        if not attempt.points:
            attempt.points, attempt.first, attempt.trained_from = 1, (moment, step), moment
        elif attempt.points == 1 and (step is None or step != first_step):
            # The first line is printed after some steps, so go back by as many.
            share = 1.0
            if step is not None and first_step is not None and step > first_step:
                share = min(1, max(first_step, 1) / (step - first_step))
            attempt.trained_from = max(attempt.began, first_time - share * max(0, moment - first_time))
            attempt.points, self._measured = 2, True
        attempt.trained_until = max(attempt.trained_until, moment)
        if step is not None:
            self._note_step(attempt, moment, step)

    def _note_step(self, attempt: _AttemptTimes, moment: float, step: int) -> None:
        trail = self._trail
        if attempt.highest_step is None:
            if self._steps_only_rise and len(trail) > 1:
                # It resumed somewhere between this step and the one that it would have printed before.
                stride = trail[-1][0] - trail[-2][0]
                earliest = self._time_of(step - stride) if step - stride < trail[-1][0] else trail[-1][1]
                attempt.resume_time = min(max(attempt.resume_time, earliest), self._time_of(step))
            del trail[bisect.bisect_left(trail, (step, NEVER)) :]
        elif step <= attempt.highest_step:
            # A small step back is only another rank's line.
            self._steps_only_rise &= step >= min(attempt.highest_step / 2, attempt.highest_step - 2)
            return
        attempt.highest_step = step
        trail.append((step, moment))
        if len(trail) > MAX_TRAIL:
            del trail[1 : MAX_TRAIL // 2 : 2]

    def _time_of(self, step: int) -> float:
        index = bisect.bisect_left(self._trail, (step, NEVER))
        if index == len(self._trail):
            return math.inf
        after, after_time = self._trail[index]
        if not index:
            return after_time if step == after else NEVER
        before, before_time = self._trail[index - 1]
        return before_time + (after_time - before_time) * (step - before) / (after - before)

    def end_attempt(self, now: float, failed: bool, needs_save: bool, stopped: bool = False) -> None:
        """With `needs_save`, the work since the newest save is lost."""
        attempt = self._attempts[-1]
        attempt.ended, attempt.failed, attempt.succeeded = now, failed, not (failed or stopped)
        self._needs_save = needs_save

    def phases(self, now: float) -> list[AttemptPhases]:
        found, kept_until, until = [], math.inf, now
        if self._needs_save:  # what an attempt resumed from was saved, even if Muster saw no save
            kept_until = max([*self._saves.values(), *(attempt.resume_time for attempt in self._attempts)])
        for attempt in reversed(self._attempts):
            ended = until if attempt.ended is None or not attempt.failed else min(attempt.ended, until)
            if not self._measured:
                start, end = attempt.began, ended
            elif attempt.points:
                start = min(attempt.trained_from, ended)
                is_cut = attempt.failed or attempt.is_stalled(ended)
                end = min(max(start, attempt.trained_until), ended) if is_cut else ended
            else:
                start = end = attempt.began if attempt.failed else ended
            found.append(AttemptPhases(attempt.began, start, min(max(kept_until, start), end), end, until))
            until = attempt.began
            if attempt.points or attempt.resume_time > NEVER or not self._measured:  # else nothing shows its start
                kept_until = min(kept_until, attempt.resume_time)
        return found[::-1]

    def result(self, now: float) -> Goodput | None:
        if not self._attempts:
            return None
        totals = dict(self._older)
        for phases in self.phases(now):
            _add_phases(totals, phases)
        return {
            "share": round(totals["kept"] / (sum(totals.values()) or 1), 4),
            "kept": round(totals["kept"], 1),
            "starts": round(totals["starts"], 1),
            "faults": round(totals["faults"], 1),
            "repeated": round(totals["repeated"], 1),
            "measured": self._measured,
        }


def _add_phases(totals: dict[str, float], phases: AttemptPhases) -> None:
    for name, start, end in zip(("starts", "kept", "repeated", "faults"), phases, phases[1:]):
        totals[name] += end - start
