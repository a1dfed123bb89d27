"""Decide whether a save is whole, torn or unproven. The rules are in docs/runs.md."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Iterable

from . import layouts, names
from .layouts import Marker
from .model import Evidence, File, FileKind, Save, SaveState, SaveVerdict, Snapshot, stamps_of

DECLARED = "muster.checkpoint_saved"
CLOCK_TOLERANCE = 0.02
MIN_SIZE_RATIO = 0.9  # of the previous save; a smaller one in an unknown format was probably cut short


class Changes:
    """How a save differs from the previous one of its series."""

    def __init__(self, save: Save, previous: Snapshot | None, evidence: Evidence) -> None:
        self.known = known = stamps_of(previous)
        self.files = [file for file in save.files if file.stamp not in known and file.kind != FileKind.EMPTY_FOLDER]
        self.data = [file for file in self.files if file.kind == FileKind.DATA]
        self.counts = count_patterns(self.files)
        self.only_added = bool(known) and known <= save.stamps
        self.overwrites = bool(previous and previous["key"] == save.key and not self.only_added)
        times = [file.written for file in self.data or self.files if file.written is not None]
        self.began, self.written = min(times, default=None), max(times, default=None)
        # Edits between runs are intentional, so only the job's own writes are compared with earlier saves.
        is_older = bool(previous and save.key != previous["key"] and (save.step or 0) <= (previous["step"] or 0))
        self.by_job = self.written is not None or evidence.interrupted or is_older
        comparable = previous and self.by_job and not self.only_added and previous["world_size"] == evidence.world_size
        self.expected = previous["together"] if previous and comparable else {}

    @property
    def missing(self) -> list[str]:
        return [pattern for pattern, count in self.expected.items() if self.counts[pattern] < count]


def count_patterns(files: Iterable[File]) -> Counter[str]:
    return Counter(names.pattern(file.path) for file in files)


def written_last(files: list[File]) -> str | None:
    """The name pattern of the newest file, if all modification times come from one node."""
    if len({file.folder for file in files}) != 1:
        return None
    return names.pattern(max(files, key=lambda file: file.mtime_ns).path)


def declared_path(save: Save, since: float | None, evidence: Evidence) -> str | None:
    """The path by which the script said that this version of the save was finished."""
    for path, moment in evidence.declared.items():
        covered = (file.path == path or file.path.startswith(f"{path}/") or not path for file in save.files)
        if since is not None and moment >= since - CLOCK_TOLERANCE and any(covered):
            return path
    return None


def judge(save: Save, previous: Snapshot | None, markers: list[Marker], evidence: Evidence) -> SaveVerdict:
    """`previous` is the newest snapshot of the save's series, other than one of this very version."""
    changes = Changes(save, previous, evidence)
    ended_well = evidence.ended_well and changes.written is not None
    moved_on = ended_well or evidence.trained_since(changes.written) or _saved_on_stop(changes, evidence)
    if not save.data:
        return SaveVerdict(SaveState.TORN, "it holds no data")
    if evidence.running and (file := next((file for file in changes.files if file.open), None)):
        return SaveVerdict(SaveState.TORN, f"{_name(file.path)} is still open")
    for file in changes.files:
        # An empty file or odd JSON may be what the job meant to write.
        may_be_meant = not file.size or (file.kind != FileKind.DATA and file.path.endswith(".json"))
        if file.complete is False and not (moved_on and may_be_meant):
            return SaveVerdict(SaveState.TORN, f"{_name(file.path)} is cut short")

    is_declared = declared_path(save, changes.written, evidence) is not None
    absent = [marker for marker in markers if not _is_current(marker, changes)]
    for marker in [] if is_declared else absent:
        used_before = bool(previous and previous["marker"] == marker.name)
        does_without = moved_on or not changes.by_job or bool(previous and previous["whole"])
        if marker.certain or used_before or not does_without:
            return SaveVerdict(SaveState.TORN, f"it lacks {marker.name}, which is written last")
    # Rank 0 may report progress or write the last file while another rank is late.
    if not ended_well and (shards := _missing_shards(save, changes, evidence)):
        return SaveVerdict(SaveState.TORN, f"some of {_name(shards)} are missing", inferred=True)
    if is_declared:
        return SaveVerdict(SaveState.WHOLE, marker=DECLARED)
    if markers and not absent:
        return SaveVerdict(SaveState.WHOLE, marker=markers[0].name)
    if previous and previous["marker"] == DECLARED and changes.by_job and not (ended_well or changes.only_added):
        return SaveVerdict(SaveState.TORN, f"the script did not call {DECLARED} for it", inferred=True)
    # A save may be written in the background, so training proves nothing about one that is far smaller than the last.
    is_partial = (
        previous and not changes.overwrites and changes.missing and save.size < MIN_SIZE_RATIO * previous["size"]
    )
    if moved_on and (ended_well or not is_partial):
        waits_for_marker = evidence.marker and absent and not ended_well
        return SaveVerdict(SaveState.UNPROVEN if waits_for_marker else SaveState.WHOLE)
    return _compare_with_previous(save, previous, changes)


def _compare_with_previous(save: Save, previous: Snapshot | None, changes: Changes) -> SaveVerdict:
    if previous is None:
        return SaveVerdict(SaveState.UNPROVEN)
    if changes.only_added and not changes.data:
        return SaveVerdict(SaveState.WHOLE if previous["whole"] else SaveState.UNPROVEN)
    if not changes.expected:
        return SaveVerdict(SaveState.UNPROVEN)
    if changes.missing:
        return SaveVerdict(SaveState.TORN, f"{_name(changes.missing[0])} was not written with the rest", inferred=True)
    expected = [file for file in changes.files if names.pattern(file.path) in changes.expected]
    if changes.overwrites and written_last(expected) and previous["last"]:
        # Every file differs from the snapshot, but a save may have come and gone between two scans.
        times = [file.mtime_ns for file in expected if names.pattern(file.path) == previous["last"]]
        if times and max(times) < max(file.mtime_ns for file in expected):
            return SaveVerdict(SaveState.TORN, f"{_name(previous['last'])} is older than the rest", inferred=True)
    unknown = [file for file in changes.data if file.complete is None]
    if unknown and save.size < MIN_SIZE_RATIO * previous["size"]:
        return SaveVerdict(SaveState.TORN, "it is smaller than the save before it", inferred=True)
    return SaveVerdict(SaveState.WHOLE if all(file.renamed for file in unknown) else SaveState.UNPROVEN)


def _saved_on_stop(changes: Changes, evidence: Evidence) -> bool:
    """A save that began after SIGTERM comes from a handler, and the workers were not killed while it ran."""
    return evidence.stop_requested is not None and changes.began is not None and changes.began > evidence.stop_requested


def _is_current(marker: Marker, changes: Changes) -> bool:
    """Where a save is overwritten, the previous save's last file is still there."""
    if not (marker.files and changes.overwrites and changes.data):
        return bool(marker.files)
    newest = max(marker.files, key=lambda file: file.mtime_ns)
    beside_it = [file.mtime_ns for file in changes.data if file.folder == newest.folder]
    return newest.stamp not in changes.known and newest.mtime_ns >= max(beside_it, default=0)


def _missing_shards(save: Save, changes: Changes, evidence: Evidence) -> str | None:
    for layout in layouts.layouts_of(save) if changes.written is not None else ():
        shards = layouts.matching(save, layout.per_rank)
        if shards and len({file.path for file in shards}) < evidence.world_size:
            return names.pattern(shards[0].path)
    return next((pattern for pattern in changes.missing if changes.counts[pattern]), None)


def _name(path: str) -> str:
    return posixpath.basename(path).replace("#", "*")
