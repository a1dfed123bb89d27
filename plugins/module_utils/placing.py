"""Bring a folder in line with a tree, without harming what the job or the user put there."""

from __future__ import annotations

import os
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .blobs import Blobs, Entry, Tree, digest_of, inside
from .files import locked, read_versioned, write_json
from .home import READY

LEDGER = ".muster-sync.json"
SET_ASIDE = "muster-set-aside"


class Aside:
    """Where files go that are in our way. They are never deleted."""

    def __init__(self, workdir: Path) -> None:
        self._workdir = workdir
        self.folder = workdir / SET_ASIDE / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        self.moved: list[str] = []

    def move(self, path: Path) -> None:
        relative = path.relative_to(self._workdir)
        (self.folder / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(str(path), self.folder / relative)
        self.moved.append(str(relative))

    def note(self) -> str:
        more = f" and {len(self.moved) - 1} more" if len(self.moved) > 1 else ""
        return f"Set {self.moved[0]}{more} aside in {self.folder}."


def walk(folder: str | Path, skip: tuple[str, ...] = (), prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Regular files and links below `folder`, which may be changing or missing."""
    try:
        entries = list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        if entry.name in skip:
            continue
        try:
            info = entry.stat(follow_symlinks=False)
        except FileNotFoundError:
            continue
        if stat.S_ISDIR(info.st_mode):
            yield from walk(entry.path, skip, f"{prefix}{entry.name}/")
        elif stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
            yield prefix + entry.name, info


def holds(path: Path, entry: Entry) -> bool:
    """Whether the file at `path` has the contents that `entry` describes."""
    if path.is_symlink():
        return os.readlink(path) == entry.get("link")
    return path.is_file() and path.stat().st_size == entry.get("size") and digest_of(path) == entry["digest"]


def store_folder(folder: Path, blobs: Blobs) -> Tree:
    """Make a tree of a folder that set-up built on this node."""
    tree: Tree = {}
    for name, info in walk(folder, skip=(".git", READY)):
        if stat.S_ISLNK(info.st_mode):
            tree[name] = {"link": os.readlink(folder / name)}
            continue
        tree[name] = {"digest": digest_of(folder / name), "size": info.st_size, "mode": plain_mode(info)}
        if tree[name]["digest"] not in blobs:
            with open(folder / name, "rb") as source:
                blobs.add(source)
    return tree


def plain_mode(info: os.stat_result) -> int:
    return 0o755 if info.st_mode & stat.S_IXUSR else 0o644


def place(tree: Tree, blobs: Blobs, folder: Path) -> Aside:
    """Put the tree's files in `folder`, and remove those that only an earlier call put there."""
    aside = Aside(folder)
    with locked(folder / ".muster-sync.lock"):
        before: dict[str, Any] = (read_versioned(folder / LEDGER, 1) or {"files": {}})["files"]
        for name in before.keys() - tree.keys():
            if _untouched(inside(folder, name), before[name]):
                (folder / name).unlink()
                _remove_empty_parents(folder / name, folder)
        after = {}
        for name, entry in tree.items():
            known = before.get(name)
            if known and known["entry"] == entry and known["stamp"] == _stamp(os.path.join(folder, name)):
                after[name] = known
                continue
            target = inside(folder, name)
            _clear_way(target, folder, aside)
            if os.path.lexists(target) and not (known and _untouched(target, known)) and not holds(target, entry):
                aside.move(target)
            blobs.copy_out(entry, target)
            after[name] = {"entry": entry, "stamp": _stamp(target)}
        if after != before:
            write_json(folder / LEDGER, {"format_version": 1, "files": after})
    return aside


def _stamp(path: str | Path) -> list[int] | None:
    try:
        info = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [info.st_size, info.st_mtime_ns]


def _untouched(path: Path, known: dict[str, Any]) -> bool:
    return _stamp(path) == known["stamp"] or holds(path, known["entry"])


def _clear_way(target: Path, folder: Path, aside: Aside) -> None:
    """A file may stand where the tree now has a folder."""
    for parent in target.parents:
        if parent == folder or parent.is_dir():
            return
        if os.path.lexists(parent):
            aside.move(parent)


def _remove_empty_parents(path: Path, folder: Path) -> None:
    for parent in path.parents:
        if parent == folder or parent.is_symlink() or any(parent.iterdir()):
            return
        parent.rmdir()
