"""Read and cancel a run's Slurm job. Its state is cached in the batch folder, since Slurm forgets it after minutes."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from ..common.errors import MusterError
from ..common.files import read_json, write_json
from ..common.run_model import SlurmJob
from . import login_shell
from .allocations import STOP
from .commands import slurm

FILE = "queue.json"

# How long an answer is good for, so that following a job does not load Slurm's controller.
FRESH = {"PENDING": 2, "RUNNING": 10}

FORGOTTEN = "FORGOTTEN"
_FINAL_STATES = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"),
    *("TIMEOUT", FORGOTTEN),
)


def is_active(job: SlurmJob) -> bool:
    return job["state"] not in _FINAL_STATES


def read_job(folder: Path, job_id: str, run_id: str, fresh: bool = False) -> SlurmJob:
    kept = read_json(folder / FILE)
    job: SlurmJob = {"job_id": job_id, "state": "PENDING", "reason": None, "requeues": 0}
    if kept and kept["run"] == run_id:
        job.update(kept["job"])
        if not is_active(job) or (not fresh and 0 <= time.time() - kept["asked"] < FRESH.get(job["state"], 1)):
            return job
    with contextlib.suppress(MusterError):  # a controller that does not answer has not ended the job
        job = _ask(job, folder.parent.name, login_shell.stored(folder))
    with contextlib.suppress(OSError):
        write_json(folder / FILE, {"format_version": 1, "run": run_id, "asked": time.time(), "job": job})
    return job


def _ask(known: SlurmJob, name: str, env: dict[str, str]) -> SlurmJob:
    job_id = known["job_id"]
    try:
        listing = slurm(
            "squeue",
            "--noheader",
            "--states=all",
            f"--jobs={job_id}",
            "--Format=State:|,Name:|,RestartCnt:|,Reason:",
            env=env,
        )
    except MusterError as error:
        if "Invalid job id" not in str(error):
            raise
        listing = ""
    if not listing.strip():
        with contextlib.suppress(MusterError):  # not every site keeps accounts
            listing = slurm(
                "sacct", "--noheader", "--parsable2", "-X", f"--jobs={job_id}", "--format=State,JobName", env=env
            )
    state, job_name, requeues, reason = [*listing.strip().split("|", 3), "", "", ""][:4]
    if job_name != name:  # Slurm reuses its ids
        return {**known, "state": FORGOTTEN, "reason": None}
    return {
        "job_id": job_id,
        "state": state.split()[0],
        "reason": None if reason in ("", "None") else reason,
        "requeues": int(requeues or known["requeues"]),
    }


def stop(folder: Path, job: SlurmJob, can_save: bool, timeout: float) -> None:
    """Ask the supervisors first: scancel leaves workers only Slurm's KillWait to save in."""
    request = folder / STOP
    if not request.exists():
        request.touch()
    if not can_save or time.time() - request.stat().st_mtime > timeout:
        slurm("scancel", job["job_id"], env=login_shell.stored(folder))
        (folder / FILE).unlink(missing_ok=True)
