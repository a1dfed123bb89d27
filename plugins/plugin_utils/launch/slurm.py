"""From the login node's survey to what is asked of Slurm."""

import math
import re

from ...module_utils.common.errors import MusterError
from ...module_utils.slurm.partitions import Partition, SlurmNode, choose
from ..config.settings import Settings
from ..text.names import counted
from .model import MAX_NODES, Batch, NodeAssignment, Plan, ProbedHost, new_run, policy_of

MAX_NODES_BY_DEFAULT = 16  # a larger partition is probably shared
CPUS_PER_WORKER = 8
DEFAULT_TIME = 24 * 3600
START_ALLOWANCE = 600  # for launch_prepare and for rendezvous, which launch_time_limit does not count


def make_plan(name: str, host: str, probed: ProbedHost) -> tuple[Plan, list[NodeAssignment], list[str]]:
    """The one assignment stands for every node that Slurm will give. Also returns warnings."""
    job, settings, slurm = probed.job, probed.job.settings, probed.facts["slurm"]
    assert slurm
    if settings["launch_spares"]:
        raise MusterError("launch_spares does not work under Slurm, which ends a job that loses a node. Leave it out.")
    if settings["launch_slurm_image"] and not slurm["has_containers"]:
        raise MusterError("launch_slurm_image needs Slurm's pyxis plugin, and srun here has no --container-image.")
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
    smallest = min(fitting, key=lambda machine: machine["cpus"])
    share = gpus / smallest["gpus"] if gpus else min(1, CPUS_PER_WORKER * workers / smallest["cpus"])
    cpus = settings["launch_slurm_cpus"] or max(1, min(CPUS_PER_WORKER * workers, int(smallest["cpus"] * share)))
    memory = f"{max(1, int(min(machine['memory_mb'] for machine in fitting) * share * 0.9))}M"
    minutes = _minutes(settings, partition)
    if not settings["launch_time_limit"]:
        warnings.append(f"The job stops after {minutes / 60:.3g} h. To change that, set launch_time_limit.")
    values = {
        "partition": partition["name"],
        "account": _plain(settings, "launch_slurm_account", r"[\w.@-]+"),
        "nodes": nodes,
        "gres": gres,
        "cpus-per-task": cpus,
        "mem": _plain(settings, "launch_slurm_memory", r"0|[0-9]+[KMGT]B?") or memory,
        "time": minutes,
    }
    directives = [f"--{option}={value}" for option, value in values.items() if value]
    directives += [re.sub(r"=(.*[ #].*)", r'="\1"', option) for option in job.slurm_options]
    deadline = minutes * 60 - min(settings["launch_save_grace"] + 30, minutes * 30)
    batch = Batch(partition["name"], directives, cpus, slurm["python"], settings["launch_slurm_image"], deadline)
    run = new_run(name, job, [], world_size=nodes * workers, on_gpus=gpus > 0)
    plan = Plan(run, policy_of(job), host, nodes, even=True, rendezvous=None, batch=batch)
    return plan, [NodeAssignment(host, None, probed, None, gpus, workers, 0, False)], warnings


def _gpus(asked: str | None, indices: list[int] | None, partition: Partition) -> tuple[str | None, int]:
    """Always by --gres, so that each rank sees all of its node's GPUs, as NCCL needs."""
    if asked is None:
        asked = str(max(machine["gpus"] for machine in partition["machines"]) if indices is None else len(indices))
    parts = re.fullmatch(r"(?:gpu:)?((?:[\w.-]+:)?([0-9]{1,3}))", asked.strip())
    if not parts:
        raise MusterError(
            f"launch_slurm_gpus must be a number for each node, or a type and one such as h100:8, not {asked!r}."
        )
    return f"gpu:{parts[1]}" if int(parts[2]) else None, int(parts[2])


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


def _minutes(settings: Settings, partition: Partition) -> int:
    asked, most = settings["launch_time_limit"], partition["time_limit"] or math.inf
    if asked and asked > most:
        raise MusterError(f"launch_time_limit is {asked:g} s, and the partition {partition['name']} allows {most} s.")
    wanted = asked + settings["launch_save_grace"] + START_ALLOWANCE if asked else DEFAULT_TIME
    return max(1, int(min(wanted, most) // 60))


def _plain(settings: Settings, name: str, form: str) -> str | None:
    value: str | None = settings[name]
    if value is not None and not re.fullmatch(form, value.strip(), re.IGNORECASE):
        example = "an amount with its unit, such as 96G" if name.endswith("memory") else "one name"
        raise MusterError(f"{name} must be {example}, not {value!r}.")
    return value and value.strip()
