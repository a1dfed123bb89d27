"""The Slurm backend: turn the job and the login node's facts into sbatch options."""

import math
import re
from dataclasses import dataclass
from typing import Any

from ....module_utils.common.errors import MusterError, not_none
from ....module_utils.common.names import counted, listed
from ....module_utils.common.run_model import BATCH, BackendSpec, NodeStatus
from ....module_utils.operations.launch_facts import SlurmFacts
from ....module_utils.probe.shell import is_network_variable
from ....module_utils.runs.backends.slurm import SCRIPT
from ....module_utils.slurm.partitions import Partition, SlurmNode, choose
from ....module_utils.topology.overrides import read_overrides
from ...ansible_ext.action import NodeAction
from ...config.settings import Settings
from ...runs.follow import follow_batch
from .. import validation
from ..job import Job
from ..model import MAX_NODES, NodeAssignment, Plan, PlannedLaunch, ProbedHost, new_run, policy_of
from ..other_runs import awaited_runs
from . import pyxis
from .base import Backend

MAX_NODES_BY_DEFAULT = 16  # a larger partition is probably shared
CPUS_PER_WORKER = 8  # for a job without GPUs
DEFAULT_TIME = 24 * 3600
START_ALLOWANCE = 600  # for launch_prepare and the rendezvous, which launch_time_limit does not count


@dataclass(frozen=True, kw_only=True)
class SlurmBackend(Backend):
    """An instance holds what the sbatch file needs."""

    name = "slurm"
    scripts = (SCRIPT, "check.sh")

    partition: str
    directives: list[str]
    cpus: int | None  # None takes all that each node has
    python: str  # on the login node, and at the same path on the others
    deadline: float
    ib_devices: list[str] | None

    @classmethod
    def node_name(cls, host: str) -> str:
        return BATCH

    @classmethod
    def hosts_needed(cls, job: Job, hosts: list[str]) -> int | None:
        if len(hosts) > 1:
            raise MusterError(
                f"With launch_backend slurm, the play's one host must be a login node. It has {listed(hosts)}. "
                "Use an inventory with `source: slurm`, or one whose group cluster holds the login node alone."
            )
        return None

    @classmethod
    def plan(cls, name: str, hosts: dict[str, ProbedHost]) -> PlannedLaunch:
        """The one assignment stands for every node that Slurm will allocate."""
        [(host, probed)] = hosts.items()
        job, settings, slurm = probed.job, probed.job.settings, not_none(probed.facts["slurm"])
        if settings["launch_spares"]:
            raise MusterError(
                "launch_spares does not work under Slurm, where a job that loses a node is requeued. Leave it out."
            )
        if job.container:
            pyxis.check_container(job, job.container, slurm["has_containers"])
        partition = choose(slurm["partitions"], settings["launch_slurm_partition"])
        gres, gpus = _gpus(settings["launch_slurm_gpus"], job.gpus, partition)
        fitting = [machine for machine in partition["machines"] if machine["gpus"] >= gpus]
        if not fitting:
            most = max(machine["gpus"] for machine in partition["machines"])
            raise MusterError(
                f"The job needs {counted(gpus, 'GPU')} per node, and those of {partition['name']} have {most}."
            )
        nodes, warnings = _node_count(settings["launch_nodes"], fitting, partition["name"])
        workers = settings["launch_nproc_per_node"] or gpus or 1
        cpus, memory = node_share(fitting, gpus, workers, job.slurm_options, slurm, partition["name"])
        cpus = settings["launch_slurm_cpus"] or cpus
        warnings += filter(None, [slurm["profile_warning"]])
        awaited = awaited_runs(name, hosts)
        if outside := [other for other, run in awaited.items() if not run["slurm_job"]]:
            raise MusterError(f"launch_after cannot wait for {listed(outside)} under Slurm, which did not start it.")
        run = new_run(
            name, job, [], world_size=nodes * workers, on_gpus=gpus > 0, after=[run["id"] for run in awaited.values()]
        )
        policy = policy_of(job)
        if "--no-requeue" in job.slurm_options:
            policy["slurm_requeues"] = 0
        allocations = 1 + policy["slurm_requeues"] if run["checkpoint_dir"] else 1
        minutes = _minutes(settings, partition, can_resume=allocations > 1)
        if not settings["launch_time_limit"]:
            parts = f", in {allocations} allocations" if allocations > 1 else ""
            warnings.append(
                f"The job stops after {allocations * minutes / 60:.3g} h{parts}. To change that, set launch_time_limit."
            )
        values = {
            "partition": partition["name"],
            "account": _checked_text(settings, "launch_slurm_account", r"[\w.@-]+"),
            "nodes": nodes,
            "gres": gres,
            "cpus-per-task": cpus,
            "mem": _checked_text(settings, "launch_slurm_memory", r"0|[0-9]+[KMGT]B?") or memory,
            "time": minutes,
            "dependency": awaited and ":".join(["afterany", *(str(run["slurm_job"]) for run in awaited.values())]),
        }
        directives = [f"--{option}={value}" for option, value in values.items() if value]
        options = [option for option in job.slurm_options if not (job.container and pyxis.is_pyxis_option(option))]
        directives += [re.sub(r"=(.*[ #].*)", r'="\1"', option) for option in options]
        deadline = minutes * 60 - min(settings["launch_save_grace"] + 30, minutes * 30)
        for line, count in job.shell_lines(nodes):
            validation.check_command(line, count, under_slurm=True)
        backend = cls(
            partition=partition["name"],
            directives=directives,
            cpus=cpus,
            python=slurm["python"],
            deadline=deadline,
            ib_devices=read_overrides(host, probed.host_variables).ib_devices,
        )
        plan = Plan(run=run, policy=policy, head=host, node_count=nodes, even=True, backend=backend)
        assignment = NodeAssignment(host=host, node=None, probed=probed, gpu_count=gpus, workers=workers)
        return PlannedLaunch(plan, [assignment], warnings)

    def describe(self, plan: Plan) -> str:
        return f"in Slurm's partition {self.partition}"

    def template_values(self, assignment: NodeAssignment) -> dict[str, Any]:
        job, paths = assignment.probed.job, assignment.probed.facts["paths"]
        own = "launch_image" if job.container else "launch_venv" if job.settings["launch_venv"] else None
        torch = {"torch_source": (own or "built") if job.settings["venv_check_cuda"] else ""}
        if not job.container:
            return {"srun_words": [self.python], "scratch": None, **torch}
        words = [*pyxis.srun_options(job, job.container, paths), "python3"]
        return {"srun_words": words, "scratch": pyxis.scratch_folder(paths), **torch}

    def spec(self, assignment: NodeAssignment) -> BackendSpec:
        """Each node fills in its own name and addresses, in `slurm_task.complete_spec`."""
        job = assignment.probed.job
        return {
            "checks": {
                "preflight": job.settings["launch_preflight"],
                "allow_busy_gpus": job.settings["launch_allow_busy_gpus"],
                "ib_devices": self.ib_devices,
                "env": {name: value for name, value in job.env.items() if is_network_variable(name)},
            },
            "node": BATCH,
            "address": "",
            "interface": "",
            "head_address": "",
            "head_port": 0,
            "worker_port": None,
            "deadline": self.deadline,
            "after": None,  # Slurm does the waiting
            "awaited": {},
        }

    def follow(self, action: NodeAction, plan: Plan, folder: str, detach: bool) -> NodeStatus | None:
        return follow_batch(action, folder, plan.run["id"], plan.policy, detach)


def _gpus(asked: str | None, indices: list[int] | None, partition: Partition) -> tuple[str | None, int]:
    """The value of --gres, and the GPUs per node. With --gres each rank sees all of its node's GPUs, as NCCL needs."""
    if asked is None:
        asked = str(max(machine["gpus"] for machine in partition["machines"]) if indices is None else len(indices))
    parts = re.fullmatch(r"(?:gpu:)?((?:[\w.-]+:)?([0-9]{1,3}))", asked.strip())
    if not parts:
        raise MusterError(
            f"launch_slurm_gpus must be a number for each node, or a type and one such as h100:8, not {asked!r}."
        )
    return f"gpu:{parts[1]}" if int(parts[2]) else None, int(parts[2])


def node_share(
    machines: list[SlurmNode], gpus: int, workers: int, options: list[str], slurm: SlurmFacts, partition: str
) -> tuple[int | None, str]:
    """The job's CPUs and memory on each node: the same share of them as of the GPUs, on the node that has least."""
    is_exclusive = "--exclusive" in options  # with =user or =mcs, other jobs still share the node
    has_one_thread = "--hint=nomultithread" in options or "--threads-per-core=1" in options
    cpus, memory = [], []
    for machine in machines:
        count = slurm["cpus"].get(machine["name"], {"cores": machine["cpus"], "threads": 1})
        part, whole = (gpus, machine["gpus"]) if gpus else (CPUS_PER_WORKER * workers, machine["cpus"])
        part = whole if is_exclusive else min(part, whole)
        cores = min(count["cores"] * part // whole, slurm["max_cpus"].get(partition, math.inf) // count["threads"])
        cpus.append(max(1, int(cores)) * (1 if has_one_thread else count["threads"]))
        memory.append(machine["memory_mb"] * part / whole)
    return None if is_exclusive else min(cpus), f"{max(1, int(min(memory) * 0.9))}M"


def _node_count(asked: int | None, fitting: list[SlurmNode], partition: str) -> tuple[int, list[str]]:
    if asked is None and len(fitting) > MAX_NODES_BY_DEFAULT:
        raise MusterError(
            f"The partition {partition} has {len(fitting)} nodes. Say how many you want with launch_nodes."
        )
    nodes = asked or len(fitting)
    if nodes > min(len(fitting), MAX_NODES):
        raise MusterError(
            f"launch_nodes is {nodes}, and the partition {partition} has {len(fitting)} that fit the job."
        )
    out = [machine for machine in fitting if not machine["usable"]]
    if nodes <= len(fitting) - len(out):
        return nodes, []
    why = f"{out[0]['name']} is {out[0]['state']} ({out[0]['reason'] or 'no reason is given'})"
    return nodes, [f"The job will wait, since {why}. To start on fewer nodes, stop it and set launch_nodes."]


def _minutes(settings: Settings, partition: Partition, can_resume: bool) -> int:
    asked, most = settings["launch_time_limit"], partition["time_limit"] or math.inf
    if asked and asked > most and not can_resume:
        raise MusterError(
            f"launch_time_limit is {asked:g} s, and the partition {partition['name']} allows {most} s. To go on over "
            "several allocations, the job needs launch_checkpoint_dir, and launch_slurm_requeues above 0."
        )
    wanted = asked + settings["launch_save_grace"] + START_ALLOWANCE if asked else DEFAULT_TIME
    return max(1, int(min(wanted, most) // 60))


def _checked_text(settings: Settings, name: str, form: str) -> str | None:
    value: str | None = settings[name]
    if value is not None and not re.fullmatch(form, value.strip(), re.IGNORECASE):
        example = "an amount with its unit, such as 96G" if name.endswith("memory") else "one name"
        raise MusterError(f"{name} must be {example}, not {value!r}.")
    return value and value.strip()
