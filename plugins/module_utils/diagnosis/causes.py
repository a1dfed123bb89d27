"""Collect the diagnosis rules into one table, and look up whether a cause allows a restart."""

from __future__ import annotations

from typing import TypedDict

from . import table_job, table_network, table_node
from .rules import Remedy, Rule

# When a line matches several rules the first wins, so a full /dev/shm comes before a full disk.
TABLE: dict[str, Rule] = {rule.id: rule for rule in (*table_node.RULES, *table_network.RULES, *table_job.RULES)}


class _OptionalKeys(TypedDict, total=False):
    weak: bool  # based only on a warning or, for `unknown`, on a log that just stops


class Diagnosis(_OptionalKeys):
    id: str
    evidence: str
    advice: str
    rank: int | None


def remedy(cause_id: str) -> Remedy:
    """Return `retry` if a restart may help, `replace` if the node is faulty, and `none` if the failure would repeat."""
    return TABLE[cause_id].remedy if cause_id in TABLE else "retry"
