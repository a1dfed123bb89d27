"""What the readers of perftest and nccl-tests share."""

from __future__ import annotations

import re

NUMBER = r"-?(?:\d{1,20}(?:\.\d*)?(?:e[-+]?\d{1,2})?|nan|inf)"

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# What mpirun --tag-output, srun --label, pdsh, kubectl and a time-stamping logger put before each line.
_PREFIX = re.compile(r"^(?: *(?:\[[^\]]{1,80}\](?:<std(?:out|err)>)?:?|[\w.-]{1,80}:(?= |$)|\d{4}-\d\d-\d\dT\S+))+")


def plain_lines(text: str) -> list[str]:
    return _COLOUR.sub("", text).removeprefix("\ufeff").splitlines()


def without_prefix(line: str) -> str:
    return _PREFIX.sub("", line).strip()


def is_number(word: str) -> bool:
    return re.fullmatch(NUMBER, word) is not None


def quoted(line: str) -> str:
    return " ".join(line.split())[:300]


def first_match(lines: list[str], *patterns: str) -> str | None:
    """The first line that fits the first pattern that any line fits."""
    return next((quoted(line) for pattern in patterns for line in lines if re.search(pattern, line)), None)


def describe_last_line(lines: list[str]) -> str:
    said = [line for line in lines if line.strip(" \t#*-")]
    return f"Its last line is: {quoted(said[-1])}" if said else "It is empty."
