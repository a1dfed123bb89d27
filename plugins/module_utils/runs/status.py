"""Read the status of a node's runs, through the backend that started each."""

from __future__ import annotations

from pathlib import Path

from ..common.home import Home
from ..common.run_model import BATCH, NodeState, NodeStatus
from .backends.base import NodeBackend
from .backends.slurm import SlurmNodeBackend
from .backends.ssh import SshNodeBackend
from .state import load

BACKENDS: dict[str, NodeBackend] = {"ssh": SshNodeBackend(), "slurm": SlurmNodeBackend()}


def backend_of(state: NodeState) -> NodeBackend:
    return BACKENDS["slurm" if state["slurm_job"] else "ssh"]


def read_status(folder: Path, fresh: bool = False) -> NodeStatus | None:
    """With `fresh`, the backend uses no cached answer."""
    state = load(folder)
    return backend_of(state).status(folder, state, fresh) if state else None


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
    statuses = {path.name: read_status(newest_folder(home, path.name), fresh=True) for path in home.runs.glob("*")}
    return {name: status for name, status in statuses.items() if status}
