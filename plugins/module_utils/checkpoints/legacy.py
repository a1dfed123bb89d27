"""Read snapshots of format 1, each of which is a copy of the whole checkpoint folder."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ..common.errors import not_none
from ..storage.blobs import Tree
from .assessment import JudgedSave, assess
from .formats import DOCUMENT_SUFFIXES
from .history import History
from .model import Evidence, File, FileKind


def is_legacy(record: Mapping[str, Any]) -> bool:
    return record["format_version"] == 1


def convert(
    records: list[Any], trees: Mapping[str, Tree], history: History, writers: Mapping[int, str], world_size: int
) -> dict[str, list[tuple[int, str, list[str]]]]:
    """Add a snapshot for the newest save of each series in each record.

    `writers` has, by rank, the folders that still hold files. Returns the parts that each new snapshot needs, as the
    rank, the old part and the paths to take from it.
    """
    evidence, parts = Evidence(world_size), {}
    for record in sorted(records, key=lambda record: (record["number"], record["created"])):
        old_parts = {int(rank): part for rank, part in record["parts"].items()}
        if not all(part in trees for part in old_parts.values()):
            continue
        files = _files(old_parts, trees)
        ranks = {f"rank-{rank}": rank for rank in old_parts}
        assessment = assess(files, [], evidence)
        newest: dict[str, JudgedSave] = {}
        for judged in assessment.saves:
            newest.setdefault(judged.save.series, judged)
        saves = list(newest.values())
        snapshots = [history.record(judged, evidence, ranks) for judged in saves]
        if saves and (others := history.record_other_files(assessment.other_files, snapshots[0], ranks)):
            saves.append(others)
        for judged in saves:
            snapshot = not_none(judged.snapshot)
            own_ranks = sorted({ranks[file.folder] for file in judged.save.files})
            snapshot.update({"number": record["number"], "created": record["created"], "rejected": record["rejected"]})
            snapshot["writers"] = {writers.get(rank, f"rank-{rank}"): rank for rank in own_ranks}
            parts[snapshot["id"]] = [
                (rank, old_parts[rank], [file.path for file in judged.save.files if ranks[file.folder] == rank])
                for rank in own_ranks
            ]
    return parts


def _files(parts: Mapping[int, str], trees: Mapping[str, Tree]) -> list[File]:
    """Where nodes wrote the same name, only the version from the latest snapshot counts."""
    entries = [(rank, path, entry) for rank, part in parts.items() for path, entry in trees[part].items()]
    latest: dict[str, int] = {}
    for __, path, entry in entries:
        latest[path] = max(latest.get(path, 0), entry.get("snapshot", 0))
    return [
        File(path, entry["size"], entry["mtime_ns"], _kind(path, entry["size"]), folder=f"rank-{rank}", has_step=True)
        for rank, path, entry in entries
        if "digest" in entry and entry.get("snapshot", 0) == latest[path]
    ]


def _kind(path: str, size: int) -> FileKind:
    name = os.path.basename(path)
    is_document = os.path.splitext(name)[1].lower() in DOCUMENT_SUFFIXES or name == "latest" or not size
    return FileKind.DOCUMENT if is_document else FileKind.DATA
