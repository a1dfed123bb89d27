"""The Slurm backend on the login node, which sees the nodes' files but not their processes."""

from __future__ import annotations

import math
import time
from pathlib import Path

from ...common.errors import MusterError
from ...common.files import write_json
from ...common.run_model import (
    AGAIN,
    BATCH,
    Allocation,
    Ending,
    NodeState,
    NodeStatus,
    RunState,
    SlurmJob,
    SupervisorSpec,
    cause,
    first_state,
    has_leader,
    is_requeue,
    loss_of_head,
)
from ...slurm import allocations, login_shell, queue, secret_transfer
from ...slurm.commands import slurm
from .. import log, state
from .base import NodeBackend

SCRIPT = "job.sbatch"
SPEC_FILE = "orders.json"

# Variables with these prefixes would override the sbatch file, or describe an allocation that we are called from.
_SLURM_PREFIXES = ("SBATCH_", "SRUN_", "SLURM_")
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_DEFAULTS = {"SBATCH_ACCOUNT": "--account", "SBATCH_QOS": "--qos", "SBATCH_RESERVATION": "--reservation"}


def allocated_state(batch: Path, allocation: Allocation, node: str) -> NodeState | None:
    """A node's state, once its supervisor in this allocation has written one."""
    found = state.load(batch.parent / node)
    is_current = found and (found["run"]["id"], found.get("allocation", 0)) == (allocation["run"], allocation["number"])
    return found if is_current else None


def _node_status(folder: Path, node_state: NodeState, job: SlurmJob, allocation: Allocation | None) -> NodeStatus:
    is_current = not allocation or node_state.get("allocation", 0) == allocation["number"]
    has_left = allocation and job["requeues"] > allocation["slurm_restarts"] and job["state"] != "COMPLETING"
    if not is_current:  # the run's summary has moved on, and this node's end was not the run's
        node_state["summary"] = node_state["ending"] = None
    supervised = queue.is_active(job) and is_current and not has_left and not node_state["ending"]
    return state.status_from_files(folder, node_state, supervised, job)


def _cancellation(job: SlurmJob, by_stop: bool) -> Ending:
    how = "by `stop`" if by_stop else "from outside, as by `scancel`"
    why = cause("stopped", None, f"Slurm's job {job['job_id']} was cancelled {how}.", AGAIN)
    return {"state": RunState.STOPPED, "cause": why, "agreed": True}


def _batch_status(batch: Path, node_state: NodeState, job: SlurmJob, allocation: Allocation) -> NodeStatus:
    """Its `ending` is Slurm's part in the run's end. Its `summary` stands in until node 0 has written one."""
    members = [
        _node_status(batch.parent / node, member, job, allocation)
        for node in (*allocation["nodes"], *allocation["former_nodes"])
        if (member := state.load(batch.parent / node)) and member["run"]["id"] == allocation["run"]
    ]
    head = next((member["state"] for member in members if member["state"]["summary"]), None)
    summary, ending = (head["summary"], head["ending"]) if head else (allocation["summary"], None)
    answer = allocations.read_answer(batch, allocation)
    decided = answer["ending"] if answer else None
    is_requeued = is_requeue(decided) or job["requeues"] > allocation["slurm_restarts"]
    is_over = bool(ending and not is_requeue(ending) and (ending["agreed"] or not is_requeued))
    if summary and decided and decided["cause"] and is_requeue(decided) and not is_over:
        allocations.note_requeue(summary, allocation, decided["cause"])
    was_stopped, is_cancelled = (batch / allocations.STOP).exists(), job["state"] == "CANCELLED"
    loss = loss_of_head(members)
    if was_stopped and job["state"] == "COMPLETING":  # as it stays until Slurm gives up on a dead node
        is_cancelled = bool(loss) or is_requeue(decided)
    if loss:
        members[0]["supervised"] = False
        if summary and queue.is_active(job) and not (is_cancelled or is_requeued):
            summary["warnings"].append(
                f"{loss['evidence']} Slurm keeps the job until it marks {loss['node']} down. `stop` cancels it now."
            )
    elif summary and not has_leader(members):
        allocations.note_killed_workers(summary)
    supervised = queue.is_active(job) and not (is_over or is_cancelled)
    node_state["run"]["nodes"] = allocation["nodes"]
    node_state["allocation"], node_state["allocation_log_start"] = allocation["number"], allocation["log_start"]
    node_state["summary"] = allocation["summary"]
    if not supervised:
        node_state["ending"] = None if is_requeue(decided) else decided
        if is_cancelled and not node_state["ending"]:
            node_state["ending"] = _cancellation(job, was_stopped)
    return {**state.status_from_files(batch, node_state, supervised, job), "members": members}


class SlurmNodeBackend(NodeBackend):
    def start(self, library: Path, folder: Path, spec: SupervisorSpec) -> None:
        script = (folder / SCRIPT).read_text()
        kept = {*_NEEDED, *(name for name, option in _DEFAULTS.items() if f"#SBATCH {option}" not in script)}
        environment = {
            name: value
            for name, value in login_shell.login_environment().variables.items()
            if name in kept or not (name.startswith(_SLURM_PREFIXES) or name in spec["secrets"])
        }
        login_shell.store(folder, environment)
        environment.update(secret_transfer.seal(spec["secrets"], folder))
        (folder / allocations.STOP).unlink(missing_ok=True)
        write_json(folder / SPEC_FILE, {**spec, "token": "", "secrets": {}})
        log_start = log.end(folder)
        try:
            answer = slurm("sbatch", "--parsable", SCRIPT, cwd=folder, env=environment)
        except MusterError as error:
            (folder / secret_transfer.PAD).unlink(missing_ok=True)
            raise MusterError(f"Slurm refused {folder / SCRIPT}: {error}") from None
        job_id = answer.split()[-1].partition(";")[0]
        state.save(folder, first_state({**spec, "slurm_job": job_id}, log_start))

    def status(self, folder: Path, node_state: NodeState, fresh: bool) -> NodeStatus:
        batch, run_id = folder.parent / BATCH, node_state["run"]["id"]
        job = queue.read_job(batch, str(node_state["slurm_job"]), run_id, fresh)
        node_state = state.load(folder) or node_state  # it may have ended while Slurm answered
        allocation = allocations.load(batch, run_id)
        if folder == batch and allocation:
            return _batch_status(batch, node_state, job, allocation)
        status = _node_status(folder, node_state, job, allocation)
        # A job that `stop` has cancelled stays COMPLETING until Slurm gives up on a dead node, which writes no end.
        if allocation and job["state"] == "COMPLETING" and (batch_state := state.load(batch)):
            status["supervised"] &= _batch_status(batch, batch_state, job, allocation)["supervised"]
        return status

    def stop(self, folder: Path, status: NodeStatus) -> None:
        job, nodes = status["slurm"], status["state"]["run"]["nodes"]
        members = [member for member in status["members"] if member["state"]["node"] in nodes]
        if job and queue.is_active(job):
            can_save = has_leader(members)
            # Once the workers have exited, only the copy of their checkpoint is left, and that is never cut short.
            saved = all(member["state"]["exit_code"] is not None for member in members)
            queue.stop(folder, job, can_save, math.inf if saved else status["state"]["limits"]["save_grace"] + 30)
            (folder / secret_transfer.PAD).unlink(missing_ok=True)

    def poll_interval(self, waited: float) -> float:
        return 0.25

    def wait_for_result(self, folder: Path, timeout: float) -> None:
        """Slurm says only a moment after the supervisors' end whether it caused that."""
        deadline = time.monotonic() + min(timeout, 5)
        while time.monotonic() < deadline and (node_state := state.load(folder)):
            status = self.status(folder, node_state, fresh=True)
            if status["supervised"] or not (status["slurm"] and queue.is_active(status["slurm"])):
                return
            time.sleep(0.3)
