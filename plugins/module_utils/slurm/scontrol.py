"""Read what scontrol shows of jobs, nodes and partitions."""

from __future__ import annotations

import re
from collections.abc import Mapping

from .commands import slurm

Fields = dict[str, str]


def read_fields(line: str) -> Fields:
    """A value ends at its first space. Free text, such as a comment, comes late, so the first of a name counts."""
    return dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", line)))


def show(*words: str, env: Mapping[str, str] | None = None) -> list[Fields]:
    lines = slurm("scontrol", "--oneliner", "show", *words, env=env).splitlines()
    return [fields for fields in map(read_fields, lines) if fields]


def config() -> Fields:
    """The controller's settings. A value's unit, as in `300 sec`, is left out."""
    return dict(re.findall(r"(?m)^(\w+) *= *(\S+)", slurm("scontrol", "show", "config")))
