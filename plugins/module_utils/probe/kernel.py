"""Read files in /sys and /proc, tolerating missing and unreadable ones."""

from __future__ import annotations

import os
from pathlib import Path


def text(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip() or None
    except OSError:
        return None


def whole_number(word: str | None) -> int | None:
    """Parse a non-negative integer. Return None for `-1`, `[N/A]` and other placeholders for unknown values."""
    first = (word or "").partition(" ")[0]
    return int(first) if first.isdecimal() else None


def number(path: Path) -> int | None:
    return whole_number(text(path))


def names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
