"""The types of a launch plan, for any backend."""

import os
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ...module_utils.common.run_model import Run, RunPolicy
from ...module_utils.containers.model import PreparedImage, RuntimeFacts
from ...module_utils.metrics.patterns import read_patterns
from ...module_utils.operations.launch_facts import LaunchFacts
from ...module_utils.topology.placement import NodePlacement
from ..config.setup_steps import SetupStep
from ..workloads.setup_plan import chosen_workload
from .description import describe_job
from .job import Job

if TYPE_CHECKING:
    from .backends.base import Backend

MAX_NODES = 1024


@dataclass(frozen=True)
class ProbedHost:
    """A host's job and facts, after the probe."""

    job: Job
    host_variables: dict[str, Any]
    facts: LaunchFacts
    setup: list[SetupStep]  # those that it still needs
    volatile: set[str]  # the variables that differ by host only because Ansible evaluates them again
    runtime: RuntimeFacts | None = None  # only for a container over SSH


@dataclass(frozen=True, kw_only=True)
class NodeAssignment:
    host: str
    node: NodePlacement | None  # None under Slurm, where the nodes are not known yet
    probed: ProbedHost
    gpus: list[int] | None = None  # None leaves all visible
    gpu_count: int
    workers: int
    first_rank: int = 0
    spare: bool = False
    image: PreparedImage | None = None  # for a container over SSH, once it is set up


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The part of a launch that is the same for all nodes."""

    run: Run
    policy: RunPolicy
    head: str  # the host that is followed
    node_count: int
    even: bool  # all nodes have the same number of workers
    backend: "Backend"
    refresh_image: bool = False  # hosts that have launch_image pull it again


class PlannedLaunch(NamedTuple):
    plan: Plan
    assignments: list[NodeAssignment]
    warnings: list[str]


def new_run(name: str, job: Job, nodes: list[str], world_size: int, on_gpus: bool, after: list[str]) -> Run:
    workload = chosen_workload(job.settings)
    return {
        "id": f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.urandom(3).hex()}",
        "name": name,
        "created": time.time(),
        "nodes": nodes,
        "spares": job.settings["launch_spares"],
        "world_size": world_size,
        "on_gpus": on_gpus,
        "launcher": job.launcher.name,
        "mpi": job.uses_mpi,
        "workload": workload.name if workload else None,
        "checkpoint_dir": job.checkpoint_dir or (workload.checkpoint_dir if workload else None),
        "job": describe_job(job, world_size, on_gpus),
        "after": after,
    }


def policy_of(job: Job) -> RunPolicy:
    policy: Any = {key: job.settings[f"launch_{key}"] for key in RunPolicy.__annotations__}
    policy["metrics"] = read_patterns(policy["metrics"])
    if job.launcher.central:  # the other nodes only wait for the workers that node 0 starts there
        policy["stop_criteria"] = "master-done"
    return policy
