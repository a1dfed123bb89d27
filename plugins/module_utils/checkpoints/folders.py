"""Join the checkpoint folders of all nodes into one list of files."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .ledger import FolderInfo
from .model import File, FileKind


@dataclass(eq=False)
class Folder:
    """One checkpoint folder, which several nodes may share."""

    info: FolderInfo
    rank: int  # of the first node that wrote to it
    files: dict[str, File] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return self.info["id"]


class Joined(NamedTuple):
    files: list[File]
    outdated: list[File]  # in folders that missed an attempt, as that of a node that was replaced does


def join(folders: Iterable[Folder]) -> Joined:
    """Muster's copies count only in place of originals that cannot be reached."""
    folders = list(folders)
    generation = max((folder.info["generation"] for folder in folders), default=0)
    present = {folder.id for folder in folders}
    joined = Joined([], [])
    orphans: dict[str, File] = {}
    for folder in folders:
        missed_one = 0 < folder.info["generation"] < generation
        for file in folder.files.values():
            if file.kind == FileKind.LOG or file.origin in present:
                continue
            if missed_one and file.written is None:
                joined.outdated.append(file)
            elif file.origin:
                orphans.setdefault(file.path, file)
            else:
                joined.files.append(file)
    originals = {file.path for file in joined.files} if orphans else set()
    joined.files.extend(file for path, file in orphans.items() if path not in originals)
    return joined
