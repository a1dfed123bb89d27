"""Tell Muster that a save is finished."""

from __future__ import annotations

import json
import os
import time

from ._world import warn


def checkpoint_saved(path: str | os.PathLike[str]) -> None:
    """Say that the file or folder at `path` is a whole save. Call it on any rank, once all ranks have written.

    Outside a job it does nothing, and trouble with the disk never ends the job.
    """
    line = json.dumps({"path": os.path.realpath(os.fspath(path)), "time": time.time()})
    if target := os.environ.get("MUSTER_SAVES"):
        try:
            with open(target, "a") as out:
                out.write(line + "\n")
        except OSError as error:
            warn(f"the save {os.fspath(path)} cannot be reported in {target}: {error.strerror}. Training goes on.")
