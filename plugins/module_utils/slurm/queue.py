"""What Slurm says of a run's job. The answer is kept in the batch folder, since Slurm forgets after minutes."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from ..errors import Refusal
from ..files import read_json, write_json
from ..runs.model import SlurmJob
from .commands import slurm

FILE = "queue.json"
STOP = "stop"

# How long an answer is good for, so that following a job does not load Slurm's controller.
FRESH = {"PENDING": 2, "RUNNING": 10}

FORGOTTEN = "FORGOTTEN"
_OVER = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"),
    *("TIMEOUT", FORGOTTEN),
)


def is_active(job: SlurmJob) -> bool:
    return job["state"] not in _OVER


def look(folder: Path, job_id: str, run_id: str, fresh: bool = False) -> SlurmJob:
    kept = read_json(folder / FILE)
    job: SlurmJob = {"job_id": job_id, "state": "PENDING", "reason": None}
    if kept and kept["run"] == run_id:
        job = kept["job"]
        if not is_active(job) or (not fresh and 0 <= time.time() - kept["asked"] < FRESH.get(job["state"], 1)):
            return job
    with contextlib.suppress(Refusal):  # a controller that does not answer has not ended the job
        job = _ask(job_id, run_id)
    with contextlib.suppress(OSError):
        write_json(folder / FILE, {"format_version": 1, "run": run_id, "asked": time.time(), "job": job})
    return job


def _ask(job_id: str, run_id: str) -> SlurmJob:
    try:
        listing = slurm("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T|%k|%r")
    except Refusal as error:
        if "Invalid job id" not in str(error):
            raise
        listing = ""
    state, _, rest = listing.strip().partition("|")
    comment, _, reason = rest.partition("|")
    if run_id not in comment:  # Slurm reuses its ids
        return {"job_id": job_id, "state": FORGOTTEN, "reason": None}
    return {"job_id": job_id, "state": state, "reason": None if reason == "None" else reason}


def stop(folder: Path, job: SlurmJob, can_save: bool, patience: float) -> None:
    """Ask the supervisors first: scancel leaves workers only Slurm's KillWait to save in."""
    request = folder / STOP
    if not request.exists():
        request.touch()
    if not can_save or time.time() - request.stat().st_mtime > patience:
        slurm("scancel", job["job_id"])
        (folder / FILE).unlink(missing_ok=True)
