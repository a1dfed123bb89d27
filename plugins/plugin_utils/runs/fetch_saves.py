"""Choose which files of the checkpoint folder `fetch` downloads, by the same rules as a restart."""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto

from ...module_utils.checkpoints import legacy
from ...module_utils.checkpoints.assessment import Assessment, JudgedSave, assess
from ...module_utils.checkpoints.folders import Folder, join
from ...module_utils.checkpoints.history import OTHER_FILES, History
from ...module_utils.checkpoints.model import Evidence, File, FileKind, SaveState, Snapshot, display_name, stamps_of
from ...module_utils.checkpoints.selection import by_priority, has_copy, name_of, select
from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ...module_utils.common.run_model import Run
from ...module_utils.operations.outputs import SavesReport
from ...module_utils.storage.blobs import Entry, Tree
from ..ansible_ext.front_end import as_option


class SavesScope(Enum):
    ALL = auto()
    LATEST = auto()  # only the newest whole save
    FINAL = auto()  # before a teardown: all but the saves that the newest whole one follows


@dataclass
class SavesPlan:
    paths: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by host, in the working folder
    copies: list[tuple[int, str, Entry]] = field(default_factory=list)  # the writer's rank, the path and its entry
    parts: list[str] = field(default_factory=list)  # those that the copies come from
    notes: list[str] = field(default_factory=list)


def plan_saves(reports: dict[str, SavesReport], run: Run, scope: SavesScope) -> SavesPlan:
    """`reports` are by host, in rank order."""
    return _Planner(reports, run).plan(scope)


class _Planner:
    def __init__(self, reports: dict[str, SavesReport], run: Run) -> None:
        self._dir = str(run["checkpoint_dir"])
        self._folders = _folders(reports)
        self._hosts = {folder.id: host for host, folder in self._folders.items()}
        self._ranks = {folder.id: folder.rank for folder in self._folders.values()}
        self._trees = {part: tree for report in reports.values() for part, tree in report["parts"].items()}
        self._held = set(self._trees)
        self._old_parts: dict[str, str] = {}
        self._evidence = Evidence(
            run["world_size"],
            next(iter(reports.values()))["marker"],
            interrupted=any(folder.info["interrupted"] for folder in self._folders.values()),
        )
        self._history = self._read_history(reports)
        self._plan = SavesPlan()

    def _read_history(self, reports: dict[str, SavesReport]) -> History:
        found = [record for report in reports.values() for record in report["records"]]
        records = {record["id"]: record for record in sorted(found, key=lambda record: record.get("revision", 0))}
        history = History(self._dir, [record for record in records.values() if not legacy.is_legacy(record)])
        if not history.snapshots:
            writers = {folder.rank: folder.id for folder in self._folders.values() if folder.files}
            needed = legacy.convert(list(records.values()), self._trees, history, writers, self._evidence.world_size)
            for snapshot in history.snapshots:
                for rank, old_part, paths in needed.get(snapshot["id"], ()):
                    part = f"{snapshot['id']} {rank}"
                    self._trees[part] = {path: self._trees[old_part][path] for path in paths}
                    self._old_parts[part] = old_part
                    self._held.add(part)
                    snapshot["parts"].append({"rank": rank, "tree": part})
        return history

    def plan(self, scope: SavesScope) -> SavesPlan:
        joined = join(self._folders.values())
        assessment = assess(joined.files, self._history.snapshots, self._evidence)
        selection = select(assessment, self._history.snapshots, self._hosts, self._held)
        chosen = [
            self._history.record(judged, self._evidence, self._ranks) if judged else snapshot
            for judged, snapshot in selection.choices
        ]
        ranked = by_priority(chosen)
        if selection.lost:
            lost = display_name(selection.lost[0])
            self._plan.notes.append(f"The nodes that can be reached lack some files of {lost}.")
        if scope is SavesScope.LATEST:
            self._add_snapshot(self._newest_whole(ranked, assessment, scope), assessment)
            if later := [each for each in ranked[1:] if each["mtime_ns"] > ranked[0]["mtime_ns"]]:
                self._plan.notes.append(
                    f"The job later wrote {listed(map(display_name, later))}. Without fetch_latest it comes too."
                )
            return self._plan
        left_out = self._superseded(ranked, assessment) if scope is SavesScope.FINAL else set()
        doubtful = {file for judged in assessment.saves if judged.verdict.inferred for file in judged.save.files}
        for discard in selection.discards:
            if scope is SavesScope.ALL:
                advice = f" To fetch it too, add {as_option('fetch_paths', self._dir)}."
            elif doubtful.isdisjoint(discard.files):
                advice = ""
            else:  # a guess must not cost the only copy
                self._plan.notes.append(f"{discard.name} may be torn, since {discard.reason}.")
                continue
            left_out.update(discard.files)
            self._plan.notes.append(f"{discard.name} is left out, since {discard.reason}.{advice}")
        stubs = [judged for judged in assessment.saves if self._is_stub(judged, ranked)]
        if stubs:
            self._plan.notes.append(f"What is left of deleted saves is not fetched: {listed(map(name_of, stubs))}.")
        left_out.update(file for judged in stubs for file in judged.save.files)
        others = [each for each in self._history.of_series(OTHER_FILES) if has_copy(each, self._held)][:1]
        copied: set[str] = set()
        for snapshot in [*ranked, *(each for each in others if each["writers"].keys() - self._hosts.keys())]:
            if self._needs_copy(snapshot, joined.files):
                self._add_copy(snapshot)
                copied |= stamps_of(snapshot)
        logs = [
            file for folder in self._folders.values() for file in folder.files.values() if file.kind == FileKind.LOG
        ]
        self._add_files([file for file in joined.files + logs if file not in left_out and file.stamp not in copied])
        return self._plan

    def _superseded(self, ranked: list[Snapshot], assessment: Assessment) -> set[File]:
        """The files of the saves before the newest whole one, which this adds if only its copy is left."""
        whole = self._newest_whole(ranked, assessment, SavesScope.FINAL)
        files = [file for judged in assessment.saves for file in judged.save.files]
        if whole is not ranked[0] and self._needs_copy(whole, files):
            self._add_copy(whole)
        return {
            file
            for judged in assessment.saves
            if whole["whole"] and judged.save.series == whole["series"]
            if (judged.save.step or 0) < (whole["step"] or 0) and judged.save.mtime_ns <= whole["mtime_ns"]
            for file in judged.save.files
        }

    def _newest_whole(self, ranked: list[Snapshot], assessment: Assessment, scope: SavesScope) -> Snapshot:
        if not ranked:
            raise MusterError(
                f"The nodes that can be reached hold no save in {self._dir}. "
                f"To fetch what their folders hold, add {as_option('fetch_paths', self._dir)}."
            )
        newest = ranked[0]
        for judged in assessment.saves:
            if judged.save.series == newest["series"] and judged.verdict.state is SaveState.WHOLE:
                self._history.record(judged, self._evidence, self._ranks)
        in_folders = [judged.snapshot for judged in assessment.saves]
        whole = [
            each
            for each in self._history.of_series(newest["series"])
            if each["whole"]
            and not (each["deleted"] or each["rejected"])
            and (each["step"] or 0) <= (newest["step"] or 0)
            if each in in_folders or has_copy(each, self._held)
        ]
        found = newest if newest["whole"] else max(whole, key=lambda each: each["step"] or 0, default=newest)
        if not newest["whole"]:
            how = "so this is an earlier save" if scope is SavesScope.LATEST else "so an earlier one comes too"
            instead = "" if found is newest else f", {how}, {display_name(found)}"
            self._plan.notes.append(f"The newest save, {display_name(newest)}, is not proven whole{instead}.")
        return found

    def _add_snapshot(self, snapshot: Snapshot, assessment: Assessment) -> None:
        files = [file for judged in assessment.saves for file in judged.save.files]
        if self._needs_copy(snapshot, files):
            self._add_copy(snapshot)
        else:
            self._add_files([file for file in files if file.stamp in stamps_of(snapshot)])

    def _needs_copy(self, snapshot: Snapshot, files: list[File]) -> bool:
        """The folders lack it, or a running job may overwrite it during the download."""
        may_change = snapshot["overwritten"] and self._evidence.interrupted
        is_missing = not stamps_of(snapshot) <= {file.stamp for file in files}
        return (may_change or is_missing) and has_copy(snapshot, self._held)

    def _is_stub(self, judged: JudgedSave, ranked: list[Snapshot]) -> bool:
        """Rank 0 has rotated the save away, which leaves the other nodes' files of it."""
        newest = next((each for each in ranked if each["series"] == judged.save.series), None)
        if not newest or judged.verdict.state is not SaveState.TORN or (judged.save.step or 0) >= (newest["step"] or 0):
            return False
        first_writer = min(newest["writers"], key=newest["writers"].__getitem__)
        return all(file.folder != first_writer for file in judged.save.files)

    def _add_copy(self, snapshot: Snapshot) -> None:
        for part in sorted(snapshot["parts"], key=lambda part: part["rank"]):
            tree: Tree = self._trees[part["tree"]]
            self._plan.parts.append(self._old_parts.get(part["tree"], part["tree"]))
            self._plan.copies += [(part["rank"], f"{self._dir}/{path}", entry) for path, entry in tree.items()]

    def _add_files(self, files: list[File]) -> None:
        for file in files:
            if file.kind != FileKind.EMPTY_FOLDER:
                self._plan.paths[self._hosts[file.folder]].append(f"{self._dir}/{file.path}")


def _folders(reports: dict[str, SavesReport]) -> dict[str, Folder]:
    """By host. Of the hosts that share a folder, the first stands for all."""
    folders: dict[str, Folder] = {}
    for position, (host, report) in enumerate(reports.items()):
        info = report["info"]
        if all(folder.id != info["id"] for folder in folders.values()):
            files = (File(*fields)._replace(folder=info["id"]) for fields in report["files"])
            rank = position if info["node_rank"] is None else info["node_rank"]
            folders[host] = Folder(info, rank, {file.path: file for file in files})
    return folders
