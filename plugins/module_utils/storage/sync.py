"""Sync a folder with a tree, and keep the files that the job or the user put there."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ..common.files import locked, read_versioned, write_json
from .backup import Backup
from .blobs import Blobs, Tree, inside
from .trees import holds

LEDGER = ".muster-sync.json"


def place(tree: Tree, blobs: Blobs, folder: Path) -> Backup:
    """Put the tree's files in `folder`, and remove those that only an earlier call put there."""
    aside = Backup(folder)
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


def _clear_way(target: Path, folder: Path, aside: Backup) -> None:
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
