"""Which files of a folder are sent. Git itself reads the ignore files, so they mean just what they mean to it."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...module_utils.common.errors import MusterError

_NEVER = ("__pycache__", ".venv", ".muster-*")


def list_files(folder: Path, variable: str) -> Iterator[str]:
    """Paths relative to `folder`, as git finds them. Some may be of tracked files that have been deleted."""
    if not shutil.which("git"):
        raise MusterError(f"{variable} needs git on the controller, to read .gitignore files. Install git.")
    # Exit code 1 says that a repository holds the folder and does not ignore it, so its rules and its index apply.
    if subprocess.run(["git", "check-ignore", "-q", "."], cwd=folder, capture_output=True).returncode == 1:
        yield from _ask_git(folder, variable, [])
        return
    with tempfile.TemporaryDirectory() as empty:
        subprocess.run(["git", "init", "-q", "--bare", "--template=", empty], check=True, capture_output=True)
        yield from _ask_git(folder, variable, [f"--git-dir={empty}", "--work-tree=."])


def _ask_git(folder: Path, variable: str, place: list[str]) -> Iterator[str]:
    command = ["git", *place, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--deduplicate"]
    done = subprocess.run([*command, *(f"--exclude={name}" for name in _NEVER)], cwd=folder, capture_output=True)
    if done.returncode:
        raise MusterError(f"{variable} could not be listed: {os.fsdecode(done.stderr).strip()}")
    yield from filter(None, os.fsdecode(done.stdout).split("\0"))
