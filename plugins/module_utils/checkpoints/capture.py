"""Hash this node's files of a save, and link or copy them so that they stay unchanged during replication."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Collection
from enum import Enum
from pathlib import Path
from typing import IO, Any

from ..common.errors import MusterError
from ..storage.blobs import Damaged, Entry, Tree, measure
from .model import File, FileKind, stamp
from .store import NoRoom, Store

MAX_SPARE_DIGESTS = 30_000


class Method(str, Enum):
    HASH = "hash"  # the job is not running, so the files stay as they are
    LINK = "link"  # the job may delete or replace the files, but does not write to them again
    COPY = "copy"


class _Changed(Exception):
    """The job changed a file before it had been read."""


class _Cancellable:
    def __init__(self, source: IO[bytes], cancelled: threading.Event) -> None:
        self._source, self._cancelled = source, cancelled

    def read(self, size: int) -> bytes:
        if self._cancelled.is_set():
            raise MusterError("the copy was cancelled")
        return self._source.read(size)


class Capture:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._digests: dict[str, str] = {}  # by stamp, so that no file is hashed twice

    def remember(self, part: str) -> None:
        """Take the digests from an earlier part of the same files."""
        with contextlib.suppress(FileNotFoundError, Damaged):
            for path, entry in self._store.tree(part).items():
                if "digest" in entry:
                    self._digests.setdefault(stamp(path, entry["size"], entry["mtime_ns"]), entry["digest"])

    def take(
        self, files: list[File], method: Method, expendable: Collection[str], cancelled: threading.Event
    ) -> dict[str, Any]:
        """Returns the `part`, or that a file has `changed`. Without room for links, the files themselves are read."""
        blobs = self._store.blobs
        if len(self._digests) > 3 * len(files) + MAX_SPARE_DIGESTS:
            self._digests = {file.stamp: self._digests[file.stamp] for file in files if file.stamp in self._digests}
        new = [file for file in files if not (file.stamp in self._digests and self._digests[file.stamp] in blobs)]
        try:
            if method is not Method.HASH:
                self._store.make_room(sum(file.size for file in new), expendable if method is Method.COPY else ())
        except (NoRoom, OSError):
            if method is Method.COPY:
                raise
            method = Method.HASH
        links: dict[str, Path] = {}
        try:
            for file in new:  # all at once, before the job can delete any
                if method is Method.LINK or (method is Method.COPY and file.renamed):
                    link = blobs.folder / f".link-{os.urandom(6).hex()}"
                    with contextlib.suppress(OSError):  # muster_scratch may be another disk
                        os.link(self._store.folder / file.path, link, follow_symlinks=False)
                        links[file.path] = link
            tree: Tree = {
                file.path: self._entry(file, method, links.get(file.path), cancelled)
                for file in files
                if file.kind != FileKind.EMPTY_FOLDER
            }
        except (FileNotFoundError, _Changed):
            return {"changed": True}
        finally:
            for link in links.values():
                link.unlink(missing_ok=True)
        return {"part": self._store.add_tree(tree)}

    def _entry(self, file: File, method: Method, link: Path | None, cancelled: threading.Event) -> Entry:
        blobs, path = self._store.blobs, link or self._store.folder / file.path
        if path.is_symlink():
            return {"link": os.readlink(path)}
        with open(path, "rb") as source:
            digest = self._digests.get(file.stamp)
            if method is Method.COPY and not link and not (digest and digest in blobs):
                digest = blobs.add(_Cancellable(source, cancelled))
            digest = digest or measure(_Cancellable(source, cancelled))[0]
            info = os.fstat(source.fileno())
        if (info.st_size, info.st_mtime_ns) != (file.size, file.mtime_ns):
            raise _Changed
        if link and digest not in blobs:
            link.rename(blobs.path(digest))
        self._digests[file.stamp] = digest
        return {"digest": digest, "size": file.size, "mode": info.st_mode & 0o777, "mtime_ns": file.mtime_ns}
