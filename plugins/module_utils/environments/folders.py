"""Folders that set-up builds once and then never changes."""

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

# The options of every module that builds such a folder.
STEP_OPTIONS: dict[str, dict[str, Any]] = {
    **HOME_OPTIONS,
    "folder": {"type": "str", "required": True},
    "logins": {"type": "dict", "default": {}},
    "secrets": {"type": "list", "elements": "str", "default": [], "no_log": True},
}


def build_once(folder: Path, fill: Callable[[], dict[str, Any]]) -> bool:
    """Have `fill` build the folder and describe it, unless it is ready. Returns whether it was built.

    It is built in place because an environment's scripts hold its path. Of nodes that share a home, one builds and
    the others wait.
    """
    if is_ready(folder):
        return False
    with locked(folder.parent / ".locks" / folder.name):
        if is_ready(folder):
            return False
        if folder.exists():
            shutil.rmtree(folder)  # a build that was killed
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
    """What the command prints. If it fails, the refusal is `failure` followed by the program's own last words."""
    done = subprocess.run(
        command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        reason = (done.stderr.strip() or done.stdout.strip()).splitlines()[-SHOWN_LINES:]
        raise MusterError("\n".join([f"{failure}:", *(reason or [f"it ended with status {done.returncode}"])]))
    return done.stdout
