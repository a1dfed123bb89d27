"""The snapshots of one name on one node.

A snapshot has one part for each node that wrote something. A part is a tree of that node's files, and is known by the
tree's digest. A node holds its own parts and copies of some others'.
"""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from ..blobs import Blobs, Damaged, Tree, digests_in
from ..errors import Refusal
from ..files import read_versioned, write_json

SNAPSHOT_VERSION = 1


class Snapshot(TypedDict):
    format_version: int
    id: str
    number: int
    created: float
    folder: str  # launch_checkpoint_dir
    parts: dict[str, str]  # by the node rank that wrote it
    rejected: bool  # the job could not load it


class Holdings(TypedDict):
    snapshots: list[Snapshot]
    parts: list[str]  # those of which every file is here


def newest_first(snapshots: Iterable[Snapshot]) -> list[Snapshot]:
    return sorted(snapshots, key=lambda each: (not each["rejected"], each["number"], each["created"]), reverse=True)


def merge(parts: dict[int, Tree], own: Iterable[int] = ()) -> tuple[Tree, set[str]]:
    """One folder from all parts, and which of its files come from the ranks `own`.

    Where nodes wrote the same name, the version written last wins, then a node's own, then the lowest rank's.
    """
    mine = set(own)
    best: dict[str, tuple[int, bool, int]] = {}
    tree: Tree = {}
    for rank, part in parts.items():
        for name, entry in part.items():
            claim = (entry.get("snapshot", 0), rank in mine, -rank)
            if name not in best or claim > best[name]:
                best[name], tree[name] = claim, entry
    return tree, {name for name, claim in best.items() if claim[1]}


class Store:
    def __init__(self, folder: Path) -> None:
        self._index = folder / "snapshots"
        self.blobs = Blobs(folder / "blobs", durable=True)

    def snapshots(self) -> list[Snapshot]:
        return [each for path in self._index.glob("*.json") if (each := read_versioned(path, SNAPSHOT_VERSION))]

    def holdings(self) -> Holdings:
        snapshots = self.snapshots()
        parts = {part for snapshot in snapshots for part in snapshot["parts"].values()}
        return {"snapshots": snapshots, "parts": [part for part in parts if not self.missing(part)]}

    def missing(self, part: str) -> list[str]:
        """The blobs to fetch next: the part's tree, and once that is here, its files."""
        try:
            return [digest for digest in digests_in(self.blobs.tree(part)) if digest not in self.blobs]
        except (FileNotFoundError, Damaged):
            return [part]

    def check_room(self, size: int) -> None:
        """Our copy must leave room for the job's own next save, or keeping a checkpoint would kill the job."""
        self.blobs.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (free := shutil.disk_usage(self.blobs.folder).free) < 2 * size:
            raise Refusal(
                f"{size / 1e9:.3g} GB needs twice that free in muster_scratch, which has {free / 1e9:.3g} GB."
            )

    def commit(self, snapshot: Snapshot) -> None:
        write_json(self._index / f"{snapshot['id']}.json", snapshot)

    def verify(self, part: str) -> None:
        """Remove what is damaged of a part."""
        with contextlib.suppress(FileNotFoundError, Damaged):
            for digest in digests_in(self.blobs.tree(part)):
                with contextlib.suppress(FileNotFoundError, Damaged):
                    self.blobs.verify(digest)

    def prune(self, keep: list[str]) -> None:
        needed: set[str] = set()
        for snapshot in self.snapshots():
            if snapshot["id"] not in keep:
                (self._index / f"{snapshot['id']}.json").unlink(missing_ok=True)
                continue
            for part in snapshot["parts"].values():
                with contextlib.suppress(FileNotFoundError, Damaged):
                    needed |= {part, *digests_in(self.blobs.tree(part))}
        self.blobs.keep_only(needed)
