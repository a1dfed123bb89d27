"""Begin an allocation of a Slurm job. After a requeue, take over what the last one knew of the run."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from ..common.errors import MusterError, not_none
from ..common.run_model import (
    AGAIN,
    Allocation,
    Cause,
    RunPolicy,
    RunState,
    SupervisorSpec,
    cause,
    first_summary,
    is_requeue,
)
from ..runs import log, state
from ..runs.backends.slurm import allocated_state
from ..runs.metrics import HISTORY_FILE
from ..slurm import allocations, job_control
from ..slurm.allocations import RequeueRequest
from ..slurm.requeue_policy import JobFacts, explain, is_counted, not_requeued


class RunIsOver(Exception):
    """Slurm has started the job again, but its run must not go on."""


def begin_allocation(batch: Path, spec: SupervisorSpec, nodes: list[str]) -> Allocation:
    job_id, restarts = os.environ["SLURM_JOB_ID"], int(os.environ.get("SLURM_RESTART_COUNT", 0))
    policy = spec["limits"]
    if restarts and (allocations.STOP in os.listdir(batch) or not_none(state.load(batch))["slurm_job"] != job_id):
        raise RunIsOver("it was stopped")
    allocation = allocations.first_allocation(spec["run"]["id"], nodes)
    if last := allocations.load(batch, spec["run"]["id"]):
        allocation = _take_over(batch, last, nodes, policy)
    allocation.update({"slurm_restarts": restarts, "began": time.time(), "log_start": log.end(batch)})
    allocations.save(batch, allocation)
    if 0 < policy["slurm_requeues"] <= allocation["requeues_used"]:
        with contextlib.suppress(MusterError):
            job_control.allow_requeue(job_id, False)
    return allocation


def _take_over(batch: Path, last: Allocation, nodes: list[str], policy: RunPolicy) -> Allocation:
    old_head = batch.parent / last["nodes"][0]
    head = allocated_state(batch, last, old_head.name)
    summary = (head["summary"] if head else None) or last["summary"] or first_summary(nodes)
    answer = allocations.read_answer(batch, last)
    ending = answer["ending"] if answer else None
    if summary["ended"] or (answer and not is_requeue(ending)):
        raise RunIsOver("it has ended")
    why = (ending and ending["cause"]) or _cause_without_head(last)
    used = last["requeues_used"] + is_counted(why, policy)
    if used > policy["slurm_requeues"]:  # Slurm did not let us turn requeueing off
        why = not_requeued(why, f"launch_slurm_requeues, {policy['slurm_requeues']}, is used up")
        ending = {"state": RunState.STOPPED, "cause": why, "agreed": True}
        allocations.write_message(batch / allocations.DECISION, last, {"ending": ending})
        raise RunIsOver("launch_slurm_requeues is used up")
    seconds = 0.0
    if head and summary["started"]:  # node 0 wrote its state every few seconds
        seconds = (old_head / "state.json").stat().st_mtime - max(summary["started"], last["began"])
    (batch.parent / nodes[0]).mkdir(exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        (old_head / HISTORY_FILE).replace(batch.parent / nodes[0] / HISTORY_FILE)
    allocations.note_killed_workers(summary)
    unannounced = allocations.note_requeue(summary, last, why)
    summary.update({"state": RunState.PENDING, "seats": nodes, "exit_codes": {}, "stragglers": []})
    return {
        **last,
        "nodes": nodes,
        "number": last["number"] + 1,
        "former_nodes": [node for node in dict.fromkeys(last["former_nodes"] + last["nodes"]) if node not in nodes],
        "summary": summary,
        "seconds_used": last["seconds_used"] + max(0, seconds),
        "requeues_used": used,
        "unannounced": unannounced,
    }


def _cause_without_head(last: Allocation) -> Cause:
    """The batch script ran on node 0, and left no decision."""
    request: RequeueRequest = {"cause": None, "is_out_of_time": False, "faulty": [], "newest_save": None}
    with contextlib.suppress(MusterError):
        down = job_control.down_nodes(job_control.partition_nodes(os.environ["SLURM_JOB_PARTITION"]), last)
        if why := explain(request, JobFacts(os.environ["SLURM_JOB_ID"], down=down)):
            return why
    head = last["nodes"][0]
    return cause("node_lost", head, f"Slurm requeued the job after its batch script on {head} had vanished.", AGAIN)
