"""Node and thing names, as people order and read them."""

import re
from collections.abc import Iterable


def natural_key(name: str) -> tuple[list[int | str], str]:
    """Sorts `node-2` before `node-10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def listed(names: Iterable[object], most: int = 6) -> str:
    """`a, b and c`, cut short where a message would drown in names."""
    items = [str(name) for name in names]
    if len(items) > most:
        return f"{', '.join(items[:most])} and {len(items) - most} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
