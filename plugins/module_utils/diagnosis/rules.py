"""The shape of a row in the table of causes."""

from __future__ import annotations

from enum import IntEnum
from typing import Literal, NamedTuple

Remedy = Literal["retry", "replace", "none"]


class Priority(IntEnum):
    """How near a finding lies to the start of a failure. The higher one is blamed."""

    HEALTHY = 0
    WARNING = 1  # also printed by jobs that work
    STOPPED = 2  # someone sent a signal
    PEER = 3  # saw another process go
    WAITED = 4  # gave up on another process
    LINK = 5  # a transfer failed, as it also does when the other end dies
    UNEXPLAINED = 6  # ended by itself and did not say why
    KILLED = 7
    CAUSE = 8
    MACHINE = 9  # makes the software above it fail in many ways


class Rule(NamedTuple):
    """One cause. `proofs`, `raised` and `hints` hold signs, one to a line.

    A sign is a regular expression that ignores case. It starts with plain text and has no `|` outside brackets,
    because that text, in which a lone dot is a dot, is what the reader searches a log for.
    """

    id: str
    standing: Priority
    remedy: Remedy
    advice: str
    # Count on any line but a warning.
    proofs: str = ""
    # Count only in an exception's own line, which is followed by "\n" and the innermost frames.
    raised: str = ""
    # Count on warnings too, but only until the job makes progress, and only if nothing else explains its end.
    hints: str = ""
    # Vaguer evidence that a hint of this row overrules. With it, a proof on a warning counts as a hint.
    explains: str = ""
