"""Check out one revision of a git repository as plain files."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from ..common.errors import MusterError
from ..common.home import node_path
from .folders import output_of
from .url_credentials import Logins, git_environment


def check_out(location: str, revision: str, folder: Path, logins: Logins, advice: str) -> None:
    """Fetch the revision into `folder`. `location` is a URL without credentials, or a path on this node."""
    location = str(node_path(location)) if location.startswith(("/", "~")) else location
    failure, env = f"Could not get {revision} of {location}. {advice} git says", git_environment(logins, os.environ)

    def git(*arguments: str) -> None:
        output_of(["git", "-c", "advice.detachedHead=false", *arguments], failure, cwd=folder, env=env)

    folder.mkdir(exist_ok=True)
    git("init", "--quiet")
    try:
        git("fetch", "--quiet", "--depth=1", "--", location, revision)
        revision = "FETCH_HEAD"
    except MusterError:  # a short commit id, or a server that only serves branches and tags
        git("fetch", "--quiet", "--tags", "--", location, "+refs/heads/*:refs/remotes/origin/*")
    git("checkout", "--quiet", revision, "--")
    shutil.rmtree(folder / ".git")
