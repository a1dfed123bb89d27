"""Choose what a job resumes from, and which files must be set aside for that."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from . import layouts, names
from .assessment import Assessment, JudgedSave
from .grouping import group
from .history import OTHER_FILES, is_deleted
from .model import File, FileKind, SaveState, Snapshot, display_name, stamps_of

# Besides the saves that a job resumes from, it may keep others, such as its best model.
MAX_SERIES = 4


class Choice(NamedTuple):
    """A save in the folders, a copy of one, or both."""

    judged: JudgedSave | None
    snapshot: Snapshot | None

    @property
    def key(self) -> str:
        return self.snapshot["key"] if self.snapshot else self.judged.save.key if self.judged else ""

    @property
    def series(self) -> str:
        return self.snapshot["series"] if self.snapshot else self.judged.save.series if self.judged else ""

    @property
    def stamps(self) -> frozenset[str]:
        return self.judged.save.stamps if self.judged else stamps_of(self.snapshot)


class Discard(NamedTuple):
    name: str
    reason: str
    files: list[File]
    depth: int = 0  # if not 0, whole folders at this depth are moved, with their logs and temporary files
    is_rejected: bool = False

    def folder_of(self, file: File) -> str | None:
        return "/".join(file.path.split("/")[: self.depth]) or None


@dataclass
class Selection:
    choices: list[Choice] = field(default_factory=list)  # one for each series
    discards: list[Discard] = field(default_factory=list)
    lost: list[Snapshot] = field(default_factory=list)  # newer than the choice of their series, and not deleted
    deleted: list[Snapshot] = field(default_factory=list)  # newer than the choice of their series


def select(
    assessment: Assessment,
    snapshots: list[Snapshot],
    present: Collection[str],
    held: Collection[str],
) -> Selection:
    """`present` has the ids of the folders that can be reached, and `held` the parts that some node can send."""
    selection = Selection()
    all_series = {judged.save.series for judged in assessment.saves} | {each["series"] for each in snapshots}
    for series in sorted(all_series - {OTHER_FILES}):
        saves = [judged for judged in assessment.saves if judged.save.series == series]
        history = [snapshot for snapshot in snapshots if snapshot["series"] == series]
        choice = _SeriesSelector(saves, history, present, held).select_into(selection)
        if choice:
            selection.choices.append(_pointed_at(choice, saves, assessment.other_files))
    return selection


def by_priority(snapshots: Iterable[Snapshot | None]) -> list[Snapshot]:
    """Of the newest saves of different series, the one to resume from comes first."""
    found = list(filter(None, snapshots))

    def certainty(snapshot: Snapshot) -> tuple[bool, ...]:
        return not names.is_best(snapshot["key"]), bool(snapshot["marker"]), bool(snapshot["together"])

    def priority(snapshot: Snapshot) -> tuple[tuple[bool, ...], bool, int]:
        # Weights without the optimizer, or a file of predictions, are smaller than a save.
        largest = max(other["size"] for other in found if certainty(other) == certainty(snapshot))
        return certainty(snapshot), snapshot["size"] >= largest / 2, snapshot["mtime_ns"]

    return sorted(found, key=priority, reverse=True)[:MAX_SERIES]


def everything(assessment: Assessment, outdated: list[File], world_size: int) -> Discard:
    """All saves, and the files that point to them."""
    saves = [judged.save for judged in assessment.saves] + [save for save in group(outdated, world_size) if save.data]
    files = [file for save in saves for file in save.files] + list(filter(layouts.is_pointer, assessment.other_files))
    return Discard("", "", files + [file for judged in assessment.saves for file in judged.outdated])


def outdated_saves(outdated: list[File], chosen: list[Snapshot], world_size: int) -> list[Discard]:
    """Saves on a node that missed an attempt, which a script there would load in place of the chosen ones."""
    discards = []
    for save in group(outdated, world_size):
        snapshot = next((each for each in chosen if each["series"] == save.series), None)
        files = [file for file in save.files if file.stamp not in stamps_of(snapshot)]
        if save.data and files and not (snapshot and (save.step or 0) < (snapshot["step"] or 0)):
            name = save.key if save.is_folder else save.data[0].path
            discards.append(
                Discard(
                    name,
                    "the job went on without its node",
                    files if save.is_folder else [file for file in files if file.kind == FileKind.DATA],
                )
            )
    return discards


def has_copy(snapshot: Snapshot, held: Collection[str]) -> bool:
    return bool(snapshot["parts"]) and all(part["tree"] in held for part in snapshot["parts"])


class _SeriesSelector:
    def __init__(
        self, saves: list[JudgedSave], history: list[Snapshot], present: Collection[str], held: Collection[str]
    ) -> None:
        self._saves = {judged.save.key: judged for judged in saves}
        self._history = sorted(history, key=lambda snapshot: -snapshot["number"])
        self._present, self._held = present, held
        self._skipped: list[tuple[JudgedSave, str]] = []
        self._lost: list[Snapshot] = []
        self._deleted: list[Snapshot] = []

    def select_into(self, selection: Selection) -> Choice | None:
        choice = next(self._usable(), None) or self._last_resort()
        kept = choice.stamps if choice else frozenset()
        for judged, reason in self._skipped:
            if choice and choice.judged is judged:
                continue
            files = [file for file in _files_to_discard(judged) if file.stamp not in kept]
            if files:
                goes_whole = judged.save.is_folder and not (choice and choice.key == judged.save.key)
                depth = judged.save.key.count("/") + 1 if goes_whole else 0
                is_rejected = bool(judged.snapshot and judged.snapshot["rejected"])
                selection.discards.append(Discard(name_of(judged, files), reason, files, depth, is_rejected))
        for judged in self._saves.values():
            if judged.outdated:
                selection.discards.append(Discard(name_of(judged), "it is out of date", judged.outdated))
        selection.lost += [each for each in self._lost if not (choice and stamps_of(each) == kept)]
        selection.deleted += [each for each in self._deleted if not (choice and choice.snapshot is each)]
        return choice

    def _keys(self) -> list[str]:
        def stage_of(snapshot: Snapshot) -> int:
            """A save that is no longer in the folders gets the stage of the next save that was written."""
            later = (each.save.stage for each in self._saves.values() if each.save.mtime_ns >= snapshot["mtime_ns"])
            return min(later, default=snapshot["mtime_ns"]) if snapshot["step"] is not None else 0

        order = {each["key"]: (stage_of(each), each["step"] or 0, each["mtime_ns"]) for each in reversed(self._history)}
        order.update({key: judged.save.order for key, judged in self._saves.items()})
        return sorted(order, key=order.__getitem__, reverse=True)

    def _usable(self) -> Iterator[Choice]:
        for key in self._keys():
            judged = self._saves.get(key)
            save = judged.save if judged else None
            versions = [snapshot for snapshot in self._history if snapshot["key"] == key]
            newest = next((snapshot for snapshot in versions if not snapshot["rejected"]), None)
            for snapshot in versions:
                if snapshot["restoring"] and not snapshot["rejected"]:  # an earlier restore was cut short
                    self._skipped += [(judged, judged.verdict.reason or "an older save is restored")] if judged else []
                    if has_copy(snapshot, self._held):
                        yield Choice(None, snapshot)
                    self._lost.append(snapshot)
                    return
            is_remainder = bool(newest and (save is None or save.stamps < stamps_of(newest)))
            if newest and not (judged and judged.snapshot) and is_deleted(newest, save, self._present):
                self._deleted += [each for each in versions if not each["rejected"]]
                if judged:
                    self._skipped.append((judged, "it was deleted on another node"))
                continue
            if judged and (reason := self._why_not(judged, newest if is_remainder else None)):
                self._skipped.append((judged, reason))
            elif judged:
                yield Choice(judged, judged.snapshot)
            for snapshot in versions:
                if snapshot["rejected"]:
                    continue
                is_in_place = save is not None and stamps_of(snapshot) <= save.stamps
                if is_in_place or has_copy(snapshot, self._held):
                    yield Choice(None, snapshot)
                self._lost.append(snapshot)

    def _why_not(self, judged: JudgedSave, complete_version: Snapshot | None) -> str | None:
        if judged.snapshot and judged.snapshot["rejected"]:
            return "the job could not load it"
        if not judged.snapshot and complete_version and complete_version["writers"].keys() - set(self._present):
            return "some of its files are on a node that is gone"
        return judged.verdict.reason if judged.verdict.state is SaveState.TORN else None

    def _last_resort(self) -> Choice | None:
        """Prefer a deleted save's copy, or a save that is only inferred to be torn, to starting from zero."""
        is_interrupted = self._lost or any(judged.verdict.state is SaveState.TORN for judged, __ in self._skipped)
        for snapshot in self._deleted:
            # The job deleted it in favour of a newer save that it did not finish, or that is lost.
            has_successor = self._lost or any(
                (each.save.step or 0) > (snapshot["step"] or 0) for each, __ in self._skipped
            )
            if is_interrupted and has_successor and snapshot["deleted"] and has_copy(snapshot, self._held):
                return Choice(None, snapshot)
        for judged, reason in self._skipped:
            was_whole = bool(judged.snapshot and judged.snapshot["whole"])
            has_all_writers = all(each["writers"].keys() <= set(self._present) for each in self._history[:1])
            if was_whole or (judged.verdict.inferred and reason == judged.verdict.reason and has_all_writers):
                return Choice(judged, judged.snapshot)
        return None


def _files_to_discard(judged: JudgedSave) -> list[File]:
    save, previous = judged.save, judged.previous
    if save.step is not None or judged.snapshot:
        return save.files
    if previous:  # a document that is not part of every save has no older version to take its place
        return [
            file
            for file in save.files
            if file.kind == FileKind.DATA or file.complete is False or names.pattern(file.path) in previous["together"]
        ]
    if any(file.complete is False for file in save.files):  # an earlier run's files may be a good save
        return [file for file in save.files if file.complete is False or file.written is not None]
    return save.files


def _pointed_at(choice: Choice, saves: list[JudgedSave], other_files: list[File]) -> Choice:
    """A user rolls a DeepSpeed or Megatron job back by editing the file that names its newest save."""
    if not choice.judged:
        return choice
    pointers = [file for file in other_files if posixpath.basename(file.path) == choice.judged.verdict.marker]
    pointer = max(pointers, key=lambda file: file.mtime_ns, default=None)
    if pointer is None or pointer.mtime_ns < choice.judged.save.mtime_ns:  # a lost node's may be out of date
        return choice
    step = layouts.pointed_step(pointer, choice.judged.save)
    if step in (None, choice.judged.save.step):
        return choice
    pointed = (judged for judged in saves if judged.save.step == step and judged.verdict.state is not SaveState.TORN)
    return next((Choice(judged, judged.snapshot) for judged in pointed), choice)


def name_of(judged: JudgedSave, files: list[File] | None = None) -> str:
    """A save without a folder or a snapshot is named by its files, or by those given."""
    save = judged.save
    if judged.snapshot:
        return display_name(judged.snapshot)
    if save.is_folder:
        return save.key
    files = files or save.files
    paths = sorted({file.path for file in files if file.kind == FileKind.DATA} or {file.path for file in files})
    return paths[0] + (f" with {len(paths) - 1} more" if len(paths) > 1 else "")
