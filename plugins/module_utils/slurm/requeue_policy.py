"""Decide whether a Slurm job is requeued when its allocation ends, and say why."""

from __future__ import annotations

from typing import NamedTuple

from ..common.run_model import AGAIN, Allocation, Cause, RunPolicy, cause
from .allocations import RequeueRequest
from .partitions import SlurmNode

OUT_OF_TIME = "Slurm's time for the job is nearly up."


class JobFacts(NamedTuple):
    """What Slurm shows of the job and its nodes."""

    job_id: str
    is_requeued: bool = False
    is_ending: bool = False  # Slurm has begun to kill it
    is_preempted: bool = False
    is_timed_out: bool = False
    allows_requeue: bool = True
    cancels_preempted: bool = False  # its PreemptMode is CANCEL
    down: tuple[SlurmNode, ...] = ()  # of its nodes
    other_nodes: int = 0  # how many more could run it
    required: tuple[str, ...] = ()  # by --nodelist
    excluded: tuple[str, ...] = ()


class RequeueDecision(NamedTuple):
    requeue: bool
    cause: Cause
    exclude: tuple[str, ...] = ()


def is_counted(why: Cause, policy: RunPolicy) -> bool:
    """Whether a requeue uses up one of launch_slurm_requeues. A job with launch_time_limit has that bound instead."""
    return not (why["id"] == "time_limit" and policy["time_limit"] and policy["slurm_requeues"])


def suspect_nodes(request: RequeueRequest, job: JobFacts) -> tuple[str, ...]:
    """The nodes that the leader blames, and those that Slurm shows as down or not responding."""
    return tuple(dict.fromkeys([*request["faulty"], *(node["name"] for node in job.down)]))


def decide_requeue(
    request: RequeueRequest, job: JobFacts, allocation: Allocation, policy: RunPolicy
) -> RequeueDecision | None:
    """None if the run ends for a reason of its own, or was cancelled."""
    if not (why := explain(request, job)):
        return None
    faulty = suspect_nodes(request, job)
    if why["node"] is None:  # when Slurm ends all tasks, the leader may see some go first
        faulty = ()
    can_replace = len(faulty) <= job.other_nodes and not set(faulty) & set(job.required)
    obstacle = None if job.is_requeued else _obstacle(why, request, job, allocation, policy)
    if not (obstacle or job.is_requeued or can_replace or why["id"] == "node_lost"):  # a lost node may come back
        obstacle = "no other node of the partition can take that one's place"
    if obstacle:
        return RequeueDecision(False, not_requeued(why, obstacle))
    return RequeueDecision(True, why, faulty if can_replace else ())


def not_requeued(why: Cause, obstacle: str) -> Cause:
    return {**why, "advice": f"The job was not requeued, since {obstacle}. {why['advice']}"}


def explain(request: RequeueRequest, job: JobFacts) -> Cause | None:
    """Why the allocation ends, if that calls for another. Slurm's signal looks the same whatever its reason."""
    if job.is_preempted:
        return cause("preempted", None, f"Slurm's job {job.job_id} had to make way for another.", AGAIN)
    if job.down and (job.is_requeued or not job.allows_requeue or not job.is_ending):
        node = job.down[0]
        evidence = f"Slurm shows {node['name']} as {node['state']}: {node['reason'] or 'no reason is given'}."
        return cause("node_lost", node["name"], evidence, f"Tell the site's administrators. {AGAIN}")
    if job.is_ending and not (job.is_requeued or job.is_timed_out):
        return None
    if request["is_out_of_time"] or job.is_timed_out:
        return cause("time_limit", None, OUT_OF_TIME, AGAIN)
    if request["faulty"] and (why := request["cause"]):
        return {**why, "advice": f"Tell the site's administrators. {AGAIN}"} if why["id"] == "node_lost" else why
    if job.is_requeued:
        evidence = f"Slurm's job {job.job_id} was requeued from outside, as by `scontrol requeue` or a node's reboot."
        return cause("requeued", None, evidence, AGAIN)
    return None


def _obstacle(
    why: Cause, request: RequeueRequest, job: JobFacts, allocation: Allocation, policy: RunPolicy
) -> str | None:
    limit = policy["slurm_requeues"]
    if not limit:
        return "launch_slurm_requeues is 0"
    if is_counted(why, policy) and allocation["requeues_used"] >= limit:
        return f"launch_slurm_requeues, {limit}, is used up"
    if not job.allows_requeue and allocation["requeues_used"] < limit:  # at the limit, we have turned it off
        return "this site has turned that off for it (Requeue=0)"
    if job.is_preempted and job.cancels_preempted:
        return "this site cancels the jobs that it preempts (PreemptMode=CANCEL)"
    if job.is_ending and not job.is_timed_out:
        return "Slurm or a user has cancelled it"
    if why["id"] == "time_limit" and not _has_saved(request, allocation):
        return "it saved nothing to launch_checkpoint_dir in this allocation, so it would only repeat its work"
    return None


def _has_saved(request: RequeueRequest, allocation: Allocation) -> bool:
    save, earlier = request["newest_save"], allocation["summary"] and allocation["summary"]["newest_save"]
    if not save:
        return False
    return save["time"] > allocation["began"] or save["unproven"] not in (None, earlier and earlier["unproven"])
