"""Compare a job's GPU nodes with each other and with the environment that each already has."""

from collections import defaultdict

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ...module_utils.environments.torch_builds import cuda_release, fitting_builds, misfit
from ...module_utils.environments.verify_torch import SKIP
from .image_checks import facts_for_job
from .model import NodeAssignment, ProbedHost


def gpu_warnings(assignments: list[NodeAssignment]) -> list[str]:
    """Return warnings, each with the hosts that it is about. Raise for a torch that cannot run on a node."""
    hosts_by_text, hosts_by_vendor = defaultdict(list), defaultdict(list)
    for assignment in assignments:
        probed = assignment.probed
        site = facts_for_job(probed)["site"]["warning"]
        is_answered = site and "NCCL_TOPO_FILE" in site and "NCCL_TOPO_FILE" in probed.job.env
        for text in filter(None, [None if is_answered else site, _check_torch(assignment.host, probed)]):
            hosts_by_text[text].append(assignment.host)
        hosts_by_vendor[probed.facts["hardware"]["gpus"]["vendor"]].append(assignment.host)
    warnings = [f"{listed(hosts)}: {text}" for text, hosts in hosts_by_text.items()]
    if (amd := hosts_by_vendor["amd"]) and (nvidia := hosts_by_vendor["nvidia"]):
        warnings.append(
            f"The GPUs are AMD's on {listed(amd)} and NVIDIA's on {listed(nvidia)}. "
            "RCCL and NCCL cannot form one group, so choose one kind with --limit."
        )
    return warnings


def _check_torch(host: str, probed: ProbedHost) -> str | None:
    """An environment may have been built before the node's driver worked, or by another node of a shared home."""
    gpus = probed.facts["hardware"]["gpus"]
    if not (gpus["devices"] and probed.job.settings["venv_check_cuda"]):
        return None
    for versions in probed.facts["versions"].values():
        if (release := cuda_release(versions["packages"])) and (problem := misfit(release, gpus)):
            builds = fitting_builds(gpus)
            advice = f"Set venv_torch_backend={builds[0]}, which builds a new one." if builds else "Upgrade the driver."
            text = f"The environment's torch {problem}. {advice}"
            if misfit(release, gpus, any_driver=True):
                raise MusterError(f"{host}: {text} {SKIP}")
            return text  # NVIDIA's cuda-compat may let it run on this driver
    return None
