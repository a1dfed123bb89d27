"""The table of causes, and what follows from a cause."""

from __future__ import annotations

from typing import TypedDict

from . import table_job, table_network, table_node
from .rules import Remedy, Rule

# A line that fits several rows belongs to the first: a full /dev/shm comes before a full disk.
TABLE: dict[str, Rule] = {row.id: row for row in (*table_node.ROWS, *table_network.ROWS, *table_job.ROWS)}


class _Remarks(TypedDict, total=False):
    weak: bool  # it rests on a warning or, for `unknown`, on a log that just ends, as that of a stopped node does


class Diagnosis(_Remarks):
    id: str
    evidence: str
    advice: str
    rank: int | None


def remedy(cause_id: str) -> Remedy:
    """What a restart is worth: `none` if the cause will repeat, `replace` if the node is at fault."""
    return TABLE[cause_id].remedy if cause_id in TABLE else "retry"
