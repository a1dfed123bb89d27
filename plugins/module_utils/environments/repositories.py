"""One revision of a git repository, as plain files."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from ..common.errors import MusterError
from ..common.home import node_path
from .folders import output_of
from .url_credentials import Logins, git_environment


def check_out(place: str, revision: str, folder: Path, logins: Logins, advice: str) -> None:
    """`place` is a URL without its login, or a path on this node."""
    place = str(node_path(place)) if place.startswith(("/", "~")) else place
    failure, env = f"Could not get {revision} of {place}. {advice} git says", git_environment(logins, os.environ)

    def git(*words: str) -> None:
        output_of(["git", "-c", "advice.detachedHead=false", *words], failure, cwd=folder, env=env)

    folder.mkdir(exist_ok=True)
    git("init", "--quiet")
    try:
        git("fetch", "--quiet", "--depth=1", "--", place, revision)
        revision = "FETCH_HEAD"
    except MusterError:  # a short commit id, or a server that hands out only branches and tags
        git("fetch", "--quiet", "--tags", "--", place, "+refs/heads/*:refs/remotes/origin/*")
    git("checkout", "--quiet", revision, "--")
    shutil.rmtree(folder / ".git")
