"""Move checkpoints between this node's working folder and its store. All of it blocks on the disk."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ..aside import Aside
from ..blobs import Entry, Tree, inside
from ..errors import Refusal
from ..files import locked, read_versioned, write_json
from ..trees import holds
from .folder import ID_PREFIX, Listing, Stamp, fingerprint, is_setting, listing, without_logs
from .store import Snapshot, Store, merge

MARKER = ".muster-checkpoint.json"


class Local:
    def __init__(self, workdir: Path, checkpoint_dir: str, store: Store) -> None:
        self._workdir = workdir
        self.folder = workdir / checkpoint_dir
        self.store = store
        self._left = workdir / MARKER  # beside the folder, since other nodes may get the same one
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
        self._mark("unknown", 0)

    def mark_left(self, finished: bool, number: int) -> None:
        """`number` is that of the snapshot that a finished folder is, or would have been."""
        self._mark(None if finished else fingerprint(without_logs(listing(self.folder))), number if finished else 0)

    def _mark(self, unfinished: str | None, number: int) -> None:
        mark = {"format_version": 1, "folder": str(self.folder), "unfinished": unfinished, "number": number}
        write_json(self._left, mark)

    def given(self) -> int | None:
        """None unless the folder holds files that no failed job left there. 0 if someone else put them there."""
        files = without_logs(listing(self.folder))
        left = read_versioned(self._left, 1)
        left = left if left and left["folder"] == str(self.folder) else {"unfinished": None, "number": 0}
        if all(map(is_setting, files)) or left["unfinished"] in ("unknown", fingerprint(files)):
            return None
        return left["number"]

    def take(self, number: int, files: Listing) -> str | None:
        """Copy `files` into the store, and return the part that they make."""
        new = {name: stamp for name, stamp in files.items() if not self._is_stored(name, stamp)}
        self.store.check_room(sum(stamp.size for stamp in new.values()))
        copied = {name: (stamp, self._copy_in(name, number)) for name, stamp in new.items()}
        now = listing(self.folder)
        # What did not change meanwhile need not be copied again, even if the rest must.
        self._known = {name: each for name, each in {**self._known, **copied}.items() if now.get(name) == each[0]}
        if any(now.get(name) != stamp for name, stamp in files.items()):
            raise FileNotFoundError("the folder changed while it was being copied")
        tree: Tree = {name: entry for name in files if (entry := self._known[name][1])}
        return self.store.blobs.add_tree(tree) if tree else None

    def _is_stored(self, name: str, stamp: Stamp) -> bool:
        known, entry = self._known.get(name, (None, None))
        return known == stamp and (not entry or "link" in entry or entry["digest"] in self.store.blobs)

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
            stays = (known or holds(self.folder / name, tree[name])) if name in tree else is_setting(name)
            if not stays:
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
