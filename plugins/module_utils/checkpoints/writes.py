"""Detect saves in progress from the job's open files, and finished ones from its `checkpoint_saved` calls."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..common import processes

DECLARED_FILE = "saves.jsonl"  # the command file gives its path to the job as MUSTER_SAVES
MAX_DECLARED = 16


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


class DeclaredSaves:
    """Reads the lines that `muster.checkpoint_saved` appends. The job wrote them, so none is taken on trust."""

    def __init__(self, run_folder: Path, checkpoint_folder: Path) -> None:
        self._path, self._folder = run_folder / DECLARED_FILE, checkpoint_folder
        self._offset = 0
        self._times: dict[str, float] = {}
        self._outside: str | None = None

    def clear(self) -> None:
        self._offset, self._times, self._outside = 0, {}, None
        with contextlib.suppress(OSError):
            self._path.unlink()

    def read(self) -> bool:
        """Returns whether there was a new line."""
        try:
            with open(self._path, "rb") as source:
                source.seek(self._offset)
                lines = source.read().split(b"\n")[:-1]
        except OSError:
            return False
        for line in lines:
            self._offset += len(line) + 1
            with contextlib.suppress(ValueError, LookupError, TypeError):
                entry = json.loads(line)
                self._add(Path(entry["path"]), float(entry["time"]))
        return bool(lines)

    def _add(self, path: Path, moment: float) -> None:
        folder = self._folder.resolve()
        if not path.is_relative_to(folder):
            self._outside = str(path)[:500]
            return
        relative = "/".join(path.relative_to(folder).parts)
        self._times.pop(relative, None)
        self._times[relative] = time.monotonic() - (time.time() - moment)
        self._times = dict(list(self._times.items())[-MAX_DECLARED:])

    def report(self) -> dict[str, Any]:
        return {"declared": self._times, "outside": self._outside, "clock": time.monotonic()}
