"""Clean and search lines of output, for the parsers of perftest and nccl-tests."""

from __future__ import annotations

import re

NUMBER = r"-?(?:\d{1,20}(?:\.\d*)?(?:e[-+]?\d{1,2})?|nan|inf)"

_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# What mpirun --tag-output, srun --label, pdsh, kubectl and a time-stamping logger put before each line.
_PREFIX = re.compile(r"^(?: *(?:\[[^\]]{1,80}\](?:<std(?:out|err)>)?:?|[\w.-]{1,80}:(?= |$)|\d{4}-\d\d-\d\dT\S+))+")


def plain_lines(text: str) -> list[str]:
    return _ANSI_ESCAPE.sub("", text).removeprefix("\ufeff").splitlines()


def without_prefix(line: str) -> str:
    return _PREFIX.sub("", line).strip()


def is_number(word: str) -> bool:
    return re.fullmatch(NUMBER, word) is not None


def quoted(line: str) -> str:
    return " ".join(line.split())[:300]


def first_match(lines: list[str], *patterns: str) -> str | None:
    """Try the patterns in order, and return the first line that matches one."""
    return next((quoted(line) for pattern in patterns for line in lines if re.search(pattern, line)), None)


def describe_last_line(lines: list[str]) -> str:
    printed = [line for line in lines if line.strip(" \t#*-")]
    return f"Its last line is: {quoted(printed[-1])}" if printed else "It is empty."
