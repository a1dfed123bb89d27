"""Store files under the SHA-256 of their contents, for source caches and checkpoint snapshots."""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
import time
from collections.abc import Container, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Protocol, TypedDict

from ..common.errors import MusterError
from ..common.files import replacing

CHUNK = 1 << 20
_DIGEST = re.compile(r"[0-9a-f]{64}")


class Entry(TypedDict, total=False):
    """One file of a tree: `link` alone for a symbolic link, else the rest."""

    link: str
    digest: str
    size: int
    mode: int
    mtime_ns: int  # checkpoints only: scripts pick their newest save by it
    snapshot: int  # snapshots of format 1 only: the number of the first that held this version


Tree = dict[str, Entry]


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Damaged(MusterError):
    """Contents do not match their digest."""


def chunks(source: Readable) -> Iterator[bytes]:
    return iter(lambda: source.read(CHUNK), b"")


def digest_of(path: str | Path) -> str:
    with open(path, "rb") as source:
        return measure(source)[0]


def measure(source: Readable) -> tuple[str, int]:
    """The digest and the size of all that is left to read."""
    digest, size = hashlib.sha256(), 0
    for chunk in chunks(source):
        digest.update(chunk)
        size += len(chunk)
    return digest.hexdigest(), size


def inside(folder: Path, relative: str) -> Path:
    """`folder / relative`, for a name that came from another machine."""
    path = PurePosixPath(relative)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise MusterError(f"{relative!r} is not a path inside {folder}.")
    return folder / path


class Blobs:
    """A folder of blobs. A blob appears whole or not at all, so nodes may share the folder."""

    def __init__(self, folder: Path, durable: bool = False) -> None:
        self.folder = folder
        self._durable = durable

    def path(self, digest: str) -> Path:
        if not _DIGEST.fullmatch(digest):
            raise MusterError(f"{digest!r} is not a digest.")
        return self.folder / digest

    def __contains__(self, digest: str) -> bool:
        return self.path(digest).exists()

    def add(self, source: Readable, expected: str | None = None) -> str:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self.folder / f".draft-{os.urandom(6).hex()}"
        digest = hashlib.sha256()
        try:
            with open(draft, "xb") as out:
                for chunk in chunks(source):
                    digest.update(chunk)
                    out.write(chunk)
                if self._durable:
                    out.flush()
                    os.fsync(out.fileno())
            if expected not in (None, digest.hexdigest()):
                raise Damaged("A file changed or was damaged while it was being copied. Try again.")
            os.replace(draft, self.path(digest.hexdigest()))
        finally:
            draft.unlink(missing_ok=True)
        return digest.hexdigest()

    def add_tree(self, tree: Tree) -> str:
        return self.add(io.BytesIO(encode_tree(tree)))

    def tree(self, digest: str) -> Tree:
        data = self.path(digest).read_bytes()
        self._check(digest, hashlib.sha256(data).hexdigest())
        tree: Any = json.loads(data)
        return tree

    def copy_out(self, entry: Entry, target: Path) -> None:
        """Make `target` the file that `entry` describes."""
        if "link" in entry:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            target.symlink_to(entry["link"])
            return
        digest = hashlib.sha256()
        with open(self.path(entry["digest"]), "rb") as source, replacing(target, entry["mode"]) as out:
            for chunk in chunks(source):
                digest.update(chunk)
                out.write(chunk)
            self._check(entry["digest"], digest.hexdigest())
        if "mtime_ns" in entry:
            os.utime(target, ns=(entry["mtime_ns"], entry["mtime_ns"]))

    def verify(self, digest: str) -> None:
        self._check(digest, digest_of(self.path(digest)))

    def keep_only(self, digests: Container[str]) -> None:
        for path in self.folder.glob("*"):
            try:
                still_written = path.name.startswith(".") and time.time() - path.stat().st_mtime < 3600
                if path.name not in digests and not still_written:
                    path.unlink()
            except FileNotFoundError:  # a node that shares the folder was quicker
                continue

    def _check(self, expected: str, found: str) -> None:
        if found != expected:
            self.path(expected).unlink(missing_ok=True)  # so that it is fetched anew
            raise Damaged(f"The stored copy {self.path(expected)} was damaged, and has been removed. Try again.")


def encode_tree(tree: Tree) -> bytes:
    return json.dumps(tree, sort_keys=True, separators=(",", ":")).encode()


def digests_in(tree: Tree) -> set[str]:
    return {entry["digest"] for entry in tree.values() if "digest" in entry}
