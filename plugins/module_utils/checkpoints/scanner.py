"""Poll a node's checkpoint folder, and record whether each file is appended to, rewritten or renamed."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .formats import Contents, inspect
from .grouping import in_numbered_folder
from .model import File, FileKind

ID_PREFIX = ".muster-folder-"
TAIL_SIZE = 64
MAX_REFRESHED_FILES = 1000


class _Seen(NamedTuple):
    file: File
    inode: int
    tail: bytes  # its last bytes, if they end a line of text
    appends: int


class Scanner:
    def __init__(self, folder: Path, logs: Iterable[str] = ()) -> None:
        self._folder = folder
        self._seen: dict[str, _Seen] = {}
        self.logs = set(logs)
        self.clock_offset = 0.0  # how far this node's clock is ahead of the filesystem's
        self._attempt_began: float | None = None

    @property
    def files(self) -> dict[str, File]:
        return {path: seen.file for path, seen in self._seen.items()}

    def forget_writes(self) -> None:
        for path, seen in self._seen.items():
            if seen.file.written is not None:
                self._seen[path] = seen._replace(file=seen.file._replace(written=None, rewrites=0))

    def begin_attempt(self) -> None:
        """Files that change from now on are the job's writes."""
        self._attempt_began = time.monotonic()

    def end_attempt(self) -> None:
        self._attempt_began = None

    def mark_logs(self, paths: Iterable[str]) -> None:
        for path in paths:
            if seen := self._seen.get(path):
                self.logs.add(path)
                self._seen[path] = seen._replace(file=seen.file._replace(kind=FileKind.LOG))

    def refresh(self) -> None:
        """NFS shows what another node wrote to a file only after a delay, or once the file is opened."""
        newest = sorted(self._seen.values(), key=lambda seen: -seen.file.mtime_ns)[:MAX_REFRESHED_FILES]
        for seen in newest:
            try:
                os.close(os.open(self._folder / seen.file.path, os.O_RDONLY | os.O_NONBLOCK))
            except OSError:
                continue

    def scan(self) -> bool:
        """Returns whether any file but a log has changed."""
        before, after, changed = self._seen, {}, False
        paths_by_inode: dict[int, str] | None = None
        for path, info in _walk(str(self._folder)):
            seen = before.get(path)
            if seen and (seen.file.size, seen.file.mtime_ns, seen.inode) == _identity(info):
                after[path] = seen
            elif (
                seen and seen.file.kind == FileKind.LOG and seen.inode == info.st_ino and info.st_size >= seen.file.size
            ):
                after[path] = seen._replace(file=seen.file._replace(size=info.st_size, mtime_ns=info.st_mtime_ns))
            else:
                paths_by_inode = paths_by_inode or {seen.inode: path for path, seen in before.items()}
                try:
                    after[path] = self._examine(path, info, seen, before.get(paths_by_inode.get(info.st_ino, "")))
                except FileNotFoundError:
                    continue
                changed = True
        self._seen = after
        self.logs &= after.keys()
        return changed or before.keys() != after.keys()

    def _examine(self, path: str, info: os.stat_result, seen: _Seen | None, same_inode: _Seen | None) -> _Seen:
        size, mtime_ns, inode = _identity(info)
        contents, tail, appended = self._read(path, info, seen if seen and seen.inode == inode else None)
        appends = seen.appends + 1 if seen and appended else 0
        is_log = path in self.logs or appends >= (1 if contents.kind == FileKind.DOCUMENT else 2)
        if is_log and contents.complete is None and not in_numbered_folder(path):
            self.logs.add(path)
            contents = Contents(FileKind.LOG)
        # A deleted file's inode is soon used again, but never with the same time.
        moved = bool(same_inode and same_inode is not seen and same_inode.file.mtime_ns == mtime_ns)
        old = seen.file if seen else None
        was_finished = bool(old and old.written is not None and old.size and old.complete is not False)
        file = File(
            path,
            size,
            mtime_ns,
            *contents[:2],
            written=self._written(mtime_ns),
            rewrites=(old.rewrites if old else 0) + was_finished,
            renamed=moved or bool(seen and seen.inode != inode),
            text=contents.text,
            has_step=contents.has_step,
        )
        return _Seen(file, inode, tail, appends)

    def _read(self, path: str, info: os.stat_result, seen: _Seen | None) -> tuple[Contents, bytes, bool]:
        """The file's contents, its tail, and whether lines were only added since it was last seen."""
        if stat.S_ISDIR(info.st_mode):
            return Contents(FileKind.EMPTY_FOLDER), b"", False
        if stat.S_ISLNK(info.st_mode):
            return Contents(FileKind.DOCUMENT, text=os.readlink(self._folder / path)), b"", False
        try:
            with open(self._folder / path, "rb") as source:
                contents = inspect(source, os.path.basename(path), info.st_size)
                if contents.complete is not None:
                    return contents, b"", False
                tail = _tail(source.fileno(), info.st_size)
                grew = bool(seen and seen.tail and info.st_size > seen.file.size)
                return contents, tail, bool(seen and grew and _tail(source.fileno(), seen.file.size) == seen.tail)
        except PermissionError:
            return Contents(FileKind.DATA), b"", False

    def _written(self, mtime_ns: int) -> float | None:
        if self._attempt_began is None:
            return None
        now = time.monotonic()
        moment = now - (time.time() - self.clock_offset - mtime_ns / 1e9)
        # A copy that kept its original's time was written when we first saw it.
        return moment if self._attempt_began - 0.1 <= moment <= now else now


def _identity(info: os.stat_result) -> tuple[int, int, int]:
    return 0 if stat.S_ISDIR(info.st_mode) else info.st_size, info.st_mtime_ns, info.st_ino


def _tail(descriptor: int, end: int) -> bytes:
    tail = os.pread(descriptor, min(end, TAIL_SIZE), max(0, end - TAIL_SIZE))
    return tail if tail.endswith(b"\n") and b"\0" not in tail and tail.isascii() else b""


def _walk(folder: str, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Files, links and empty folders, while the job changes them. An empty folder's path ends with a slash."""
    try:
        entries = list(os.scandir(folder))
        if prefix and not entries:
            yield prefix, os.lstat(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    for entry in entries:
        try:
            info = entry.stat(follow_symlinks=False)
        except FileNotFoundError:
            continue
        if stat.S_ISDIR(info.st_mode):
            yield from _walk(entry.path, f"{prefix}{entry.name}/")
        elif (stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode)) and not entry.name.startswith(ID_PREFIX):
            yield prefix + entry.name, info
