"""Finds the table's signs in text. A pattern is compiled only once its plain start has been seen."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from . import stream
from .causes import TABLE
from .rules import Rule


class Pattern(NamedTuple):
    row: Rule
    kind: str  # the field of the row that holds it
    pattern: str
    start: str  # plain lower-case text that every match starts with


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


def plain_start(pattern: str) -> str:
    plain = re.findall(r"^(?:(?:\\\W|[^\\(\[+$?*{])(?![?*+{]))*", pattern)[0]
    return plain.replace("\\", "").lower()


@cache
def all_signs() -> tuple[Pattern, ...]:
    return tuple(
        Pattern(row, kind, pattern, plain_start(pattern))
        for row in TABLE.values()
        for kind in ("proofs", "raised", "hints")
        for pattern in filter(None, map(str.strip, getattr(row, kind).splitlines()))
    )


def present(shaped: bytes) -> list[Pattern]:
    """The signs worth looking for in the block with these shapes."""
    starts = set(stream.among({sign.start.encode() for sign in all_signs()}, shaped))
    return [sign for sign in all_signs() if sign.start.encode() in starts]


def matches(signs: Iterable[Pattern], line: str, exception: str | None) -> Iterable[tuple[Pattern, int]]:
    """Each sign that the line shows, and where."""
    lowered = line.lower()
    for sign in signs:
        text = exception if sign.kind == "raised" else line
        if text and sign.start in lowered and compiled(sign.pattern).search(text):
            yield sign, lowered.index(sign.start)
