"""Numbers of nodes over time, as pools and orders have them."""

import itertools
import time
from decimal import Decimal
from typing import TypedDict

from ..base import Resource


class Span(TypedDict):
    start_at: int
    end_at: int  # not included
    node_count: int


def this_minute() -> int:
    return int(time.time()) // 60 * 60


def from_now(schedule: list[Resource] | list[Span] | None) -> list[Span]:
    """Without the past, and without the entry of no nodes and no end that closes a schedule in an answer."""
    now = this_minute()
    return [
        {"start_at": max(own["start_at"], now), "end_at": end, "node_count": own["node_count"]}
        for own in schedule or ()
        if own["node_count"] > 0 and (end := own.get("end_at") or now + 10 * 365 * 86400) > now
    ]


def lacking(held: list[Span], nodes: int, start: int, end: int) -> list[Span]:
    """What must be added to `held` for so many nodes throughout."""
    edges = {start, end, *(edge for own in held for edge in (own["start_at"], own["end_at"]) if start < edge < end)}
    spans: list[Span] = []
    for first, last in itertools.pairwise(sorted(edges)) if start < end else ():
        count = nodes - sum(own["node_count"] for own in held if own["start_at"] <= first < own["end_at"])
        if spans and (spans[-1]["end_at"], spans[-1]["node_count"]) == (first, count):
            spans[-1]["end_at"] = last
        elif count > 0:
            spans.append({"start_at": first, "end_at": last, "node_count": count})
    return spans


def node_hours(spans: list[Span]) -> Decimal:
    return Decimal(sum((own["end_at"] - own["start_at"]) * own["node_count"] for own in spans)) / 3600


def moment(seconds: int) -> str:
    return "now" if seconds <= time.time() else time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))
