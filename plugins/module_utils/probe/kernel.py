"""Files of /sys and /proc, any of which may be missing or refuse to be read."""

from __future__ import annotations

import os
from pathlib import Path


def text(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip() or None
    except OSError:
        return None


def whole_number(word: str | None) -> int | None:
    """None for the likes of `-1` and `[N/A]`, by which drivers say that they don't know."""
    first = (word or "").partition(" ")[0]
    return int(first) if first.isdecimal() else None


def number(path: Path) -> int | None:
    return whole_number(text(path))


def names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
