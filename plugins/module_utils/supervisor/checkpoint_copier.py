"""Copy the newest saves to other nodes, and prune the copies that they replace."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from ..checkpoints.capture import Method
from ..checkpoints.model import Part, Snapshot, display_name, stamps_of
from ..checkpoints.retention import newest_of_each_series, retain, to_copy
from ..common import units
from .checkpoint_tracker import CheckpointTracker
from .peer import CallFailed, Peer, call_all, check
from .replication import replicate
from .trace import logger

REPLICAS = 2
MAX_QUIET_MISSES = 2  # saves in a row that may change before they are copied, without a warning

Warn = Callable[[str, str], None]  # the topic, of which only the latest warning is kept, and the text


class CheckpointCopier:
    def __init__(self, tracker: CheckpointTracker, replicates: bool, gathers: bool, warn: Warn) -> None:
        self._tracker, self._replicates, self._gathers, self._warn = tracker, replicates, gathers, warn
        self.tried: set[str] = set()
        self.gathered: list[Snapshot] = []  # saves of which nodes were given each other's files
        self._misses = 0
        self._has_checked_space = False

    async def copy_next(self) -> Snapshot | None:
        """Copy one save, if one is due."""
        tracker = self._tracker
        in_folders = {judged.snapshot["id"] for judged in tracker.assessment.saves if judged.snapshot}
        snapshot = to_copy(tracker.history.snapshots, in_folders, self.tried)
        if snapshot is None:
            return None
        is_main = snapshot is newest_of_each_series(tracker.history.snapshots)[0]
        await self._copy(snapshot, quiet=not is_main)
        logger.info(
            "%r: copied %s, replicated %s", display_name(snapshot), bool(snapshot["parts"]), snapshot["replicated"]
        )
        if is_main and snapshot["parts"]:
            others = tracker.history.record_other_files(tracker.assessment.other_files, snapshot, tracker.ranks)
            if others and others.snapshot and not others.snapshot["parts"]:
                await self._copy(others.snapshot, quiet=True)
        await self.prune()
        if is_main and not self._has_checked_space:
            self._has_checked_space = True
            await self._check_space(snapshot)
        self.tried = {each["id"] for each in tracker.history.snapshots} & self.tried | {snapshot["id"]}
        return snapshot

    async def take(self, snapshot: Snapshot, method: Method) -> tuple[dict[Peer, Part], list[str]] | None:
        """Each writer's part, and why any of them has no copy of its own. None if the files have changed."""
        stamps = stamps_of(snapshot)
        own = {
            owner: [file.stamp for file in folder.files.values() if file.stamp in stamps]
            for owner, folder in self._tracker.folders.items()
            if folder.id in snapshot["writers"]
        }
        if set().union(*own.values()) != stamps:
            return None
        known = {part["rank"]: part["tree"] for part in snapshot["parts"]}
        options = {"method": method.value, "expendable": self._expendable(snapshot)}
        calls = [
            owner.call("take", stamps=" ".join(found), known=known.get(self._tracker.folders[owner].rank), **options)
            for owner, found in own.items()
        ]
        answers = dict(zip(own, check(await asyncio.gather(*calls))))
        if any(answer.get("changed") for answer in answers.values()):
            return None
        parts: dict[Peer, Part] = {
            owner: {"rank": snapshot["writers"][self._tracker.folders[owner].id], "tree": answer["part"]}
            for owner, answer in answers.items()
        }
        problems = [f"{owner.name}: {answer['problem']}" for owner, answer in answers.items() if "problem" in answer]
        return parts, problems

    async def _copy(self, snapshot: Snapshot, quiet: bool) -> None:
        tracker, name = self._tracker, display_name(snapshot)
        writers = [owner for owner, folder in tracker.folders.items() if folder.id in snapshot["writers"]]
        targets = {writer: self._targets(writer, snapshot) for writer in writers}
        is_shared = {writer: len(tracker.nodes_of(writer)) > 1 for writer in writers}
        snapshot["replicated"] |= all(is_shared.values())
        if not snapshot["overwritten"] and not any(targets.values()):
            return
        try:
            taken = await self.take(snapshot, Method.COPY if snapshot["overwritten"] else Method.LINK)
        except CallFailed as error:
            if not (quiet or error.peer.lost):
                self._warn("copy", f"{error.peer.name} could not keep a copy of {name}: {error}.")
            return
        if taken is None:
            self._note_miss(name, quiet)
            return
        parts, problems = taken
        holders: dict[str, list[Peer]] = {}
        for writer, part in parts.items():
            holders.setdefault(part["tree"], []).append(writer)
        wanted = {part["tree"]: targets[writer] for writer, part in parts.items()}
        # Set first, so that a restart in the middle of the transfer can use what has arrived.
        snapshot["parts"] = list(parts.values())
        failed = await replicate(holders, wanted, restoring=False, expendable=self._expendable(snapshot))
        failed_nodes = {failure.peer for failure in failed}
        snapshot["replicated"] = all(is_shared[writer] or set(targets[writer]) - failed_nodes for writer in writers)
        if problems and not any(set(nodes) - failed_nodes for nodes in targets.values()):
            snapshot["parts"] = []
        await tracker.reassess()
        if failed and not any(judged.snapshot is snapshot for judged in tracker.assessment.saves):
            self._note_miss(name, quiet)
        elif not quiet:
            self._misses = 0
            if problems:
                self._warn("copy", f"Muster could not keep a copy of {name} on {problems[0]}.")
            if failure := next((failure for failure in failed if not failure.peer.lost), None):
                self._warn("replica", f"{name} could not be copied to {failure.peer.name}: {failure}.")

    def _targets(self, writer: Peer, snapshot: Snapshot) -> list[Peer]:
        """The next nodes with a disk of their own. A shared folder outlives any one node, unless it is overwritten."""
        tracker = self._tracker
        sharing = tracker.nodes_of(writer)
        if not self._replicates or (len(sharing) > 1 and not snapshot["overwritten"]):
            return []
        start = tracker.peers.index(writer)
        by_store: dict[str, Peer] = {}
        for peer in sorted(
            tracker.peers[start + 1 :] + tracker.peers[:start], key=lambda peer: peer not in tracker.active
        ):
            has_same_disks = peer in sharing and peer.registration["store"] == writer.registration["store"]
            if not (peer.lost or has_same_disks):
                by_store.setdefault(peer.registration["store"], peer)
            if len(by_store) == REPLICAS:
                break
        return list(by_store.values())

    def _expendable(self, snapshot: Snapshot) -> list[str]:
        """The older copies that a whole save may replace where a disk has no room for both."""
        history = self._tracker.history.of_series(snapshot["series"])
        return _trees([each for each in history if each["number"] < snapshot["number"]]) if snapshot["whole"] else []

    def _note_miss(self, name: str, quiet: bool) -> None:
        if quiet:
            return
        self._misses += 1
        if self._misses > MAX_QUIET_MISSES:
            self._warn(
                "too fast",
                f"The job replaces {name} faster than Muster can copy it, so a torn save or a lost node may cost "
                "more work. Save less often, or write each save under a new name and rename it.",
            )

    async def prune(self) -> None:
        tracker = self._tracker
        kept = retain(tracker.history.snapshots)
        tracker.history.snapshots = kept.records
        await tracker.commit()
        unlinked = _trees([each for each in kept.everywhere if not each["overwritten"]])
        writer_stores: dict[str, set[str]] = {}
        for owner, folder in tracker.folders.items():
            writer_stores.setdefault(owner.registration["store"], set()).add(folder.id)
        calls = []
        for peer in tracker.store_owners():
            own = writer_stores.get(peer.registration["store"], set())
            keep = _trees(kept.everywhere + [each for each in kept.on_writers if own & each["writers"].keys()])
            call = peer.call("prune", keep=keep, unlinked=unlinked, listed=_trees(kept.records))
            calls += [call] if peer in tracker.active else []
        await asyncio.gather(*calls)
        await self._remove_gathered()

    async def _remove_gathered(self) -> None:
        """The job deletes an old save on its writer only. Muster's copies in the other folders follow."""
        keys = {judged.save.key for judged in self._tracker.assessment.saves if judged.snapshot}
        newest = {each["id"] for each in newest_of_each_series(self._tracker.history.snapshots)}
        for snapshot in [each for each in self.gathered if each["id"] not in newest and each["key"] not in keys]:
            originals = {file.stamp for folder in self._tracker.folders.values() for file in folder.files.values()}
            if gone := stamps_of(snapshot) - originals:
                self.gathered.remove(snapshot)
                await call_all(set(self._tracker.owners_by_rank()), "remove_copies", stamps=" ".join(gone), keep=False)

    async def _check_space(self, snapshot: Snapshot) -> None:
        tracker = self._tracker
        owners = list(dict.fromkeys(tracker.owners_by_rank()))
        if not self._gathers or len(owners) < 2:
            return
        stamps = stamps_of(snapshot)
        sizes = {
            file.path: file.size
            for each in tracker.folders.values()
            for file in each.files.values()
            if file.stamp in stamps
        }
        for owner, free in zip(owners, await call_all(owners, "free_space")):
            needed = sum(size for path, size in sizes.items() if path not in tracker.folders[owner].files)
            if isinstance(free, int) and free < needed:
                self._warn(
                    "space",
                    f"A restore would not fit on {owner.name}: it needs {units.size(needed)} more of "
                    f"{display_name(snapshot)}, and has {units.size(free)} free. Free some space, or set "
                    "launch_checkpoint_gather=false if each rank loads only its own files.",
                )
                return


def _trees(snapshots: list[Snapshot]) -> list[str]:
    return [part["tree"] for snapshot in snapshots for part in snapshot["parts"]]
