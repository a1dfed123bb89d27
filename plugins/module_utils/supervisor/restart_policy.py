"""Decide how soon a job restarts, and whether its save is to blame for a failure."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..common.run_model import Cause

QUICK_FAILURE = 30  # an attempt that is this short, and neither trained nor saved, failed at once
MAX_BACKOFF = 60

_LOADING = re.compile(r"(?<![a-z])load(?!er)|resum|restor|state_dict|checkpoint|ckpt|pickl|JSONDecodeError", re.I)
_INCOMPLETE = re.compile(r"FileNotFoundError|No such file|EOFError|JSONDecodeError")


class FailedAttempt(NamedTuple):
    cause: Cause
    seconds: float
    trained: bool  # it printed progress or wrote a save
    was_loading: bool  # its last lines were about loading


def mentions_loading(lines: list[str]) -> bool:
    """Only the first traceback counts, since a job prints that it loads its save when all is well too."""
    start = next((index for index, line in enumerate(lines) if "Traceback (most recent" in line), None)
    if start is None:
        return bool(_LOADING.search("".join([line for line in lines if line.strip()][-2:])))
    ends = (index for index in range(start + 1, len(lines)) if re.match(r"(\[rank\d+\]: )?[\w.]+(:|$)", lines[index]))
    traceback = lines[start : next(ends, len(lines)) + 1]
    # A frame such as `trainer.train(resume_from_checkpoint=...)` lies above every error.
    return bool(
        _LOADING.search("\n".join(traceback[-8:])) or re.search(r", in \w*(load|resum|restor)", "".join(traceback))
    )


def backoff(quick_failures: int) -> float:
    """The wait after so many attempts in a row have failed at once. The first restart never waits."""
    return 0 if quick_failures < 2 else min(2 ** min(quick_failures - 2, 10), MAX_BACKOFF)


def failed_at_once(attempt: FailedAttempt) -> bool:
    return not attempt.trained and attempt.seconds < QUICK_FAILURE


def failed_to_load(attempt: FailedAttempt) -> bool:
    """Whether an attempt that resumed from a save failed because of it."""
    if attempt.trained:
        return False
    is_own_error = attempt.cause["id"] in ("user_exception", "unknown")
    return attempt.cause["id"] == "bad_checkpoint" or (
        is_own_error and (attempt.was_loading or shows_damage(attempt.cause))
    )


def shows_damage(cause: Cause) -> bool:
    """The error is about the save's files, where others may be a fault in the code that loads them."""
    return cause["id"] == "bad_checkpoint" or bool(_INCOMPLETE.search(cause["evidence"]))
