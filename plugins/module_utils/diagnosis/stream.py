"""Cuts a log of any size and shape into bounded blocks of plain lines."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

BLOCK = 1 << 19
# How much of a line is read on each side of a match, and how much a cut through an endless line repeats.
REACH = 2000
EVIDENCE = 400

_FLOOD = 64
_DIGITS = b"0123456789"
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


def shapes(lowered: bytes) -> bytes:
    """A block's distinct lines without their numbers. Logs repeat themselves, so this is far less to search."""
    return b"\n".join(set(lowered.translate(None, _DIGITS).split(b"\n")))


def among(needles: Iterable[bytes], shaped: bytes) -> list[bytes]:
    """The needles that the block with these shapes may hold."""
    # Looking for one byte is many times faster, and rules out nearly every needle in a dump of numbers or base64.
    absent = {byte for byte in b" abcdefghijklmnopqrstuvwxyz" if byte not in shaped}
    forms = ((needle, needle.lower().translate(None, _DIGITS)) for needle in needles)
    return [needle for needle, form in forms if absent.isdisjoint(form) and form in shaped]


def lines_with(block: bytes, needles: Iterable[bytes]) -> set[int]:
    """A position in each line that holds a needle. Of a flood that differs only in numbers, the first and the last."""
    found: set[int] = set()
    for needle in needles:
        alike: dict[bytes, list[int]] = {}
        for match in re.finditer(re.escape(needle) + b".{0,%d}" % REACH, block):
            at = match.start()
            start = block.rfind(b"\n", at - 80 if at > 80 else 0, at)
            line = block[start + 1 if start >= 0 else max(at - 80, 0) : match.end()]
            alike.setdefault(line.translate(None, _DIGITS), []).append(at)
        for positions in alike.values():
            found.update(positions[:_FLOOD], positions[-1:])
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
