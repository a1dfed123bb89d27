"""Parse the NVIDIA driver's Xid errors from this boot's kernel log."""

from __future__ import annotations

import re
import time

from .facts import Xid
from .software import start

SLOT = r"(?P<slot>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})"
REPORT = re.compile(rf"(?P<series>S?Xid) \((PCI:)?{SLOT}[^)]*\): (?P<code>\d+),.*")
# A driver that loses a GPU at start-up prints no Xid, only a message that spans three lines.
LOST = re.compile(rf"The NVIDIA GPU {SLOT}\S*\s.*\s.*fallen off the bus")
CAUSE = re.compile(r"caused by previous Xid (\d+)")
STAMP = re.compile(r"\[ *(\d+\.\d+)\]")
FALLEN_OFF = 79
MAX_XIDS = 200


def kernel_log(timeout: float) -> tuple[bool, str]:
    """Return whether the kernel log is readable, and its text or the error. If dmesg fails, try the journal."""
    succeeded, output = start("dmesg", timeout=timeout).result()
    succeeded &= not output.startswith("dmesg:")  # a supervisor reaps every child, which hides the exit code
    if not succeeded:
        journal = start("journalctl", "--dmesg", "--quiet", "--output=short-monotonic", timeout=timeout).result()
        if journal[0] and STAMP.match(journal[1]):
            return journal
    return succeeded, output


def age_at(log: str, position: int) -> float | None:
    """Return how many seconds ago the line at this position was logged."""
    stamp = STAMP.match(log, log.rfind("\n", 0, position) + 1)
    return max(time.monotonic() - float(stamp[1]), 0) if stamp else None


def read_xids(log: str) -> list[Xid]:
    xids: dict[tuple[object, ...], Xid] = {}

    def record(match: re.Match[str], code: int, switch: bool = False) -> None:
        line, slot = " ".join(match[0].split())[:240], match["slot"].lower()
        key = (slot, code, switch, "Fatal" in line)  # a harmless report must not hide a fatal one of the same code
        count = xids[key]["count"] + 1 if key in xids else 1
        age = age_at(log, match.start())
        xids[key] = {"code": code, "switch": switch, "slot": slot, "count": count, "age": age, "line": line}

    for match in REPORT.finditer(log):
        # Count it as its cause, whose own line may no longer be in the log buffer.
        cause = CAUSE.search(match[0])
        record(match, int(cause[1] if cause else match["code"]), match["series"] == "SXid")
    for match in LOST.finditer(log):
        record(match, FALLEN_OFF)
    return list(xids.values())[-MAX_XIDS:]
