"""Walk a folder, and describe its files as a tree of entries."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from ..common.home import READY
from .blobs import Blobs, Entry, Tree, digest_of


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
