"""Decide which snapshots to copy, and which copies and records to keep."""

from __future__ import annotations

from typing import NamedTuple

from ..common.run_model import SaveSummary
from .history import MAX_RECORDED_SERIES, OTHER_FILES
from .model import Snapshot, display_name
from .selection import by_priority

RECORDS_PER_SERIES = 3


class Retention(NamedTuple):
    records: list[Snapshot]
    everywhere: list[Snapshot]  # every node keeps the copies that it has of these
    on_writers: list[Snapshot]  # older versions of saves that are overwritten, for when the newest fails to load


def newest_of_each_series(snapshots: list[Snapshot]) -> list[Snapshot]:
    """The save that the job would resume from comes first."""
    newest: dict[str, Snapshot] = {}
    for snapshot in sorted(snapshots, key=lambda snapshot: snapshot["number"]):
        if not snapshot["rejected"] and snapshot["series"] != OTHER_FILES:
            newest[snapshot["series"]] = snapshot
    return by_priority(newest.values())


def newest_save(snapshots: list[Snapshot]) -> SaveSummary | None:
    """The newest whole save, or else the newest unproven one."""
    usable = [each for each in snapshots if not (each["deleted"] or each["rejected"])]
    newest = next(iter(newest_of_each_series(usable)), None)
    if newest is None:
        return None
    whole = [each for each in usable if each["series"] == newest["series"] and each["whole"]]
    shown = max(whole, key=lambda each: each["number"], default=newest)
    return {
        "name": display_name(shown),
        "whole": shown["whole"],
        "time": shown["created"],
        "replicated": shown["replicated"],
        "unproven": None if shown is newest else display_name(newest),
    }


def to_copy(snapshots: list[Snapshot], in_folders: set[str], tried: set[str]) -> Snapshot | None:
    """Only the newest save of a series is copied, so copying keeps up with any rate of saves by skipping some."""
    wanted = newest_of_each_series(snapshots)
    return next((each for each in wanted if each["id"] in in_folders and each["id"] not in tried), None)


def retain(snapshots: list[Snapshot]) -> Retention:
    kept = Retention([], [], [])
    for series in [*(each["series"] for each in newest_of_each_series(snapshots)), OTHER_FILES]:
        history = sorted((each for each in snapshots if each["series"] == series), key=lambda each: -each["number"])
        copied = [each for each in history if each["parts"] and not each["rejected"]]
        whole = [each for each in copied if each["whole"]]
        # Keep the newest of each kind, so that an unproven or local copy never evicts a whole or replicated one.
        lists = (copied, whole, *([each for each in found if each["replicated"]] for found in (copied, whole)))
        everywhere = {found[0]["id"] for found in lists if found}
        older = [each for each in copied[1:2] if each["overwritten"] and series != OTHER_FILES]
        kept.everywhere.extend(each for each in history if each["id"] in everywhere)
        kept.on_writers.extend(each for each in older if each["id"] not in everywhere)
        needed = everywhere | {each["id"] for each in older + history[:RECORDS_PER_SERIES]}
        needed |= {each["id"] for each in [each for each in history if each["whole"]][:1]}
        needed |= {each["id"] for each in [each for each in history if not each["rejected"]][:1]}
        kept.records.extend(each for each in history if each["id"] in needed)
    # The newest record of each other series stays too, or its save would be recorded again and again.
    recorded = {each["series"] for each in kept.records}
    newest = {each["series"]: each for each in sorted(snapshots, key=lambda each: each["number"])}
    rest = sorted(
        (each for each in newest.values() if each["series"] not in recorded), key=lambda each: -each["mtime_ns"]
    )
    kept.records.extend(rest[:MAX_RECORDED_SERIES])
    return kept
