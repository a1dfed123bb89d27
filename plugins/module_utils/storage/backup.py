"""Move files that are in the way to `muster-set-aside/`, instead of deleting them."""

from __future__ import annotations

import os
import shutil
import time
from pathlib import Path

SET_ASIDE = "muster-set-aside"


class Backup:
    def __init__(self, workdir: Path) -> None:
        self._workdir = workdir
        self.folder = workdir / SET_ASIDE / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        self.moved: list[str] = []

    def move(self, path: Path) -> None:
        relative = path.relative_to(self._workdir)
        (self.folder / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(str(path), self.folder / relative)
        self.moved.append(str(relative))

    def note(self) -> str:
        more = f" and {len(self.moved) - 1} more" if len(self.moved) > 1 else ""
        return f"Set {self.moved[0]}{more} aside in {self.folder}."
