"""Group the files of all nodes into saves, judge each save, and list the files that belong to none."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from . import layouts, names
from .grouping import group
from .model import Evidence, File, FileKind, Save, SaveState, SaveVerdict, Snapshot, stamps_of
from .verdicts import DECLARED, declared_path, judge


@dataclass
class JudgedSave:
    save: Save
    verdict: SaveVerdict
    snapshot: Snapshot | None  # of this very version
    previous: Snapshot | None  # the newest other one of its series
    outdated: list[File] = field(default_factory=list)  # older files of the same names on other nodes


@dataclass
class Assessment:
    saves: list[JudgedSave]  # newest first within each series
    other_files: list[File]  # settings and pointers, but no logs


def assess(files: Iterable[File], snapshots: list[Snapshot], evidence: Evidence) -> Assessment:
    by_series: dict[str, list[Snapshot]] = defaultdict(list)
    for snapshot in sorted(snapshots, key=lambda snapshot: -snapshot["number"]):
        by_series[snapshot["series"]].append(snapshot)
    declared = {name for each in snapshots if each["marker"] == DECLARED for name in each["together"]}
    groups = group(
        files,
        evidence.world_size,
        lambda file: file.path in evidence.declared or (bool(declared) and names.pattern(file.path) in declared),
    )
    series_with_data = {save.series for save in groups if save.data}
    saves, other_files = [], []
    for save in groups:
        history = by_series[save.series]
        is_in_series = bool(history) or save.series in series_with_data
        if not save.data and not series_with_data:
            save = _documents_as_data(save, history, evidence)
        if not (
            save.data or (save.is_folder and is_in_series) or _is_first_folder(save) or _was_emptied(save, history)
        ):
            other_files += [file for file in save.files if file.kind != FileKind.EMPTY_FOLDER]
            continue
        if not (save.is_folder or save.step is not None):
            members = _members(save, history[0] if history else None, evidence)
            other_files += [file for file in save.files if file not in members]
            save = dataclasses.replace(save, files=[file for file in save.files if file in members])
        saves.append(save)
    uses_marker = {
        save.series
        for save in saves
        if any(layouts.is_custom_marker(file.path, evidence.marker) for file in save.files)
    }
    numbered: dict[str, list[Save]] = defaultdict(list)
    for save in saves:
        if save.step is not None:
            numbered[save.series].append(save)
    for series, members_of_series in numbered.items():
        _assign_stages(members_of_series, by_series[series])
    judged = []
    for save in sorted(saves, key=lambda save: save.order, reverse=True):
        applies = (save.series in uses_marker or not uses_marker) and not names.is_best(save.key)
        judged.append(_judge(save, by_series[save.series], other_files, evidence.marker if applies else None, evidence))
    return Assessment(judged, other_files)


def _judge(
    save: Save, history: list[Snapshot], other_files: list[File], marker: str | None, evidence: Evidence
) -> JudgedSave:
    outdated = _outdated(save, history[0]) if history else set()
    if outdated:
        save = dataclasses.replace(save, files=[file for file in save.files if file not in outdated])
    stamps = save.stamps
    same_key = [snapshot for snapshot in history if snapshot["key"] == save.key]
    current = next((snapshot for snapshot in same_key if stamps_of(snapshot) == stamps), None)
    earlier = [each for each in [*same_key, *history] if not current or each["number"] < current["number"]]
    previous = earlier[0] if earlier else None
    if current and current["whole"]:
        verdict = SaveVerdict(SaveState.WHOLE, marker=current["marker"])
    else:
        verdict = judge(save, previous, layouts.markers_of(save, other_files, marker), evidence)
        if current and verdict.inferred:
            verdict = SaveVerdict(SaveState.UNPROVEN)
    return JudgedSave(save, verdict, current, previous, sorted(outdated))


def _assign_stages(saves: list[Save], history: list[Snapshot]) -> None:
    """Saves whose names differ only in their step are one stage, and the stage that was written to last counts.

    So `stage2/step_800` outranks `stage1/step_1600`, and `ckpt_15.pt` an older `pretrained_1000.pt`.
    """
    has_job_saved = any(each["together"] for each in history) or any(
        file.written is not None for save in saves for file in save.files
    )
    if not has_job_saved:  # copies that a user made have arbitrary times
        return
    stages = defaultdict(list)
    for save in saves:
        name = save.key if save.is_folder else min(file.path for file in save.data or save.files)
        stages[re.sub(rf"(?<!\d)0*{save.step}(?!\d)(?!.*(?<!\d)0*{save.step}(?!\d))", "", name)].append(save)
    for members in stages.values():
        newest = max(save.mtime_ns for save in members)
        for save in members:
            save.stage = newest


def _is_first_folder(save: Save) -> bool:
    """A job's first save may have got no further than its folder, which the script would still try to load."""
    is_empty = all(file.kind == FileKind.EMPTY_FOLDER for file in save.files)
    return save.is_folder and save.numbered and (is_empty or bool(layouts.layouts_of(save)))


def _was_emptied(save: Save, history: list[Snapshot]) -> bool:
    """Opening a file to overwrite it leaves it empty."""
    return bool(history) and any(
        not file.size and names.pattern(file.path) in history[0]["together"] for file in save.files
    )


def _documents_as_data(save: Save, history: list[Snapshot], evidence: Evidence) -> Save:
    """If the job has no weights file, count text and arrays as its state, unless it wrote them at start-up."""

    def holds_state(file: File) -> bool:
        if file.kind != FileKind.DOCUMENT or file.open or layouts.is_pointer(file):
            return False
        if names.is_output(file.path) or names.is_input(file.path):
            return False
        if history and (file.stamp in stamps_of(history[0]) or names.pattern(file.path) in history[0]["together"]):
            return True
        if not file.size or layouts.is_custom_marker(file.path, evidence.marker):
            return False
        was_kept = evidence.ended_well or evidence.trained_since(file.written)
        return bool(
            file.has_step
            or (names.is_plain_array(file.path) and save.step is not None)
            or file.rewrites
            or (save.numbered and file.complete is not None and not layouts.layouts_of(save))
            or (_written_in_training(file, evidence) and was_kept)
            or declared_path(save, file.written, evidence) is not None
        )

    files = [file._replace(kind=FileKind.DATA) if holds_state(file) else file for file in save.files]
    return dataclasses.replace(save, files=files)


def _written_in_training(file: File, evidence: Evidence) -> bool:
    return file.written is not None and evidence.first_progress is not None and file.written > evidence.first_progress


def _members(save: Save, latest: Snapshot | None, evidence: Evidence) -> set[File]:
    """Of files with fixed names, the weights belong to the save, and so do the documents that are written with them."""
    known, together = stamps_of(latest), latest["together"] if latest else {}
    times = [file.written for file in save.data if file.written is not None]
    max_rewrites = max((file.rewrites for file in save.data), default=0)

    def is_member(file: File) -> bool:
        if file.kind == FileKind.DATA or layouts.is_custom_marker(file.path, evidence.marker):
            return True
        if file.rewrites > max_rewrites + 1 or layouts.is_pointer(file):
            return False
        if file.stamp in known or names.pattern(file.path) in together:
            return True
        if file.written is None or not times:
            return bool(save.key) and not latest  # a subfolder is one save
        if file.open or (file.written > max(times) and evidence.trained_between(max(times), file.written)):
            return False
        if save.key or file.rewrites or file.written >= min(times):
            return True
        return _written_in_training(file, evidence) and not evidence.trained_between(file.written, min(times))

    return set(filter(is_member, save.files))


def _outdated(save: Save, latest: Snapshot) -> set[File]:
    """A file that was put on every node, and that only one of them has rewritten since, is out of date on the rest."""
    if save.key != latest["key"] or len({file.path for file in save.files}) == len(save.files):
        return set()
    known, marked = stamps_of(latest), set(latest["outdated"].split())
    rewritten: dict[str, int] = defaultdict(int)
    for file in save.files:
        rewritten[file.path] += file.stamp not in known and file.stamp not in marked
    return {
        file
        for file in save.files
        if file.stamp in marked
        or (file.stamp in known and rewritten[file.path] >= latest["together"].get(names.pattern(file.path), 1))
    }
