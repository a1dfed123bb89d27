"""The NVIDIA driver's error reports in this boot's kernel log."""

from __future__ import annotations

import re
import time

from .facts import Xid
from .software import start

SLOT = r"(?P<slot>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})"
REPORT = re.compile(rf"(?P<series>S?Xid) \((PCI:)?{SLOT}[^)]*\): (?P<code>\d+),.*")
# Drivers that lose a GPU while they start print no Xid, and break the sentence over three lines.
LOST = re.compile(rf"The NVIDIA GPU {SLOT}\S*\s.*\s.*fallen off the bus")
CAUSE = re.compile(r"caused by previous Xid (\d+)")
STAMP = re.compile(r"\[ *(\d+\.\d+)\]")
FALLEN_OFF = 79
MOST = 200


def kernel_log(timeout: float) -> tuple[bool, str]:
    """Where dmesg is for root alone, the groups adm and systemd-journal may still read the journal."""
    succeeded, output = start("dmesg", timeout=timeout).result()
    if not succeeded:
        journal = start("journalctl", "--dmesg", "--quiet", "--output=short-monotonic", timeout=timeout).result()
        if journal[0] and STAMP.match(journal[1]):
            return journal
    return succeeded, output


def read_xids(log: str) -> list[Xid]:
    found: dict[tuple[object, ...], Xid] = {}
    now = time.monotonic()

    def note(match: re.Match[str], code: int, switch: bool = False) -> None:
        line, slot = " ".join(match[0].split())[:240], match["slot"].lower()
        stamp = STAMP.match(log, log.rfind("\n", 0, match.start()) + 1)
        key = (slot, code, switch, "Fatal" in line)  # a harmless report must not hide a fatal one of the same code
        count = found[key]["count"] + 1 if key in found else 1
        age = max(now - float(stamp[1]), 0) if stamp else None
        found[key] = {"code": code, "switch": switch, "slot": slot, "count": count, "age": age, "line": line}

    for match in REPORT.finditer(log):
        # The cause's own line may have left the kernel's buffer.
        cause = CAUSE.search(match[0])
        note(match, int(cause[1] if cause else match["code"]), match["series"] == "SXid")
    for match in LOST.finditer(log):
        note(match, FALLEN_OFF)
    return list(found.values())[-MOST:]
