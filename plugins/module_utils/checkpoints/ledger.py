"""Store the metadata of a node's checkpoint folder between runs."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import TypedDict

from ..common.files import read_versioned, write_json
from .model import File

LEDGER_VERSION = 1


class FolderInfo(TypedDict):
    id: str  # a new disk gets a new one, which tells a save that was lost from one that was deleted
    generation: int  # counts the attempts. A folder that missed one may hold outdated saves.
    node_rank: int | None  # in its last attempt
    interrupted: bool  # the last attempt may have left a torn save


class Ledger(FolderInfo):
    format_version: int
    logs: list[str]
    copies: dict[str, list[str]]  # by path, the stamp and the original's folder of each file that Muster placed


def _path(workdir: Path, checkpoint_dir: str) -> Path:
    """Beside the checkpoint folder, which is the job's own."""
    return workdir / f".muster-saves-{hashlib.sha256(os.fsencode(checkpoint_dir)).hexdigest()[:8]}.json"


def load(workdir: Path, checkpoint_dir: str) -> Ledger:
    stored: Ledger | None = read_versioned(_path(workdir, checkpoint_dir), LEDGER_VERSION)
    return stored or {
        "format_version": LEDGER_VERSION,
        "id": os.urandom(8).hex(),
        "generation": 0,
        "node_rank": None,
        "interrupted": False,
        "logs": [],
        "copies": {},
    }


def save(workdir: Path, checkpoint_dir: str, ledger: Ledger) -> None:
    write_json(_path(workdir, checkpoint_dir), ledger)


def info_of(ledger: Ledger) -> FolderInfo:
    return {key: ledger[key] for key in FolderInfo.__annotations__}  # type: ignore[return-value,literal-required]


def with_origins(files: dict[str, File], ledger: Ledger) -> dict[str, File]:
    """Mark the files that Muster placed, unless the job has rewritten them."""
    for path, (stamp, origin) in ledger["copies"].items():
        if path in files and files[path].stamp == stamp:
            files[path] = files[path]._replace(origin=origin)
    return files
