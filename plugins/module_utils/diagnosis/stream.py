"""Cuts a log of any size and shape into bounded blocks of plain lines."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

BLOCK = 1 << 19
# How much of a line is read on each side of a match, and how much a cut through an endless line repeats.
REACH = 2000
EVIDENCE = 400

_ESCAPE = rb"\x1b\[[0-9;?]{0,30}[A-Za-z]"
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\r"))


def encoded(lines: Iterable[str]) -> Iterator[bytes]:
    """Lines, with or without their ends, as chunks of bounded size."""
    batch: list[str] = []
    size = 0
    for line in lines:
        size += len(line) + 1
        if size > BLOCK:
            yield "".join(batch).encode(errors="replace")
            batch, size = [], len(line)
            if size > BLOCK:
                for start in range(0, size, BLOCK):
                    yield line[start : start + BLOCK].encode(errors="replace")
                line, size = "", 0
        batch.append(line if line.endswith("\n") else line + "\n")
    yield "".join(batch).encode(errors="replace")


def blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Whole lines without colours, where each redrawing of a progress bar is a line."""
    rest = b""
    for chunk in chunks:
        data = rest + chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        end = data.rfind(b"\n") + 1
        if len(data) - end > 2 * REACH:
            whole, rest = data, data[-REACH:]
        else:
            whole, rest = data[:end], data[end:]
        yield _plain(whole)
    yield _plain(rest)


def _plain(data: bytes) -> bytes:
    return (re.sub(_ESCAPE, b"", data) if b"\x1b" in data else data).translate(None, _CONTROLS)


def lines_with(block: bytes, needles: Iterable[bytes]) -> set[int]:
    """A position in each line of the block that holds one of the needles."""
    found = set()
    for needle in needles:
        at = block.find(needle)
        while at >= 0:
            found.add(at)
            at = block.find(needle, line_at(block, at)[1])
    return found


def line_at(block: bytes, at: int) -> tuple[int, int]:
    """Where the line around a position starts and ends, within REACH."""
    start = max(at - REACH, 0)
    end = block.find(b"\n", at, at + REACH)
    return max(block.rfind(b"\n", start, at) + 1, start), end if end >= 0 else min(at + REACH, len(block))


def excerpt(line: str, at: int = 0, limit: int = EVIDENCE) -> str:
    """A line short enough to show, that still holds the text at a position."""
    if len(line) > limit:
        start = at - limit // 4 if at > limit * 2 // 3 else 0
        line = ("..." if start else "") + line[start:]
    return line.strip() if len(line) <= limit else line[: limit - 3].strip() + "..."
