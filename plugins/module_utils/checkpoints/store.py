"""The snapshots of one name on one node: their records, and copies of some of their parts.

A part is the tree of the files that one node wrote, and is known by that tree's digest. A node holds a file of a part
as a blob, or because the file itself is in its checkpoint folder.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from ..common import units
from ..common.errors import MusterError
from ..common.files import locked, read_versioned, write_json
from ..storage.blobs import Blobs, Damaged, Entry, Tree, digest_of, digests_in, encode_tree, inside
from .model import SNAPSHOT_VERSION, Snapshot

STAGING = ".muster-restoring"


class NoRoom(MusterError):
    """A copy would leave too little space for the job's next save."""


class Store:
    def __init__(self, root: Path, workdir: Path, checkpoint_dir: str) -> None:
        self._root = root
        self._index = root / "snapshots"
        self.folder = workdir / checkpoint_dir
        self.blobs = Blobs(root / "blobs", durable=True)
        # Files on their way into the folder. They are on its disk, so that a restore needs no room for a second copy.
        self.staging = Blobs(workdir / STAGING)
        self._trees: dict[str, Tree] = {}  # in memory too, so that a full scratch disk does not prevent a restart
        self._damaged: set[tuple[str, str]] = set()  # files of the folder whose size and time mislead

    def identify(self) -> str:
        """A value that is the same on exactly those nodes that share this store."""
        try:
            with locked(self._root / ".lock"):
                with contextlib.suppress(FileExistsError), open(self._root / "id", "x") as out:
                    out.write(os.urandom(8).hex())
                return (self._root / "id").read_text() or os.urandom(8).hex()
        except OSError:
            return os.urandom(8).hex()

    def records(self) -> list[Any]:
        """Snapshots, and those of format 1, for which see `legacy`."""
        return [each for path in self._index.glob("*.json") if (each := read_versioned(path, SNAPSHOT_VERSION))]

    def commit(self, snapshots: Iterable[Snapshot], forget: Iterable[str]) -> None:
        for snapshot in snapshots:
            write_json(inside(self._index, f"{snapshot['id']}.json"), snapshot)
        for snapshot_id in forget:
            inside(self._index, f"{snapshot_id}.json").unlink(missing_ok=True)

    def tree(self, part: str) -> Tree:
        return self._trees.get(part) or self.blobs.tree(part)

    def add_tree(self, tree: Tree) -> str:
        part = hashlib.sha256(encode_tree(tree)).hexdigest()
        self._trees[part] = tree
        with contextlib.suppress(OSError):
            self.blobs.add_tree(tree)
        return part

    def receive_tree(self, part: str, data: bytes) -> None:
        if hashlib.sha256(data).hexdigest() != part:
            raise Damaged("A list of files was damaged while it was being copied.")
        self.add_tree(json.loads(data))

    def is_in_folder(self, path: str, entry: Entry) -> bool:
        target = inside(self.folder, path)
        try:
            if "link" in entry:
                return os.readlink(target) == entry["link"]
            info = os.lstat(target)
        except OSError:
            return False
        is_same = (info.st_size, info.st_mtime_ns) == (entry["size"], entry.get("mtime_ns"))
        return is_same and (path, entry["digest"]) not in self._damaged

    def locate(self, path: str, entry: Entry) -> Path | None:
        """Where this node has the contents of one file of a part."""
        for blobs in (self.staging, self.blobs):
            if entry["digest"] in blobs:
                return blobs.path(entry["digest"])
        return self.folder / path if self.is_in_folder(path, entry) else None

    def missing(self, part: str) -> Tree:
        """One entry for each of the part's contents that this node lacks."""
        absent = {
            entry["digest"]: path
            for path, entry in self.tree(part).items()
            if "digest" in entry and not self.locate(path, entry)
        }
        return {path: self.tree(part)[path] for path in absent.values()}

    def holds(self, part: str) -> bool:
        try:
            return not self.missing(part)
        except (FileNotFoundError, Damaged):
            return False

    def verify(self, part: str) -> None:
        """Stop offering what is damaged of a part."""
        with contextlib.suppress(FileNotFoundError, Damaged):
            for path, entry in self.tree(part).items():
                source = self.locate(path, entry) if "digest" in entry else None
                if source and digest_of(source) != entry["digest"]:
                    if source == self.folder / path:
                        self._damaged.add((path, entry["digest"]))
                    else:
                        source.unlink()

    def make_room(self, size: int, expendable: Collection[str] = ()) -> None:
        """A copy must leave as much space again, for the job's next save. The parts `expendable` make way for it."""
        self.blobs.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        free = shutil.disk_usage(self.blobs.folder).free
        if free >= 2 * size:
            return
        stored = [self.blobs.path(digest) for digest in self._digests(expendable) if digest in self.blobs]
        if free + sum(info.st_size for info in map(os.stat, stored) if info.st_nlink == 1) < 2 * size:
            raise NoRoom(f"{units.size(size)} needs twice that free in muster_scratch, which has {units.size(free)}")
        for path in stored:
            path.unlink(missing_ok=True)

    def prune(self, keep: Collection[str], unlinked: Collection[str], listed: Collection[str]) -> None:
        """Keep the contents of the parts `keep`, and only the trees of those `listed`.

        Hard links to the parts `unlinked` go, so that the job frees the space when it deletes that save.
        """
        for digest in self._digests(unlinked):
            with contextlib.suppress(FileNotFoundError):
                if self.blobs.path(digest).stat().st_nlink > 1:
                    self.blobs.path(digest).unlink()
        self.blobs.keep_only({*keep, *listed, *self._digests(keep)})
        self._trees = {part: tree for part, tree in self._trees.items() if part in keep or part in listed}

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging.folder, ignore_errors=True)

    def _digests(self, parts: Iterable[str]) -> set[str]:
        digests: set[str] = set()
        for part in parts:
            with contextlib.suppress(FileNotFoundError, Damaged):
                digests |= digests_in(self.tree(part))
        return digests
