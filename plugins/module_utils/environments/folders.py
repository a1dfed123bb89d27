"""Build an immutable directory once, under a lock, and run the commands that fill it."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..common.errors import MusterError
from ..common.files import locked, write_json
from ..common.home import HOME_OPTIONS, READY, is_ready

SHOWN_LINES = 30

# The options shared by all modules that build such a directory.
STEP_OPTIONS: dict[str, dict[str, Any]] = {
    **HOME_OPTIONS,
    "folder": {"type": "str", "required": True},
    "logins": {"type": "dict", "default": {}},
    "secrets": {"type": "list", "elements": "str", "default": [], "no_log": True},
}


def build_once(folder: Path, fill: Callable[[], dict[str, Any]]) -> bool:
    """Call `fill` to build the directory unless it is ready, and return whether it was built.

    `fill` returns the metadata for the ready marker. The directory is built in place, because an environment's scripts
    contain its path. If nodes share a home, one builds and the others wait.
    """
    if is_ready(folder):
        return False
    with locked(folder.parent / ".locks" / folder.name):
        if is_ready(folder):
            return False
        if folder.exists():
            shutil.rmtree(folder)  # left by an interrupted build
        folder.mkdir()
        try:
            write_json(folder / READY, {"format_version": 1, **fill()})
        except Exception:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    return True


def output_of(
    command: Sequence[str | Path], failure: str, *, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> str:
    """Run a command and return its stdout. On failure, raise with `failure` and the last lines of its output."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode:
        reason = (result.stderr.strip() or result.stdout.strip()).splitlines()[-SHOWN_LINES:]
        raise MusterError("\n".join([f"{failure}:", *(reason or [f"it ended with status {result.returncode}"])]))
    return result.stdout
