"""Read the snapshots that earlier runs of the name left on the nodes."""

from __future__ import annotations

from typing import Any

from ..checkpoints import legacy
from ..storage.blobs import Tree
from .checkpoint_tracker import CheckpointTracker
from .peer import Peer, call_all, check


async def load_snapshots(tracker: CheckpointTracker) -> list[Any]:
    """Give the tracker the newest revision of each record. Returns those of format 1, which it cannot use yet."""
    answers = dict(zip(tracker.peers, check(await call_all(tracker.peers, "list_snapshots"))))
    generation = max(folder.info["generation"] for folder in tracker.folders.values())
    newest: dict[str, tuple[int, Peer]] = {}
    for peer, answer in answers.items():
        # A node that missed an attempt does not know which saves have been deleted or set aside since.
        if answer["info"]["generation"] in (0, generation):
            for snapshot_id, revision in answer["revisions"].items():
                if snapshot_id not in newest or revision > newest[snapshot_id][0]:
                    newest[snapshot_id] = (revision, peer)
    records = check([await peer.call("read_snapshot", snapshot_id=key) for key, (__, peer) in newest.items()])
    records = [record for record in records if record["folder"] == tracker.history.folder]
    snapshots = [record for record in records if not legacy.is_legacy(record)]
    # Nodes may share the checkpoint folder through a link, and each know it by an id of its own.
    owners = {owner.registration["folder"]: folder.id for owner, folder in tracker.folders.items()}
    aliases = {answer["info"]["id"]: owners[peer.registration["folder"]] for peer, answer in answers.items()}
    for snapshot in snapshots:
        snapshot["writers"] = {aliases.get(writer, writer): rank for writer, rank in snapshot["writers"].items()}
    tracker.adopt(snapshots, {key for answer in answers.values() for key in answer["revisions"]})
    return [] if snapshots else records


async def convert_legacy(tracker: CheckpointTracker, records: list[Any]) -> None:
    """Split snapshots of format 1 into saves. The copies of their files stay where they are."""
    trees: dict[str, Tree] = {}
    holders: dict[str, list[Peer]] = {}
    for part in {part for record in records for part in record["parts"].values()}:
        held = await call_all(tracker.peers, "held", parts=[part])
        holders[part] = [peer for peer, answer in zip(tracker.peers, held) if answer == [part]]
        if holders[part] and isinstance(tree := await holders[part][0].call("read_tree", part=part), dict):
            trees[part] = tree
    folders = [tracker.folders[owner] for owner in tracker.owners_by_rank()]
    writers = {rank: folder.id for rank, folder in enumerate(folders) if folder.files}
    needed = legacy.convert(records, trees, tracker.history, writers, tracker.evidence.world_size)
    for snapshot in tracker.history.snapshots:
        for rank, old_part, paths in needed.get(snapshot["id"], ()):
            tree = {path: {k: v for k, v in trees[old_part][path].items() if k != "snapshot"} for path in paths}
            digests = check(await call_all(holders[old_part], "add_tree", tree=tree))
            snapshot["parts"] = [*snapshot["parts"], {"rank": rank, "tree": digests[0]}]
    await tracker.reassess()
