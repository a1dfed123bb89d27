"""A node's state file, and what it means now."""

from __future__ import annotations

import fcntl
from pathlib import Path
from typing import IO

from ..common import processes
from ..common.files import is_locked, read_json, read_versioned, write_json
from ..common.home import Home
from ..common.processes import Process
from ..common.run_model import BATCH, MARKER, STATE_VERSION, NodeState, NodeStatus, SlurmJob, job_id
from ..slurm import queue
from . import log, metrics

CLAIM = "claim"
ALLOCATION = "allocation.json"


def load(folder: Path) -> NodeState | None:
    return read_versioned(folder / "state.json", STATE_VERSION)


def claim(folder: Path) -> IO[str]:
    """A lock for as long as the supervisor lives. Unlike its process id, nodes that share the home can see it."""
    handle = open(folder / CLAIM, "a")  # noqa: SIM115
    fcntl.flock(handle, fcntl.LOCK_EX)
    return handle


def live_elsewhere(home: Home, name: str) -> str | None:
    """The working folder of a run of this name that is live on another node of a shared home."""
    for path in home.runs.glob(f"{name}/*/{CLAIM}"):
        if (other := load(path.parent)) and not other["ending"] and is_locked(path):
            return other["workdir"]
    return None


def reserve_room(folder: Path) -> None:
    """Hold some disk space, to give up if the disk is full when the run's end must be written."""
    (folder / "reserve").write_bytes(bytes(256 << 10))


def save(folder: Path, state: NodeState) -> None:
    if state["ending"]:
        (folder / "reserve").unlink(missing_ok=True)
    write_json(folder / "state.json", state)


def supervisors(state: NodeState) -> list[Process]:
    return [process for key in (state["supervisor"], state["guard"]) if (process := processes.find(key))]


def strays(state: NodeState) -> list[Process]:
    """What is left of the job on this node, found without the help of a supervisor."""
    table = processes.all_processes()
    marker = job_id(state["run"], state["node"])
    marked = [each for each in table if not each.ended and processes.variable(each.pid, MARKER) == marker]
    return list({*marked, *processes.descendants((each.pid for each in marked), table)})


def read_status(folder: Path, fresh: bool = False) -> NodeStatus | None:
    """With `fresh`, Slurm is asked even if it has just answered."""
    state = load(folder)
    if state is None:
        return None
    if state["slurm_job"]:
        return _through_slurm(
            folder, state, queue.look(folder.parent / BATCH, state["slurm_job"], state["run"]["id"], fresh)
        )
    supervised = bool(supervisors(state))
    if not supervised:
        state = load(folder) or state  # it may have written its end just before it left
    found = _status(folder, state, supervised)
    if not supervised and state["ending"] is None:
        found["strays"] = len(strays(state))
        found["rebooted"] = state["supervisor"]["boot"] != processes.boot_id()
    return found


def _through_slurm(folder: Path, state: NodeState, job: SlurmJob) -> NodeStatus:
    """From a login node, which sees the nodes' files but not their processes."""
    state = load(folder) or state  # it may have ended while Slurm answered
    members = []
    allocation = read_json(folder / ALLOCATION)
    if allocation and allocation["run"] == state["run"]["id"]:
        state["run"]["nodes"] = allocation["nodes"]
        for node in allocation["nodes"]:
            own = load(folder.parent / node)
            if own and own["run"]["id"] == state["run"]["id"]:
                members.append(_status(folder.parent / node, own, queue.is_active(job) and not own["ending"], job))
    heads = [each["state"] for each in members if each["state"]["summary"]] or [state]
    return {**_status(folder, state, queue.is_active(job) and not heads[0]["ending"], job), "members": members}


def _status(folder: Path, state: NodeState, supervised: bool, job: SlurmJob | None = None) -> NodeStatus:
    return {
        "state": state,
        "folder": str(folder),
        "supervised": supervised,
        "strays": 0,
        "rebooted": False,
        "last_line": log.last_line(folder, state["log_start"]),
        "metrics": metrics.read(folder),
        "slurm": job,
        "members": [],
    }


def newest_folder(home: Home, name: str) -> Path:
    """This node's folder of a name, or the batch folder if the name last went through Slurm."""
    own, batch = home.run_folder(name), home.runs / name / BATCH
    submitted = load(batch)
    started = submitted and load(own)
    if submitted and not (started and started["run"]["created"] > submitted["run"]["created"]):
        return batch
    return own


def read_statuses(home: Home) -> dict[str, NodeStatus]:
    """This node's runs by name."""
    found = {path.name: read_status(newest_folder(home, path.name), fresh=True) for path in home.runs.glob("*")}
    return {name: each for name, each in found.items() if each}
