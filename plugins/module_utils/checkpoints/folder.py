"""Tell when the job has finished writing its checkpoint folder."""

from __future__ import annotations

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ..runs import processes
from ..trees import walk

QUIET = 2
ID_PREFIX = ".muster-folder-"

# These are logs even when the job closes them after each line, and would keep the folder from ever being quiet.
_LOG = re.compile(r"(\.log|\.out|\.err|(^|[/_.-])logs?\.(txt|csv|jsonl))$|tfevents")
# These are logs if they are held open. Any other open file is taken for a save in progress, for this long.
TEXT = (".txt", ".csv", ".tsv", ".jsonl")
LONGEST_SAVE = 600
# These are logs if they grow twice running.
_TABLES = (".csv", ".tsv", ".jsonl")
# Jobs write these as they start. They go into a snapshot, but alone they are nothing to resume from.
_SETTINGS = re.compile(r"(^|/)(\.[^/]*|README[^/]*|\w*(config|args|hparams)\.(json|ya?ml|toml|txt)|[^/]*\.py)$")


class Stamp(NamedTuple):
    size: int
    mtime_ns: int
    inode: int


Listing = dict[str, Stamp]


def is_log(name: str) -> bool:
    return bool(_LOG.search(name))


def is_setting(name: str) -> bool:
    return bool(_SETTINGS.search(name))


def listing(folder: Path) -> Listing:
    """Every file of the folder, logs included."""
    return {
        name: Stamp(info.st_size, info.st_mtime_ns, info.st_ino)
        for name, info in walk(folder)
        if not name.startswith(ID_PREFIX)
    }


def without_logs(files: Listing, left_out: Iterable[str] = ()) -> Listing:
    skipped = set(left_out)
    return {name: stamp for name, stamp in files.items() if name not in skipped and not is_log(name)}


def fingerprint(files: Listing) -> str:
    return hashlib.sha256(repr(sorted(files.items())).encode(errors="replace")).hexdigest()[:16]


def open_for_writing(folder: Path, pids: Iterable[int]) -> dict[str, bool]:
    """The folder's files that these processes hold open for writing, and whether they append."""
    prefix = os.path.realpath(folder) + "/"
    held = {}
    for pid in pids:
        for number, path in processes.open_files(pid).items():
            if path.startswith(prefix) and not path.endswith(" (deleted)"):
                try:
                    flags = int(Path(f"/proc/{pid}/fdinfo/{number}").read_text().split()[3], 8)
                except (OSError, IndexError):
                    continue
                if flags & os.O_ACCMODE != os.O_RDONLY:
                    held[path[len(prefix) :]] = bool(flags & os.O_APPEND)
    return held


class Watch:
    """One attempt's view of the folder. `look` is called again and again, off the event loop."""

    def __init__(self, folder: Path, job_pids: Callable[[], list[int]], warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._job_pids = job_pids
        self._warn = warn
        self._opened: dict[str, float] = {}
        self._warned: set[str] = set()
        self._grown: set[str] = set()
        self.left_out: frozenset[str] = frozenset()
        self.files = self.saved = self._at_start = without_logs(listing(folder))
        self.changed_at = self._open_at = self._calm_at = time.monotonic()
        self.quiet = False

    @property
    def unsaved(self) -> bool:
        """Something was written since the last snapshot. Deleting alone makes no checkpoint."""
        saved = self.saved
        return any(saved.get(name) != stamp and not is_setting(name) for name, stamp in self.files.items())

    @property
    def written(self) -> bool:
        return self.files != self._at_start

    def look(self, closely: bool = False) -> None:
        everything = listing(self._folder)
        self._notice_growth(everything)
        files = without_logs(everything, self.left_out)
        now = time.monotonic()
        if files != self.files:
            self.quiet, self.files, self.changed_at = False, files, now
        # Reading every process's open files is the dear part, and a folder with nothing new needs none of it.
        if (closely or self.unsaved) and self._is_saving(now):
            self._open_at = now
        self.quiet = now - max(self.changed_at, self._open_at) >= QUIET
        if self.quiet or not self.unsaved:
            self._calm_at = now
        elif now - self._calm_at > LONGEST_SAVE:
            self._calm_at = now
            self._warn(
                f"No checkpoint is kept, since its folder is never quiet for {QUIET} s. Write other files elsewhere."
            )
        for name in sorted(everything.keys() - self.files.keys() - self._warned)[:3]:
            if len(self._warned) < 3:
                self._warned.add(name)
                self._warn(f"{name} is left out of checkpoints, as it is a log or stays open.")

    def _notice_growth(self, now: Listing) -> None:
        for name, before in self.files.items():
            if name.endswith(_TABLES) and (stamp := now.get(name, before)) != before:
                if stamp.inode != before.inode or stamp.size <= before.size:
                    self._grown.discard(name)
                elif name in self._grown:
                    self.left_out |= {name}
                else:
                    self._grown.add(name)

    def _is_saving(self, now: float) -> bool:
        held = open_for_writing(self._folder, self._job_pids())
        self._opened = {name: self._opened.get(name, now) for name in held if name in self.files}
        self.left_out |= {
            name
            for name, since in self._opened.items()
            if name not in self.saved and (name.endswith(TEXT) or now - since > (QUIET if held[name] else LONGEST_SAVE))
        }
        self.files = without_logs(self.files, self.left_out)
        return any(name in self.files for name in held)
