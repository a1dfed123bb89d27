"""Compute with allocation schedules: lists of time spans, each with a node count."""

import itertools
import time
from decimal import Decimal
from typing import TypedDict

from ....module_utils.common.names import counted
from ..base import Resource


class Span(TypedDict):
    start_at: int
    end_at: int  # not included
    node_count: int


def this_minute() -> int:
    return int(time.time()) // 60 * 60


def from_now(schedule: list[Resource] | list[Span] | None) -> list[Span]:
    """Return the future part of a schedule, without the open-ended entry of zero nodes that ends it."""
    now = this_minute()
    return [
        {"start_at": max(span["start_at"], now), "end_at": end, "node_count": span["node_count"]}
        for span in schedule or ()
        if span["node_count"] > 0 and (end := span.get("end_at") or now + 10 * 365 * 86400) > now
    ]


def missing_spans(held: list[Span], nodes: int, start: int, end: int) -> list[Span]:
    """Return the spans to add to `held` so that it has `nodes` nodes from `start` to `end`."""
    edges = {start, end, *(edge for span in held for edge in (span["start_at"], span["end_at"]) if start < edge < end)}
    spans: list[Span] = []
    for first, last in itertools.pairwise(sorted(edges)) if start < end else ():
        count = nodes - sum(span["node_count"] for span in held if span["start_at"] <= first < span["end_at"])
        if spans and (spans[-1]["end_at"], spans[-1]["node_count"]) == (first, count):
            spans[-1]["end_at"] = last
        elif count > 0:
            spans.append({"start_at": first, "end_at": last, "node_count": count})
    return spans


def node_hours(spans: list[Span]) -> Decimal:
    return Decimal(sum((span["end_at"] - span["start_at"]) * span["node_count"] for span in spans)) / 3600


def describe(span: Span) -> str:
    nodes = counted(span["node_count"], "node")
    return f"{nodes} from {format_time(span['start_at'])} until {format_time(span['end_at'])}"


def format_time(seconds: int) -> str:
    return "now" if seconds <= time.time() else time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))
