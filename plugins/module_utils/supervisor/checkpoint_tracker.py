"""Track the checkpoint folders of all nodes, and the job's progress, on node 0."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterable
from typing import Any

from ..checkpoints import names
from ..checkpoints.assessment import Assessment, assess
from ..checkpoints.folders import Folder, join
from ..checkpoints.history import History
from ..checkpoints.model import MAX_PROGRESS_TIMES, Evidence, File, FileKind, Snapshot
from .peer import Peer, call_all, check

# A small file in an unknown format that stays open for this long is a tracker's. A save would be larger by then.
TRACKER_OPEN_TIME = 3
MAX_TRACKER_SIZE = 16 << 20


class CheckpointTracker:
    def __init__(self, checkpoint_dir: str, world_size: int, marker: str | None) -> None:
        self.history = History(checkpoint_dir)
        self.evidence = Evidence(world_size, marker)
        self.assessment = Assessment([], [])
        self.active: list[Peer] = []  # the nodes that hold ranks, in rank order
        self.peers: list[Peer] = []  # those, and then all the others
        self.folders: dict[Peer, Folder] = {}  # by owner
        self.outside: str | None = None  # a declared save that is not in the checkpoint folder
        self._open: dict[str, dict[str, float]] = {}  # by folder and path, since when a file is open
        self._logs: dict[str, list[str]] = {}
        self._clock_offsets: dict[Peer, float] = {}
        self._committed: dict[str, dict[str, Any]] = {}

    def nodes_of(self, owner: Peer) -> list[Peer]:
        return [peer for peer in self.peers if peer.registration["folder"] == owner.registration["folder"]]

    def owners_by_rank(self) -> list[Peer]:
        owners = {owner.registration["folder"]: owner for owner in self.folders}
        return [owners[peer.registration["folder"]] for peer in self.active]

    def store_owners(self) -> list[Peer]:
        """One node for each store, since nodes may share theirs."""
        first: dict[str, Peer] = {}
        for peer in self.peers:
            if not peer.lost:
                first.setdefault(peer.registration["store"], peer)
        return list(first.values())

    @property
    def ranks(self) -> dict[str, int]:
        return {folder.id: folder.rank for folder in self.folders.values()}

    async def set_nodes(self, active: list[Peer], others: list[Peer]) -> None:
        """Give each folder an owner. One that has an owner keeps it, with all that it has seen."""
        self.active, self.peers = list(active), [peer for peer in [*active, *others] if not peer.lost]
        self.folders = {owner: folder for owner, folder in self.folders.items() if owner in self.peers}
        owners = {owner.registration["folder"]: owner for owner in self.folders}
        for peer in self.peers:
            owners.setdefault(peer.registration["folder"], peer)
        new = [owner for owner in owners.values() if owner not in self.folders]
        for owner, info in zip(new, check(await call_all(new, "own_folder"))):
            rank = self.peers.index(owner) if info["node_rank"] is None else info["node_rank"]
            self.folders[owner] = Folder(info, rank)
        generation = max(folder.info["generation"] for folder in self.folders.values())
        infos = (self.folders[owner].info for owner in new)
        self.evidence.interrupted |= any(info["interrupted"] and info["generation"] == generation for info in infos)

    def forget_attempt(self) -> None:
        self.evidence = Evidence(self.evidence.world_size, self.evidence.marker)
        self.history.forget_attempt()
        self._open = {}
        for folder in self.folders.values():
            folder.files = {path: file._replace(written=None, rewrites=0) for path, file in folder.files.items()}

    def note_progress(self, peer: Peer, report: dict[str, Any]) -> bool:
        """Returns whether the job has advanced."""
        if not report.get("progress"):
            return False
        offset = self._clock_offset(peer, report["clock"])
        first, *latest = (moment + offset for moment in report["progress"])
        self.evidence.first_progress = min(self.evidence.first_progress or first, first)
        known = self.evidence.progress
        # The clock offset is an estimate, so a time that is reported again may differ a little.
        new = [moment for moment in latest if not known or moment > known[-1] + 0.001]
        self.evidence.progress = (*known, *new)[-MAX_PROGRESS_TIMES:]
        return bool(new)

    async def refresh(self) -> None:
        """Ask for open files first. A file that was closed then, and has not changed when it is listed, is finished."""
        running = self.evidence.running
        active = [peer for peer in self.active if not peer.lost]
        opened: dict[str, dict[str, bool]] = {}
        for peer, answer in zip(active, await call_all(active, "activity", running=running)):
            if isinstance(answer, dict):
                opened.setdefault(peer.registration["folder"], {}).update(answer["open"])
                offset = self._clock_offset(peer, answer["clock"])
                for path, moment in answer["declared"].items():
                    self.evidence.declared[path] = max(moment + offset, self.evidence.declared.get(path, -math.inf))
                self.outside = answer["outside"] or self.outside
        self.evidence.declared = dict(sorted(self.evidence.declared.items(), key=lambda item: -item[1])[:16])
        owners = [
            owner for owner in (dict.fromkeys(self.owners_by_rank()) if running else self.folders) if not owner.lost
        ]
        for owner in owners:
            self._note_open_files(self.folders[owner], opened.get(owner.registration["folder"], {}))
        check(await asyncio.gather(*map(self._list_files, owners)), ignore_lost=True)
        await self.reassess()

    async def reassess(self) -> None:
        self.evidence.now = time.monotonic()
        files = [
            file._replace(open=True) if file.path in self._open.get(file.folder, ()) else file
            for file in join(self.folders.values()).files
            if not self._is_tracker_file(file)
        ]
        self.assessment = await asyncio.to_thread(assess, files, list(self.history.snapshots), self.evidence)

    def _note_open_files(self, folder: Folder, opened: dict[str, bool]) -> None:
        before = self._open.get(folder.id, {})
        if self.evidence.running:
            self._open[folder.id] = {path: before.get(path, time.monotonic()) for path in opened}
            logs = [path for path, appends in opened.items() if appends and path in before]
        elif self.evidence.ended_well:
            logs = [path for path in before if path in folder.files and folder.files[path].kind == FileKind.DOCUMENT]
        else:  # what was still open as a tracker's file is one for good
            files = (folder.files[path] for path in before if path in folder.files)
            logs = [file.path for file in files if file.kind == FileKind.DOCUMENT or self._is_tracker_file(file)]
        self._logs[folder.id] = [path for path in logs if path in folder.files and self._may_be_log(folder.files[path])]
        if not self.evidence.running:
            self._open.pop(folder.id, None)

    def _may_be_log(self, file: File) -> bool:
        pattern = names.pattern(file.path)
        return file.complete is None and not any(pattern in each["together"] for each in self.history.snapshots)

    def _is_tracker_file(self, file: File) -> bool:
        since = self._open.get(file.folder, {}).get(file.path)
        if since is None or file.size > MAX_TRACKER_SIZE or not self._may_be_log(file):
            return False
        return self.evidence.trained_since(since) or time.monotonic() - since > TRACKER_OPEN_TIME

    async def _list_files(self, owner: Peer) -> Any:
        # Shielded, because the node sends each change only once.
        return await asyncio.shield(self._receive_files(owner))

    async def _receive_files(self, owner: Peer) -> Any:
        folder, scan = self.folders[owner], True
        present = None if self.evidence.running else [each.id for peer, each in self.folders.items() if not peer.lost]
        while True:
            answer = await owner.call("list_files", scan=scan, logs=self._logs.pop(folder.id, []), present=present)
            if not isinstance(answer, dict):
                return answer
            offset = self._clock_offset(owner, answer["clock"])
            for file in (File(*fields) for fields in answer["changed"]):
                written = None if file.written is None else file.written + offset
                folder.files[file.path] = file._replace(folder=folder.id, written=written)
            for path in answer["removed"]:
                folder.files.pop(path, None)
            if not answer["more"]:
                return None
            scan = False

    def _clock_offset(self, peer: Peer, clock: float) -> float:
        """From the node's monotonic clock to ours. The quickest message so far gives the best estimate."""
        self._clock_offsets[peer] = min(self._clock_offsets.get(peer, math.inf), time.monotonic() - clock)
        return self._clock_offsets[peer]

    def adopt(self, snapshots: Iterable[Snapshot], stored_ids: Iterable[str]) -> None:
        """Start from the records that the nodes hold. The next commit gives them to all, and removes the rest."""
        self.history.snapshots = list(snapshots)
        self._committed = {snapshot_id: {} for snapshot_id in stored_ids}

    async def commit(self) -> None:
        """Store the changed records on every node. A node that cannot is no reason to stop."""
        current = {snapshot["id"]: snapshot for snapshot in self.history.snapshots}
        changed = [snapshot for snapshot in current.values() if snapshot != self._committed.get(snapshot["id"])]
        forget = [snapshot_id for snapshot_id in self._committed if snapshot_id not in current]
        for snapshot in changed:
            snapshot["revision"] += 1
        self._committed = {snapshot_id: dict(snapshot) for snapshot_id, snapshot in current.items()}
        messages: list[dict[str, Any]] = [{"snapshots": [snapshot], "forget": []} for snapshot in changed]
        messages += [{"snapshots": [], "forget": forget}] if forget else []
        calls = [(peer, peer.call("commit", **message)) for peer in self.store_owners() for message in messages]
        await asyncio.gather(*(call for peer, call in calls if peer in self.active))
