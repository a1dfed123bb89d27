"""The files of a run that `fetch` may bring home."""

from __future__ import annotations

import glob
import os
from pathlib import Path
from typing import TypedDict

from ..blobs import Tree, measure
from ..checkpoints.folder import TEXT, fingerprint, is_log, listing, without_logs
from ..checkpoints.store import Snapshot, Store
from ..errors import Refusal
from ..files import read_json, write_json
from ..trees import walk
from . import state
from .model import NodeState


class Offer(TypedDict):
    files: Tree  # by path in the working folder
    sources: dict[str, str]  # by digest: where the contents lie on the node
    unmatched: list[str]  # of the paths asked for
    snapshots: list[Snapshot]
    parts: dict[str, Tree]  # those that this node holds whole
    mark: str
    last_save: int  # the newest mtime_ns in the checkpoint folder


def offer(folder: Path, paths: list[str] | None) -> Offer:
    """The files at `paths`, or the checkpoint: its snapshots and its logs, or the whole folder if it has none."""
    run = _state(folder)
    workdir, checkpoint_dir = Path(run["workdir"]), run["run"]["checkpoint_dir"]
    saved = without_logs(listing(workdir / checkpoint_dir)) if checkpoint_dir else {}
    found: Offer = {
        "files": {},
        "sources": {},
        "unmatched": [],
        "snapshots": [],
        "parts": {},
        "mark": _mark(run),
        "last_save": max((stamp.mtime_ns for name, stamp in saved.items() if not name.endswith(TEXT)), default=0),
    }
    if paths is None:
        store = Store(Path(run["store"]))
        holdings = store.holdings()
        found["snapshots"] = [each for each in holdings["snapshots"] if each["folder"] == checkpoint_dir]
        found["parts"] = {part: store.blobs.tree(part) for part in holdings["parts"]}
        for entry in (entry for tree in found["parts"].values() for entry in tree.values() if "digest" in entry):
            found["sources"][entry["digest"]] = str(store.blobs.path(entry["digest"]))
    for pattern in [str(checkpoint_dir)] if paths is None else paths:
        names = _matches(workdir, pattern)
        if not names:
            found["unmatched"].append(pattern)
        for name in filter(is_log, names) if found["snapshots"] else names:
            _add(found, workdir, name)
    return found


def _matches(workdir: Path, pattern: str) -> list[str]:
    literal = workdir / pattern
    tops = (
        [str(literal)]
        if literal.exists()
        else glob.glob(os.path.join(glob.escape(str(workdir)), pattern), recursive=True)
    )
    paths = [
        path for top in tops for path in ([f"{top}/{name}" for name, _ in walk(top)] if os.path.isdir(top) else [top])
    ]
    ours = ".muster-"
    return [os.path.relpath(path, workdir) for path in paths if not os.path.basename(path).startswith(ours)]


def _add(found: Offer, workdir: Path, name: str) -> None:
    path = workdir / name
    if path.is_symlink():
        found["files"][name] = {"link": os.readlink(path)}
    elif path.is_file():
        with open(path, "rb") as source:
            digest, size = measure(source)
        found["files"][name] = {"digest": digest, "size": size, "mode": path.stat().st_mode & 0o777}
        found["sources"].setdefault(digest, str(path))


def _mark(run: NodeState) -> str:
    """Changes whenever the node gets another checkpoint. Empty if it has none."""
    checkpoint_dir = run["run"]["checkpoint_dir"]
    files = without_logs(listing(Path(run["workdir"], checkpoint_dir))) if checkpoint_dir else {}
    snapshots = sorted(each["id"] for each in Store(Path(run["store"])).snapshots())
    return " ".join([*snapshots, *([fingerprint(files)] if files else [])])


def mark_fetched(folder: Path, mark: str) -> None:
    write_json(folder / "fetched.json", {"format_version": 1, "mark": mark})


def has_unfetched_checkpoint(folder: Path) -> bool:
    run = state.load(folder)
    return run is not None and _mark(run) not in ("", read_json(folder / "fetched.json", {}).get("mark"))


def _state(folder: Path) -> NodeState:
    if run := state.load(folder):
        return run
    raise Refusal(f"{folder} no longer holds a run.")
