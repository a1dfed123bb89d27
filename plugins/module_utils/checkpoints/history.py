"""Record a snapshot for each new version of a save, and learn which files the job writes together."""

from __future__ import annotations

import math
import os
import posixpath
import time
from collections import Counter
from collections.abc import Iterable, Mapping

from . import names
from .assessment import Assessment, JudgedSave
from .model import SNAPSHOT_VERSION, Evidence, File, FileKind, Save, SaveState, SaveVerdict, Snapshot, stamps_of
from .verdicts import Changes, count_patterns, declared_path, written_last

# An unproven save is recorded once it has been unchanged for this long. That proves nothing, but it avoids a snapshot
# for each file of a save that is under way.
SETTLE_TIME = 1
MAX_RECORDED_SERIES = 16
OTHER_FILES = "(other files)"
MAX_OTHER_FILES = 64
MAX_OTHER_FILE_SIZE = 1 << 20


class History:
    def __init__(self, folder: str, snapshots: Iterable[Snapshot] = ()) -> None:
        self.folder = folder
        self.snapshots = list(snapshots)
        # By series, a version that looked incomplete. If the job overwrites it, its set of files was complete.
        self._partial: dict[str, tuple[frozenset[str], Counter[str]]] = {}

    def forget_attempt(self) -> None:
        self._partial = {}

    def of_series(self, series: str) -> list[Snapshot]:
        """Newest first."""
        found = [snapshot for snapshot in self.snapshots if snapshot["series"] == series]
        return sorted(found, key=lambda snapshot: -snapshot["number"])

    def update(self, assessment: Assessment, evidence: Evidence, ranks: Mapping[str, int]) -> bool:
        """Record the newest save of each series that is not torn. Returns whether any snapshot changed."""
        before = [dict(snapshot) for snapshot in self.snapshots]
        by_series: dict[str, list[JudgedSave]] = {}
        for judged in assessment.saves:
            by_series.setdefault(judged.save.series, []).append(judged)
        newest_first = sorted(by_series.values(), key=lambda saves: -max(each.save.mtime_ns for each in saves))
        for saves in newest_first[:MAX_RECORDED_SERIES]:
            # A job that has started over writes lower steps than those that it found.
            saves = [each for each in saves if any(file.written is not None for file in each.save.files)] or saves
            for judged in saves:
                is_settled = not evidence.running or evidence.now - _last_write(judged.save) >= SETTLE_TIME
                never_settles = not judged.previous and any(file.rewrites > 1 for file in judged.save.data)
                if self._is_remainder(judged):
                    continue
                if judged.verdict.state is SaveState.TORN:
                    if evidence.running and judged is saves[0]:
                        self._learn_from_partial(judged, evidence, is_settled)
                elif judged.snapshot or judged.verdict.state is SaveState.WHOLE or is_settled or never_settles:
                    if judged is saves[0]:
                        self._partial.pop(judged.save.series, None)
                    if judged.snapshot or not _is_superseded(judged, self.of_series(judged.save.series), saves):
                        self.record(judged, evidence, ranks)
                    break
        if evidence.running:
            self.note_deletions(assessment, ranks)
        return before != self.snapshots

    def record(self, judged: JudgedSave, evidence: Evidence, ranks: Mapping[str, int]) -> Snapshot:
        save, verdict = judged.save, judged.verdict
        if judged.snapshot:
            if verdict.state is SaveState.WHOLE:
                judged.snapshot.update({"whole": True, "marker": verdict.marker})
            return judged.snapshot
        changes = Changes(save, judged.previous, evidence)
        together, last = _learn(changes, judged.previous, evidence)
        is_one_of_many = save.step is not None and any(each["key"] != save.key for each in self.of_series(save.series))
        age = evidence.now - changes.written if changes.written is not None else time.time() - save.mtime_ns / 1e9
        snapshot = judged.snapshot = self._add(save, ranks, evidence.world_size)
        snapshot.update(
            {
                "created": time.time() - max(age, 0),
                "path": declared_path(save, changes.written, evidence) or _path(save, changes, together),
                "whole": verdict.state is SaveState.WHOLE,
                "marker": verdict.marker,
                "overwritten": changes.overwrites or not (save.numbered or is_one_of_many),
                "outdated": " ".join(file.stamp for file in judged.outdated),
                "together": together,
                "last": last,
            }
        )
        return snapshot

    def record_other_files(self, files: list[File], beside: Snapshot, ranks: Mapping[str, int]) -> JudgedSave | None:
        """Small files beside a save, such as `config.json`, which a script may read on every node."""
        folders = {"/".join(beside["key"].split("/")[:depth]) for depth in range(beside["key"].count("/") + 2)}
        chosen = [
            file
            for file in sorted(files, key=lambda file: -file.mtime_ns)
            if posixpath.dirname(file.path) in folders and file.size <= MAX_OTHER_FILE_SIZE and not file.open
        ]
        if not chosen:
            return None
        save = Save(OTHER_FILES, OTHER_FILES, None, is_folder=False, numbered=False, files=chosen[:MAX_OTHER_FILES])
        same = (each for each in self.of_series(OTHER_FILES) if stamps_of(each) == save.stamps)
        snapshot = next(same, None) or self._add(save, ranks, beside["world_size"])
        return JudgedSave(save, SaveVerdict(SaveState.UNPROVEN), snapshot, None)

    def _add(self, save: Save, ranks: Mapping[str, int], world_size: int) -> Snapshot:
        """The other files are numbered apart, so that the saves' numbers are 1, 2, 3."""
        is_other = save.series == OTHER_FILES
        numbers = [each["number"] for each in self.snapshots if (each["series"] == OTHER_FILES) == is_other]
        number = max(numbers, default=0) + 1
        snapshot: Snapshot = {
            "format_version": SNAPSHOT_VERSION,
            "id": f"{number:06d}-{os.urandom(3).hex()}",
            "revision": 0,
            "number": number,
            "created": time.time(),
            "folder": self.folder,
            "key": save.key,
            "series": save.series,
            "step": save.step,
            "path": save.key,
            "whole": False,
            "marker": None,
            "size": save.size,
            "mtime_ns": save.mtime_ns,
            "overwritten": True,
            "stamps": " ".join(sorted(save.stamps)),
            "outdated": "",
            "together": {},
            "last": None,
            "world_size": world_size,
            "writers": {file.folder: ranks[file.folder] for file in save.files},
            "parts": [],
            "replicated": False,
            "rejected": False,
            "restoring": False,
            "deleted": False,
        }
        self.snapshots.append(snapshot)
        return snapshot

    def _learn_from_partial(self, judged: JudgedSave, evidence: Evidence, is_settled: bool) -> None:
        """Stop expecting a file that the job no longer writes, or a silent job's later saves would all look torn."""
        series, previous = judged.save.series, judged.previous
        changes = Changes(judged.save, previous, evidence)
        stamps = frozenset(file.stamp for file in changes.data)
        if previous and series in self._partial and not self._partial[series][0] <= stamps:
            counts = self._partial.pop(series)[1]
            previous["together"] = dict(Counter(previous["together"]) & counts)
            previous["marker"] = None
        elif is_settled and stamps and not any(file.open or file.complete is False for file in changes.files):
            self._partial[series] = (stamps, changes.counts)

    def _is_remainder(self, judged: JudgedSave) -> bool:
        """What is left of a save that is being deleted, or whose other files are lost."""
        stamps = judged.save.stamps
        return not judged.snapshot and any(stamps < stamps_of(each) for each in self.of_series(judged.save.series))

    def rebase(self, snapshot: Snapshot, save: Save, ranks: Mapping[str, int]) -> None:
        """After a restore, other nodes may own the save's files."""
        snapshot.update(
            {
                "stamps": " ".join(sorted(save.stamps)),
                "outdated": "",
                "writers": {file.folder: ranks[file.folder] for file in save.files},
                "deleted": False,
                "rejected": False,
                "restoring": False,
            }
        )

    def note_deletions(self, assessment: Assessment, ranks: Mapping[str, int]) -> None:
        saves = {judged.save.key: judged.save for judged in assessment.saves}
        for snapshot in self.snapshots:
            if snapshot["series"] != OTHER_FILES and not snapshot["rejected"]:
                snapshot["deleted"] = is_deleted(snapshot, saves.get(snapshot["key"]), ranks)


def is_deleted(snapshot: Snapshot, save: Save | None, present: Iterable[str]) -> bool:
    """A save counts as deleted if a reachable node that wrote to it has none of its files."""
    files = save.files if save else []
    if save and not save.stamps < stamps_of(snapshot):
        return False
    return bool((snapshot["writers"].keys() & set(present)) - {file.folder for file in files})


def _last_write(save: Save) -> float:
    return max((file.written for file in save.files if file.written is not None), default=-math.inf)


def _is_superseded(judged: JudgedSave, history: list[Snapshot], saves: list[JudgedSave]) -> bool:
    """A newer snapshot exists whose save is being overwritten or rotated, and this older save was never recorded."""
    is_older = bool(history) and (judged.save.step or 0) < (history[0]["step"] or 0)
    return is_older and judged is not saves[0]


def _learn(changes: Changes, previous: Snapshot | None, evidence: Evidence) -> tuple[dict[str, int], str | None]:
    """Which files the job writes in every save, and which of them last."""
    written = [file for file in changes.files if file.written is not None or evidence.interrupted]
    counts = count_patterns(written)
    known = Counter(previous["together"] if previous and previous["world_size"] == evidence.world_size else {})
    # A far smaller file that came first, such as pickled settings, was not a save.
    is_first_save = previous and sum(file.size for file in written) > 100 * previous["size"]
    if not (previous and known) or is_first_save:
        may_be_mid_save = evidence.running and any(file.rewrites > 1 for file in written)
        return dict(counts), None if may_be_mid_save else written_last(written)
    if changes.only_added:  # late files of the same save, or files that the job writes only now and then
        late = Counter({name: count for name, count in counts.items() if name in known or not previous["whole"]})
        return dict(known + late), written_last(written) if not previous["whole"] else previous["last"]
    if not changes.data or not written:
        return {name: count for name, count in known.items() if name not in counts}, None
    # An unproven save may have been cut short, so its files are not all that go together.
    together = counts if known == known & counts and not previous["whole"] else known & counts or counts
    last = written_last([file for file in written if names.pattern(file.path) in together])
    return dict(together), last if last == previous["last"] else None


def _path(save: Save, changes: Changes, together: Mapping[str, int]) -> str:
    """The folder of the save, or its file if one file holds all the weights."""
    if save.is_folder:
        depth = save.key.count("/") + 1
        return posixpath.commonpath(["/".join(file.path.split("/")[:depth]) for file in save.files])
    rewritten = [file for file in save.data if names.pattern(file.path) in together]
    is_one_of_many = len({names.pattern(file.path) for file in rewritten}) == len(changes.data) == 1
    data = changes.data if is_one_of_many and max(together.values()) == 1 else rewritten or save.data
    last = [file for file in data if posixpath.basename(file.path).partition(".")[0] in ("last", "latest")]
    if len({file.path for file in last}) == 1:
        return last[0].path
    # `from_pretrained` takes the folder of its weights, and `torch.load` takes the file.
    is_pretrained = any(file.path.endswith((".safetensors", ".bin")) for file in data)
    has_own_folder = is_pretrained and save.step is None and bool(save.key) and not save.key.endswith("*best")
    documents = [file for file in save.files if file.kind == FileKind.DOCUMENT] if has_own_folder else []
    return posixpath.commonpath([file.path for file in [*data, *documents]])
