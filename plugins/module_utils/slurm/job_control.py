"""Read and requeue a Slurm job from inside it."""

from __future__ import annotations

import contextlib
import re

from ..common.errors import MusterError
from ..common.run_model import Allocation
from . import scontrol
from .commands import slurm
from .partitions import SINFO, SlurmNode, read_partitions
from .requeue_policy import JobFacts

# A node that is drained still runs its jobs.
_DOWN = re.compile(r"^down|\*")


def read_facts(job_id: str, allocation: Allocation, gpus: int) -> JobFacts:
    """`gpus` is how many the job needs on a node."""
    job = scontrol.show("job", job_id)[0]
    machines = partition_nodes(job["Partition"])
    excluded = hostnames(job["ExcNodeList"])
    taken = {*allocation["nodes"], *excluded}
    # scontrol shows this time only while the job runs.
    preempted_at = slurm("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--Format=PreemptTime")
    mode = _preempt_mode(job).lower() if re.search(r"\d", preempted_at) else None
    is_preempted = mode is not None and "suspend" not in mode  # a job that was suspended keeps that time
    return JobFacts(
        job_id=job_id,
        is_requeued=int(job["Restarts"]) > allocation["slurm_restarts"],
        is_ending=job["JobState"] not in ("RUNNING", "SUSPENDED", "STOPPED"),
        is_preempted=is_preempted,
        is_timed_out=job["Reason"] == "TimeLimit",
        allows_requeue=job["Requeue"] != "0",
        cancels_preempted="cancel" in (mode or ""),
        down=down_nodes(machines, allocation),
        other_nodes=sum(node["gpus"] >= gpus and node["usable"] and node["name"] not in taken for node in machines),
        required=hostnames(job["ReqNodeList"]),
        excluded=excluded,
    )


def partition_nodes(partition: str) -> list[SlurmNode]:
    return [node for each in read_partitions(slurm(*SINFO, f"--partition={partition}")) for node in each["machines"]]


def down_nodes(machines: list[SlurmNode], allocation: Allocation) -> tuple[SlurmNode, ...]:
    return tuple(node for node in machines if node["name"] in allocation["nodes"] and _DOWN.search(node["state"]))


def hostnames(expression: str) -> tuple[str, ...]:
    return () if expression == "(null)" else tuple(slurm("scontrol", "show", "hostnames", expression).split())


def _preempt_mode(job: scontrol.Fields) -> str:
    config = scontrol.config()
    if not config.get("PreemptType", "").endswith("qos"):
        return scontrol.show("partition", job["Partition"])[0].get("PreemptMode", "")
    with contextlib.suppress(MusterError):
        mode = slurm("sacctmgr", "--noheader", "--parsable2", "show", "qos", job["QOS"], "format=PreemptMode").strip()
        if mode and "cluster" not in mode.lower():
            return mode
    return config.get("PreemptMode", "")


def requeue(job: JobFacts, allocation: Allocation) -> None:
    """Slurm then signals all of the job's processes, and kills them after its KillWait."""
    if not job.allows_requeue:
        allow_requeue(job.job_id, True)
    # Without Incomplete, this would bring back a job that was cancelled a moment ago.
    slurm("scontrol", "requeue", *([] if job.is_timed_out else ["Incomplete"]), job.job_id)
    if int(scontrol.show("job", job.job_id)[0]["Restarts"]) <= allocation["slurm_restarts"]:
        raise MusterError("it is no longer running")


def exclude(job: JobFacts, nodes: tuple[str, ...]) -> None:
    """Slurm takes this only for a pending job. A requeued one cannot start again before this process has ended."""
    slurm("scontrol", "update", f"JobId={job.job_id}", f"ExcNodeList={','.join([*job.excluded, *nodes])}")


def allow_requeue(job_id: str, allowed: bool) -> None:
    slurm("scontrol", "update", f"JobId={job_id}", f"Requeue={int(allowed)}")
