"""Describe what a run runs, for its record and for the screen."""

import os
import shlex
import subprocess
from pathlib import Path

from ...module_utils.common.run_model import JobDescription
from ...module_utils.runs.log import readable
from ..config.settings import controller_path
from ..workloads.setup_plan import chosen_workload
from .job import Job

MAX_SHOWN_LENGTH = 1000
MAX_SHOWN_LINES = 40


def describe_job(job: Job, world_size: int, on_gpus: bool) -> JobDescription:
    script, args = " ".join(job.script) or None, job.args
    if workload := chosen_workload(job.settings):
        script, args = workload.script, [*workload.args(world_size, on_gpus), *args]
    commit, dirty = _git_state(folder) if (folder := _source_folder(job)) else (None, None)
    description: JobDescription = {
        "script": script,
        "args": args,
        "command": job.task.written or job.command,
        "image": job.settings["launch_image"],
        "commit": commit,
        "dirty": dirty,
    }
    if job.task.groups:
        description["task"] = Path(job.settings["launch_task"]).name
    return description


def command_line(job: JobDescription) -> str:
    """The command of each worker, as one line that shows how the arguments were split. A task keeps its lines."""
    if task := job.get("task"):
        return _task_lines(task, job)
    if script := job["script"]:
        line = shlex.join(["python", *(script.split() if script.startswith("-m ") else [script]), *job["args"]])
    else:
        line = (job["command"] or "").strip() + (f'  # "$@" is {shlex.join(job["args"])}' if job["args"] else "")
    line = readable(line.replace("\n", "\\n"))
    return line if len(line) <= MAX_SHOWN_LENGTH else f"{line[:MAX_SHOWN_LENGTH]}... (run.json has all of it)"


def _task_lines(task: str, job: JobDescription) -> str:
    lines = [readable(line)[:MAX_SHOWN_LENGTH] for line in (job["command"] or "").splitlines() if line.strip()]
    if len(lines) > MAX_SHOWN_LINES:
        lines[MAX_SHOWN_LINES:] = ["... (run.json has all of it)"]
    arguments = f", with the arguments {shlex.join(job['args'])}"[:MAX_SHOWN_LENGTH] if job["args"] else ""
    return "\n  ".join([readable(f"from {task}{arguments}".replace("\n", "\\n")), *lines])


def _source_folder(job: Job) -> Path | None:
    """The controller's folder that the code comes from, if it does."""
    if job.settings["launch_src"]:
        return controller_path(job.settings["launch_src"])
    is_sent = len(job.script) == 1 and not job.script[0].startswith(("/", "~")) and not job.settings["launch_workdir"]
    return script.parent if is_sent and (script := controller_path(job.script[0])).is_file() else None


def _git_state(folder: Path) -> tuple[str | None, bool | None]:
    """The commit, and whether tracked files differ from it. Both are None outside a repository."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = os.fsdecode(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout).splitlines()
    except (OSError, subprocess.CalledProcessError):
        return None, None
    commit = lines[0].removeprefix("# branch.oid ")
    return (None, None) if commit == "(initial)" else (commit, any(not line.startswith("#") for line in lines))
