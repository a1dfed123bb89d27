"""Judge what a node's container offers, before any node starts."""

from pathlib import PurePosixPath

from ...module_utils.common.errors import MusterError, not_none
from ...module_utils.common.names import counted, listed
from ...module_utils.containers.model import ImageContents, Mount
from ...module_utils.probe.facts import Facts, Site
from .model import NodeAssignment, Plan, ProbedHost


def facts_for_job(probed: ProbedHost) -> Facts:
    """The host's facts, without the faults and the network plugins that do not reach into a container."""
    facts = probed.facts["hardware"]
    if not probed.runtime:
        return facts
    exempt = facts["limits"]["memlock_exempt"] or probed.runtime["sets_memlock"]
    return {
        **facts,
        "rdma": {**facts["rdma"], "verbs_error": None, "verbs_devices": None},
        "limits": {**facts["limits"], "memlock_exempt": exempt},
        "site": _site_in_container(facts["site"], not_none(probed.job.container)["mounts"]),
    }


def _site_in_container(site: Site, mounts: list[Mount]) -> Site:
    """Settings that name a plugin would stop NCCL where its folder is not mounted. The image may have its own."""
    mounted = [mount["source"] for mount in mounts if mount["target"] in (None, mount["source"])]
    hidden = [
        folder for folder in site["library_folders"] if not any(map(PurePosixPath(folder).is_relative_to, mounted))
    ]
    has_efa_plugin, site = bool(site["efa_plugin"]), {**site, "efa_plugin": site["efa_plugin"] or "left to the image"}
    if not hidden:
        return site
    warning = (
        f"The host's NCCL plugin and its settings are not used in the container. "
        f"If the image has none of its own, add {listed(hidden)} to launch_mounts, or a folder above."
    )
    inherited = {name: setting for name, setting in site["settings"].items() if setting["inherited"]}
    return {**site, "settings": inherited, "library_folders": [], "warning": None if has_efa_plugin else warning}


def needed_programs(assignment: NodeAssignment) -> list[str]:
    return ["bash", *(["mpirun"] if assignment.probed.job.launcher.needs_mpi else [])]


def check_contents(plan: Plan, assignment: NodeAssignment, contents: ImageContents) -> list[str]:
    """Raise if the job cannot run in the image. Returns warnings."""
    job = assignment.probed.job
    image = job.settings["launch_image"]
    if absent := [program for program in needed_programs(assignment) if program not in contents["programs"]]:
        raise MusterError(f"The image {image} has no {listed(absent)} on its PATH, which this job needs.")
    needed = max(assignment.gpus) + 1 if assignment.gpus else assignment.gpu_count
    if contents["gpus"] is not None and contents["gpus"] < needed:
        error = f": {contents['gpu_error'].rstrip('.')[:400]}" if contents["gpu_error"] else ""
        raise MusterError(
            f"torch {contents['torch']} in {image} can use {contents['gpus']} of the {counted(needed, 'GPU')} "
            f"that the job needs{error}. "
            "Use an image whose torch fits the node's GPUs and driver, or set venv_check_cuda=false."
        )
    devices = assignment.node.ib_devices if assignment.node else []
    if not (unlisted := [device for device in devices if device not in contents["verbs_devices"]]):
        return []
    if contents["verbs_error"]:
        problem = f"libibverbs does not load in {image}, so NCCL would use sockets: {contents['verbs_error']}."
    else:
        problem = f"libibverbs in {image} does not list {listed(unlisted)}, so NCCL would not use that."
    advice = "Install rdma-core's libraries in the image (libibverbs1 and ibverbs-providers)"
    if plan.policy["require_rdma"] and assignment.gpu_count and not job.settings["launch_prepare"]:
        raise MusterError(f"{problem} {advice}, or set launch_require_rdma=false.")
    return [f"{problem} {advice}."]
