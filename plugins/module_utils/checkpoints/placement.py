"""Move, remove and restore files in this node's checkpoint folder before an attempt, with blocking I/O."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from ..common.errors import MusterError
from ..common.files import write_atomic
from ..storage.backup import SET_ASIDE, Backup
from ..storage.blobs import Entry, Tree, inside
from ..storage.trees import walk
from .ledger import Ledger
from .model import stamp
from .store import Store


class Share(TypedDict):
    """One part of a snapshot, as it concerns one folder."""

    tree: str
    owner: str | None  # the folder whose job goes on writing these files; None if it is this one
    wanted: bool


class Placement:
    def __init__(self, workdir: Path, store: Store, ledger: Ledger) -> None:
        self._workdir, self._store, self._ledger = workdir, store, ledger
        self._folder = store.folder

    def set_aside(self, paths: Iterable[str], folders: Iterable[str]) -> Backup:
        """The job's own files are moved. Muster's copies of other nodes' files are removed."""
        aside = Backup(self._workdir)
        for folder in (inside(self._folder, folder) for folder in folders):
            self.remove_copies(f"{folder.relative_to(self._folder)}/{path}" for path, __ in list(walk(folder)))
            if next(walk(folder), None):
                aside.move(folder)
            else:
                shutil.rmtree(folder, ignore_errors=True)  # only empty folders are in it
        for path in paths:
            if not self._is_copy(path) and os.path.lexists(target := inside(self._folder, path)):
                aside.move(target)
                self._remove_empty_parents(target)
        return aside

    def put_back(self, place: str) -> None:
        """Undo `set_aside`. What is in the way came from a snapshot."""
        aside = inside(self._workdir / SET_ASIDE, os.path.basename(place))
        for path, __ in list(walk(aside)):
            (self._workdir / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(str(aside / path), self._workdir / path)
        shutil.rmtree(aside, ignore_errors=True)

    def remove_copies(self, paths: Iterable[str]) -> None:
        for path in paths:
            if self._is_copy(path):
                (self._folder / path).unlink()
                self._remove_empty_parents(self._folder / path)
            self._ledger["copies"].pop(path, None)

    def place(self, shares: list[Share], overwritten: bool, keep_own_files: bool) -> None:
        """Put a snapshot's files in the folder. Of two with one name, this node's own wins, and then the first."""
        tree: Tree = {}
        owners: dict[str, str | None] = {}
        versions: dict[str, list[Entry]] = {}
        for share in sorted(shares, key=lambda share: share["owner"] is not None):
            if not (share["wanted"] or self._store.holds(share["tree"])):
                continue
            for path, entry in self._store.tree(share["tree"]).items():
                versions.setdefault(path, []).append(entry)
                if path not in tree and (share["wanted"] or self._store.is_in_folder(path, entry)):
                    tree[path], owners[path] = entry, share["owner"]
        absent = {path: entry for path, entry in tree.items() if not self._store.is_in_folder(path, entry)}
        uses = Counter(entry.get("digest") for entry in absent.values())
        for path in sorted(absent, key=lambda path: "link" in absent[path]):
            entry, target = absent[path], inside(self._folder, path)
            if any(parent.is_symlink() for parent in list(target.parents)[: path.count("/")]):
                raise MusterError(f"{path} of the save lies behind a symbolic link.")
            if os.path.lexists(target) and not self._is_copy(path):
                if keep_own_files:
                    del tree[path]
                    continue
                if not any(self._store.is_in_folder(path, version) for version in versions[path]):
                    Backup(self._workdir).move(target)
            uses[entry.get("digest")] -= 1
            keeps_copy = uses[entry.get("digest")] > 0 or (overwritten and owners[path] is None)
            self._put(entry, target, keeps_copy, is_last_use=not uses[entry.get("digest")])
        for path in tree:
            owner = owners[path]
            if owner and not (keep_own_files and path not in absent and not self._is_copy(path)):
                info = os.lstat(self._folder / path)
                self._ledger["copies"][path] = [stamp(path, info.st_size, info.st_mtime_ns), owner]
            else:
                self._ledger["copies"].pop(path, None)

    def write_pointer(self, path: str, text: str) -> None:
        target = inside(self._folder, path)
        if target.is_symlink():
            self._store.blobs.copy_out({"link": text}, target)
        else:
            write_atomic(target, text)

    def _put(self, entry: Entry, target: Path, keeps_copy: bool, is_last_use: bool) -> None:
        """A blob that no one needs afterwards is moved, so the node holds the file once."""
        store = self._store
        if "link" in entry:
            store.blobs.copy_out(entry, target)
            return
        is_staged = entry["digest"] in store.staging
        blobs = store.staging if is_staged else store.blobs
        source = blobs.path(entry["digest"])
        if not (is_last_use if is_staged else not keeps_copy) or source.stat().st_nlink > 1:
            blobs.copy_out(entry, target)
            return
        if not is_staged:
            blobs.verify(entry["digest"])
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(str(source), target)
        os.chmod(target, entry["mode"])
        os.utime(target, ns=(entry["mtime_ns"], entry["mtime_ns"]))

    def _is_copy(self, path: str) -> bool:
        if path not in self._ledger["copies"]:
            return False
        try:
            info = os.lstat(inside(self._folder, path))
        except OSError:
            return False
        return stamp(path, info.st_size, info.st_mtime_ns) == self._ledger["copies"][path][0]

    def _remove_empty_parents(self, path: Path) -> None:
        """An empty `step-300/` would pass for the newest save."""
        with contextlib.suppress(OSError):
            for parent in path.parents:
                if parent == self._folder:
                    return
                parent.rmdir()
