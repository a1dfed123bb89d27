"""Format the results of a command on many nodes. Nodes with the same output and exit code are shown once."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ...module_utils.common.names import listed
from ...module_utils.operations.user_commands import CommandResult
from ...module_utils.runs.log import readable

# srun repeats a step's exit code with the node's name, which would keep equal failures apart.
_SRUN_EXIT = re.compile(r"srun: error: \S+: task 0: .*\n")
MAX_NAMES = 8  # of the largest group; the others are the ones to look at, so they are named in full


class FoldedOutput(NamedTuple):
    heading: str
    lines: list[str]
    failed: bool


def fold(results: Mapping[str, CommandResult]) -> list[FoldedOutput]:
    """The largest group comes first, so that the nodes that differ end up at the bottom of the screen."""
    nodes_by_result: dict[tuple[tuple[str, ...], int | None], list[str]] = {}
    for node, result in results.items():
        text = _SRUN_EXIT.sub("", result["output"])
        lines = tuple(map(readable, text.removesuffix("\n").split("\n"))) if text else ()
        nodes_by_result.setdefault((lines, result["exit_code"]), []).append(node)
    groups = sorted(nodes_by_result.items(), key=lambda group: -len(group[1]))
    folded: list[FoldedOutput] = []
    for (lines, code), nodes in groups:
        remarks = ["timed out"] if code is None else [f"exit code {code}"] if code else []
        remarks += [] if lines else ["no output"]
        heading = listed(nodes, len(nodes) if folded else MAX_NAMES) + (f" ({', '.join(remarks)})" if remarks else "")
        folded.append(FoldedOutput(f"--- {heading} ---", list(lines), failed=code != 0))
    return folded
