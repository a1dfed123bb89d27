"""Before each attempt, set torn saves aside and give every node the save to resume from."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from ..checkpoints import layouts
from ..checkpoints.capture import Method
from ..checkpoints.folders import join
from ..checkpoints.history import OTHER_FILES
from ..checkpoints.model import SaveState, Snapshot, display_name, stamps_of
from ..checkpoints.placement import Share
from ..checkpoints.selection import Discard, Selection, by_priority, everything, has_copy, outdated_saves, select
from ..common import units
from .checkpoint_copier import CheckpointCopier, Warn
from .checkpoint_tracker import CheckpointTracker
from .peer import CallFailed, Peer, call_all, check
from .replication import replicate
from .trace import logger


class SaveLost(Exception):
    """A save that nobody deleted cannot be restored, and there is no other."""


class CheckpointRestorer:
    def __init__(
        self,
        tracker: CheckpointTracker,
        copier: CheckpointCopier,
        gathers: bool,
        note: Callable[[str], None],
        warn: Warn,
    ) -> None:
        self._tracker, self._copier, self._gathers, self._note, self._warn = tracker, copier, gathers, note, warn
        self._holders: dict[str, list[Peer]] = {}
        self.rejected_files: list[tuple[Peer, str]] = []  # where saves that failed to load were set aside

    async def select(self) -> Selection:
        tracker = self._tracker
        parts = list({part["tree"] for snapshot in tracker.history.snapshots for part in snapshot["parts"]})
        self._holders = {}
        for peer, held in zip(tracker.peers, await call_all(tracker.peers, "held", parts=parts) if parts else ()):
            for part in held if isinstance(held, list) else ():
                self._holders.setdefault(part, []).append(peer)
        present = [folder.id for owner, folder in tracker.folders.items() if not owner.lost]
        return select(tracker.assessment, tracker.history.snapshots, present, self._holders)

    async def set_all_aside(self) -> None:
        tracker = self._tracker
        discard = everything(tracker.assessment, join(tracker.folders.values()).outdated, tracker.evidence.world_size)
        await call_all(tracker.folders, "remove_copies", stamps="", keep=True)
        if places := await self._set_aside(discard):
            self._note(f"launch_fresh is set, so the saves were moved to {places[0][1]}.")
        tracker.history.snapshots = []
        await tracker.refresh()

    async def restore(self) -> Snapshot | None:
        """Returns the save to resume from."""
        tracker, history = self._tracker, self._tracker.history
        selection = await self.select()
        found = []
        for judged, snapshot in selection.choices:
            if judged and judged.verdict.state is SaveState.TORN:
                self._warn(
                    "doubtful", f"The newest save may be torn, since {judged.verdict.reason}. There is no other."
                )
            found.append(history.record(judged, tracker.evidence, tracker.ranks) if judged else snapshot)
        chosen = by_priority(found)
        logger.info(
            "restoring %s, setting aside %s",
            [display_name(snapshot) for snapshot in chosen] or "no save",
            [(discard.name, discard.reason) for discard in selection.discards] or "nothing",
        )
        self._report_losses(selection, chosen)

        for judged, snapshot in selection.choices:
            if snapshot and not judged and snapshot in chosen and has_copy(snapshot, self._holders):
                snapshot["restoring"] = True
                age = units.duration(time.time() - snapshot["created"])
                self._note(f"{display_name(snapshot)} is restored from a copy of the version written {age} ago.")
        await tracker.commit()

        owners = list(dict.fromkeys(tracker.owners_by_rank()))
        await call_all(tracker.peers, "begin_restore")
        outdated = outdated_saves(join(tracker.folders.values()).outdated, chosen, tracker.evidence.world_size)
        for discard in selection.discards + outdated:
            await self._discard(discard)
        others = self._other_files(chosen)
        wanted = " ".join(stamp for snapshot in chosen + others for stamp in stamps_of(snapshot))
        await call_all(owners, "remove_copies", stamps=wanted, keep=True)
        for snapshot in chosen + others:
            await self._gather(snapshot)

        for snapshot in chosen:  # what is newer was torn, lost or deleted
            history.snapshots = [each for each in history.snapshots if not _is_displaced(each, snapshot)]
        history.snapshots = [each for each in history.snapshots if each not in selection.deleted + selection.lost]
        history.snapshots += [each for each in chosen if each not in history.snapshots]
        await self._finish(chosen)
        return chosen[0] if chosen else None

    def _report_losses(self, selection: Selection, chosen: list[Snapshot]) -> None:
        top = by_priority([*selection.lost, *chosen])[:1]
        if top and top[0] in selection.lost:
            lost = top[0]
            absent = sorted(rank for writer, rank in lost["writers"].items() if writer not in self._tracker.ranks)
            why = f"these nodes lack its files from node rank {', '.join(map(str, absent))}"
            why = why if absent else "it was overwritten by a save that is torn, and has no copy"
            if not any(snapshot["series"] == lost["series"] for snapshot in chosen):
                raise SaveLost(f"{display_name(lost)} cannot be restored: {why}.")
            self._warn("lost", f"A save of {display_name(lost)} cannot be restored: {why}. An older one is used.")
        if deleted := [each for each in selection.deleted if not chosen or each["series"] == chosen[0]["series"]]:
            self._note(f"{display_name(deleted[0])} was deleted, so it is not used.")

    async def _discard(self, discard: Discard) -> None:
        places = await self._set_aside(discard)
        if discard.is_rejected:
            self.rejected_files += places
        if places:
            owner, place = places[0]
            text = f"{discard.name} was set aside, since {discard.reason}. It is in {place} on {owner.name}."
            self._warn("rejected files" if discard.is_rejected else "set aside", text)

    async def _set_aside(self, discard: Discard) -> list[tuple[Peer, str]]:
        calls = {}
        folders = list({discard.folder_of(file) for file in discard.files} - {None})
        for owner, folder in self._tracker.folders.items():
            stamps = " ".join(file.stamp for file in discard.files if file.folder == folder.id)
            if stamps or folders:
                calls[owner] = owner.call("set_aside", stamps=stamps, folders=folders)
        places = check(await asyncio.gather(*calls.values()))
        return [(owner, place) for owner, place in zip(calls, places) if place]

    def _other_files(self, chosen: list[Snapshot]) -> list[Snapshot]:
        """Snapshots of the settings beside the save: the last copy from any lost node, then the current files."""
        tracker = self._tracker
        if not chosen:
            return []
        copies = [each for each in tracker.history.of_series(OTHER_FILES) if has_copy(each, self._holders)]
        found = [each for each in copies[:1] if each["writers"].keys() - tracker.ranks.keys()]
        current = tracker.history.record_other_files(tracker.assessment.other_files, chosen[0], tracker.ranks)
        return found + ([current.snapshot] if current and current.snapshot else [])

    async def _gather(self, snapshot: Snapshot) -> None:
        tracker = self._tracker
        by_rank = tracker.owners_by_rank()
        owners, is_other = list(dict.fromkeys(by_rank)), snapshot["series"] == OTHER_FILES
        gathers = self._gathers or is_other
        if self._is_in_place(snapshot, by_rank, gathers):
            return
        if not has_copy(snapshot, self._holders):
            taken = await self._copier.take(snapshot, Method.HASH)
            if taken is None:
                raise CallFailed(tracker.active[0], f"{display_name(snapshot)} changes although the job is not running")
            snapshot["parts"] = list(taken[0].values())
            for writer, part in taken[0].items():
                self._holders.setdefault(part["tree"], []).append(writer)
        # A part belongs to the node that now has its writer's rank.
        parts = sorted(snapshot["parts"], key=lambda part: part["rank"])
        new_owners = [by_rank[part["rank"] if part["rank"] < len(by_rank) else 0] for part in parts]
        wanted: dict[str, list[Peer]] = {}
        for part, new_owner in zip(parts, new_owners):
            wanted[part["tree"]] = owners if gathers else [*wanted.get(part["tree"], []), new_owner]
        check(await replicate(self._holders, wanted, restoring=True, expendable=[]))
        calls = []
        for owner in owners:
            shares: list[Share] = [
                {
                    "tree": part["tree"],
                    "owner": None if new_owner is owner else tracker.folders[new_owner].id,
                    "wanted": gathers or new_owner is owner,
                }
                for part, new_owner in zip(parts, new_owners)
            ]
            calls.append(
                owner.call("place", shares=shares, overwritten=snapshot["overwritten"], keep_own_files=is_other)
            )
        check(await asyncio.gather(*calls))
        if not is_other and not snapshot["overwritten"]:
            self._copier.gathered.append(snapshot)

    def _is_in_place(self, snapshot: Snapshot, by_rank: list[Peer], gathers: bool) -> bool:
        """Every node already has what it needs, as with a shared folder, so nothing must even be read."""
        stamps, folders = stamps_of(snapshot), [self._tracker.folders[owner] for owner in by_rank]
        own = {folder: [file for file in folder.files.values() if file.stamp in stamps] for folder in folders}
        files = [file for found in own.values() for file in found]
        if {file.stamp for file in files} != stamps:
            return False
        if len(own) == 1:
            return True
        has_same_ranks = all(
            rank < len(folders) and folders[rank].id == writer for writer, rank in snapshot["writers"].items()
        )
        if not has_same_ranks or any(file.folder not in snapshot["writers"] for file in files):
            return False
        paths = {file.path for file in files}
        return not gathers or all(len(found) == len(paths) for found in own.values())

    async def _finish(self, chosen: list[Snapshot]) -> None:
        """Make the folders as they are now the starting point of the next attempt."""
        tracker = self._tracker
        owners = tracker.owners_by_rank()
        generation = max(folder.info["generation"] for folder in tracker.folders.values()) + 1
        calls = []
        for owner in dict.fromkeys(owners):
            folder = tracker.folders[owner]
            folder.rank, folder.info["generation"] = owners.index(owner), generation
            calls.append(owner.call("end_restore", generation=generation, node_rank=folder.rank))
        check(await asyncio.gather(*calls))
        tracker.forget_attempt()
        await tracker.refresh()
        saves = {judged.save.key: judged.save for judged in tracker.assessment.saves}
        for snapshot in chosen:
            if save := saves.get(snapshot["key"]):
                tracker.history.rebase(snapshot, save, tracker.ranks)
                for path, text in layouts.pointer_updates(save, tracker.assessment.other_files, snapshot["marker"]):
                    check(await call_all(dict.fromkeys(owners), "write_pointer", path=path, text=text))
        await tracker.refresh()


def _is_displaced(snapshot: Snapshot, chosen: Snapshot) -> bool:
    is_newer = snapshot["series"] == chosen["series"] and snapshot["number"] > chosen["number"]
    return is_newer and not snapshot["rejected"]
