"""Move checkpoints between this node's working folder and its store. All of it blocks on the disk."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ..blobs import Entry, Tree, inside
from ..errors import Refusal
from ..files import locked, read_json, write_json
from ..placing import Aside, holds
from .folder import ID_PREFIX, Listing, Stamp, fingerprint, listing, without_logs
from .store import Snapshot, Store, merge


class Local:
    def __init__(self, workdir: Path, checkpoint_dir: str, store: Store, run_folder: Path) -> None:
        self._workdir = workdir
        self.folder = workdir / checkpoint_dir
        self.store = store
        self._left = run_folder / "checkpoint.json"
        self._made_folder = False
        self._id_file: Path | None = None
        # Files whose contents we know. The entry is None for a restored copy of another node's file, which stays
        # out of our part: its writer may since have replaced or deleted it.
        self._known: dict[str, tuple[Stamp, Entry | None]] = {}

    def identify(self, run_id: str) -> str:
        """A value that is the same on exactly those nodes that see the same folder."""
        with locked(self._workdir / ".muster-sync.lock"):
            self._made_folder = not self.folder.exists()
            self.folder.mkdir(parents=True, exist_ok=True)
            self._id_file = self.folder / (ID_PREFIX + run_id)
            with contextlib.suppress(FileExistsError), open(self._id_file, "x") as out:
                out.write(os.urandom(8).hex())
            return self._id_file.read_text()

    def tidy(self) -> None:
        """Leave the job its folder as `identify` found it."""
        if self._id_file:
            self._id_file.unlink(missing_ok=True)
        if self._made_folder:
            with contextlib.suppress(OSError):
                self.folder.rmdir()
        self._id_file, self._made_folder = None, False

    def mark_in_use(self) -> None:
        write_json(self._left, {"format_version": 1, "folder": str(self.folder), "unfinished": "unknown"})

    def mark_left(self, finished: bool) -> None:
        unfinished = None if finished else fingerprint(without_logs(listing(self.folder)))
        write_json(self._left, {"format_version": 1, "folder": str(self.folder), "unfinished": unfinished})

    def is_given(self) -> bool:
        """The folder holds files that no failed job left there, so someone put them there to resume from."""
        files = without_logs(listing(self.folder))
        left = read_json(self._left)
        ours = left and left["folder"] == str(self.folder) and left["unfinished"] in ("unknown", fingerprint(files))
        return bool(files) and not ours

    def take(self, number: int, files: Listing) -> str | None:
        """Copy `files` into the store, and return the part that they make."""
        known = {}
        for name, stamp in files.items():
            before = self._known.get(name)
            stored = before and (not before[1] or "link" in before[1] or before[1]["digest"] in self.store.blobs)
            known[name] = before if before and before[0] == stamp and stored else (stamp, self._copy_in(name, number))
        now = listing(self.folder)
        if any(now.get(name) != stamp for name, stamp in files.items()):
            raise FileNotFoundError("the folder changed while it was being copied")
        self._known = known
        tree: Tree = {name: entry for name, (_, entry) in known.items() if entry}
        return self.store.blobs.add_tree(tree) if tree else None

    def _copy_in(self, name: str, number: int) -> Entry:
        path = self.folder / name
        if path.is_symlink():
            return {"link": os.readlink(path), "snapshot": number}
        with open(path, "rb") as source:
            info = os.fstat(source.fileno())
            digest = self.store.blobs.add(source)
        mode = info.st_mode & 0o777
        return {"digest": digest, "size": info.st_size, "mode": mode, "mtime_ns": info.st_mtime_ns, "snapshot": number}

    def restore(self, snapshot: Snapshot | None, own_ranks: list[int], left_out: list[str]) -> Aside:
        """Make the folder hold the snapshot, or nothing. Logs stay, and all else in the way is set aside."""
        parts = snapshot["parts"] if snapshot else {}
        tree, mine = merge({int(rank): self.store.blobs.tree(part) for rank, part in parts.items()}, own_ranks)
        aside = Aside(self._workdir)
        present = without_logs(listing(self.folder), set(left_out) - tree.keys())
        for name, stamp in present.items():
            known = self._known.get(name) == (stamp, tree.get(name))
            if name not in tree or not (known or holds(self.folder / name, tree[name])):
                aside.move(self.folder / name)
        for parent, _, _ in os.walk(self.folder, topdown=False):  # an empty `step-300/` would pass for the newest save
            if parent != str(self.folder):
                with contextlib.suppress(OSError):
                    os.rmdir(parent)
        for name in sorted(tree, key=lambda name: "link" in tree[name]):
            target = inside(self.folder, name)
            if any(parent.is_symlink() for parent in list(target.parents)[: name.count("/")]):
                raise Refusal(f"{name} of the checkpoint lies behind a symbolic link.")
            if not os.path.lexists(target):
                self.store.blobs.copy_out(tree[name], target)
        now = listing(self.folder)
        self._known = {name: (now[name], entry if name in mine else None) for name, entry in tree.items()}
        return aside
