"""Compare the chosen nodes with a dstack task's `resources.gpu`, and give each node the GPUs that it asks for."""

import re
from dataclasses import replace

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import counted, listed
from ...module_utils.probe.facts import Gpu, Gpus
from ...module_utils.slurm.partitions import choose
from ...module_utils.topology.overrides import read_overrides
from ...module_utils.topology.placement import rank_keys
from ..config.dstack_resources import Hardware
from .dstack_commands import NodeGroup
from .model import ProbedHost

# A GPU has a little more or less memory than the size that it is sold with: an 80 GB H100 has 79.6 GiB.
MEMORY_TOLERANCE = 0.1

_NEEDS_ROOT = re.compile(r"(?<!sudo )\bapt(-get)? +(-\S+ +)*(install|update)\b|(?<![\w.-])/root/")


def fit_to_task(hosts: dict[str, ProbedHost]) -> tuple[dict[str, ProbedHost], list[str]]:
    """Returns the hosts with their jobs' GPUs set, and warnings. The groups take the hosts in the order of ranks."""
    first = next(iter(hosts.values()))
    task, warnings = first.job.task, list(first.job.task.warnings)
    if not task.groups:
        return hosts, []
    if task.ignored:
        ignored = listed(task.ignored, 20)
        warnings.append(f"These keys of launch_task are ignored, since the nodes already exist: {ignored}.")
    if first.job.container and first.facts["paths"]["login_home"] != "/root" and _NEEDS_ROOT.search(task.written):
        warnings.append(
            "launch_task: its commands use apt or /root. They run as the login user, who is root in the container "
            "only with rootless Docker or podman. If they fail, log in as root, or use --become."
        )
    if slurm := first.facts["slurm"]:
        partition = choose(slurm["partitions"], first.job.settings["launch_slurm_partition"])
        present = max(machine["gpus"] for machine in partition["machines"])
        # Slurm gives every node of the job the same number.
        group = max(task.groups, key=lambda group: group.hardware.gpus.maximum)
        if present:
            for each in task.groups:
                _check_count(first, each, f"a node of {partition['name']}", present)
        return {host: _limited(probed, group, present) for host, probed in hosts.items()}, warnings

    overrides = {host: read_overrides(host, probed.host_variables) for host, probed in hosts.items()}
    ranked = sorted(hosts, key=rank_keys(overrides).__getitem__)
    by_rank = [group for group in task.groups for __ in range(min(group.nodes, len(hosts)))]
    groups = {host: by_rank[min(rank, len(by_rank) - 1)] for rank, host in enumerate(ranked)}
    gpus = {host: probed.facts["hardware"]["gpus"] for host, probed in hosts.items()}
    devices = {host: each["devices"] for host, each in gpus.items()}
    counts = {
        host: len(devices[host]) if each.gpu_count is None else each.gpu_count for host, each in overrides.items()
    }
    if any(counts.values()):
        for host, group in groups.items():
            _check_count(hosts[host], group, host, counts[host])
    elif any(group.hardware.gpus.minimum for group in task.groups):
        warnings.append("launch_task asks for GPUs in `resources`, and the nodes have none that Muster can use.")
    if others := [host for host in ranked if not _are_like(gpus[host], groups[host].hardware)]:
        warnings.append(
            f"The GPUs of {listed(others)} ({devices[others[0]][0]['name']}) are not those that launch_task asks for "
            "in `resources.gpu`. The job runs on them anyway."
        )
    fitted = {host: _limited(probed, groups[host], counts[host]) for host, probed in hosts.items()}
    with_gpus = [host for host in ranked if counts[host] and fitted[host].job.gpus != []]
    if with_gpus and len(task.groups) > 1:
        cpu_nodes = len(set(ranked[: len(by_rank)]).difference(with_gpus))
        for host, probed in fitted.items():
            job = replace(probed.job, task=replace(probed.job.task, cpu_nodes=cpu_nodes))
            fitted[host] = replace(probed, job=job)
    return fitted, warnings


def _user_chose_gpus(probed: ProbedHost) -> bool:
    names = ("launch_gpus", "launch_nproc_per_node", "launch_slurm_gpus")
    return any(probed.job.settings[name] is not None for name in names)


def _check_count(probed: ProbedHost, group: NodeGroup, node: str, present: int) -> None:
    if present >= (least := int(group.hardware.gpus.minimum)) or _user_chose_gpus(probed):
        return
    has_groups = len(probed.job.task.groups) > 1
    asker = f"The group {group.name} of launch_task" if has_groups else "launch_task"
    order = " The groups take the nodes in the order of node_rank." if has_groups and not probed.facts["slurm"] else ""
    raise MusterError(
        f"{asker} asks for {counted(least, 'GPU')} on each node, and {node} has {present}.{order} "
        "Change `resources.gpu`, or set launch_gpus=all to run on those that are there."
    )


def _limited(probed: ProbedHost, group: NodeGroup, present: int) -> ProbedHost:
    most = group.hardware.gpus.maximum
    if present <= most or _user_chose_gpus(probed):
        return probed
    return replace(probed, job=replace(probed.job, gpus=list(range(int(most)))))


def _are_like(gpus: Gpus, wanted: Hardware) -> bool:
    return all(wanted.gpu_vendor in (None, gpus["vendor"]) and _is_like(gpu, wanted) for gpu in gpus["devices"])


def _is_like(gpu: Gpu, wanted: Hardware) -> bool:
    """dstack writes names without spaces, as in RTX4090 for "NVIDIA GeForce RTX 4090"."""
    words = re.findall("[a-z0-9]+", gpu["name"].lower())
    names = {"".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)}
    gigabytes, sizes = (gpu["memory_mib"] or 0) / 1024, wanted.gpu_memory
    has_size = sizes.minimum * (1 - MEMORY_TOLERANCE) <= gigabytes <= sizes.maximum * (1 + MEMORY_TOLERANCE)
    return (not wanted.gpu_names or not names.isdisjoint(wanted.gpu_names)) and (has_size or not gigabytes)
