"""Start a supervisor, or a benchmark's agent, under a guard and detached from the SSH session."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..common.errors import MusterError, not_none


def spawn(
    library: Path,
    folder: Path,
    spec: Mapping[str, object],
    child: str = "supervisor.main",
    pass_fds: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """Start the module `child` under a guard, and return the guard once the child is up."""
    name = child.partition(".")[0]
    log = folder / f"{name}.log"
    with open(log, "wb") as errors:
        guard = subprocess.Popen(
            [sys.executable, "-E", "-S", "-m", "muster_node.supervisor.guard", str(folder), child],
            cwd=library,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
            pass_fds=pass_fds,
        )
    with not_none(guard.stdin) as pipe:
        pipe.write(json.dumps(spec).encode())
    answer = not_none(guard.stdout).readline().decode().strip()
    if answer != "up":
        raise MusterError(f"The {name} could not start: {answer or last_error(log)}")
    return guard


def last_error(log: Path) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2]
