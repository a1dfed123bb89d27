"""The files in the batch folder that carry a run from one allocation of its Slurm job to the next.

The leader may run in a container without Slurm's commands. So it writes why it ends to REQUEST, and a process of the
batch script, on the same node, answers in DECISION.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, TypedDict

from ..common.files import read_json, write_json
from ..common.run_model import Allocation, Cause, Ending, Restart, SaveSummary, Summary

ALLOCATION = "allocation.json"
REQUEST = "requeue-request.json"
DECISION = "requeue-decision.json"
STOP = "stop"  # the login node asks the job to stop


class RequeueRequest(TypedDict):
    cause: Cause | None
    is_out_of_time: bool  # the allocation's, not launch_time_limit
    faulty: list[str]  # the nodes that were lost, or that failed their checks
    newest_save: SaveSummary | None


class RequeueAnswer(TypedDict):
    ending: Ending | None  # None leaves the end as the leader saw it


def first_allocation(run_id: str, nodes: list[str]) -> Allocation:
    return {
        "run": run_id,
        "nodes": nodes,
        "number": 0,
        "slurm_restarts": 0,
        "began": 0,
        "log_start": 0,
        "former_nodes": [],
        "summary": None,
        "seconds_used": 0,
        "requeues_used": 0,
        "unannounced": None,
    }


def load(batch: Path, run_id: str) -> Allocation | None:
    """The run's newest allocation. Release 0.1.0 stored only its nodes."""
    stored = read_json(batch / ALLOCATION)
    allocation: Any = stored and stored["run"] == run_id and {**first_allocation(run_id, []), **stored}
    return allocation or None


def save(batch: Path, allocation: Allocation) -> None:
    write_json(batch / ALLOCATION, {"format_version": 1, **allocation})


def write_message(path: Path, allocation: Allocation, message: RequeueRequest | RequeueAnswer) -> None:
    write_json(path, {"run": allocation["run"], "allocation": allocation["number"], **message})


def _read_message(path: Path, allocation: Allocation) -> Any:
    message = read_json(path)
    is_current = message and (message["run"], message["allocation"]) == (allocation["run"], allocation["number"])
    return message if is_current else None


def read_request(batch: Path, allocation: Allocation) -> RequeueRequest | None:
    return _read_message(batch / REQUEST, allocation)


def read_answer(batch: Path, allocation: Allocation) -> RequeueAnswer | None:
    return _read_message(batch / DECISION, allocation)


def is_on_shared_disk(path: Path, run_folder: Path) -> bool:
    """Whether a path, which need not exist yet, is on the file system that the nodes share with the login node."""
    existing = next(each for each in (path, *path.parents) if os.path.exists(each))
    return existing.stat().st_dev == run_folder.stat().st_dev


def note_killed_workers(summary: Summary) -> None:
    """Warn if the leader that wrote this summary, and is now gone, was still waiting for the workers to save."""
    if summary.get("is_saving"):
        summary["is_saving"] = False
        summary["warnings"].append(
            f"Slurm killed attempt {summary['attempts']} before its workers had exited, so any save that they were "
            "writing was cut short. The site's KillWait and GraceTime decide how long they have."
        )


def note_requeue(summary: Summary, allocation: Allocation, cause: Cause) -> Restart | None:
    """Add the end of this allocation to the summary's restarts, and return it. None if it is there already."""
    number = allocation["number"] + 1
    if any(restart.get("requeue") == number for restart in summary["restarts"]):
        return None
    restart: Restart = {"attempt": summary["attempts"], "cause": cause, "replacement": None, "requeue": number}
    summary["restarts"] = [*summary["restarts"][-99:], restart]
    return restart
