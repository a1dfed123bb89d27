"""Split and sort names, and format lists and counts for messages."""

from __future__ import annotations

import re
from collections.abc import Iterable


def split_names(value: object) -> list[str]:
    """Split a text or a list at spaces and commas, for items that contain neither."""
    text = " ".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
    return re.findall(r"""[^\s,;'"\[\]]+""", text)


def natural_key(name: str) -> tuple[list[int | str], str]:
    """Return a sort key that puts `node-2` before `node-10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def listed(names: Iterable[object], most: int = 6) -> str:
    """Join names as `a, b and c`. Names beyond the first `most` are only counted."""
    items = [str(name) for name in names]
    if len(items) > most:
        return f"{', '.join(items[:most])} and {len(items) - most} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def counted(number: int, noun: str) -> str:
    """Format a count with its noun, such as `1 node` or `2 nodes`."""
    return f"{number} {noun}{'' if number == 1 else 's'}"
