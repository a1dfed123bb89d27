"""Finds the table's signs in text. A pattern is compiled only once its plain start has been seen."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from .causes import TABLE
from .rows import Row

DIGITS = b"0123456789"


class Sign(NamedTuple):
    row: Row
    kind: str  # the field of the row that holds it
    pattern: str
    start: str  # plain lower-case text that every match starts with


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


def plain_start(pattern: str) -> str:
    return re.split(r".[?*{]|[\\.(\[+$]", pattern, maxsplit=1)[0].lower()


@cache
def all_signs() -> tuple[Sign, ...]:
    return tuple(
        Sign(row, kind, pattern, plain_start(pattern))
        for row in TABLE.values()
        for kind in ("proofs", "raised", "hints")
        for pattern in filter(None, map(str.strip, getattr(row, kind).splitlines()))
    )


def present(lowered: bytes) -> list[Sign]:
    """The signs worth looking for in a block. Logs repeat themselves but for numbers, so few lines are searched."""
    shapes = b"\n".join(set(lowered.translate(None, DIGITS).split(b"\n")))
    return [sign for sign in all_signs() if sign.start.encode().translate(None, DIGITS) in shapes]


def matches(signs: Iterable[Sign], line: str, exception: str | None) -> Iterable[tuple[Sign, int]]:
    """Each sign that the line shows, and where."""
    lowered = line.lower()
    for sign in signs:
        text = exception if sign.kind == "raised" else line
        if text and sign.start in lowered and compiled(sign.pattern).search(text):
            yield sign, lowered.index(sign.start)
