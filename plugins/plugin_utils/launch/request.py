"""What is settled about a launch before any node is asked."""

import hashlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ...module_utils.common.errors import MusterError
from ..config.settings import controller_path
from ..workloads.setup_plan import chosen_workload
from . import sources
from .job import Job


@dataclass(frozen=True)
class LaunchRequest:
    name: str
    source: str | None  # the digest of a tree


def make_request(job: Job) -> tuple[LaunchRequest, sources.Sources]:
    settings, workload = job.settings, chosen_workload(job.settings)
    found = sources.bundled(workload.source) if workload and workload.source else {}
    cache_file = None
    try:
        if settings["launch_src"]:
            folder = controller_path(settings["launch_src"])
            found |= sources.users_folder(
                folder, settings["launch_src_limit"], controller_path(settings["muster_output"])
            )
            cache_file = _digest_cache(folder)
        found |= _standalone_script(job, found)
        found |= {name: (str(path), path.stat()) for name, path in job.task.scripts.items() if name not in found}
        blobs = sources.Sources()
        source = blobs.add(found, cache_file) if found else None
    except OSError as error:
        raise MusterError(f"launch_src could not be read: {error}") from None
    name = settings["launch_name"] or _generated_name(
        workload.name if workload else job.script[-1] if job.script else "job"
    )
    return LaunchRequest(name, source), blobs


def _standalone_script(job: Job, found: sources.Found) -> sources.Found:
    """A script that needs no folder is sent by itself, and one that cannot be on the nodes is refused now."""
    settings = job.settings
    if len(job.script) != 1 or job.script[0].startswith(("/", "~")) or settings["launch_workdir"]:
        return {}
    name = str(PurePosixPath(job.script[0]))
    path = controller_path(name)
    if not settings["launch_src"] and path.is_file() and ".." not in PurePosixPath(name).parts:
        return {name: (str(path), path.stat())}
    if (
        settings["launch_src"]
        and name not in found
        and not (settings["launch_prepare"] or settings["launch_prepare_once"])
    ):
        there = controller_path(settings["launch_src"]) / name
        if not there.parent.is_symlink():
            why = "a .gitignore leaves it out" if there.exists() else "its path starts at that folder"
            raise MusterError(f"launch_script {name} is not among the files of launch_src: {why}.")
    return {}


def _digest_cache(folder: Path) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache / "muster" / f"digests-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}.json"


def _generated_name(job: str) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "-", PurePosixPath(job).name.removesuffix(".py")).strip("-")[:32] or "job"
    return f"{stem}-{time.strftime('%m%d-%H%M')}-{os.urandom(2).hex()}"
