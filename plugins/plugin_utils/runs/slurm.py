"""Translate the state of a Slurm job into a run's state, its cause and a description."""

from ...module_utils.common.errors import not_none
from ...module_utils.common.run_model import (
    AGAIN,
    Cause,
    NodeStatus,
    RunState,
    SlurmJob,
    Summary,
    cause,
    has_leader,
    is_requeue,
)

_WAITS = {
    "Resources": "the nodes that it needs are busy",
    "Priority": "other jobs are ahead of it",
    "Dependency": "it depends on another job",
    "BeginTime": "its start time has not come",
    "JobHeld": "it is held; see `scontrol release`",
    "PartitionTimeLimit": "it asks for more time than the partition allows; lower launch_time_limit",
    "PartitionNodeLimit": "it asks for more nodes than the partition allows; lower launch_nodes",
    "PartitionDown": "the partition is down",
    "ReqNodeNotAvail": "a node that it needs is down, drained or reserved; see `sinfo -R`",
    "Nodes required": "a node that it needs is down, drained or reserved; see `sinfo -R`",
    "QOS": "it is at a limit of its QOS",
    "Assoc": "it is at a limit of its account",
}

_ENDS = {
    "CANCELLED": (RunState.STOPPED, "stopped", "was cancelled", AGAIN),
    "TIMEOUT": (RunState.STOPPED, "time_limit", "ran out of time", AGAIN),
    "DEADLINE": (RunState.STOPPED, "time_limit", "missed its deadline", AGAIN),
    "PREEMPTED": (RunState.STOPPED, "preempted", "had to make way for another", AGAIN),
    "NODE_FAIL": (RunState.LOST, "node_lost", "lost a node", f"`sinfo -R` says which and why. {AGAIN}"),
    "BOOT_FAIL": (RunState.LOST, "node_lost", "got a node that did not boot", AGAIN),
    "OUT_OF_MEMORY": (RunState.FAILED, "host_oom", "used more than its memory", "Raise launch_slurm_memory."),
}

# The causes that supervisors report when Slurm signals or kills all of a job's processes.
SECONDARY_CAUSES = ("stopped", "terminated", "peer_lost", "node_lost", "supervisor_died", "host_oom")


def describe(job: SlurmJob) -> str:
    text = f"job {job['job_id']} is {job['state']}"
    if requeues := job.get("requeues"):
        text = f"job {job['job_id']}, requeued {'once' if requeues == 1 else f'{requeues} times'}, is {job['state']}"
    if job["state"] != "PENDING" or not job["reason"]:
        return f"{text}."
    meaning = next((f": {words}" for start, words in _WAITS.items() if job["reason"].startswith(start)), "")
    if requeues and job["reason"] == "BeginTime":
        meaning = ": Slurm makes a requeued job wait, usually for two minutes"
    return f"{text} ({job['reason']}){meaning}."


def outcome(batch: NodeStatus, summary: Summary) -> tuple[RunState, Cause | None]:
    """The state and cause of a run, from the login node's status."""
    job = not_none(batch["slurm"])
    endings = [ending for member in batch["members"] if (ending := member["state"]["ending"])]
    if batch["supervised"] and summary["ended"]:  # launch_on_end still runs
        return summary["state"], summary["cause"]
    if batch["supervised"]:
        is_leading = has_leader(batch["members"])
        return (RunState.RUNNING if is_leading and summary["state"] == RunState.RUNNING else RunState.PENDING), None
    if any(map(is_requeue, endings)):  # and then cancelled in the queue
        endings = []
    # Prefer the report of a supervisor's death, then the end that node 0 announced.
    best = min(endings, key=lambda each: (_id(each["cause"]) != "supervisor_died", not each["agreed"]), default=None)
    decided = batch["state"]["ending"]
    by_slurm = (decided["state"], decided["cause"]) if decided else _ended_by_slurm(job)
    if by_slurm and (best is None or _id(best["cause"]) in SECONDARY_CAUSES):
        return by_slurm
    if best:
        return best["state"], best["cause"]
    return _unexplained(job, bool(summary["attempts"]), batch["last_line"])


def _id(why: Cause | None) -> str | None:
    return why["id"] if why else None


def _ended_by_slurm(job: SlurmJob) -> tuple[RunState, Cause] | None:
    """The run's state and cause, if it was Slurm that ended the job."""
    if job["state"] not in _ENDS:
        return None
    state, cause_id, what, advice = _ENDS[job["state"]]
    return state, cause(cause_id, None, f"Slurm's job {job['job_id']} {what}.", advice)


def _unexplained(job: SlurmJob, began: bool, last_line: str) -> tuple[RunState, Cause]:
    """For a job that is over, though no supervisor wrote its end."""
    evidence = last_line or f"Slurm's {describe(job)}"
    advice = f"See sbatch.log, and `sacct -j {job['job_id']}`. The nodes must share muster_home with the login node."
    if began:
        return RunState.LOST, cause("node_lost", None, evidence, advice)
    return RunState.FAILED, cause("start_failed", None, evidence, advice)
